"""What will happen if no job arrives, and none ends before its time limit.

A second engine is told how things stand and is run forward, so a forecast follows every rule.
"""

import copy
from collections.abc import Collection, Iterable
from dataclasses import dataclass, field
from typing import NamedTuple

from giveway._engine.elastic import whole_placement
from giveway._engine.engine import Engine
from giveway._engine.entry import ALLOCATED, JobInfo, Phase
from giveway._engine.packing import Packing
from giveway._engine.timers import Timers, earliest
from giveway._model import decisions, events
from giveway._model.checkpoints import NO_CHECKPOINTS
from giveway._model.job import Job
from giveway._model.reasons import Preempted, Reason, Resized, StopReason
from giveway._policy.schema import Policy

_MOST_STEPS = 200_000
_STEPS_OF_A_CYCLE = 100


class Snapshot(NamedTuple):
    """It shares nothing that changes with its engine, so another thread may run it forward."""

    now: float
    policy: Policy
    packing: Packing
    events: list[events.Event]


@dataclass
class StartEstimate:
    """One waiting job's future. With no `start`, it depends on when other jobs end."""

    reason: Reason | None = None
    start: decisions.Start | None = None
    start_at: float | None = None
    victims: dict[str, StopReason] = field(default_factory=dict)


class Forecast(NamedTuple):
    """`places` in line are those of the moment, from 1."""

    at: float
    places: dict[str, int]
    estimates: dict[str, StartEstimate]


def take_snapshot(engine: Engine, now: float) -> Snapshot:
    state = engine.state
    told: list[events.Event] = [events.NodeChanged(h.node) for h in state.cluster.hosts.values()]
    told += (events.DisruptionBudgetChanged(*budget) for budget in state.budgets.items())
    for entry in sorted(state.entries.values(), key=lambda entry: entry.age):
        told += _as_events(entry)
        if entry.saving != NO_CHECKPOINTS:
            told.append(events.CheckpointStatsChanged(entry.job.id, entry.saving))
    told.append(engine.persistent_state(now))
    return Snapshot(max(now, state.now), state.policy, copy.copy(state.packing), told)


def _as_events(entry: JobInfo) -> Iterable[events.Event]:
    history = entry.progress
    if entry.phase not in ALLOCATED:
        yield events.Submitted(entry.job, history)
        return
    stuck, reason = entry.phase is Phase.STUCK, entry.stop_reason
    yield events.Adopted(
        entry.job,
        whole_placement(entry),
        entry.started_at,
        history,
        entry.protected,
        entry.started_overdue,
        events.Stopping(reason, entry.deadline) if reason and not stuck else None,
        entry.outside or stuck,
    )
    if entry.saved_at is not None:
        yield events.Saved(entry.job.id, entry.saved_at)


def make_forecast(
    taken: Snapshot, job_ids: Collection[str], newcomer: Job | None = None
) -> Forecast:
    """Every job that is given notice is taken to use all of its grace."""
    engine, now = Engine(taken.policy), taken.now
    engine.state.packing = taken.packing
    outlooks = {job_id: StartEstimate() for job_id in job_ids}
    leaving: Timers[str] = Timers()
    for event in taken.events:
        if isinstance(event, events.Adopted) and event.stopping:
            leaving.set(event.job.id, max(now, event.stopping.deadline))
    batch = [*taken.events, *([events.Submitted(newcomer)] if newcomer else [])]
    unstarted = set(outlooks)
    places: dict[str, int] | None = None
    steps = 0
    while steps < _MOST_STEPS:
        for decision in engine.handle(now, batch):
            job_id, reason = decision.job_id, decision.reason
            if isinstance(decision, decisions.GiveNotice):
                leaving.set(job_id, decision.deadline)
                if isinstance(reason, Preempted | Resized) and reason.preemptor in unstarted:
                    outlooks[reason.preemptor].victims[job_id] = reason
            elif isinstance(decision, decisions.CancelEviction):
                leaving.set(job_id, None)
                for waiting in unstarted:
                    outlooks[waiting].victims.pop(job_id, None)
            elif job_id in unstarted and isinstance(decision, decisions.Start):
                outlooks[job_id].start, outlooks[job_id].start_at = decision, now
                unstarted.remove(job_id)
            elif job_id in unstarted and isinstance(decision, decisions.Wait):
                outlooks[job_id].reason = outlooks[job_id].reason or reason
        steps += _STEPS_OF_A_CYCLE + engine.steps
        if places is None:
            places = {job_id: place for place, job_id in enumerate(engine.queue_order(), start=1)}
        moment = earliest(engine.next_wake(), leaving.earliest())
        if moment is None or not unstarted:
            break
        now = moment
        batch = [events.RunEnded(job_id, interrupted=True) for job_id in leaving.pop_due(now)]
    return Forecast(taken.now, places or {}, outlooks)
