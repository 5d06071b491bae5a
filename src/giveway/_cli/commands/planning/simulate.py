"""`giveway simulate` replays past jobs under policies and under simpler schedulers."""

import math
import sys
from argparse import ArgumentParser, ArgumentTypeError, BooleanOptionalAction, Namespace
from collections.abc import Callable, Sequence
from functools import partial
from pathlib import Path

from rich.console import Console
from rich.progress import Progress

from giveway._cli.options.history import add_history, history_of, nodes_of
from giveway._cli.options.prices import add_price
from giveway._cli.options.values import add_json, seconds, warn_if_no_unit, whole_number
from giveway._cli.printing.comparison import print_comparison, print_conclusion
from giveway._cli.printing.output import new_file, plain, print_json, protect_inputs, remark, warn
from giveway._drivers.replay.defaults import JobOverrides
from giveway._engine import BaselineName
from giveway._protocol.errors import UserError, suggest
from giveway.whatif._comparison import MAX_JOBS_SIZED_BY_DEFAULT, Comparison, ComparisonOptions
from giveway.whatif._inputs import fleet_for, read_policies

EXAMPLES = [
    "giveway simulate jobs.csv --nodes nodes.csv --policy policy.yaml",
    "giveway simulate jobs.csv --nodes 16x8 --tiers critical=10,experiment=40 --html what-if.html",
]


def add_arguments(parser: ArgumentParser) -> None:
    add = parser.add_argument
    add(
        "jobs",
        nargs="?",
        metavar="JOBS",
        help="CSV, sacct's output, saved pods, or a ledger's file or URL; - for standard input",
    )
    add_history(parser)
    add(
        "--policy",
        action="append",
        metavar="FILE",
        help="a policy to try, or 'default' for the built-in one; may be repeated",
    )
    add(
        "--tier-of",
        type=_tiers_by_name,
        action="extend",
        metavar="NAME=TIER,...",
        help="the tier of a QOS, partition, priority class or team",
    )
    add(
        "--tiers",
        type=_percentages,
        action="extend",
        metavar="MIX",
        help="assign tiers at random, in per cent, as in critical=10,experiment=40",
    )
    add(
        "--checkpoints",
        type=_checkpoint_mix,
        action="extend",
        metavar="MIX",
        help="assign checkpoint modes at random, in per cent, as in on-notice=50,30m=30",
    )
    add(
        "--seed",
        type=whole_number(0, 10**9),
        default=0,
        metavar="N",
        help="the seed for --tiers and --checkpoints",
    )
    add_price(parser)
    add(
        "--today",
        metavar="NAME",
        help="the scheduler to compare with (default: what really happened)",
    )
    add(
        "--sizing",
        action=BooleanOptionalAction,
        help=f"search for the smallest fleet (by default, only for {MAX_JOBS_SIZED_BY_DEFAULT:,} "
        "jobs or fewer)",
    )
    add(
        "--compare-slurm",
        action=BooleanOptionalAction,
        help="also replay Slurm, set up from the policy (by default, only for sacct's output)",
    )
    add(
        "--baseline",
        type=_baseline,
        metavar="NAME",
        help=f"replay only this baseline: {', '.join(BaselineName)}",
    )
    add("--runs", type=Path, metavar="FILE", help="replay one scheduler, and log its runs here")
    add("--until", type=seconds, metavar="SECONDS", help="stop when the history reaches this time")
    add("--html", type=Path, metavar="FILE", help="also write the results as one web page")
    add_json(parser)


