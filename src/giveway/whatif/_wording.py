"""This module puts a report into sentences and table rows, for the terminal and the web page.

It works from the report's plain data, so a report that was saved as JSON can be shown again.
"""

from collections.abc import Iterator
from datetime import UTC, datetime
from typing import NamedTuple

from giveway._engine import BaselineName
from giveway._model.doubts import Figure, doubts_in, is_doubted
from giveway._policy.schema import Preemption
from giveway._protocol.units import count_of, show_duration, show_money, show_price
from giveway.whatif._calendar_wording import calendar_rows, describe_calendar
from giveway.whatif._changes import NOTICEABLE_SECONDS
from giveway.whatif._idle_wording import (
    describe_idle,
    idle_assumptions,
    idle_rows,
    reclaims_on_smaller_fleet,
)
from giveway.whatif._losers import Report, added_delay, is_worse_off, list_losers
from giveway.whatif._schedulers import ACTUAL, DESCRIPTIONS, ONLY_POLICY, is_built_in, policy_name
from giveway.whatif._sizing import SearchEnd
from giveway.whatif._slurm_wording import describe_slurm, slurm_assumptions

DELAY_DEFINITION = (
    "A job's delay is all the time that it lost: waiting, restarting and redoing work."
)
SIZING_HINT = (
    "To learn how many GPUs you could do without, add --sizing. That takes several more replays, "
    "each slower than the first."
)
UNFINISHED_FOOTNOTE = (
    "* Not every job finished under this scheduler. Its delays are of those that did, so they "
    "cannot be compared with the others'."
)

_MAX_UNIX_TIME = 1e11


class TableRow(NamedTuple):
    """This is one row in the table of schedulers, with a cell for each. None means unknown."""

    title: str
    cells: list[str | None]
    seconds: list[float | None] | None = None
    """The exact values, if the row shows delays."""


def date_of(unix_time: float) -> datetime:
    """Return a time in UTC. A history may reach past the last year that Python can show."""
    return datetime.fromtimestamp(min(unix_time, _MAX_UNIX_TIME), UTC)


def describe_scheduler(name: str, report: Report) -> str:
    if name == ONLY_POLICY:
        return "Giveway, with the policy"
    return DESCRIPTIONS[name] if is_built_in(name, report) else "Giveway, with that policy"


def is_cut(report: Report) -> bool:
    """Return whether --until stopped the replays."""
    return report["history"].get("until_s") is not None


def describe_history(report: Report) -> str:
    history = report["history"]
    fleet = report["fleet"]
    since, until = history["period_s"]
    period = show_duration(until - since)
    if history["origin"] is not None:
        period += f" from {date_of(history['origin'] + since):%Y-%m-%d}"
    extent = "replayed only for" if is_cut(report) else "measured over"
    decimals = 0 if history["gpu_hours"] > 99 else 2
    return (
        f"{count_of(history['jobs'], 'job')} of {count_of(history['teams'], 'team')}, "
        f"{history['gpu_hours']:,.{decimals}f} GPU-hours, on "
        f"{count_of(fleet['gpus'], 'GPU')} in {count_of(fleet['nodes'], 'node')}, "
        f"{extent} {period}."
    )


def describe_skipped(report: Report) -> list[str]:
    return [
        f"{group['count']:,} because {group['reason']} (the first is {group['first']})"
        for group in report["history"]["left_out"]
    ]


def describe_today(report: Report) -> str:
    today = report["today"]
    if today == ACTUAL:
        return '"Today" is what really happened.'
    return f'"Today" is a replay of {today}: {describe_scheduler(today, report)}.'


def summary(report: Report) -> list[str]:
    """Return the report's doubts and then its main findings, one paragraph each."""
    doubts = [doubt.text for doubt in doubts_in(report)]
    savings = [describe_savings(name, report) for name in report["smallest_fleet"]]
    findings = describe_gains(report) + describe_calendar(report) + describe_idle(report)
    return doubts + findings + savings


# Who gains and who loses


def describe_gains(report: Report) -> list[str]:
    """Describe how each policy changes the delays, unless that is in doubt."""
    doubts = doubts_in(report)
    trusted = {
        name: changes
        for name, changes in report["changes"].items()
        if not is_doubted(doubts, Figure.GAIN, name)
    }
    paragraphs = [_describe_changes(name, changes) for name, changes in trusted.items()]
    if any(added_delay(changes["all"]) < 0 for changes in trusted.values()):
        paragraphs += _credit_to_pooling(report)
    return paragraphs + describe_slurm(report)


def _credit_to_pooling(report: Report) -> Iterator[str]:
    results = {result["scheduler"]: result for result in report["results"]}
    pooled = results[BaselineName.POOLED]
    if has_unfinished_jobs(pooled):
        return
    mean = pooled["delay_s"]["mean"]
    if mean < results[report["today"]]["delay_s"]["mean"] - NOTICEABLE_SECONDS:
        yield (
            "Some of the gain needs no priorities: one plain queue for all GPUs would have a mean "
            f"delay of {show_duration(mean)}."
        )


