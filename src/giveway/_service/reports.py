"""The parts of a status report that every live driver shows alike."""

from typing import Any

from giveway._engine import Engine, JobView
from giveway._model.checkpoints import CheckpointStats
from giveway._model.job import Checkpointing
from giveway._model.reasons import Preempted, Reason
from giveway._model.resources import ALL_MODELS, WHOLE, Amounts

Report = dict[str, Any]


def in_gpus(amount: int) -> float:
    return amount // WHOLE if amount % WHOLE == 0 else amount / WHOLE


def _quota(quota: Amounts) -> float | dict[str, float] | None:
    if ALL_MODELS in quota:
        return in_gpus(quota[ALL_MODELS])
    return {model: in_gpus(amount) for model, amount in quota.items()} or None


def reason_report(reason: Reason | None, at: float) -> Report | None:
    if reason is None:
        return None
    report = {"kind": reason.kind, "text": reason.describe(at)}
    if isinstance(reason, Preempted):
        report |= {"claimant": reason.preemptor, "ground": reason.cause}
    return report


def saving_report(checkpointing: Checkpointing, saving: CheckpointStats) -> Report:
    return {
        "checkpoint": str(checkpointing),
        "saved_at": saving.at,
        "save_seconds": saving.took,
        "at_notice": saving.at_notice if checkpointing.on_notice else None,
    }


def idle_report(view: JobView | None, now: float) -> Report | None:
    if view is None or (idle := view.idle) is None:
        return None
    times = {"since": idle.since, "stop_at": idle.stop_at, "snoozed_until": idle.snoozed_until}
    return times | {"text": idle.describe(now)}


def team_reports(engine: Engine) -> list[Report]:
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
        }
        for team in engine.teams()
    ]
