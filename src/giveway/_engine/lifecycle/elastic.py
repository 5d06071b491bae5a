"""This module grows and shrinks an elastic job on one node, between its minimum and its maximum.

The job's own JobInfo holds its minimum. Each device above that is a replica, which is preempted
before anything else. A resize is a restart: the place of the minimum is reserved meanwhile, and
the job then takes whatever more is free.
"""

import math

from msgspec.structs import replace

from giveway._engine.base.job_info import JobInfo, Phase
from giveway._engine.lifecycle import stopping
from giveway._engine.lifecycle.restarts import reserve_for_restart
from giveway._engine.rules.cost import lost_gpu_time
from giveway._engine.rules.grace import full_grace_for, saves_in_time
from giveway._engine.state import State
from giveway._model.reasons import Resized
from giveway._model.resources import Binding, Placement, Request, Task, add_amounts


def whole_placement(job: JobInfo) -> Placement:
    """Return a job's placement with its replicas' devices, which is how drivers know it."""
    if not job.replicas:
        return job.placement
    [own] = job.placement
    replicas = (replica.placement[0].devices[0] for replica in job.replicas)
    return (_on_devices(own, [*own.devices, *replicas]),)


def _on_devices(binding: Binding, devices: list[int]) -> Binding:
    task = replace(binding.task, devices=len(devices))
    return Binding(binding.node, tuple(sorted(devices)), task)


def larger_binding(state: State, job: JobInfo) -> Binding | None:
    """Return the most devices that a running job could have, if that is more than it has."""
    [present] = whole_placement(job)
    node = state.cluster.nodes[present.node]
    if node.reservations or state.spend_limits.in_the_way(state.policy, job.spec.team):
        return None
    free = node.free.add(present)
    most = min(job.spec.max_devices or 0, len(free.devices))
    for count in range(most, len(present.devices), -1):
        larger = node.binding_for(free, replace(present.task, devices=count), job.models)
        if larger and _growth_is_within_quota(state, job, present, larger):
            return larger
    return None


def _growth_is_within_quota(state: State, job: JobInfo, present: Binding, larger: Binding) -> bool:
    growth = state.cluster.usage_of((larger,))
    add_amounts(growth, state.cluster.usage_of((present,)), -1)
    return not (
        state.quota_scenario(job, growth).obstacle()
        or state.quota_scenario(job, growth, as_allocated=True).obstacle()
    )


def divide_into_replicas(state: State, job: JobInfo, whole: Binding) -> None:
    """Account for a running job's devices as its minimum, and one replica for each of the rest."""
    node = state.cluster.nodes[whole.node]
    minimum = job.spec.request.tasks[0].devices
    # The minimum gets the open devices, on which it could start again.
    devices = sorted(whole.devices, key=lambda device: node.open_types[device] is None)
    for replica in job.replicas:
        state.move(replica, Phase.FINISHED)
    state.relocate(job, (_on_devices(whole, devices[:minimum]),))

    task = Task(1, whole.task.share, slice=whole.task.slice)
    spec = replace(
        job.spec,
        request=Request((task,)),
        time_limit=None,
        disruption_budgets=(),
        max_devices=None,
        replica_of=job.id,
    )
    extra_devices = devices[minimum:]
    job.replicas = [state.register_internal(spec, job) for _ in extra_devices]
    for replica, device in zip(job.replicas, extra_devices, strict=True):
        replica.replica_owner = job
        replica.started_at = job.started_at
        placement = (Binding(whole.node, (device,), task),)
        state.assign(replica, placement, protected=False, starving=False)
        state.move(replica, Phase.RUNNING)


def resize(state: State, job: JobInfo, reason: Resized, grace: float) -> None:
    stopping.give_notice(state, job, reason, grace)
    reserve_for_restart(state, job, job.placement)


def grow_one_job(state: State) -> bool:
    """Restart a job beside which GPUs have been idle for long enough. Say whether there was one."""
    for job in sorted(state.growable, key=lambda job: (job.tier, job.age)):
        larger = larger_binding(state, job) if _may_restart_to_grow(state, job) else None
        if larger is None:
            state.growable[job] = None
            state.growth_timers.set(job, None)
            continue
        idle_since = state.growable[job]
        if idle_since is None:
            idle_since = state.now
            state.growable[job] = idle_since
        due = math.ceil(idle_since + _wait_before_growing(state, job, larger))
        if due <= state.now:
            resize(state, job, Resized(), full_grace_for(job, state.policy.preemption))
            return True
        state.growth_timers.set(job, due)
    return False


def _may_restart_to_grow(state: State, job: JobInfo) -> bool:
    [own] = job.placement
    node = state.cluster.nodes[own.node]
    if any(other.is_internal and other.spec.max_devices for other in node.planned_jobs):
        return False  # That job is about to start again, and will take the idle GPUs.
    is_overcommitted = any(node.free.devices[device] < 0 for device in own.devices)
    if is_overcommitted or not state.cluster.is_open(job.placement):
        return False  # It could not start again where it is.
    rules = state.policy.preemption
    return saves_in_time(job, rules.longest_grace, rules)


def _wait_before_growing(state: State, job: JobInfo, larger: Binding) -> float:
    """Return how long GPUs must idle before they have wasted as much as the restart will."""
    rules = state.policy.preemption
    gpus = whole_placement(job)[0].task.gpus
    restart_cost = lost_gpu_time(job, state.now, rules.longest_grace, rules) * gpus / job.gpus
    break_even = restart_cost / (larger.task.gpus - gpus)
    return max(break_even, state.growth_cooldown.length(job.id, state.now, rules))