def _describe_changes(name: str, changes: Report) -> str:
    overall = changes["all"]
    before = show_duration(overall["mean_before_s"])
    after = show_duration(overall["mean_after_s"])
    sentences = [
        f"Under {policy_name(name)} the mean delay would be {after}, against {before} today.",
        f"{count_of(overall['sooner'], 'job')} would finish sooner and {overall['later']:,} later, "
        "by more than a minute.",
    ]
    if losers := list_losers(changes):
        sentences.append(f"Worse off on average: {losers}.")
    else:
        sentences.append("No tier, size of job or team is worse off on average.")
    return " ".join(sentences)


def note_on_change(change: Report, report: Report) -> str:
    """Return what a table of changes says beside a group's means."""
    if change["stranded"]:
        return f"{change['stranded']:,} {'unfinished' if is_cut(report) else 'never run'}"
    return "worse off" if is_worse_off(change) else ""


# The smallest fleet


def describe_savings(name: str, report: Report) -> str:
    smallest = report["smallest_fleet"][name]
    fleet = report["fleet"]
    policy = policy_name(name)
    search = _describe_search(smallest)
    if is_doubted(doubts_in(report), Figure.SPARE_GPUS, name):
        return f"How many GPUs {policy} could do without is in doubt. {search}"
    if not smallest["result"]:
        return (
            f"{policy} does not match today's delays even with all the GPUs, so it frees none. "
            "No smaller fleet was tried."
        )
    if not smallest["spare_gpus"]:
        return f"{policy} matches today's delays, but no GPU was found to be spare. {search}"

    spare = f"{smallest['spare_gpus']:,}"
    by_model = smallest["spare_by_model"]
    if len(by_model) > 1:
        listed = ", ".join(f"{count:,} {model}" for model, count in by_model.items())
        spare += f" ({listed})"
    sentences = [
        f"{policy} would match today's delays with {smallest['result']['gpus']:,} of the "
        f"{fleet['gpus']:,} GPUs."
    ]
    if smallest["yearly_saving"] is None:
        sentences.append(f"What doing without the other {spare} would save is in doubt.")
    else:
        saving = show_money(smallest["yearly_saving"], report["currency"])
        price = "an assumed price" if fleet["price_assumed"] else "the stated price"
        sentences.append(f"Doing without the other {spare} would save {saving} a year, at {price}.")
    sentences += reclaims_on_smaller_fleet(smallest["result"])
    sentences += [search, describe_pooled_savings(smallest)]
    if losers := list_losers(smallest["changes"]):
        sentences.append(f"On that fleet, these are worse off on average: {losers}.")
    else:
        sentences.append("On that fleet, no tier, size of job or team is worse off on average.")
    return " ".join(sentences)


def _describe_search(smallest: Report) -> str:
    """Say which smaller fleets were tried, and why the search ended."""
    whole_fleet, *smaller = smallest["tried"]
    if smallest["ended_by"] == SearchEnd.MEAN_DEMAND:
        cause = (
            "one node fewer would be below the mean demand of "
            f"{count_of(smallest['mean_demand'], 'GPU')}"
        )
        if smallest["result"].get("idle", {}).get("reclaims"):
            cause += ", which leaves out the idle time that is taken back"
    elif smallest["ended_by"] == SearchEnd.LARGEST_JOBS:
        cause = "with one node fewer, some job would not fit"
        if smallest["result"] and smallest["result"].get("calendar", {}).get("reservations"):
            cause += ", or a reservation would lose a node"
    elif whole_fleet["matches"]:
        largest = max(trial["gpus"] for trial in smaller if not trial["matches"])
        cause = f"a fleet of {largest:,} does not match today"
    else:
        cause = "the whole fleet does not match today"
    if not smaller:
        return f"No smaller fleet was tried, since {cause}."
    sizes = ", ".join(f"{trial['gpus']:,}" for trial in smaller)
    return f"The search tried {sizes} GPUs, and stopped because {cause}."


def describe_pooled_savings(smallest: Report) -> str:
    spare = smallest["spare_when_pooled"]
    if not spare:
        return "One plain queue could spare none."
    if spare < smallest["spare_gpus"]:
        return f"One plain queue could spare {spare:,} of them."
    return f"You do not need Giveway for that saving: one plain queue could spare {spare:,}."


# Assumptions


