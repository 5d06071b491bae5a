"""`giveway mig-plan` proposes MIG layouts for the waiting jobs, and can have them applied."""

import itertools
import re
import sys
import time
from argparse import ArgumentParser, ArgumentTypeError, Namespace
from collections import Counter
from collections.abc import Sequence

import msgspec
from msgspec.structs import replace
from ruamel.yaml import YAML

from giveway._backends.protocol import Backend
from giveway._cli.options.backend import add_cluster, backend_of
from giveway._cli.options.values import add_json, whole_number
from giveway._cli.printing.output import plain, print_json, ranges, remark
from giveway._engine import (
    MigCard,
    MigNeed,
    MigNode,
    MigState,
    NodePlan,
    plan_mig_layouts,
    plan_whole_cards,
    profiles_for,
)
from giveway._model.mig import FAMILIES, family_of, parse_profile
from giveway._model.mig_changes import MigChange, MigStep
from giveway._model.mig_config import config_entries, config_name
from giveway._protocol.errors import UserError, suggest
from giveway._protocol.status import MigChangeStatus
from giveway._protocol.units import count_of, parse_memory, show_memory

EXAMPLES = [
    "giveway mig-plan --kubernetes > mig-config.yaml",
    "giveway mig-plan --want 1g.10gb=7 --apply",
    "giveway mig-plan --model H100 --gpus 2 --want 3g.40gb=2 --want 10G=4",
]

_KNOWN_MODELS = ", ".join(family.name for family in FAMILIES)
_NO_CARD = f"no card is of a model that Giveway can plan for: {_KNOWN_MODELS}."
_NO_NODE = (
    "no node can be planned for. One needs a device plugin and not a DRA driver, the label "
    f"nvidia.com/mig.strategy set to single or mixed, and one of these models: {_KNOWN_MODELS}."
)
_POLL_EVERY = 0.5
_SEEN_WITHIN = 30.0
_slice_count = whole_number(1, 10_000)


def add_arguments(parser: ArgumentParser) -> None:
    add = parser.add_argument
    add(
        "--want",
        type=_wanted_slices,
        action="append",
        default=[],
        metavar="SLICE[=N]",
        help="plan for these too: a profile or an amount of memory, as in 3g.40gb=2 or 16G=4",
    )
    add("--busy", action="store_true", help="also change GPUs that must be drained first")
    add("--whole", action="store_true", help="plan whole cards instead, with MIG off")
    add("--apply", action="store_true", help="have the scheduler make the changes, and wait")
    add("--node", action="append", default=[], metavar="NAME", help="change only these nodes")
    add("--model", help=f"plan for idle GPUs of this model, and ask no scheduler: {_KNOWN_MODELS}")
    add("--gpus", type=whole_number(1, 64), metavar="N", help="how many of --model (default: 1)")
    add_json(parser)
    add_cluster(parser, slurm=False)


def main(arguments: Namespace) -> int:
    if arguments.apply and arguments.model:
        raise UserError("--apply changes a scheduler's cards, and --model asks none. Drop one.")
    if arguments.whole and (arguments.want or arguments.model):
        raise UserError("--whole makes no slices, so it takes neither --want nor --model.")
    backend = backend_of(arguments)
    state = _read_state(arguments, backend)
    nodes = _chosen_nodes(state, arguments.node)
    if arguments.whole:
        plans, unmet = plan_whole_cards(nodes, busy_too=arguments.busy), Counter[MigNeed]()
    else:
        plans, unmet = plan_mig_layouts(
            MigState(nodes, state.waiting),
            arguments.want,
            busy_too=arguments.busy,
            free_parts_too=arguments.apply,
        )
    unserved = [
        {
            "slice": _describe(need),
            "count": count,
            "why": _why_unserved(need, nodes, arguments.busy),
        }
        for need, count in unmet.items()
    ]
    if not arguments.json:
        if not arguments.apply:
            _print_plans(plans, backend)
        for entry in unserved:
            remark(f"no slice for {entry['count']} of {entry['slice']}: {entry['why']}.")
        if arguments.whole and not plans:
            remark("no card has MIG on." if arguments.busy else "no idle card has MIG on.")
        elif arguments.want and not plans and not unserved:
            remark("those slices are there already.")
        elif not plans and not unserved:
            remark("no job waits for a MIG slice. Name some with --want.")
    applied = _apply(plans, backend, arguments) if arguments.apply and plans else []
    if arguments.json:
        changes = [_plan_as_json(plan) for plan in plans]
        report = {"config": _config_file(plans), "nodes": changes, "unserved": unserved}
        print_json({**report, "changes": applied} if arguments.apply else report)
    has_failed = any(change["step"] != MigStep.DONE for change in applied)
    return 1 if has_failed or (unserved and not plans) else 0


# Applying a plan.


def _apply(plans: list[NodePlan], backend: Backend, arguments: Namespace) -> list[MigChangeStatus]:
    """Ask for the changes, and follow them to their ends. They go on if the command is stopped."""
    changes = [plan.as_change(time.time(), stops_jobs=arguments.busy) for plan in plans]
    backend.change_mig_layouts(changes)
    seen: dict[str, MigChangeStatus] = {}
    seen_at = time.monotonic()
    while awaited := [each for each in changes if not _is_over(seen.get(each.node))]:
        time.sleep(_POLL_EVERY)
        for report in _reports_of(awaited, backend):
            seen_at = time.monotonic()
            if report != seen.get(report["node"]) and not arguments.json:
                print(plain(f"On node {report['node']}, {report['text']}."), flush=True)
            seen[report["node"]] = report
        if time.monotonic() > seen_at + _SEEN_WITHIN:
            raise UserError(
                f"no scheduler reports the change on node {awaited[0].node}. "
                "It may yet be made: see 'giveway status'."
            )
    return list(seen.values())


