"""`giveway check` reads a policy file, and reports its errors and its likely mistakes."""

import time
from argparse import ArgumentParser, Namespace
from collections import Counter
from pathlib import Path
from typing import TYPE_CHECKING, Any, NamedTuple

from msgspec.structs import replace

from giveway._cli.options.backend import add_cluster, choice_of, cluster_of, names_a_cluster
from giveway._cli.options.values import add_json, whole_number
from giveway._cli.printing.output import new_file, print_json, protect_inputs
from giveway._model.resources import (
    ALL_MODELS,
    WHOLE,
    Amounts,
    Device,
    Node,
    quota_total,
    show_gpus,
)
from giveway._policy.accounts import describe_missing, missing_members
from giveway._policy.advice import fleet_warnings, overcommit_warnings, policy_warnings
from giveway._policy.calendar_advice import (
    past_warnings,
    reservation_fleet_warnings,
    trace_clock_problem,
    unknown_cards,
)
from giveway._policy.clashes import find_clashes, show_start
from giveway._policy.fitting import with_full_model_names
from giveway._policy.load import load_policy, parse_policy
from giveway._policy.recurrence import occurrences
from giveway._policy.schema import CalendarEntry, Policy
from giveway._protocol.errors import UserError
from giveway._protocol.quoting import one_line
from giveway._protocol.units import count_of, show_duration

if TYPE_CHECKING:
    from giveway._kube.client.kubeconfig import ClusterConfig

EXAMPLES = [
    "giveway check policy.yaml",
    "giveway check policy.yaml --gpus 64",
    "giveway check policy.yaml --nodes nodes.csv",
    "giveway check policy.yaml --kubernetes",
]

_MOST_GPUS_COUNTED = 100_000
_ANOTHER_FLEET = "For another fleet, give --nodes or --gpus."


class _Fleet(NamedTuple):
    """This is what the policy is checked against."""

    nodes: list[Node]
    warnings: list[str]
    remark: str = ""
    """What to say of it, if the user did not name it."""


def add_arguments(parser: ArgumentParser) -> None:
    parser.add_argument("policy", type=Path, metavar="POLICY", help="the policy file")
    fleet = parser.add_mutually_exclusive_group()
    fleet.add_argument(
        "--gpus",
        type=whole_number(0, 10**9),
        metavar="N",
        help="also check that the guarantees and reservations fit in N GPUs",
    )
    fleet.add_argument(
        "--nodes", metavar="NODES", help="check it against a file of nodes, or 16x8, as in simulate"
    )
    add_cluster(parser, slurm=False)
    parser.add_argument(
        "--effective",
        type=Path,
        metavar="FILE",
        help="write the policy here, with the cluster's Team and Reservation objects in it",
    )
    add_json(parser)


def main(arguments: Namespace) -> int:
    now = time.time()
    warnings: list[str] = []
    policy = load_policy(arguments.policy, warnings)
    entries = policy.reservations
    _refuse_clashes(arguments.policy, entries, _Fleet([], []), now)
    states_fleet = arguments.nodes is not None or arguments.gpus is not None
    if states_fleet and names_a_cluster(arguments):
        raise UserError("a cluster has its own nodes. Leave out --nodes and --gpus.")
    choice = choice_of(arguments, follows_default=not states_fleet)
    if cluster := cluster_of(choice):
        policy, fleet = _in_cluster(policy, arguments, cluster, choice.namespace)
        entries = {}  # As in a server, a clash that a smaller fleet has brought is no refusal.
    elif arguments.effective:
        raise UserError("--effective adds a cluster's objects to the policy. Add --kubernetes.")
    elif arguments.nodes is not None:
        fleet = _listed_fleet(policy, arguments.nodes)
    elif arguments.gpus is not None:
        fleet = _fleet_of_size(policy, arguments.gpus)
        entries = {name: _on_any_gpus(entry) for name, entry in entries.items()}
    else:
        fleet = _this_machine(policy)
    _refuse_clashes(arguments.policy, entries, fleet, now)

    warnings += policy_warnings(policy)
    warnings += past_warnings(policy, now)
    warnings += filter(None, [trace_clock_problem(policy)])
    for warning in describe_missing(missing_members(policy)):
        warnings.append(f"{warning} That is no fault if it is for another machine.")
    if policy == parse_policy(""):
        warnings.append("it sets nothing, so the defaults apply.")
    warnings += fleet.warnings

    tiers = [tier.name for tier in policy.tiers]
    periods = [_next_period(name, entry, now) for name, entry in policy.reservations.items()]
    if arguments.json:
        named = {"tiers": tiers, "teams": list(policy.teams), "reservations": periods}
        print_json(named | {"warnings": warnings})
        return 0
    teams = count_of(len(policy.teams), "team")
    print(f"{arguments.policy} is valid: {teams}, and tiers {' > '.join(tiers)}.")
    for period in periods:
        print(f"  {period['name']}: {period['description']}")
    if fleet.remark:
        print(fleet.remark)
    for warning in warnings:
        print(f"Warning: {warning}")
    return 0


def _refuse_clashes(
    path: Path, entries: dict[str, CalendarEntry], fleet: _Fleet, now: float
) -> None:
    for on_trace_clock, since in ((False, now), (True, 0)):
        alike = {name: e for name, e in entries.items() if e.on_trace_clock == on_trace_clock}
        if clash := next(find_clashes(alike, fleet.nodes, since), None):
            raise UserError(f"{path}: {clash} {fleet.remark}".strip())


