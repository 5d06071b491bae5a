"""This module makes the parts of a status report that all live drivers share. Keys are public."""

from collections.abc import Iterable
from typing import Any, overload

from giveway._engine import Engine, JobView
from giveway._model.calendar import BookingView
from giveway._model.mig_changes import MigStep
from giveway._model.reasons import Booked, Exited, LayoutStays, Preempted, Reason
from giveway._model.resources import ALL_MODELS, WHOLE, Amounts, Binding, Node
from giveway._protocol.periods import WHO_STAYS, some_jobs
from giveway._protocol.status import (
    BookingStatus,
    DeadlineStatus,
    IdleStatus,
    MigChangeStatus,
    ReasonStatus,
    TeamStatus,
)

Report = dict[str, Any]

_MOST_MIG_CHANGES = 100
_MOST_MIG_PROBLEMS = 10


def in_gpus(amount: int) -> float:
    """Convert thousandths of a GPU to GPUs. A whole number is shown without a decimal point."""
    return amount // WHOLE if amount % WHOLE == 0 else amount / WHOLE


def quota_report(quota: Amounts) -> float | dict[str, float] | None:
    """Return one number for all models, or one for each model, or None if there is no quota."""
    if ALL_MODELS in quota:
        return in_gpus(quota[ALL_MODELS])
    return {model: in_gpus(amount) for model, amount in quota.items()} or None


@overload
def reason_report(reason: Reason, at: float, date_ahead: float = 0) -> ReasonStatus: ...
@overload
def reason_report(reason: None, at: float, date_ahead: float = 0) -> None: ...
def reason_report(reason: Reason | None, at: float, date_ahead: float = 0) -> ReasonStatus | None:
    if reason is None:
        return None
    report: ReasonStatus = {"kind": reason.kind, "text": reason.describe(at)}
    if isinstance(reason, Preempted):
        report["claimant"] = reason.preemptor
        report["ground"] = reason.cause
    if isinstance(reason, Booked):
        ends_at = reason.period.ends_at
        report["starts_at"] = _as_date(reason.period.starts_at, date_ahead)
        report["ends_at"] = None if ends_at is None else _as_date(ends_at, date_ahead)
        if reason.repeat:
            report["repeat"] = reason.repeat
    if isinstance(reason, LayoutStays):
        report["obstacle"] = reason.obstacle
    if isinstance(reason, Exited) and reason.signal:
        report["signal"] = reason.signal
    return report


def idle_report(view: JobView | None, now: float) -> IdleStatus | None:
    if view is None or view.idle is None:
        return None
    return {
        "since": view.idle.since,
        "stop_at": view.idle.stop_at,
        "snoozed_until": view.idle.snoozed_until,
        "text": view.idle.describe(now),
    }


def team_reports(engine: Engine) -> list[TeamStatus]:
    budgets = engine.spend_limits_used()
    return [
        {
            "name": team.name,
            "parent": team.parent,
            "guarantee": quota_report(team.guarantee),
            "limit": quota_report(team.limit),
            "protected_cap": team.protected_cap and in_gpus(team.protected_cap),
            "used": in_gpus(team.used),
            "protected": in_gpus(team.protected),
            "borrowed": in_gpus(team.borrowed),
            "spare": in_gpus(team.elastic),
            "over_limit": in_gpus(team.over_limit),
            "budget_used": round(budgets[team.name], 3) if team.name in budgets else None,
            "cpus": in_gpus(team.cpu),
            "cpu_limit": team.cpu_limit and in_gpus(team.cpu_limit),
            "memory_mib": team.memory,
            "memory_limit_mib": team.memory_limit,
            "mig_slices": team.mig_slices,
            "mig_limit": team.mig_limit,
        }
        for team in engine.teams()
    ]