def _reports_of(changes: list[MigChange], backend: Backend) -> list[MigChangeStatus]:
    status = backend.status()
    if "models" in status and not status["server"]["leader"]:
        return []  # What the last leader published says nothing of the present.
    wanted = {(change.node, change.planned_at) for change in changes}
    reports = status.get("mig_changes", [])
    return [each for each in reports if (each["node"], each["planned_at"]) in wanted]


def _is_over(report: MigChangeStatus | None) -> bool:
    return report is not None and (report["has_ended"] or report["step"] == MigStep.BROKEN)


# What to plan for.


def _wanted_slices(text: str) -> tuple[MigNeed, int]:
    size, has_count, count = text.partition("=")
    try:
        if re.search(r"[cg]\.", size.lower()):
            need = MigNeed(parse_profile(size))
        else:
            need = MigNeed(memory=parse_memory(size))
    except ValueError as error:
        raise ArgumentTypeError(str(error)) from None
    return need, (_slice_count(count) if has_count else 1)


def _read_state(arguments: Namespace, backend: Backend) -> MigState:
    """Return the scheduler's GPUs and waiting jobs, or the idle GPUs that `--model` describes."""
    model = arguments.model
    if model is None:
        if arguments.gpus:
            raise UserError("--gpus counts the cards of --model. Add that, or leave it out.")
        status = backend.status()
        state = msgspec.convert(status.get("mig", {}), MigState)
        if not state.nodes:
            raise UserError(_NO_NODE if "models" in status else _NO_CARD)
        return state
    family = family_of(model)
    if family is None:
        raise UserError(f"'{model}' is not a model that takes MIG here: {_KNOWN_MODELS}.")
    name, _, size = family.name.partition(" ")
    if name in ("A100", "A800") and size not in model.upper():
        raise UserError(
            f"the {name}'s profiles depend on its memory. Write {name}-40GB or {name}-80GB."
        )
    cards = (MigCard(model),) * (arguments.gpus or 1)
    return MigState((MigNode("local", cards),))


def _chosen_nodes(state: MigState, names: Sequence[str]) -> tuple[MigNode, ...]:
    """Return the nodes with these names, or all of them if there are no names."""
    known = [node.name for node in state.nodes]
    for name in names:
        if name not in known:
            raise UserError(f"no node '{name}' has cards that take MIG. {suggest(name, known)}")
    return tuple(node for node in state.nodes if not names or node.name in names)


# The plan, in the format of NVIDIA's mig-manager.


def _config_file(plans: list[NodePlan]) -> dict[str, object]:
    configs = {config_name(plan.slices): config_entries(plan.slices) for plan in plans}
    return {"version": "v1", "mig-configs": configs}


def _changes_a_busy_gpu(plan: NodePlan) -> bool:
    return any(plan.node.cards[number].busy for number in plan.changed)


def _plan_as_json(plan: NodePlan) -> dict[str, object]:
    return {
        "node": plan.node.name,
        "config": config_name(plan.slices),
        "cards": plan.changed,
        "serves": plan.serves,
        "busy": _changes_a_busy_gpu(plan),
    }


def _print_plans(plans: list[NodePlan], backend: Backend) -> None:
    """Print the configuration file, headed by comments that say how to apply it."""
    if not plans:
        return
    for plan in plans:
        node = plan.node.name
        room = f"room for {count_of(plan.serves, 'more slice')} that jobs wait for"
        print(f"# {node}: {room if plan.serves else 'whole cards'}.")
        for layout, numbers in itertools.groupby(plan.changed, key=plan.slices.__getitem__):
            slices = ", ".join(f"{count} x {profile}" for profile, count in Counter(layout).items())
            print(f"#   GPU {ranges(list(numbers))}: {slices or 'whole'}")
        if _changes_a_busy_gpu(plan):
            print("#   Jobs are running there. Drain them first: a new layout ends a GPU's work.")
        print(f"#   {backend.mig_apply_command(node, config_name(plan.slices))}")
    yaml = YAML()
    yaml.default_flow_style = None
    yaml.dump(_config_file(plans), sys.stdout)


# The slices that the plan cannot provide.


def _describe(need: MigNeed) -> str:
    if need.profile:
        size = need.profile
    elif need.memory:
        size = show_memory(need.memory)
    else:
        size = "any size"
    return f"{size} on {' or '.join(need.models)}" if need.models else size


def _why_unserved(need: MigNeed, nodes: Sequence[MigNode], may_change_busy: bool) -> str:
    """Drop the need's constraints one by one, to find the one that is in the way."""
    if cards := _cards_for(need, nodes):
        if not may_change_busy and any(card.busy for card in cards):
            return "too few cards are idle; try --busy"
        return "there are too few cards"
    if _cards_for(replace(need, not_on=()), nodes):
        return "taints or its node selector keep it off the nodes that could be partitioned"
    if _cards_for(replace(need, not_on=(), strategy=None), nodes):
        return f"it needs a node whose MIG strategy is {need.strategy}"
    lacking = "such a profile" if need.profile else "so much memory"
    return f"no card has {lacking} ({_list_profiles(nodes)})"


def _cards_for(need: MigNeed, nodes: Sequence[MigNode]) -> list[MigCard]:
    return [card for node in nodes for card in node.cards if profiles_for(need, card, node)]


def _list_profiles(nodes: Sequence[MigNode]) -> str:
    """Return the profiles of each model on these nodes, as in "A30 has 1g.6gb, 2g.12gb"."""
    clauses = []
    for family in dict.fromkeys(card.family for node in nodes for card in node.cards):
        if family:
            profiles = ", ".join(profile.name for profile in family.profiles)
            clauses.append(f"{family.name} has {profiles}")
    return "; ".join(clauses)
