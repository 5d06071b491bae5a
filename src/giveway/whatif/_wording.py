"""A comparison in words and tables, the same for the terminal and the page."""

from collections.abc import Callable, Iterator
from datetime import UTC, datetime
from typing import Any, NamedTuple

from giveway._engine import BaselineName
from giveway._policy.schema import Preemption
from giveway._protocol.units import count_of, show_duration, show_money
from giveway._sources.records import NEVER_STARTED
from giveway.whatif._changes import NOTICED_S
from giveway.whatif._names import ACTUAL, MEANINGS, ONLY_POLICY

Report = dict[str, Any]

DELAY_DEFINITION = (
    "A job's delay is all the time that it lost: waiting, restarting and redoing work."
)
SIZING_HINT = (
    "To learn how many GPUs you could do without, add --sizing. That takes several more replays, "
    "each slower than the first."
)
_TEAMS_NAMED = 3
_UNEXPLAINED = _MANY_MISSING = 0.1
_NOTABLE_PART = 0.01
_SHORT_PERIOD = 7 * 86400


class TableRow(NamedTuple):
    """A row of the table of schedulers. `seconds` are the exact values, of delays."""

    title: str
    cells: list[str | None]
    seconds: list[float | None] | None = None


def policy_name(name: str) -> str:
    return "Giveway" if name == ONLY_POLICY else name


def meaning_of(name: str) -> str:
    return MEANINGS.get(name) or f"Giveway, with {'the' if name == ONLY_POLICY else 'that'} policy"


def describe_history(report: Report) -> str:
    history, fleet = report["history"], report["fleet"]
    since, until = history["period_s"]
    began = ""
    if history["origin"] is not None:
        began = (
            f" from {datetime.fromtimestamp(min(history['origin'] + since, 1e11), UTC):%Y-%m-%d}"
        )
    return (
        f"{count_of(history['jobs'], 'job')} of {count_of(history['teams'], 'team')}, "
        f"{history['gpu_hours']:,.{0 if history['gpu_hours'] > 99 else 2}f} GPU-hours, over "
        f"{show_duration(until - since)}{began}, on {count_of(fleet['gpus'], 'GPU')} in "
        f"{count_of(fleet['nodes'], 'node')}."
    )


def describe_today(report: Report) -> str:
    if report["today"] == ACTUAL:
        return '"Today" is what really happened.'
    return f'"Today" is a replay of {report["today"]}: {meaning_of(report["today"])}.'


def is_worse_off(change: Report) -> bool:
    return bool(change["stranded"] or (change["later"] and _loss(change) > 0))


def _loss(change: Report) -> float:
    return float(change["mean_after_s"] - change["mean_before_s"])


def worst_first(groups: Report) -> list[tuple[str, Report]]:
    return sorted(groups.items(), key=lambda each: (not is_worse_off(each[1]), -_loss(each[1])))


def describe_losers(changes: Report) -> str:
    named = [f"the {name} tier" for name, each in changes["by_tier"].items() if is_worse_off(each)]
    named += [f"jobs of {name}" for name, each in changes["by_size"].items() if is_worse_off(each)]
    teams = [name for name, each in worst_first(changes["by_team"]) if is_worse_off(each)]
    named += [f"team {name}" for name in teams[:_TEAMS_NAMED]]
    named += [count_of(len(teams) - _TEAMS_NAMED, "more team")] * (len(teams) > _TEAMS_NAMED)
    if not named:
        return "No tier, size of job or team is worse off on average."
    return f"Worse off on average: {', '.join(named)}."


def describe_changes(name: str, changes: Report) -> str:
    whole = changes["all"]
    after, before = (show_duration(whole[key]) for key in ("mean_after_s", "mean_before_s"))
    stranded = (
        f" {count_of(whole['stranded'], 'job')} would not finish, and that mean omits them."
        * bool(whole["stranded"])
    )
    return (
        f"Under {policy_name(name)} the mean delay would be {after}, against {before} today. "
        f"{count_of(whole['sooner'], 'job')} would finish sooner and {whole['later']:,} later, by "
        f"more than a minute.{stranded} {describe_losers(changes)}"
    )


def describe_savings(name: str, report: Report) -> str:
    smallest, fleet, name = report["smallest_fleet"][name], report["fleet"], policy_name(name)
    if not smallest["result"]:
        return f"{name} does not match today's delays even with all the GPUs, so it frees none."
    if smallest["mean_demand"] > fleet["gpus"]:
        return f"The jobs ask for {smallest['mean_demand']:,.0f} GPUs on average, so none is spare."
    if not smallest["spare_gpus"]:
        return f"{name} needs all {count_of(fleet['gpus'], 'GPU')} to match today's delays."
    by_model = smallest["spare_by_model"]
    models = ", ".join(f"{n:,} {model}" for model, n in by_model.items() if len(by_model) > 1)
    price = "an assumed price" if fleet["price_assumed"] else "the stated price"
    saving, losers = smallest["yearly_saving"], describe_losers(smallest["changes"])
    return (
        f"{name} would match today's delays with {smallest['result']['gpus']:,} of the "
        f"{fleet['gpus']:,} GPUs. Doing without the other {smallest['spare_gpus']:,}"
        f"{f' ({models})' * bool(models)} would save {show_money(saving, report['currency'])} a "
        f"year, at {price}. {_without_a_policy(smallest)} On that fleet, "
        f"{losers[0].lower()}{losers[1:]}"
    )


def _without_a_policy(smallest: Report) -> str:
    if not (spare := smallest["spare_when_pooled"]):
        return "One plain queue could spare none."
    if spare < smallest["spare_gpus"]:
        return f"One plain queue could spare {spare:,} of them."
    return f"That saving needs no Giveway: one plain queue could spare {spare:,}."