def mig_change_reports(engine: Engine) -> list[MigChangeStatus]:
    changes = sorted(engine.mig_changes(), key=lambda each: (each.has_ended, -each.step_at))
    return [
        {
            "node": change.node,
            "step": change.step,
            "has_ended": change.has_ended,
            "planned_at": change.planned_at,
            "step_at": change.step_at,
            "for_job": change.for_job or None,
            "by": change.by or None,
            "layout": change.layout_text,
            "problem": change.problem or None,
            "text": change.describe(),
        }
        for change in changes[:_MOST_MIG_CHANGES]
    ]


def mig_problems(engine: Engine) -> list[str]:
    """Return the changes of layout that only an administrator can mend."""
    broken = [change for change in engine.mig_changes() if change.step is MigStep.BROKEN]
    return [
        f"on node {change.node}, {change.describe()}. See docs/admin/mig.md."
        for change in broken[:_MOST_MIG_PROBLEMS]
    ]


# The calendar. `date_ahead` is the live loop's, and turns the engine's moments into dates.


def _as_date(moment: float, date_ahead: float) -> float:
    """Rounding gives back the very date that the engine took `date_ahead` from."""
    return round(moment + date_ahead, 3)


def deadline_report(view: JobView | None, date_ahead: float) -> DeadlineStatus | None:
    if view is None or view.deadline is None:
        return None
    deadline = view.deadline
    promote_at = deadline.promote_at
    return {
        "at": _as_date(deadline.at, date_ahead),
        "state": deadline.state,
        "latest_start": _as_date(deadline.latest_start, date_ahead),
        "escalate_to": view.job.escalate_to,
        "promote_at": None if promote_at is None else _as_date(promote_at, date_ahead),
        "promotion_refused": deadline.promotion_refused,
    }


def calendar_reports(engine: Engine, date_ahead: float, now: float) -> list[BookingStatus]:
    return [_booking_report(engine, view, date_ahead, now) for view in engine.bookings()]


def _booking_report(
    engine: Engine, view: BookingView, date_ahead: float, now: float
) -> BookingStatus:
    period = view.period
    entry = engine.policy.reservations.get(period.name)
    return {
        "name": period.name,
        "kind": "reservation" if period.team else "maintenance",
        "team": period.team,
        "reason": period.reason,
        "starts_at": _as_date(period.starts_at, date_ahead),
        "ends_at": None if period.ends_at is None else _as_date(period.ends_at, date_ahead),
        "has_begun": period.has_begun(now),
        "repeat": entry.repeat if entry else None,
        "lead_time": view.lead_time,
        "in_policy": entry is not None,
        "devices": {node: list(numbers) for node, numbers in view.devices.items()},
        "gpus": in_gpus(sum(view.gpus.values())),
        "missing": in_gpus(view.missing),
        "unused": in_gpus(sum(view.unused.values())),
        "lent": in_gpus(sum(view.lent.values())),
        "in_the_way": list(view.in_the_way),
        "leaving": list(view.leaving),
        "losing_work": list(view.losing_work),
    }


def calendar_warnings(calendar: list[BookingStatus]) -> list[str]:
    """Return what someone should see to before a period begins, for `status` and the log."""
    warnings = []
    for booking in calendar:
        name = f"{booking['kind']} '{booking['name']}'"
        if job_ids := booking["in_the_way"]:
            warnings.append(f"{name} has {some_jobs(job_ids)} in its way. {WHO_STAYS}")
        if job_ids := booking["losing_work"]:
            warnings.append(
                f"{name} will stop {some_jobs(job_ids)}, and what is not saved by then is lost."
            )
        if missing := booking["missing"]:
            lack = "1 GPU" if missing == 1 else f"{missing:g} GPUs"
            warnings.append(f"{name} is short of {lack}, which the fleet cannot give it then.")
    return warnings


def gpus_of_binding(binding: Binding, node: Node | None) -> Iterable[tuple[str, int]]:
    """Return what a binding holds, by model. Only DRA tells apart the models of one node."""
    devices = node.devices if node else ()
    if binding.claimed and binding.devices:
        return ((devices[number].model, share) for number, share in binding.shares_by_device())
    return [(devices[0].model if devices else "", binding.task.gpus)]
