"""`giveway drain` takes GPUs or nodes out of service, now or at a set time, or undoes that."""

import re
import time
from argparse import ArgumentParser, ArgumentTypeError, Namespace
from collections.abc import Iterator

from giveway._backends.protocol import DrainTargets
from giveway._cli.options.backend import add_cluster, backend_of
from giveway._cli.options.values import future_date, positive_duration, whole_number
from giveway._cli.printing.calendar import (
    cards_of,
    describe_dates,
    describe_new_drain,
    describe_undone_drains,
)
from giveway._cli.printing.output import plain
from giveway._cli.printing.phrases import gpu_noun
from giveway._protocol.errors import UserError
from giveway._protocol.status import DrainResult

EXAMPLES = [
    "giveway drain 2-3",
    "giveway drain 2-3 --now --reason 'ECC errors'",
    "giveway drain --all --at 'tuesday 8:00' --for 4h --reason 'driver upgrade'",
    "giveway drain --kubernetes n0 n1 --at 22:00 --for 1h",
    "giveway drain --undo 2-3",
    "giveway drain --undo 'drain 1'",
]

_LONGEST_REASON = 100
_gpu_number = whole_number(0, 9999)


def add_arguments(parser: ArgumentParser) -> None:
    parser.epilog = (
        "Only --at and --now stop jobs, which get notice and are queued again. "
        "Without them, a drain keeps new jobs off from now on, and those that run carry on. "
        "Kubernetes refuses such a drain: use 'kubectl cordon' there. On Slurm it is the only kind."
    )
    add = parser.add_argument
    add(
        "targets",
        nargs="*",
        metavar="GPU",
        help="their numbers, as in 2 or 0-3,6; in a cluster, nodes; or a name to --undo",
    )
    add("--all", action="store_true", help="every GPU; with --undo, every drain")
    when = parser.add_mutually_exclusive_group().add_argument
    when("--at", type=future_date, metavar="TIME", help="have them empty by then, for maintenance")
    when("--now", action="store_true", help="move running work off them now, with notice")
    add(
        "--for",
        dest="duration",
        type=positive_duration,
        metavar="TIME",
        help="how long it lasts (default: until --undo)",
    )
    add(
        "--lead-time",
        type=positive_duration,
        metavar="TIME",
        help="let any job start there until so long before --at",
    )
    add("--reason", type=_reason, default="", metavar="TEXT", help="what users are told")
    add("--undo", action="store_true", help="let jobs onto them again")
    add_cluster(parser)


def main(arguments: Namespace) -> int:
    if arguments.all and arguments.targets:
        raise UserError("--all is every GPU, so it cannot go with a list of them. Drop one.")
    if not (arguments.all or arguments.targets):
        raise UserError("there is nothing to drain. Name some GPUs, as in 2-3, or give --all.")
    for line in _undo(arguments) if arguments.undo else _drain(arguments):
        print(plain(line))
    return 0


def _drain(arguments: Namespace) -> Iterator[str]:
    if arguments.lead_time and not arguments.at:
        raise UserError("--lead-time is for a drain that begins later. Add --at.")
    targets = _targets_of(arguments)
    start = time.time() if arguments.now else arguments.at
    result = backend_of(arguments).drain(
        {
            **targets,
            "start": start,
            "duration": arguments.duration,
            "lead_time": arguments.lead_time,
            "reason": arguments.reason,
        }
    )
    if start is None:
        yield from _describe_gpus(result, targets, is_undone=False)
    yield from describe_new_drain(result)


def _undo(arguments: Namespace) -> Iterator[str]:
    if arguments.at or arguments.now or arguments.duration or arguments.reason:
        raise UserError("--undo takes effect at once, and has no --at, --now, --for or --reason.")
    if arguments.lead_time:
        raise UserError("--undo takes effect at once, and has no --lead-time.")
    backend = backend_of(arguments)
    # In `--undo drain 3`, the 3 must not be taken for a GPU.
    names = re.findall("drain [0-9][0-9a-f-]*", " ".join(arguments.targets))
    if " ".join(names) != " ".join(arguments.targets):
        names = [target for target in arguments.targets if " " in target]
        if names and names != arguments.targets:
            raise UserError("--undo takes either names or GPUs. Give it each in a command apart.")
    for name in names:
        yield from describe_undone_drains(backend.undo_drain_named(name))
    if not names:
        targets = _targets_of(arguments)
        result = backend.undo_drains(targets)
        yield from describe_undone_drains(result)
        yield from _describe_gpus(result, targets, is_undone=True)
        if "gpus" not in result:
            yield from _describe_nodes(result, targets["nodes"])


def _targets_of(arguments: Namespace) -> DrainTargets:
    cards: set[int] = set()
    nodes: list[str] = []
    for target in arguments.targets:
        # A node may be named after its address, as in 10-0-0-1.
        if re.fullmatch("[0-9,-]*", target) and not re.search("[0-9]-[0-9]+-[0-9]+-", target):
            cards.update(_gpu_numbers(target))
        else:
            nodes += (name.removeprefix("node/") for name in target.split(",") if name)
    return {"cards": sorted(cards), "nodes": list(dict.fromkeys(nodes))}


def _gpu_numbers(text: str) -> Iterator[int]:
    for span in text.split(","):
        try:
            ends = [_gpu_number(end) for end in span.split("-", 1)]
        except ArgumentTypeError as error:
            raise UserError(f"GPU: {error}. See 'giveway drain --help'.") from None
        yield from range(min(ends), max(ends) + 1)


def _describe_gpus(result: DrainResult, targets: DrainTargets, *, is_undone: bool) -> Iterator[str]:
    maintenance = [each for each in result["calendar"] if each["kind"] == "maintenance"]
    for gpu in result.get("gpus", ()):
        if targets["cards"] and gpu["index"] not in targets["cards"]:
            continue
        name = f"{gpu_noun(virtual=gpu['virtual'])} {gpu['index']}"
        line = f"{name} is {gpu['state']}"
        if not is_undone and gpu["jobs"]:
            line += f"; {_describe_remaining(gpu['jobs'])}"
        rest = next((each for each in maintenance if gpu["index"] in cards_of(each)), None)
        if is_undone and rest:
            dates = describe_dates(rest["starts_at"], rest["ends_at"])
            line = f"{name} is still part of maintenance '{rest['name']}', {dates}"
        yield line


def _describe_nodes(result: DrainResult, nodes: list[str]) -> Iterator[str]:
    """Say what still holds a cluster's nodes after an undo. No names stand for all of them."""
    if not result["drains"]:
        yield "There was no drain in force to undo."
    for each in result["calendar"]:
        held = [node for node in nodes if node in each["devices"]]
        if each["in_policy"] and not each["team"] and (held or not nodes):
            yield (
                f"Maintenance '{each['name']}' still takes {', '.join(held) or 'its nodes'} "
                f"{describe_dates(each['starts_at'], each['ends_at'])}. It is the policy's, so "
                "remove it there."
            )


def _describe_remaining(job_ids: list[str]) -> str:
    if len(job_ids) == 1:
        return f"job {job_ids[0]} runs on until it ends"
    return f"jobs {', '.join(job_ids)} run on until they end"


def _reason(text: str) -> str:
    if not (text.isprintable() and len(text) <= _LONGEST_REASON):
        raise ArgumentTypeError(f"write it on one line, in up to {_LONGEST_REASON} characters")
    return text.strip()
