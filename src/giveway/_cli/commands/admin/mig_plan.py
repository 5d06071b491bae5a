import itertools
import re
import sys
from argparse import ArgumentParser, ArgumentTypeError, Namespace
from collections import Counter
from collections.abc import Iterator, Sequence
from hashlib import sha256

import msgspec
from msgspec.structs import replace
from ruamel.yaml import YAML

from giveway._cli.options.backend import add_cluster, cluster_of, names_a_cluster
from giveway._cli.options.values import add_json, whole_number
from giveway._cli.printing.output import print_json, ranges, remark
from giveway._engine import (
    MigCard,
    MigNeed,
    MigNode,
    MigState,
    NodePlan,
    plan_mig_layouts,
    profiles_for,
)
from giveway._model.mig import FAMILIES, family_of, parse_profile
from giveway._protocol.client import ask
from giveway._protocol.errors import UserError, suggest
from giveway._protocol.home import find_home
from giveway._protocol.units import count_of, parse_memory, show_memory

Slices = tuple[tuple[str, ...] | None, ...]

_KNOWN = ", ".join(family.name for family in FAMILIES)


def add_arguments(parser: ArgumentParser) -> None:
    add = parser.add_argument
    add(
        "--want",
        type=_want,
        action="append",
        default=[],
        metavar="SLICE[=N]",
        help="plan for these too: a profile or an amount of memory, as in 3g.40gb=2 or 16G=4",
    )
    add("--busy", action="store_true", help="also cut cards that are in use, once drained")
    add("--node", action="append", default=[], metavar="NAME", help="change only these nodes")
    add("--model", help=f"plan for idle cards of this model, and ask no scheduler: {_KNOWN}")
    add("--gpus", type=whole_number(1, 64), metavar="N", help="how many, with --model; default: 1")
    add_json(parser)
    add_cluster(parser)


def _want(text: str) -> tuple[MigNeed, int]:
    what, equals, count = text.partition("=")
    try:
        by_profile = re.search(r"[cg]\.", what.lower())
        need = MigNeed(parse_profile(what)) if by_profile else MigNeed(memory=parse_memory(what))
    except ValueError as error:
        raise ArgumentTypeError(str(error)) from None
    return need, whole_number(1, 10_000)(count) if equals else 1


def main(arguments: Namespace) -> int:
    state = _state(arguments)
    known = [node.name for node in state.nodes]
    if not known:
        raise UserError(f"no card is of a model that Giveway can plan for: {_KNOWN}.")
    if unknown := next((name for name in arguments.node if name not in known), None):
        raise UserError(f"no node '{unknown}' has cards that take MIG. {suggest(unknown, known)}")
    nodes = tuple(node for node in state.nodes if node.name in (arguments.node or known))
    plans, left = plan_mig_layouts(
        MigState(nodes, (*state.waiting, *arguments.want)), busy_too=arguments.busy
    )
    names = _config_names(plans)
    configs = {name: list(_entries(slices)) for slices, name in names.items()}
    document = {"version": "v1", "mig-configs": configs}
    unserved = [
        {"slice": _show(need), "count": count, "why": _why_not(need, nodes, arguments.busy)}
        for need, count in left.items()
    ]
    if arguments.json:
        changes = [
            {
                "node": each.node.name,
                "config": names[each.slices],
                "cards": each.changed,
                "serves": each.serves,
                "busy": _is_busy(each),
            }
            for each in plans
        ]
        print_json({"config": document, "nodes": changes, "unserved": unserved})
    else:
        _print_plans(plans, names, document, names_a_cluster(arguments))
        for each in unserved:
            remark(f"no slice for {each['count']} of {each['slice']}: {each['why']}.")
        if not plans and not unserved:
            remark("no job waits for a MIG slice. Name some with --want.")
    return 1 if unserved and not plans else 0


def _state(arguments: Namespace) -> MigState:
    if arguments.model is not None:
        family = family_of(arguments.model)
        if family is None:
            raise UserError(f"'{arguments.model}' is not a model that takes MIG here: {_KNOWN}.")
        if family.name.startswith("A100") and family.name[-4:] not in arguments.model.upper():
            raise UserError(
                "the A100's profiles depend on its memory. Write A100-40GB or A100-80GB."
            )
        return MigState((MigNode("local", (MigCard(arguments.model),) * (arguments.gpus or 1)),))
    if arguments.gpus:
        raise UserError("--gpus counts the cards of --model. Add that, or leave it out.")
    if names_a_cluster(arguments):
        from giveway._backends import kubernetes

        status = kubernetes.status(*cluster_of(arguments))
    else:
        status = ask(find_home(), "status")
    return msgspec.convert(status.get("mig", {}), MigState)


def _config_names(plans: list[NodePlan]) -> dict[Slices, str]:
    """By content, as mig-manager acts only when a node's label changes."""
    return {p.slices: f"giveway-{sha256(repr(p.slices).encode()).hexdigest()[:8]}" for p in plans}


def _entries(cards: Slices) -> Iterator[dict[str, object]]:
    for slices in dict.fromkeys(cards):
        numbers = [number for number, its in enumerate(cards) if its == slices]
        entry: dict[str, object] = {"devices": numbers, "mig-enabled": slices is not None}
        yield entry if slices is None else entry | {"mig-devices": dict(Counter(slices))}


def _is_busy(each: NodePlan) -> bool:
    return any(each.node.cards[number].busy for number in each.changed)


def _print_plans(
    plans: list[NodePlan], names: dict[Slices, str], document: object, cluster: bool
) -> None:
    for each in plans:
        node, name = each.node.name, names[each.slices]
        print(f"# {node}: room for {count_of(each.serves, 'more slice')} that jobs wait for.")
        for slices, numbers in itertools.groupby(each.changed, key=each.slices.__getitem__):
            cuts = ", ".join(f"{count} x {cut}" for cut, count in Counter(slices).items())
            print(f"#   GPU {ranges(list(numbers))}: {cuts or 'whole'}")
        if _is_busy(each):
            print("#   Jobs are running there. Drain them first: cutting a card ends its work.")
        if cluster:
            print(f"#   kubectl label node {node} nvidia.com/mig.config={name} --overwrite")
        else:
            print(f"#   nvidia-mig-parted apply -f THIS_FILE -c {name}")
    if plans:
        yaml = YAML()
        yaml.default_flow_style = None
        yaml.dump(document, sys.stdout)


def _show(need: MigNeed) -> str:
    what = need.profile or (show_memory(need.memory) if need.memory else "any size")
    return f"{what} on {' or '.join(need.models)}" if need.models else what


def _why_not(need: MigNeed, nodes: Sequence[MigNode], busy_too: bool) -> str:
    def able(need: MigNeed) -> list[MigCard]:
        return [card for node in nodes for card in node.cards if profiles_for(need, card, node)]

    if cards := able(need):
        some_busy = not busy_too and any(card.busy for card in cards)
        return "too few cards are idle; try --busy" if some_busy else "there are too few cards"
    if able(replace(need, not_on=())):
        return "taints or its node selector keep it off the nodes that could be cut"
    if able(replace(need, not_on=(), strategy=None)):
        return f"it needs a node whose MIG strategy is {need.strategy}"
    families = dict.fromkeys(family_of(card.model) for node in nodes for card in node.cards)
    has = (f"{f.name} has {', '.join(p.name for p in f.profiles)}" for f in families if f)
    return f"no card has {'such a profile' if need.profile else 'so much'} ({'; '.join(has)})"
