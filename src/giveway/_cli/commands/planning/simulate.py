import math
import sys
from argparse import ArgumentParser, ArgumentTypeError, BooleanOptionalAction, Namespace
from collections.abc import Callable
from functools import partial
from pathlib import Path

from rich.console import Console
from rich.progress import Progress

from giveway._cli.options.history import add_history, history_of, nodes_of
from giveway._cli.options.prices import add_price
from giveway._cli.options.values import add_json, duration, whole_number
from giveway._cli.printing.comparison import print_comparison, print_conclusion
from giveway._cli.printing.output import new_file, plain, print_json, protect_inputs, remark
from giveway._drivers.replay.defaults import JobOverrides
from giveway._engine import BaselineName
from giveway._protocol.errors import UserError, suggest
from giveway.whatif._comparison import MAX_JOBS_SIZED_BY_DEFAULT, Comparison, ComparisonOptions
from giveway.whatif._inputs import fleet_for, read_policies


def add_arguments(parser: ArgumentParser) -> None:
    add = parser.add_argument
    add(
        "jobs",
        nargs="?",
        metavar="JOBS",
        help="CSV, sacct's output, saved pods, or a ledger's file or URL; - for standard input",
    )
    add_history(parser)
    add("--policy", action="append", metavar="FILE", help="may be repeated; 'default' is built in")
    add(
        "--tier-of",
        type=_pairs,
        action="extend",
        metavar="NAME=TIER,...",
        help="the tier of a QOS, partition, priority class or team",
    )
    add(
        "--tiers",
        type=_mix,
        action="extend",
        metavar="MIX",
        help="draw tiers, as in critical=10,experiment=40",
    )
    add(
        "--checkpoints",
        type=_mix,
        action="extend",
        metavar="MIX",
        help="draw habits, as in on-notice=50,30m=30",
    )
    add("--seed", type=whole_number(0, 10**9), default=0, metavar="N", help="for another draw")
    add_price(parser)
    add("--today", metavar="NAME", help="what to compare with; default: what really happened")
    add(
        "--sizing",
        action=BooleanOptionalAction,
        help=f"search for the smallest fleet; default: up to {MAX_JOBS_SIZED_BY_DEFAULT:,} jobs",
    )
    add("--baseline", type=_baseline, metavar="NAME", help=f"only {', '.join(BaselineName)}")
    add(
        "--runs", type=Path, metavar="FILE", help="replay one scheduler only, and log its runs here"
    )
    add("--until", type=duration, metavar="SECONDS", help="stop at this time on the trace's clock")
    add("--html", type=Path, metavar="FILE", help="also write one self-contained page")
    add_json(parser)


def _baseline(text: str) -> str:
    if text not in list(BaselineName):
        raise ArgumentTypeError(f"there is no '{text}'. {suggest(text, BaselineName)}")
    return text


def _pairs(text: str) -> list[tuple[str, str]]:
    pairs = [tuple(map(str.strip, each.rpartition("="))) for each in text.split(",")]
    if not all(name and tier for name, _, tier in pairs):
        raise ArgumentTypeError(f"'{text}' is not like high=critical,debug=experiment")
    return [(name, tier) for name, _, tier in pairs]


def _mix(text: str) -> list[tuple[str, float]]:
    """A word alone stands for all of the jobs."""
    try:
        pairs = (each.partition("=") for each in text.split(","))
        return [(name.strip(), float(share.strip(" %") or 100)) for name, _, share in pairs]
    except ValueError:
        raise ArgumentTypeError(f"'{text}' is not like NAME=60,OTHER=40, in per cent") from None


def main(arguments: Namespace) -> int:
    files = arguments.policy or []
    inputs = [arguments.jobs, nodes_of(arguments), *files]
    protect_inputs(arguments.runs, inputs)
    protect_inputs(arguments.html, inputs)
    if arguments.runs and arguments.html and arguments.runs.resolve() == arguments.html.resolve():
        raise UserError("--runs and --html name one file. Name two.")
    policies, only_one = read_policies(files), arguments.baseline or arguments.runs
    if only_one and len(policies) > 1:
        raise UserError("--runs and --baseline replay one scheduler. Give one --policy at most.")
    if arguments.sizing and (only_one or arguments.until is not None):
        raise UserError("--sizing cannot go with --runs, --baseline or --until. Drop one.")
    question = ComparisonOptions(
        JobOverrides(
            dict(arguments.tier_of or ()),
            dict(arguments.tiers or ()),
            dict(arguments.checkpoints or ()),
            arguments.seed,
        ),
        dict(arguments.price or ()),
        arguments.today,
        math.inf if arguments.until is None else arguments.until,
    )
    console = Console(stderr=True)
    bar = Progress(console=console, transient=True, disable=not console.is_terminal)

    def watch(name: str, jobs: int) -> Callable[[], None]:
        return partial(bar.advance, bar.add_task(plain(name).replace("[", "("), total=jobs))

    history = history_of(arguments.jobs, arguments)
    fleet = fleet_for(history, nodes_of(arguments))
    comparison = Comparison(history, fleet, policies, question, watch)
    with new_file(arguments.runs) as log, new_file(arguments.html) as page:
        with bar:
            for name in (
                [arguments.baseline or comparison.names[0]] if only_one else comparison.names
            ):
                comparison.run(name, log)
        if not arguments.json:
            print_comparison(comparison.report(), is_cut=arguments.until is not None)
            sys.stdout.flush()
        if not (only_one or arguments.until is not None):
            for task in bar.task_ids:
                bar.remove_task(task)
            with bar:
                comparison.find_smallest_fleets(arguments.sizing)
        report = comparison.report()
        if page:
            from giveway.whatif._page import render_page

            page.write(render_page(report))
    (print_json if arguments.json else print_conclusion)(report)
    if arguments.html:
        remark(f"wrote {arguments.html}")
    return 0
