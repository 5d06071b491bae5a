"""This module says when an elastic job may grow, which it does by starting a waiting replica.

A cooldown keeps a job from shrinking and growing by turns. It doubles with each shrink after the
first, and a day without one starts the count again.
"""

import math

from msgspec.structs import replace

from giveway._engine.base.backoff import Backoff
from giveway._engine.base.job_info import JobInfo, Phase
from giveway._engine.rules.calendar import devices_open_to
from giveway._engine.rules.cost import loss_of
from giveway._engine.rules.grace import saves_in_time
from giveway._engine.state import State
from giveway._model.reasons import AwaitingIdleGpus, JustShrunk, Reason
from giveway._model.resources import WHOLE, Binding

_MOST_DOUBLINGS = 4
_REMEMBERED_FOR = 86400
_NEVER_SHRANK = (-math.inf, 0)


def note_shrink(state: State, job_id: str) -> None:
    cutoff = state.now - _REMEMBERED_FOR
    state.shrinks = {key: (at, count) for key, (at, count) in state.shrinks.items() if at >= cutoff}
    shrank_at, count = state.shrinks.get(job_id, _NEVER_SHRANK)
    # Replicas that go at about the same time are one shrink.
    if state.now - shrank_at >= _cooldown_after(state, shrinks=1):
        count += 1
    state.shrinks[job_id] = (state.now, count)


def _cooldown_after(state: State, shrinks: int) -> float:
    rules = state.policy.preemption
    shortest = max(rules.min_runtime, rules.save_time + rules.restart_time)
    return Backoff(shortest, _MOST_DOUBLINGS).after(shrinks)


def why_replica_waits(state: State, replica: JobInfo, job_id: str) -> Reason | None:
    """Return why a replica of this job may not take free GPUs yet, or None if it may."""
    shrank_at, count = state.shrinks.get(job_id, _NEVER_SHRANK)
    cooldown = _cooldown_after(state, count if state.now - shrank_at <= _REMEMBERED_FOR else 0)
    until = shrank_at + cooldown
    if replica.is_internal:
        owner = state.jobs[job_id]
        # Its start costs a restart, so GPUs must first have idled, and wasted as much as that will.
        larger = larger_binding(state, owner) if _may_restart(state, owner) else None
        if larger is None:
            return AwaitingIdleGpus()
        rules = state.policy.preemption
        gpus = owner.whole_placement[0].task.gpus
        loss = loss_of(owner, rules.longest_grace, rules, counts_repeats=False).at(state.now)
        loss *= WHOLE * gpus / owner.gpus
        idle_since = max(_idle_since(state, owner), replica.waiting_since)
        until = math.ceil(idle_since + max(cooldown, loss / (larger.task.gpus - gpus)))
    return JustShrunk(until) if state.now < until else None


def _may_restart(state: State, job: JobInfo) -> bool:
    [own] = job.placement
    node = state.cluster.nodes[own.node]
    elastic_jobs = (other for other in node.planned_jobs if other.spec.max_devices)
    if any(other.phase is Phase.NOMINATED for other in elastic_jobs):
        return False  # That job is about to start, and will take the idle GPUs.
    is_overcommitted = any(node.free.devices[device] < 0 for device in own.devices)
    if is_overcommitted or not state.cluster.is_open(job.placement):
        return False  # It could not start again where it is.
    rules = state.policy.preemption
    return job.phase is Phase.RUNNING and saves_in_time(job, rules.longest_grace, rules)


def _idle_since(state: State, job: JobInfo) -> float:
    """Return the earliest that a job has left one of the devices that this one could grow into."""
    [own] = job.whole_placement
    node = state.cluster.nodes[own.node]
    return min(
        node.vacated_at.get(device, -math.inf)
        for device, model in enumerate(node.models_for(own.task))
        if model in job.models
        and node.free.devices[device] >= own.task.share
        and device not in own.devices
    )


def larger_binding(state: State, job: JobInfo) -> Binding | None:
    """Return the most devices that a running job could have, if that is more than it has."""
    [present] = job.whole_placement
    node = state.cluster.nodes[present.node]
    if node.reservations or state.spend_limits.in_the_way(job.team):
        return None
    free = node.free.add(present)
    # Growing takes a restart, during which the devices must not close, nor be wanted back.
    if devices := devices_open_to(state, job, job.protected, preempts=True):
        free = devices.less_closed(node, free)
    most = min(job.spec.max_devices or 0, len(free.devices))
    for count in range(most, len(present.devices), -1):
        larger = node.binding_for(free, replace(present.task, devices=count), job.models)
        if larger and _could_restart_within_limits(state, job, larger):
            return larger
    return None


def _could_restart_within_limits(state: State, job: JobInfo, larger: Binding) -> bool:
    usage = state.cluster.usage_of((larger,))
    for as_allocated in (False, True):
        limits = state.limits_for(job, usage, as_allocated=as_allocated)
        for part in (job, *job.replicas):
            limits.remove_job(part)
        if limits.obstacle():
            return False
    return True
