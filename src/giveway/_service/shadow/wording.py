"""This module puts a shadow report into sentences and tables, for the terminal and the page."""

from collections.abc import Callable, Iterator
from datetime import UTC, datetime
from functools import partial
from typing import NamedTuple

from giveway._protocol.units import count_of, show_duration, show_money
from giveway._service.reports import Report
from giveway._service.shadow.recorder import SHORTEST_DIFFERENCE

_GAPS_NAMED = 5
_WELL_MEASURED = 0.95

_LIMITS_OF_ORDER = (
    "Decisions do not feed back. Each verdict is about the cluster as it really was. A job that "
    "had started sooner would have ended sooner, and one that had given way would have queued "
    "again. 'giveway simulate' replays a history with those effects.",
    "Checkpoints are unknown. A job is taken to lose all the work of its run, unless its "
    "annotation giveway.dev/checkpoint says how it saves, which is taken on trust. The time to "
    "save and to load is left out.",
    "It is not known for how long a job would have been kept waiting, since the real scheduler "
    "started it. Jobs that were running before shadow mode began are not judged on their start.",
    "Teams and tiers come from the policy and the pods' labels. People may choose other tiers once "
    "those matter. Pods that a queue such as Kueue has suspended or gated do not count as waiting.",
    "A start counts only while its GPUs were really free, or held by jobs whose grace would have "
    f"ended. Differences under {SHORTEST_DIFFERENCE:g} seconds are left out.",
)
_LIMIT_ON_SLURM = (
    "On Slurm, the order of the queue and preemption stay Slurm's, so only idle GPUs are judged. "
    "To see what a policy would do to waits, replay sacct's history with 'giveway simulate'."
)
_LIMITS_OF_ALL = (
    "An owner who had been warned might have snoozed an idle job, or started it again. Idle GPUs "
    "count from the end of the grace, for as long as they were measured to stay idle. They save "
    "money only if other work uses them, or if they are given up.",
    "Nothing is counted for time that was not watched, and nothing is scaled up to a month. After "
    "a restart, warnings and grace periods begin again.",
)


class Table(NamedTuple):
    """This is one of a report's tables. A header that ends in `>` is that of a figure."""

    name: str
    title: str
    note: str
    headers: list[str]
    rows: list[list[str]]
    left_out: int
    """How many more lines the report has."""


def show_date(moment: float) -> str:
    return f"{datetime.fromtimestamp(moment, UTC):%Y-%m-%d %H:%M}"


def show_hours(hours: float) -> str:
    return f"{hours:,.0f}" if hours >= 100 else f"{hours:,.2f}"


def show_time(seconds: float) -> str:
    return show_duration(round(seconds))


def period_of(report: Report) -> str:
    return f"from {show_date(report['since'])} to {show_date(report['until'])} UTC"


def title_of(report: Report) -> str:
    return " and ".join(cluster["title"] for cluster in report["clusters"])


def judges_order(report: Report) -> bool:
    return any(cluster["judges_order"] for cluster in report["clusters"])


def has_watched(report: Report) -> bool:
    return any(cluster["watched_seconds"] for cluster in report["clusters"])


def knows_idleness(report: Report) -> bool:
    return bool(report["idle"]) or any(each["measured_seconds"] for each in report["clusters"])


def summary_of(report: Report) -> list[str]:
    """Return a sentence for each of the gains and costs."""
    if not has_watched(report):
        return ["Shadow mode was not watching in this period, so nothing is known of it."]
    money = partial(show_money, currency=report["currency"])
    totals = report["totals"]
    sentences = list(_summary_of_order(totals, money)) if judges_order(report) else []
    if report["idle"]:
        idle = totals["idle"]
        sentences.append(
            f"{show_hours(idle['gpu_hours'])} idle GPU-hours, worth {money(idle['cost'])}, would "
            f"have been taken back from {_jobs(idle)}."
        )
    elif knows_idleness(report):
        sentences.append("No idle GPUs would have been taken back.")
    else:
        sentences.append("Idle GPUs are unknown, since nothing measured their use.")
    if report["woke"]:
        sentences.append(f"{_jobs(totals['woke'])} that would have been reclaimed got busy again.")
    return sentences


def _summary_of_order(totals: Report, money: Callable[[float], str]) -> Iterator[str]:
    sooner, gave_way, kept = totals["sooner"], totals["gave_way"], totals["kept_waiting"]
    by = f", by {show_time(sooner['seconds'])} in all" if sooner["jobs"] else ""
    yield f"{_jobs(sooner)} would have started sooner{by}."
    losing = ""
    if gave_way["jobs"]:
        hours = show_hours(gave_way["lost_gpu_hours"])
        losing = f", losing {hours} GPU-hours of work, worth {money(gave_way['lost_cost'])}"
    yield f"{_jobs(gave_way)} would have given way{losing}."
    yield f"{_jobs(kept)} that ran would have been kept waiting."


def _jobs(total: Report) -> str:
    return count_of(total["jobs"], "job") if total["jobs"] else "No job"