def cautions(report: Report) -> list[str]:
    """What a plain scheduler gains as well, or a history fails to explain, is not the policy's."""
    means = {r["scheduler"]: r["delay_s"]["mean"] for r in report["results"] if r["delay_s"]}
    today, pooled, said = means.get(report["today"]), means.get(BaselineName.POOLED), []
    if today is not None and pooled is not None and pooled < today - NOTICED_S:
        said.append(
            f"Some of the gain needs no priorities: one plain queue for all GPUs would have a mean "
            f"delay of {show_duration(pooled)}."
        )
        if report["today"] == ACTUAL and pooled < today * _UNEXPLAINED:
            said[0] += (
                " So these jobs and nodes hardly explain the real waits. Unless quotas or "
                "partitions caused those, the replay differs from the real cluster, and the "
                "gains and savings here are too high."
            )
    history = report["history"]
    if (lost := history["gpu_hours_too_large"]) > history["gpu_hours"] * _NOTABLE_PART:
        said.append(
            f"Jobs of {lost:,.0f} GPU-hours are too large for these nodes, and are left out. So "
            "the gains and savings here are too high."
        )
    omitted = {each["reason"]: each["count"] for each in report["history"]["left_out"]}
    if (missing := omitted.get(NEVER_STARTED, 0)) > report["history"]["jobs"] * _MANY_MISSING:
        said.append(f"Demand was higher than is replayed: {missing:,} more never started.")
    return said


def summary(report: Report) -> list[str]:
    said = [describe_changes(name, changes) for name, changes in report["changes"].items()]
    return (
        said
        + cautions(report)
        + [describe_savings(name, report) for name in report["smallest_fleet"]]
    )


def assumptions(report: Report, of_history: list[str], rules: Preemption) -> list[str]:
    fleet, (since, until) = report["fleet"], report["history"]["period_s"]
    price = f"A GPU-hour costs {show_money(fleet['price'], report['currency'])}"
    said = [
        *of_history,
        "Each job arrives when it did and runs as long as it did, wherever it is placed. No node "
        "fails, and nobody submits more because waits are shorter.",
        f"A preempted job takes {show_duration(rules.save_time)} to save and "
        f"{show_duration(rules.restart_time)} to restart, and redoes what it had not saved. Vary "
        "that with save_time and restart_time in the policy.",
        f"{price}, which is assumed for some GPUs or all. State it with --price."
        if fleet["price_assumed"]
        else f"{price} on average, as stated.",
    ]
    if report["today"] == ACTUAL:
        said.append(
            "Real waits also had causes that no replay has, such as outages and limits. The "
            "baselines show what is gained by leaving those out; --today pooled compares with one."
        )
    elif report["today"]:
        said.append(f"{describe_today(report)} Choose another with --today.")
    if report["smallest_fleet"]:
        short = f" {show_duration(until - since)} is little to judge a year by."
        said.append(
            "A fleet matches today if every job still runs, and neither the mean delay nor its "
            "99th percentile is longer. It is never below the mean demand. Guarantees shrink with "
            "it. The saving takes the whole year "
            f"to be like this period, with no reserve.{short * (until - since < _SHORT_PERIOD)}"
        )
    return said


def describe_skipped(report: Report) -> list[str]:
    return [
        f"{each['count']:,} because {each['reason']} (the first is {each['first']})"
        for each in report["history"]["left_out"]
    ]


def table_rows(results: list[Report], currency: str, *, is_cut: bool = False) -> Iterator[TableRow]:
    def delays(title: str, pick: Callable[[Report], Report | None], figure: str) -> TableRow:
        seconds = [spread[figure] if (spread := pick(each)) else None for each in results]
        return TableRow(title, [None if s is None else show_duration(s) for s in seconds], seconds)

    def figure(title: str, key: str, form: str) -> TableRow:
        return TableRow(title, [None if r[key] is None else form.format(r[key]) for r in results])

    def cost(title: str, key: str) -> TableRow:
        amounts = (each["cost"][key] for each in results)
        return TableRow(title, [None if n is None else show_money(n, currency) for n in amounts])

    yield figure("Jobs finished", "finished", "{:,}")
    for title, key in (("Mean delay", "mean"), ("99th percentile", "p99"), ("Longest", "max")):
        yield delays(title, lambda each: each["delay_s"], key)
    tiers = dict.fromkeys(tier for each in results for tier in each["delay_s_by_tier"])
    for tier in tiers if len(tiers) > 1 else ():
        for word, key in (("mean", "mean"), ("longest", "max")):
            yield delays(f"{tier}: {word}", _picker("delay_s_by_tier", tier), key)
    for size in dict.fromkeys(size for each in results for size in each["delay_s_by_size"]):
        yield delays(f"{size}: mean", _picker("delay_s_by_size", size), "mean")
    yield figure("GPUs allocated", "allocated_pct", "{:.1f}%")
    if is_cut:
        yield figure("Allocated at the end", "allocated_at_end_pct", "{:.2f}%")
    yield figure("Idle while jobs waited", "idle_while_waiting_pct", "{:.1f}%")
    yield figure("Free on nodes in use", "fragmented_pct", "{:.1f}%")
    yield figure("Preemptions", "preemptions", "{:,}")
    yield figure("Work redone", "redone_work_pct", "{:.2f}%")
    yield cost("Cost of the fleet", "fleet")
    yield cost("Cost of that idle time", "idle_while_waiting")
    yield cost("Cost of work redone", "redone")


def _picker(kind: str, name: str) -> Callable[[Report], Report | None]:
    return lambda result: result[kind].get(name)
