"""This module makes the parts of a status report that all live drivers share. Keys are public."""

from typing import Any, overload

from giveway._engine import Engine, JobView
from giveway._model.reasons import Exited, Preempted, Reason
from giveway._model.resources import ALL_MODELS, WHOLE, Amounts
from giveway._protocol.status import IdleStatus, ReasonStatus, TeamStatus

Report = dict[str, Any]


def in_gpus(amount: int) -> float:
    """Convert thousandths of a GPU to GPUs. A whole number is shown without a decimal point."""
    return amount // WHOLE if amount % WHOLE == 0 else amount / WHOLE


def _quota(quota: Amounts) -> float | dict[str, float] | None:
    """Return one number for all models, or one for each model, or None if there is no quota."""
    if ALL_MODELS in quota:
        return in_gpus(quota[ALL_MODELS])
    return {model: in_gpus(amount) for model, amount in quota.items()} or None


@overload
def reason_report(reason: Reason, at: float) -> ReasonStatus: ...
@overload
def reason_report(reason: None, at: float) -> None: ...
def reason_report(reason: Reason | None, at: float) -> ReasonStatus | None:
    if reason is None:
        return None
    report: ReasonStatus = {"kind": reason.kind, "text": reason.describe(at)}
    if isinstance(reason, Preempted):
        report["claimant"] = reason.preemptor
        report["ground"] = reason.cause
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
            "guarantee": _quota(team.guarantee),
            "limit": _quota(team.limit),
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
        }
        for team in engine.teams()
    ]