def assumptions(report: Report, preemption: Preemption) -> list[str]:
    """Return what the replays, the prices and the comparison take for granted."""
    paragraphs = [
        "Each job arrives when it did and runs as long as it did, wherever it is placed. No node "
        "fails, and nobody submits more because waits are shorter.",
        f"A preempted job takes {show_duration(preemption.save_time)} to save and "
        f"{show_duration(preemption.restart_time)} to restart, and redoes what it had not saved. "
        "Change that with save_time and restart_time in the policy.",
        _assumption_about_price(report),
        *slurm_assumptions(report),
        *idle_assumptions(report),
    ]
    if any("calendar" in result for result in report["results"]):
        paragraphs.append(
            "Every scheduler stops a job at its time limit, which then counts as finished, and "
            "misses its deadline. Only a policy acts on deadlines. Of the baselines, only priority "
            "keeps the reservations. A smaller fleet must still have their nodes and GPUs."
        )
    if report["today"] == ACTUAL:
        paragraphs.append(
            "Real waits also had causes that no replay includes, such as outages and limits. The "
            "baselines show the gain from leaving those out. To compare with one, give "
            "--today pooled."
        )
    elif report["today"]:
        paragraphs.append(f"{describe_today(report)} Choose another with --today.")
    if report["smallest_fleet"]:
        paragraphs.append(
            "A fleet matches today if every job still runs, and neither the mean delay nor its "
            "99th percentile is longer. No fleet below the mean demand is tried. Guarantees shrink "
            "with the fleet. The saving assumes that the whole year is like this period, and "
            "leaves no reserve."
        )
    return paragraphs


def _assumption_about_price(report: Report) -> str:
    price = show_price(report["fleet"]["price"], report["currency"])
    if report["fleet"]["price_assumed"]:
        return f"A GPU-hour costs {price}. Some or all prices are assumed. Give yours with --price."
    return f"A GPU-hour costs {price} on average, as stated."


# The table of schedulers


def column_title(result: Report) -> str:
    """Return a scheduler's name, with an asterisk if UNFINISHED_FOOTNOTE applies."""
    return f"{result['scheduler']}{'*' if has_unfinished_jobs(result) else ''}"


def has_unfinished_jobs(result: Report) -> bool:
    """A job that a reclaim ended has a delay, so it is not meant."""
    return bool(result["finished"] + result.get("idle", {}).get("jobs_ended", 0) < result["jobs"])


def table_rows(report: Report) -> Iterator[TableRow]:
    results = report["results"]
    currency = report["currency"]
    yield _figure_row("Jobs finished", results, "finished", "{:,}")
    yield from _delay_rows(results)
    yield _figure_row("GPUs allocated", results, "allocated_pct", "{:.1f}%")
    if is_cut(report):
        yield _figure_row("Allocated at the end", results, "allocated_at_end_pct", "{:.2f}%")
    yield _figure_row("Idle while jobs waited", results, "idle_while_waiting_pct", "{:.1f}%")
    yield _figure_row("Free on nodes in use", results, "fragmented_pct", "{:.1f}%")
    yield _figure_row("Preemptions", results, "preemptions", "{:,}")
    yield _figure_row("Work redone", results, "redone_work_pct", "{:.2f}%")
    yield from (TableRow(title, cells) for title, cells in calendar_rows(report))
    yield from (TableRow(title, cells) for title, cells in idle_rows(report))
    yield _cost_row("Cost of the fleet", results, "fleet", currency)
    yield _cost_row("Cost of that idle time", results, "idle_while_waiting", currency)
    yield _cost_row("Cost of work redone", results, "redone", currency)


def _delay_rows(results: list[Report]) -> Iterator[TableRow]:
    overall = [result["delay_s"] for result in results]
    yield _delay_row("Mean delay", overall, "mean")
    yield _delay_row("99th percentile", overall, "p99")
    yield _delay_row("Longest", overall, "max")
    tiers = _stats_by_group(results, "delay_s_by_tier")
    if len(tiers) > 1:
        for tier, stats in tiers.items():
            yield _delay_row(f"{tier}: mean", stats, "mean")
            yield _delay_row(f"{tier}: longest", stats, "max")
    for size, stats in _stats_by_group(results, "delay_s_by_size").items():
        yield _delay_row(f"{size}: mean", stats, "mean")


def _stats_by_group(results: list[Report], key: str) -> dict[str, list[Report | None]]:
    """Return each group's delays under each scheduler, with None where no job of it finished."""
    groups = dict.fromkeys(group for result in results for group in result[key])
    return {group: [result[key].get(group) for result in results] for group in groups}


def _delay_row(title: str, stats_by_scheduler: list[Report | None], key: str) -> TableRow:
    seconds = [stats[key] if stats else None for stats in stats_by_scheduler]
    cells = [None if delay is None else show_duration(delay) for delay in seconds]
    return TableRow(title, cells, seconds)


def _figure_row(title: str, results: list[Report], key: str, template: str) -> TableRow:
    values = [result[key] for result in results]
    return TableRow(title, [None if value is None else template.format(value) for value in values])


def _cost_row(title: str, results: list[Report], key: str, currency: str) -> TableRow:
    costs = [result["cost"][key] for result in results]
    return TableRow(title, [None if cost is None else show_money(cost, currency) for cost in costs])