def main(arguments: Namespace) -> int:
    policy_files = arguments.policy or []
    _check_output_files(arguments, [arguments.jobs, nodes_of(arguments), *policy_files])
    policies = read_policies(policy_files)
    is_single = bool(arguments.baseline or arguments.runs)
    is_cut = arguments.until is not None
    can_size = not (is_single or is_cut)
    if is_single and len(policies) > 1:
        raise UserError("--runs and --baseline replay one scheduler. Give one --policy at most.")
    if arguments.sizing and not can_size:
        raise UserError("--sizing cannot go with --runs, --baseline or --until. Drop one.")
    if arguments.compare_slurm and is_single:
        raise UserError("--runs and --baseline replay one scheduler. Give --baseline slurm.")
    if arguments.today and is_single:
        warn("--today is ignored, since --runs and --baseline replay one scheduler.")

    history = history_of(arguments.jobs, arguments)
    fleet = fleet_for(history, nodes_of(arguments))
    console = Console(stderr=True)
    progress = Progress(console=console, transient=True, disable=not console.is_terminal)
    options = _comparison_options(arguments)
    comparison = Comparison(history, fleet, policies, options, partial(_add_bar, progress))
    schedulers = comparison.names
    if is_single:
        schedulers = [arguments.baseline or schedulers[0]]

    with new_file(arguments.runs) as run_log, new_file(arguments.html) as page:
        with progress:
            for scheduler in schedulers:
                comparison.run(scheduler, run_log)
        if not arguments.json:
            # Sizing can take long, so there is something to read meanwhile.
            print_comparison(comparison.report())
            sys.stdout.flush()
        if can_size:
            for bar in progress.task_ids:
                progress.remove_task(bar)
            with progress:
                comparison.find_smallest_fleets(arguments.sizing)
        report = comparison.report()
        if page:
            from giveway.whatif._page import render_page

            page.write(render_page(report))

    if arguments.json:
        print_json(report)
    else:
        print_conclusion(report)
    if arguments.html:
        remark(f"wrote {arguments.html}")
    return 0


def _check_output_files(arguments: Namespace, inputs: Sequence[str | None]) -> None:
    protect_inputs(arguments.runs, inputs)
    protect_inputs(arguments.html, inputs)
    if arguments.runs and arguments.html and arguments.runs.resolve() == arguments.html.resolve():
        raise UserError("--runs and --html name one file. Name two.")


def _comparison_options(arguments: Namespace) -> ComparisonOptions:
    overrides = JobOverrides(
        tier_of=dict(arguments.tier_of or ()),
        tiers=dict(arguments.tiers or ()),
        checkpoints=dict(arguments.checkpoints or ()),
        seed=arguments.seed,
    )
    return ComparisonOptions(
        overrides,
        prices=dict(arguments.price or ()),
        today=arguments.today,
        until=math.inf if arguments.until is None else arguments.until,
        compare_slurm=arguments.compare_slurm,
    )


def _add_bar(progress: Progress, title: str, jobs: int) -> Callable[[], None]:
    """Add a progress bar for one replay, and return the function that advances it by a job."""
    if progress.disable:
        return lambda: None
    bar = progress.add_task(plain(title).replace("[", "("), total=jobs)  # Rich reads [ as markup.
    return partial(progress.advance, bar)


def _baseline(text: str) -> str:
    if text not in list(BaselineName):
        raise ArgumentTypeError(f"there is no '{text}'. {suggest(text, BaselineName)}")
    return text


def _tiers_by_name(text: str) -> list[tuple[str, str]]:
    pairs = []
    for item in text.split(","):
        name, _, tier = item.rpartition("=")
        if not name.strip() or not tier.strip():
            raise ArgumentTypeError(f"'{text}' is not like high=critical,debug=experiment")
        pairs.append((name.strip(), tier.strip()))
    return pairs


def _checkpoint_mix(text: str) -> list[tuple[str, float]]:
    mix = _percentages(text)
    for mode, _ in mix:
        warn_if_no_unit(mode)
    return mix


def _percentages(text: str) -> list[tuple[str, float]]:
    """Parse `NAME=60,OTHER=40`. A name alone stands for all of the jobs."""
    pairs = []
    for item in text.split(","):
        name, _, share = item.partition("=")
        try:
            pairs.append((name.strip(), float(share.strip(" %") or 100)))
        except ValueError:
            raise ArgumentTypeError(f"'{text}' is not like NAME=60,OTHER=40, in per cent") from None
    return pairs