# The fleet.


def _listed_fleet(policy: Policy, source: str) -> _Fleet:
    from giveway._sources.history.fleets import read_fleet

    fleet = read_fleet(source)
    return _Fleet(fleet.nodes, [*fleet.notes, *_warnings_for(policy, fleet.nodes)])


def _in_cluster(
    policy: Policy, arguments: Namespace, cluster: "ClusterConfig", namespace: str | None
) -> tuple[Policy, _Fleet]:
    """Return the policy with the cluster's Team and Reservation objects, and the cluster."""
    from giveway._drivers.kubernetes.policy_check import check_in_cluster
    from giveway._kube.stored.state_store import DEFAULT_NAMESPACE
    from giveway._policy.declared.effective import effective_text

    namespace = namespace or DEFAULT_NAMESPACE
    nodes, combined, unread = check_in_cluster(arguments.policy, policy, cluster, namespace)
    warnings = [*combined.refusals(), *_warnings_for(combined.policy, nodes)]
    if unread and arguments.effective:
        raise UserError(unread)
    if unread:
        warnings.append(f"the Team and Reservation objects were left out. {unread}")
    protect_inputs(arguments.effective, [str(arguments.policy)])
    with new_file(arguments.effective) as file:
        if file:
            file.write(effective_text(combined))
    return combined.policy, _Fleet(nodes, warnings)


def _warnings_for(policy: Policy, nodes: list[Node]) -> list[str]:
    capacity = _capacity_of(nodes)
    fitted = with_full_model_names(policy, capacity.keys() - {ALL_MODELS})
    return fleet_warnings(fitted, capacity, nodes)


def _fleet_of_size(policy: Policy, gpus: int) -> _Fleet:
    warnings = overcommit_warnings(policy, {ALL_MODELS: gpus * WHOLE})
    for name, entry in policy.reservations.items():
        warnings += unknown_cards(name, entry, gpus)
    counts = [entry.gpus for entry in policy.reservations.values() if entry.gpus]
    if not counts:
        return _Fleet([], warnings)
    if not 0 < gpus <= _MOST_GPUS_COUNTED:
        limits = f"from 1 to {_MOST_GPUS_COUNTED:,}"
        return _Fleet([], [*warnings, f"reservations are counted only with --gpus {limits}."])
    names_nodes = any(entry.nodes for entry in policy.reservations.values())
    if names_nodes or any(ALL_MODELS not in count for count in counts):
        warnings.append("the reservations' nodes and models were not checked. Give --nodes.")
    return _Fleet([Node("", (Device(),) * gpus)], warnings)


def _on_any_gpus(entry: CalendarEntry) -> CalendarEntry:
    if not entry.gpus:
        return entry
    return replace(entry, gpus={ALL_MODELS: quota_total(entry.gpus)}, nodes=())


def _this_machine(policy: Policy) -> _Fleet:
    if not policy.reservations:
        return _Fleet([], [])
    from giveway._cli.options.remembered import automatic_virtual_gpus, remembered_options
    from giveway._drivers.local.host.survey import survey_machine
    from giveway._protocol.home import find_home

    home = find_home()
    virtual_gpus = automatic_virtual_gpus(remembered_options(home))
    nodes = [survey_machine(home, virtual_gpus)]
    capacity = _capacity_of(nodes)
    if not capacity[ALL_MODELS]:
        unchecked = (
            "this machine has no GPU, so the reservations' counts, models and nodes were not "
            "checked. Give --nodes or --gpus."
        )
        return _Fleet([], [unchecked])
    gpus = show_gpus(capacity[ALL_MODELS], "virtual" if virtual_gpus else ALL_MODELS)
    remark = f"Reservations were checked against this machine's {gpus}. {_ANOTHER_FLEET}"
    return _Fleet(nodes, list(reservation_fleet_warnings(policy, capacity, nodes)), remark)


def _capacity_of(nodes: list[Node]) -> Amounts:
    capacity = Counter[str]()
    for node in nodes:
        for device in node.devices:
            capacity[device.model] += device.slice.size
    return {**capacity, ALL_MODELS: capacity.total()}


# The list of reservations.


def _next_period(name: str, entry: CalendarEntry, now: float) -> dict[str, Any]:
    now = -1 if entry.on_trace_clock else now
    start, end = next(occurrences(entry, now), (None, None))
    when = "It is over."
    if start is not None:
        verb = "It began" if start <= now else "The next is" if entry.repeat else "It begins"
        when = f"{verb} at {show_start(entry, start)}, for {show_duration(entry.duration or 0)}."
    purpose = f"for team {entry.team}" if entry.team else "for maintenance"
    if entry.reason:
        purpose += f" ({entry.reason})"
    if entry.repeat:
        purpose += ", on weekdays" if entry.repeat == "weekdays" else f", {entry.repeat}"
    if entry.until is not None:
        purpose += f" until {show_start(entry, entry.until)}"
    return {
        "name": name,
        "team": entry.team,
        "starts_at": start,
        "ends_at": end,
        "description": one_line(f"{_what_it_takes(entry)} {purpose}. {when}"),
    }


def _what_it_takes(entry: CalendarEntry) -> str:
    gpus = " and ".join(show_gpus(amount, model) for model, amount in entry.gpus.items())
    if entry.cards:
        gpus = f"GPU{'s' if entry.cards[1:] else ''} {', '.join(map(str, entry.cards))}"
    return " of ".join(filter(None, (gpus, ", ".join(entry.nodes)))) or "everything"
