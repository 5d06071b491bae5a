import contextlib
import math
import os
from argparse import ArgumentParser, ArgumentTypeError, Namespace
from collections.abc import Iterator
from functools import partial
from pathlib import Path
from typing import TextIO

import msgspec
from rich.console import Console
from rich.progress import Progress

from giveway.cli.arguments import add_json, duration
from giveway.cli.output import print_json, print_table, remark
from giveway.engine.baselines import Baseline, BaselineName
from giveway.engine.engine import Engine
from giveway.policy.load import load_policy
from giveway.policy.schema import Policy
from giveway.protocol.errors import UserError, suggest
from giveway.protocol.units import count_of
from giveway.replay.figures import Figures, Spread, figures_of
from giveway.replay.run_log import write_run_log
from giveway.replay.scenario import Scenario, load_scenario
from giveway.replay.simulation import Simulation

_POLICY = "giveway"


def add_arguments(parser: ArgumentParser) -> None:
    add = parser.add_argument
    add("jobs", type=Path, metavar="JOBS", help="a CSV file of jobs")
    add("--nodes", type=Path, required=True, help="a CSV file of nodes")
    add("--policy", type=Path, metavar="FILE", help="default: the default policy")
    add(
        "--baseline", type=_baseline, metavar="NAME", help="replay only fifo, partitioned or pooled"
    )
    add(
        "--runs", type=Path, metavar="FILE", help="replay one scheduler only, and log its runs here"
    )
    add("--until", type=duration, metavar="SECONDS", help="stop at this time on the trace's clock")
    add_json(parser)


def _baseline(text: str) -> BaselineName:
    try:
        return BaselineName(text)
    except ValueError:
        raise ArgumentTypeError(f"there is no '{text}'. {suggest(text, BaselineName)}") from None


def main(arguments: Namespace) -> int:
    policy = load_policy(arguments.policy) if arguments.policy else Policy()
    scenario = load_scenario(arguments.jobs, arguments.nodes, policy)
    names: list[str] = [arguments.baseline or _POLICY]
    if not arguments.baseline and not arguments.runs:
        names += reversed(BaselineName)
    until = math.inf if arguments.until is None else arguments.until
    results = []
    console = Console(stderr=True)
    bar = Progress(console=console, transient=True, disable=not console.is_terminal)
    with _run_log(arguments) as log, bar:
        for name in names:
            task = bar.add_task(name, total=len(scenario.jobs))
            scheduler = (
                Engine(scenario.policy)
                if name == _POLICY
                else Baseline(BaselineName(name), scenario.fleet.owners)
            )
            played = Simulation(scenario, scheduler).run(until, partial(bar.advance, task))
            results.append(figures_of(name, scenario, played))
            if log:
                write_run_log(log, played)
    notes = scenario.notes + ([] if arguments.until is not None else _unfinished(results))
    if arguments.json:
        print_json({"results": msgspec.to_builtins(results), "notes": notes})
    else:
        _print_results(scenario, results, cut=arguments.until is not None)
        for note in notes:
            remark(f"note: {note}")
    return 0


@contextlib.contextmanager
def _run_log(arguments: Namespace) -> Iterator[TextIO | None]:
    """Opened first, so that a bad path costs no replay. An older log stays until this is whole."""
    path: Path | None = arguments.runs
    if path is None:
        yield None
        return
    inputs = filter(None, (arguments.jobs, arguments.nodes, arguments.policy))
    if path.exists() and any(map(path.samefile, inputs)):
        raise UserError(f"--runs {path} would overwrite an input. Name another file.")
    in_place = path.is_symlink() or (path.exists() and not path.is_file())
    target = path if in_place else path.with_name(f"{path.name}.{os.getpid()}.partial")
    try:
        with target.open("w", newline="", encoding="utf-8") as file:
            yield file
        if not in_place:
            target.replace(path)
    except OSError as error:
        raise UserError(f"cannot write {path}: {error.strerror}. Name another file.") from None
    finally:
        if not in_place:
            with contextlib.suppress(OSError):
                target.unlink()


def _unfinished(results: list[Figures]) -> list[str]:
    return [
        f"under {result.scheduler}, {count_of(result.jobs - result.finished, 'job')} never ran, "
        f"being larger than {'a quota allows' if result.scheduler == _POLICY else 'the team owns'}"
        "; the delays leave them out."
        for result in results
        if result.finished < result.jobs
    ]


def _print_results(scenario: Scenario, results: list[Figures], cut: bool) -> None:
    nodes = scenario.fleet.nodes
    gpus = count_of(sum(len(node.cards) for node in nodes), "GPU")
    print(f"{count_of(len(scenario.jobs), 'job')} on {gpus} in {count_of(len(nodes), 'node')}.")
    print("Delay is all the time that a job lost: waiting, restarting and redoing work.\n")

    def seconds(spread: Spread | None, figure: str) -> str | None:
        return f"{getattr(spread, figure):,.0f} s" if spread else None

    rows: list[list[str | None]] = [
        ["Jobs finished", *(f"{r.finished:,}" for r in results)],
        ["Mean delay", *(seconds(r.delay_s, "mean") for r in results)],
        ["99th percentile", *(seconds(r.delay_s, "p99") for r in results)],
    ]
    for tier in scenario.policy.tiers:
        spreads = [result.delay_s_by_tier.get(tier.name) for result in results]
        if any(spreads):
            rows.append([f"{tier.name}: mean", *(seconds(spread, "mean") for spread in spreads)])
            rows.append([f"{tier.name}: longest", *(seconds(spread, "max") for spread in spreads)])
    rows.append(["Preemptions", *(f"{r.preemptions:,}" for r in results)])
    rows.append(["Work redone", *(f"{r.redone_work_pct:.2f}%" for r in results)])
    if cut:
        rows.append(["Allocated at the end", *(f"{r.allocated_at_end_pct:.2f}%" for r in results)])
    print_table(["", *(f"{result.scheduler}>" for result in results)], rows)
