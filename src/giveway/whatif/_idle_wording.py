"""This module puts a report's measured use and idle reclaim into sentences and table rows."""

from collections.abc import Iterator
from typing import NamedTuple

from giveway._protocol.units import count_of, show_money
from giveway.whatif._losers import Report
from giveway.whatif._schedulers import is_built_in, policy_name

_MAX_NAMED = 3


class TeamReclaims(NamedTuple):
    """This sums up the reclaims of one team's jobs."""

    team: str
    reclaims: int
    taken_back_gpu_hours: float
    unsaved_gpu_hours: float


def policies_with_idle(report: Report) -> list[Report]:
    """Return the policies' results, if the history has measured use."""
    results = (result for result in report["results"] if "idle" in result)
    return [result for result in results if not is_built_in(result["scheduler"], report)]


def show_hours(gpu_hours: float) -> str:
    return f"{gpu_hours:,.{0 if gpu_hours > 99 else 2}f}"


def describe_idle(report: Report) -> list[str]:
    """Return a paragraph on what was measured, and one on each policy's reclaims."""
    if "use" not in report["history"]:
        return []
    reclaims = (describe_reclaims(result, report) for result in policies_with_idle(report))
    return [describe_use(report), *reclaims]


def describe_use(report: Report) -> str:
    use = report["history"]["use"]
    text = (
        f"Use was measured for {use['measured_pct']:g}% of the GPU-hours. Jobs were under "
        f"{use['below_pct']:g}% busy for {show_hours(use['idle_gpu_hours'])} of those "
        f"{show_hours(use['measured_gpu_hours'])}. Time that was not measured is never idle."
    )
    if count := use["already_reclaimed"]:
        text += (
            f" A real reclaim ended {count_of(count, 'job')}. Nobody knows how long such a job "
            "would have gone on, so no replay runs it for longer, or counts it as finished."
        )
    return text


def describe_reclaims(result: Report, report: Report) -> str:
    idle = result["idle"]
    policy = policy_name(result["scheduler"])
    flagged = f"{policy} would flag {count_of(idle['jobs_flagged'], 'job')} as idle"
    if not idle["reclaims"]:
        hint = " A policy reclaims only where it has reclaim_idle." if idle["jobs_flagged"] else ""
        return f"{flagged}, and reclaim none.{hint}"

    def amount(key: str) -> str:
        hours = f"{show_hours(idle[f'{key}_gpu_hours'])} GPU-hours"
        cost = idle[f"{key}_cost"]
        return hours if cost is None else f"{hours} ({show_money(cost, report['currency'])})"

    sentences = [
        f"{flagged}, and take back {amount('taken_back')} of idle time in "
        f"{count_of(idle['reclaims'], 'reclaim')}."
    ]
    if again := idle["submitted_again"]:
        sentences.append(
            f"In {again:,} of them the job had more work to come, so it is submitted again then. "
            f"That redoes {amount('redone')}, and counts in the delays."
        )
    if for_good := idle["reclaims"] - again:
        sentences.append(
            f"In {for_good:,} the job was idle to its end. It does not count as finished, and "
            f"{amount('lost')} of work that it had not saved may be lost."
        )
    named = ", ".join(
        f"{each['job']} of {each['team']} ({show_hours(each['taken_back_gpu_hours'])})"
        for each in idle["reclaimed"][:_MAX_NAMED]
    )
    return " ".join([*sentences, f"The most GPU-hours come from {named}."])


def reclaims_on_smaller_fleet(result: Report) -> Iterator[str]:
    """Say what a smaller fleet's saving rests on, beyond the delays."""
    idle = result.get("idle")
    if idle and idle["reclaims"]:
        yield (
            f"That fleet takes {count_of(idle['reclaims'], 'idle reclaim')}, which may lose "
            f"{show_hours(idle['lost_gpu_hours'])} GPU-hours of unsaved work."
        )


def reclaims_by_team(idle: Report) -> list[TeamReclaims]:
    """Return the teams whose jobs were reclaimed. Those that gave most back come first."""
    by_team: dict[str, list[Report]] = {}
    for each in idle["reclaimed"]:
        by_team.setdefault(each["team"], []).append(each)
    teams = [
        TeamReclaims(
            team,
            len(reclaims),
            sum(each["taken_back_gpu_hours"] for each in reclaims),
            sum(each["unsaved_gpu_hours"] for each in reclaims),
        )
        for team, reclaims in by_team.items()
    ]
    return sorted(teams, key=lambda each: -each.taken_back_gpu_hours)


def idle_rows(report: Report) -> Iterator[tuple[str, list[str | None]]]:
    """Yield the rows for the table of schedulers, if any of them reclaimed a job."""
    figures = [result.get("idle", {}) for result in report["results"]]
    if not any(each.get("reclaims") or each.get("jobs_ended") for each in figures):
        return

    def money(cost: float) -> str:
        return show_money(cost, report["currency"])

    for title, key, show in (
        ("Idle reclaims", "reclaims", "{:,}".format),
        ("Jobs ended by a reclaim", "jobs_ended", "{:,}".format),
        ("Idle GPU-hours taken back", "taken_back_gpu_hours", show_hours),
        ("Worth of those", "taken_back_cost", money),
        ("Cost of work they may lose", "lost_cost", money),
    ):
        yield title, [None if each[key] is None else show(each[key]) for each in figures]


def idle_assumptions(report: Report) -> Iterator[str]:
    if any(result["idle"]["reclaims"] for result in policies_with_idle(report)):
        yield (
            "Only a policy reclaims. No owner heeds a warning or snoozes. A reclaimed job is "
            "submitted again when it would next have been busy or unmeasured, and redoes what it "
            "had not saved. One that was idle to its end keeps the delay that it had by then. None "
            "is requeued at once to idle again, as idle.requeues lets a batch job be on Slurm. "
            "GPUs that are taken back save money only if they are used or given up, so do not add "
            "their worth to a smaller fleet's saving."
        )
