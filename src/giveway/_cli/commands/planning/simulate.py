"""`giveway simulate` replays past jobs under policies and under simpler schedulers."""

import contextlib
import math
import os
import signal
import sys
import time
from argparse import ArgumentParser, ArgumentTypeError, BooleanOptionalAction, Namespace
from collections.abc import Callable, Iterator, Sequence
from itertools import combinations
from pathlib import Path
from typing import Any

import msgspec

from giveway._cli.options.history import add_history, history_of, nodes_of
from giveway._cli.options.prices import add_price
from giveway._cli.options.values import (
    add_json,
    positive_duration,
    seconds,
    warn_if_no_unit,
    whole_number,
)
from giveway._cli.printing.comparison import print_comparison, print_conclusion
from giveway._cli.printing.output import new_file, print_json, protect_inputs, remark, warn
from giveway._cli.printing.progress import progress_bar
from giveway._cli.printing.tuning import print_tuning
from giveway._drivers.replay.defaults import JobOverrides
from giveway._engine import BaselineName
from giveway._protocol.errors import UserError, suggest
from giveway._protocol.units import show_duration
from giveway.whatif._comparison import MAX_JOBS_SIZED_BY_DEFAULT, Comparison, ComparisonOptions
from giveway.whatif._inputs import fleet_for, read_policies, read_policy_text
from giveway.whatif._schedulers import DEFAULT_POLICY, ONLY_POLICY
from giveway.whatif._tuning.policy_file import PolicyFile
from giveway.whatif._tuning.tuner import Tuner
from giveway.whatif._tuning.wording import describe_verdict, file_comment

EXAMPLES = [
    "giveway simulate jobs.csv --nodes nodes.csv --policy policy.yaml",
    "giveway simulate jobs.csv --nodes 16x8 --tiers critical=10,experiment=40 --html what-if.html",
    "giveway simulate jobs.csv --nodes nodes.csv --policy policy.yaml --tune better.yaml",
]

_TUNE_FOR = 540
_INTERRUPTED = 130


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
        "jobs or fewer, and not with --tune)",
    )
    add(
        "--tune",
        type=Path,
        metavar="FILE",
        help="search for a better policy than --policy, and write it to this new file",
    )
    add(
        "--tune-for",
        type=positive_duration,
        metavar="TIME",
        help=f"the time for the whole command, with --tune (default: {_TUNE_FOR // 60}m)",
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
    began = time.monotonic()
    policy_files = list(dict.fromkeys(arguments.policy or [DEFAULT_POLICY]))
    _check_options(arguments, policy_files)
    _check_output_files(arguments, [arguments.jobs, nodes_of(arguments), *policy_files])
    start = None
    if arguments.tune:
        start = PolicyFile(read_policy_text(policy_files[0]), policy_files[0])
    policies = {ONLY_POLICY: start.policy} if start else read_policies(policy_files)

    history = history_of(arguments.jobs, arguments)
    fleet = fleet_for(history, nodes_of(arguments))
    comparison = Comparison(history, fleet, policies, _comparison_options(arguments))
    tuner = Tuner(comparison.scenario, history.source, start) if start else None
    schedulers = comparison.names
    if _is_single(arguments):
        schedulers = [arguments.baseline or schedulers[0]]

    with new_file(arguments.html) as page:
        with new_file(arguments.tune) as tuned_policy:
            with new_file(arguments.runs) as run_log, progress_bar() as show:
                for scheduler in schedulers:
                    comparison.run(scheduler, run_log, show)
            if not arguments.json:
                # The searches can take long, so there is something to read meanwhile.
                print_comparison(comparison.report())
                sys.stdout.flush()
            if arguments.sizing or not (_is_partial(arguments) or tuner):
                with progress_bar() as show:
                    comparison.find_smallest_fleets(arguments.sizing, show)
            report = comparison.report()
            if tuner and tuned_policy:
                tuned_policy.write(_tune(tuner, began, arguments.tune_for or _TUNE_FOR, report))
        if page:
            from giveway.whatif._page import render_page

            page.write(render_page(report))

    if arguments.json:
        print_json(report)
    else:
        print_conclusion(report)
        if tuner:
            print_tuning(report["tuning"])
        sys.stdout.flush()
    for written in filter(None, (arguments.tune, arguments.html)):
        remark(f"wrote {written}")
    return _INTERRUPTED if tuner and tuner.is_interrupted else 0


def _tune(tuner: Tuner, began: float, seconds: float, report: dict[str, Any]) -> str:
    """Run the search, add its results to the report, and return the policy's text."""
    left = max(0, began + seconds - time.monotonic())
    remark(
        f"tuning for up to {show_duration(left)} more. Ctrl-C ends the search with the best "
        "policy so far, and again skips the check of that."
    )
    with _on_interrupt(tuner.interrupt):
        with progress_bar(or_lines=True) as show:
            report["tuning"] = msgspec.to_builtins(tuner.run(began, seconds, show))
        report["summary"].append(describe_verdict(report["tuning"]))
        return tuner.policy_text(file_comment(report))


@contextlib.contextmanager
def _on_interrupt(react: Callable[[], None]) -> Iterator[None]:
    """Have Ctrl-C call a function. As an exception, it could strike anywhere, and lose the best."""
    previous = signal.getsignal(signal.SIGINT)
    if previous is not signal.SIG_IGN:  # A shell's background job is to ignore it.
        signal.signal(signal.SIGINT, lambda *_: react())
    try:
        yield
    finally:
        signal.signal(signal.SIGINT, previous)


def _is_single(arguments: Namespace) -> bool:
    """Say whether only one scheduler is to be replayed."""
    return bool(arguments.baseline or arguments.runs)


def _is_partial(arguments: Namespace) -> bool:
    return _is_single(arguments) or arguments.until is not None


def _check_options(arguments: Namespace, policy_files: Sequence[str]) -> None:
    is_single = _is_single(arguments)
    if is_single and len(policy_files) > 1:
        raise UserError("--runs and --baseline replay one scheduler. Give one --policy at most.")
    for search in ("sizing", "tune"):
        if getattr(arguments, search) and _is_partial(arguments):
            raise UserError(f"--{search} cannot go with --runs, --baseline or --until. Drop one.")
    if arguments.tune and len(policy_files) > 1:
        raise UserError("--tune starts from one policy. Give one --policy at most.")
    if arguments.tune_for and not arguments.tune:
        raise UserError("--tune-for is the time for --tune. Add --tune FILE.")
    if arguments.compare_slurm and is_single:
        raise UserError("--runs and --baseline replay one scheduler. Give --baseline slurm.")
    if arguments.today and is_single:
        warn("--today is ignored, since --runs and --baseline replay one scheduler.")


def _check_output_files(arguments: Namespace, inputs: Sequence[str | None]) -> None:
    outputs = {flag: path for flag in ("runs", "tune", "html") if (path := vars(arguments)[flag])}
    for path in outputs.values():
        protect_inputs(path, inputs)
    for one, other in combinations(outputs, 2):
        if outputs[one].resolve() == outputs[other].resolve():
            raise UserError(f"--{one} and --{other} name one file. Name two.")
    # "--tune policy.yaml" reads like an order to tune that file, which a server may be using.
    if arguments.tune and os.path.isfile(arguments.tune) and os.path.getsize(arguments.tune):
        raise UserError(
            f"{arguments.tune} exists, and --tune names the file to write. Name a new one, and "
            "give the policy to start from as --policy."
        )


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