def coverage_of(report: Report) -> Iterator[str]:
    """Say for how long each cluster was watched, and when it was not."""
    for cluster in report["clusters"]:
        watched, gaps = cluster["watched_seconds"], cluster["gaps"]
        text = f"{cluster['title']} was watched for {show_time(watched)}"
        if gaps:
            longest = sorted(gaps, key=lambda gap: gap["since"] - gap["until"])[:_GAPS_NAMED]
            named = [
                f"{show_duration(gap['until'] - gap['since'])} from {show_date(gap['since'])}"
                for gap in gaps
                if gap in longest
            ]
            more = f", and {len(gaps) - len(named):,} shorter" if gaps[len(named) :] else ""
            missed = show_duration(cluster["unwatched_seconds"])
            yield f"{text}. It was not watched for {missed}: {', '.join(named)}{more}."
        else:
            yield f"{text}, which is all of the period."
        if cluster["measured_seconds"] < watched * _WELL_MEASURED:
            advice = "" if cluster["measured_seconds"] else " That needs --prometheus."
            yield (
                f"Its GPUs' use was measured in {cluster['measured_seconds'] / watched:.0%} of the "
                f"time watched, and no idleness is known of the rest.{advice}"
            )


def price_note(report: Report) -> str:
    money = partial(show_money, currency=report["currency"])
    stated = [f"{model} {money(price)}" for model, price in report["prices"].items()]
    notes = [f"Prices of a GPU-hour: {', '.join(stated)}."] if stated else []
    if report["assumed_price"]:
        models = ", ".join(model or "GPUs of unknown model" for model in report["assumed_for"])
        notes.append(
            f"The price of {money(report['assumed_price'])} a GPU-hour is assumed for {models}. "
            "Give --price, or set 'prices' in the policy."
        )
    return " ".join(notes)


def limits_of(report: Report) -> list[str]:
    """Return what shadowing cannot know."""
    limits = [*_LIMITS_OF_ORDER] if judges_order(report) else []
    if not all(cluster["judges_order"] for cluster in report["clusters"]):
        limits.append(_LIMIT_ON_SLURM)
    return [*limits, *_LIMITS_OF_ALL]


_Columns = dict[str, Callable[[Report], str]]


def tables_of(report: Report, most_rows: int) -> Iterator[Table]:
    """Yield the tables that have any rows. Each has its largest lines."""
    money = partial(show_money, currency=report["currency"])
    job: _Columns = {
        "Job": lambda line: line["job"],
        "Team": lambda line: line["team"],
        "Tier": lambda line: line["tier"],
        "GPUs>": lambda line: f"{line['gpus']:,g}",
    }
    why: _Columns = {"Why": lambda line: line["reason"]}

    def time(line: Report) -> str:
        return show_time(line["seconds"])

    def hours(line: Report) -> str:
        return show_hours(line["gpu_hours"])

    def table(name: str, title: str, note: str, columns: _Columns) -> Iterator[Table]:
        if lines := report[name]:
            rows = [[cell(line) for cell in columns.values()] for line in lines[:most_rows]]
            yield Table(name, title, note, list(columns), rows, len(lines) - len(rows))

    yield from table("teams", "By team", "", _team_columns(report, money))
    yield from table(
        "sooner",
        "Would have started sooner",
        "This is the time for which each really waited, and would have been running.",
        job | {"Sooner by>": time, "GPU-hours>": hours} | why,
    )
    loss: _Columns = {
        "Work lost>": lambda line: show_time(line["lost_seconds"]),
        "Worth>": lambda line: money(line["lost_cost"]),
        "Saves": lambda line: line["checkpoint"].replace("never", "not stated"),
    }
    yield from table(
        "gave_way",
        "Would have given way",
        "Each would have been off its GPUs for this time, and would have had to redo this work.",
        job | {"Stopped for>": time} | loss | why,
    )
    yield from table(
        "kept_waiting",
        "Would have been kept waiting",
        "These really started when Giveway would have held them back. Some or all of what they "
        "then ran would have been put off.",
        job | {"Ran for>": time, "GPU-hours>": hours} | why,
    )
    yield from table(
        "idle",
        "Idle GPUs that would have been taken back",
        "This is the time for which each stayed idle after it would have been stopped.",
        job | {"Idle for>": time, "GPU-hours>": hours, "Worth>": lambda line: money(line["cost"])},
    )
    yield from table(
        "woke",
        "Would have been reclaimed, and got busy again",
        "Their owners would have had to snooze them, or to start them again.",
        job | {"Busy at (UTC)": lambda line: show_date(line["at"])},
    )


def _team_columns(report: Report, money: Callable[[float], str]) -> _Columns:
    columns: _Columns = {"Team": lambda team: team["team"]}
    if judges_order(report):
        columns |= {
            "Jobs sooner>": lambda team: f"{team['sooner']['jobs']:,}",
            "Sooner by>": lambda team: show_time(team["sooner"]["seconds"]),
            "Jobs giving way>": lambda team: f"{team['gave_way']['jobs']:,}",
            "Work lost>": lambda team: money(team["gave_way"]["lost_cost"]),
            "Jobs kept waiting>": lambda team: f"{team['kept_waiting']['jobs']:,}",
        }
    if knows_idleness(report):
        columns["Idle taken back>"] = lambda team: money(team["idle"]["cost"])
    return columns
