"""This module copies an engine's state for estimates of starts: in full, or in outline."""

import copy
import math
from collections import deque
from collections.abc import Iterable, Iterator
from itertools import islice
from typing import NamedTuple

from msgspec import Struct
from msgspec.structs import replace

from giveway._engine.base.job_info import ALLOCATED, JobInfo, Phase
from giveway._engine.base.limit import Limit
from giveway._engine.lifecycle.persistence import persistent_state
from giveway._engine.placement.packing import Packing
from giveway._engine.rules import deadlines, promotion
from giveway._engine.rules.clearing import always_leaves_on_notice
from giveway._engine.rules.grace import gone_by
from giveway._engine.state import State
from giveway._model import events
from giveway._model.job import Job
from giveway._model.progress import JobProgress
from giveway._model.reasons import Booked, Reason
from giveway._model.resources import Request
from giveway._policy.schema import Policy
from giveway._protocol.units import LONGEST_DURATION


class Snapshot(NamedTuple):
    """A Snapshot shares nothing that changes with its engine, so another thread may use it."""

    now: float
    policy: Policy
    packing: Packing
    events: list[events.Event]
    """These would give a new engine the same state."""


def take_snapshot(state: State, now: float, job_ids: Iterable[str]) -> Snapshot:
    described: list[events.Event] = [events.ClockSet(state.calendar.date_ahead)]
    for node in state.cluster.nodes.values():
        described.append(events.NodeChanged(node.spec))
    for name, allowed in state.disruption_budgets.items():
        described.append(events.DisruptionBudgetChanged(name, allowed))
    jobs = dict.fromkeys(filter(None, map(state.jobs.get, job_ids)))
    sweeps = filter(None, (state.gated.sweeps.get(job.spec.sweep_id or job.id) for job in jobs))
    for info in sorted(set(sweeps), key=lambda info: info.job.age):
        jobs.pop(info.job, None)
        jobs.update(info.active)
        described.append(events.Submitted(info.job.spec, gate=info.job.gate, sweep=info.sweep))
    for job in sorted(jobs, key=lambda job: job.age):
        described += _describe(job, now)
    described.append(persistent_state(state, now))
    policy = replace(state.policy, reservations=state.policy.reservations | state.calendar.drains)
    return Snapshot(max(now, state.now), policy, copy.copy(state.packing), described)


def gated_jobs_for_forecast(state: State, job_ids: Iterable[str], most: int) -> list[str]:
    """Return those of these jobs that are gated, the gated jobs that they wait for, and others.

    A task that its sweep has yet to make counts as gated.
    """
    gated = state.gated
    found: dict[str, None] = {}
    unread = deque(job_ids if gated.jobs else ())
    while unread and len(found) < most:
        job_id = unread.popleft()
        if job_id in found:
            continue
        job = state.jobs.get(job_id)
        sweep_id = job_id.rpartition(".")[0]
        if job in gated.jobs or (job is None and sweep_id in gated.sweeps):
            found[job_id] = None
            unread.append(sweep_id)
            unread += job.gate.awaited if job and job.gate else ()
        if info := gated.sweeps.get(job_id):
            unread += (task.id for task in islice(info.gated, most))
    found.update((job.id, None) for job in islice(gated.jobs, most))
    return list(islice(found, most))


def _grace_ends(job: JobInfo, now: float) -> float:
    """Shadow mode gives a victim a grace that does not end, since it never really goes.

    A forecast is of what would happen, so there it goes at once.
    """
    return now if job.grace_ends > now + LONGEST_DURATION / 2 else job.grace_ends


def _describe(job: JobInfo, now: float) -> Iterator[events.Event]:
    if job.phase not in ALLOCATED:
        yield events.Submitted(job.spec, job.progress, job.gate)
        return
    # Nothing can be planned on a stuck job's going, just as with an external one.
    is_stuck = job.phase is Phase.STUCK
    notice = None
    if job.stop_reason and not is_stuck:
        notice = events.Stopping(job.stop_reason, _grace_ends(job, now))
    yield events.Adopted(
        job=job.spec,
        placement=job.whole_placement,
        started_at=job.started_at,
        progress=job.progress,
        protected=job.protected,
        starving=job.started_starving,
        stopping=notice,
        external=job.external or is_stuck,
        gate=job.gate,
    )
    if job.saved_at is not None:
        yield events.Saved(job.id, job.saved_at)


class JobOutline(Struct, frozen=True, gc=False):
    """A JobOutline is the little that a rough estimate of starts needs to know of a job."""

    spec: Job
    tier: int
    gpus: int
    models: frozenset[str]
    """Those that it is on, or else those that could serve it."""
    time_left: float
    """The longest that it will hold its GPUs, from now or from its start."""
    is_running: bool = False
    borrows: bool = False
    goes_first: bool = False
    """Whether it waits, and is nominated or has GPUs reserved."""
    waiting_since: float = 0
    can_leave: bool = False
    """Whether it waits, and may be put on booked GPUs that it will have to leave."""
    urgency: float = math.inf
    """Its latest start, if its deadline puts it first in its team."""
    promote_at: float | None = None


def outline_jobs(state: State, now: float, new_job: Job | None) -> Iterator[JobOutline]:
    jobs = list(state.jobs.values())
    if new_job:
        jobs.append(state.new_job(new_job, JobProgress()))
    models_of: dict[tuple[Request, tuple[Limit, ...]], frozenset[str]] = {}
    for job in jobs:
        is_running = job.phase in ALLOCATED
        gone = gone_by(job, job.started_at if is_running else now, state.policy.preemption)
        gone = _grace_ends(job, now) if job.phase is Phase.STOPPING else gone
        left = max(0, gone - now)
        if is_running:
            borrows = job.guarantor is None and not job.never_a_victim
            yield JobOutline(job.spec, job.tier, job.gpus, job.models, left, True, borrows)
        elif _is_in_line(state, job):
            flavors = state.flavors.of(job)
            if isinstance(flavors, Reason):
                continue
            key = (job.spec.request, job.limits)
            if key not in models_of:
                models_of[key] = frozenset().union(*(flavor.models for flavor in flavors))
            first = state.reservation_of(job) is not None
            outline = JobOutline(
                job.spec,
                job.tier,
                flavors[0].gpus,
                models_of[key],
                left,
                goes_first=first,
                waiting_since=job.waiting_since,
            )
            has_dates = state.calendar.bookings or job.spec.deadline is not None
            yield _with_dates(state, job, outline) if has_dates else outline


def _with_dates(state: State, job: JobInfo, outline: JobOutline) -> JobOutline:
    protected = state.wants_protection(job) and not state.quotas.cap_in_the_way(job.team, job.gpus)
    bookings = state.calendar.bookings
    can_leave = any(
        always_leaves_on_notice(state, job, booking, protected) for booking in bookings[:1]
    )
    if job.spec.deadline is None:
        return replace(outline, can_leave=can_leave)
    is_urgent = deadlines.urgent_from(state, job) <= state.now <= deadlines.deadline_of(state, job)
    is_refused = job in state.deadlines.refused
    return replace(
        outline,
        can_leave=can_leave,
        urgency=deadlines.latest_start(state, job) if is_urgent else math.inf,
        promote_at=None if is_refused else promotion.promotion_due_at(state, job),
    )


def _is_in_line(state: State, job: JobInfo) -> bool:
    if job.phase is Phase.WAITING:
        refusal = state.queue.class_of[job].refusal
        return job.is_replica or not refusal.inadmissible or isinstance(refusal.reason, Booked)
    return job.phase not in (Phase.GATED, Phase.FINISHED)
