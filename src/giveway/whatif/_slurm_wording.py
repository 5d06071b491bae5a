"""This module says what Slurm's own settings would gain, and what Giveway's scheduler would add."""

from collections.abc import Iterator
from typing import NamedTuple

from giveway._model.doubts import Figure, doubts_in, is_doubted
from giveway._protocol.units import count_of, show_duration
from giveway.whatif._changes import NOTICEABLE_SECONDS
from giveway.whatif._losers import Report, list_losers
from giveway.whatif._schedulers import ACTUAL, SLURM_YOUNGEST, policy_name

_NOTICEABLE_PART = 0.1
"""The model is not exact, so two mean delays that differ by less than this part count as equal."""


class Step(NamedTuple):
    """A Step is how a group's mean delay changes from one scheduler to the next."""

    before: float
    after: float

    @property
    def is_noticeable(self) -> bool:
        least = max(NOTICEABLE_SECONDS, _NOTICEABLE_PART * max(self))
        return abs(self.after - self.before) > least

    @property
    def is_gain(self) -> bool:
        return self.is_noticeable and self.after < self.before

    def describe(self) -> str:
        if not self.is_noticeable:
            return "about the same"
        amount = show_duration(abs(self.after - self.before))
        return f"{amount} {'shorter' if self.is_gain else 'longer'}"


class StepsRow(NamedTuple):
    """This is one group of jobs, in the page's table. None means that there is no such step."""

    title: str
    from_today: Step | None
    to_policy: Step


def describe_slurm(report: Report) -> list[str]:
    """Return a paragraph on each step: from today to Slurm, and from there to Giveway."""
    section = report.get("slurm")
    if not section or not section["to_policy"]:
        return []
    if is_doubted(doubts_in(report), Figure.GAIN, section["policy"]):
        return []
    if stranded := _unfinished(report):
        is_cut = report["history"]["until_s"] is not None
        cause = " before --until" if is_cut else ", being larger than a limit"
        return [
            f"Under Slurm, {count_of(stranded, 'job')} would not finish{cause}. So its delays show "
            "no fair gain or loss."
        ]
    steps = (_describe_first_step(section["from_today"], report), _describe_second_step(report))
    return list(filter(None, map(" ".join, steps)))


def slurm_rows(report: Report) -> Iterator[StepsRow]:
    """Yield both steps for all the jobs, for each tier and for each size."""
    section = report.get("slurm")
    if not section or not describe_slurm(report) or _unfinished(report):
        return
    from_today = _steps_by_group(section["from_today"]) if section["from_today"] else {}
    for title, step in _steps_by_group(section["to_policy"]).items():
        yield StepsRow(title, from_today.get(title), step)


def _settings(report: Report) -> str:
    is_youngest = report["slurm"]["baseline"] == SLURM_YOUNGEST
    more = " and SchedulerParameters=preempt_youngest_first" if is_youngest else ""
    return f"the settings from 'giveway export slurm'{more}"


def slurm_assumptions(report: Report) -> Iterator[str]:
    if not (section := report.get("slurm")):
        return
    yield (
        f"Slurm is the model {section['baseline']}, with {_settings(report)}. It has every "
        "node in one partition, and no reservations. Jobs save as they do under Giveway, which on "
        "Slurm takes a few #SBATCH lines."
    )
    if unlimited := section["jobs_without_time_limit"]:
        yield (
            f"The history has no time limit for {count_of(unlimited, 'job')}, so Slurm takes such "
            "a job to be UNLIMITED. Backfill cannot plan for the GPUs that it holds, which can "
            "keep large jobs waiting. If the jobs had limits, add them to the history."
        )


def _describe_first_step(changes: Report | None, report: Report) -> Iterator[str]:
    if not changes:
        return
    step = _step(changes["all"])
    if step.is_gain:
        verdict = "would shorten the mean delay"
    else:
        verdict = f"would {'lengthen' if step.is_noticeable else 'hardly change'} the mean delay"
    yield (
        f"Slurm alone, with {_settings(report)}, {verdict}: "
        f"{show_duration(step.after)}, against {show_duration(step.before)} today."
    )
    yield from _describe_highest_tier(changes)
    if losers := list_losers(changes):
        yield f"Worse off on average: {losers}."
    if step.is_gain and report["today"] == ACTUAL:
        yield "Outages and partitions are not replayed, so the settings may earn less than that."


def _describe_second_step(report: Report) -> Iterator[str]:
    name, changes = report["slurm"]["policy"], report["slurm"]["to_policy"]
    step = _step(changes["all"])
    if step.is_gain:
        verdict = "would have a shorter mean delay than that Slurm"
    elif step.is_noticeable:
        verdict = "would have a longer mean delay than that Slurm"
    else:
        verdict = "would have about the same mean delay as that Slurm"
    with_policy = "" if policy_name(name) != name else f", with {name},"
    yield (
        f"Giveway's own scheduler{with_policy} {verdict}: {show_duration(step.after)}, against "
        f"{show_duration(step.before)}."
    )
    yield from _describe_highest_tier(changes)
    both = (name, report["slurm"]["baseline"])
    ours, theirs = (_result(report, each)["redone_work_pct"] for each in both)
    if ours or theirs:
        yield f"{ours:.2f}% of the work would be redone, against {theirs:.2f}%."
    if losers := list_losers(changes):
        yield f"Better off under Slurm, on average: {losers}."
    if step.is_gain and _lacks_many_limits(report):
        yield "Slurm may do much better with time limits, which this history lacks for many jobs."
    yield "Giveway's scheduler runs on Kubernetes or on one machine, not within Slurm."


def _lacks_many_limits(report: Report) -> bool:
    unlimited = report["slurm"]["jobs_without_time_limit"]
    return bool(unlimited > _NOTICEABLE_PART * report["history"]["jobs"])


def _describe_highest_tier(changes: Report) -> Iterator[str]:
    (tier, change), *lower_tiers = changes["by_tier"].items()
    if lower_tiers:
        before, after = map(show_duration, _step(change))
        yield f"For the {tier} tier it would be {after}, against {before}."


def _steps_by_group(changes: Report) -> dict[str, Step]:
    groups = {"All jobs": changes["all"]}
    if len(changes["by_tier"]) > 1:
        groups |= {f"tier {tier}": change for tier, change in changes["by_tier"].items()}
    return {title: _step(change) for title, change in (groups | changes["by_size"]).items()}


def _step(change: Report) -> Step:
    return Step(change["mean_before_s"], change["mean_after_s"])


def _result(report: Report, name: str) -> Report:
    results: list[Report] = report["results"]
    return next(result for result in results if result["scheduler"] == name)


def _unfinished(report: Report) -> int:
    result = _result(report, report["slurm"]["baseline"])
    return int(result["jobs"] - result["finished"])
