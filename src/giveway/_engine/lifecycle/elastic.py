"""This module makes the replicas of an elastic job on one node.

All that an elastic job has above its minimum are replicas: jobs of the lowest rank, which wait in
the queue for free GPUs. A gang's are submitted by its driver. On one node they are devices of one
process, so starting or stopping one restarts their owner, which then takes all that is free.
"""

from msgspec.structs import replace

from giveway._engine.base.job_info import JobInfo, Phase
from giveway._engine.state import State
from giveway._model.resources import Binding, Request, Task


def divide_into_replicas(state: State, job: JobInfo, whole: Binding) -> None:
    """Account for a running job as its minimum and replicas. Below its maximum, one more waits."""
    node = state.cluster.nodes[whole.node]
    minimum = job.spec.request.tasks[0].devices
    # The minimum gets the open devices, on which it could start again.
    devices = sorted(whole.devices, key=lambda device: node.open_types[device] is None)
    # Dividing it again, as at any change to the fleet, must not restart its wait to grow.
    since = job.replicas[0].spec.submitted_at if job.replicas else state.now
    for replica in job.replicas:
        state.move(replica, Phase.FINISHED)
    own_task = replace(whole.task, devices=minimum)
    state.relocate(job, (Binding(whole.node, tuple(sorted(devices[:minimum])), own_task),))
    job.with_replicas = whole

    task = Task(1, whole.task.share, slice=whole.task.slice)
    spec = replace(
        job.spec,
        request=Request((task,)),
        submitted_at=since,
        queued_at=None,
        time_limit=None,
        disruption_budgets=(),
        max_devices=None,
        replica_of=job.id,
    )
    job.replicas = []
    for device in devices[minimum:]:
        replica = state.register_internal(spec, job)
        job.replicas.append(replica)
        placement = (Binding(whole.node, (device,), task),)
        state.assign(replica, placement, protected=False, starving=False)
        state.move(replica, Phase.RUNNING)
    if len(devices) != job.spec.max_devices:
        replica = state.register_internal(spec, job)
        job.replicas.append(replica)
        state.move(replica, Phase.WAITING)
