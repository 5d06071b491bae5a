"""This module describes an engine's state as the events that would give a new engine the same."""

import copy
from collections.abc import Iterator
from typing import NamedTuple

from giveway._engine.base.job_info import ALLOCATED, JobInfo, Phase
from giveway._engine.lifecycle.persistence import persistent_state
from giveway._engine.placement.packing import Packing
from giveway._engine.state import State
from giveway._model import events
from giveway._policy.schema import Policy


class Snapshot(NamedTuple):
    """A Snapshot shares nothing that changes with its engine, so another thread may use it."""

    now: float
    policy: Policy
    packing: Packing
    events: list[events.Event]


def take_snapshot(state: State, now: float) -> Snapshot:
    described: list[events.Event] = []
    for node in state.cluster.nodes.values():
        described.append(events.NodeChanged(node.spec))
    for name, allowed in state.disruption_budgets.items():
        described.append(events.DisruptionBudgetChanged(name, allowed))
    for job in sorted(state.jobs.values(), key=lambda job: job.age):
        described += _describe(job)
    described.append(persistent_state(state, now))
    return Snapshot(max(now, state.now), state.policy, copy.copy(state.packing), described)


def _describe(job: JobInfo) -> Iterator[events.Event]:
    if job.phase not in ALLOCATED:
        yield events.Submitted(job.spec, job.progress)
        return
    # Nothing can be planned on a stuck job's going, just as with an external one.
    is_stuck = job.phase is Phase.STUCK
    notice = None
    if job.stop_reason and not is_stuck:
        notice = events.Stopping(job.stop_reason, job.deadline)
    yield events.Adopted(
        job=job.spec,
        placement=job.whole_placement,
        started_at=job.started_at,
        progress=job.progress,
        protected=job.protected,
        starving=job.started_starving,
        stopping=notice,
        external=job.external or is_stuck,
    )
    if job.saved_at is not None:
        yield events.Saved(job.id, job.saved_at)
