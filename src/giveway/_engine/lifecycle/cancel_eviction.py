"""This module withdraws a notice whose cause has gone, so that the job runs on."""

from giveway._engine.base.job_info import JobInfo, Phase
from giveway._engine.lifecycle import stopping
from giveway._engine.placement.affinity import InterPodAffinity
from giveway._engine.rules.clearing import bookings_to_leave, notice_due_at
from giveway._engine.state import State
from giveway._model.decisions import CancelEviction
from giveway._model.reasons import Preempted


def cancel_eviction(state: State, job: JobInfo) -> bool:
    """Let a stopping job run on if it still can, and say whether it does."""
    is_acting_on_notice = job.stop_sent or job.spec.checkpointing.on_notice or job.spec.max_devices
    if is_acting_on_notice or not _place_is_still_free(state, job):
        return False
    holders = filter(None, map(state.jobs.get, job.spec.stops_with))
    if any(holder.stop_reason == job.stop_reason for holder in holders):
        return False
    for booking in bookings_to_leave(state, job, protected=False):
        if notice_due_at(state, job, booking) <= state.now:
            return False
    job.protected = False  # Its share of the cap may have gone to another job.
    job.stop_reason = None
    state.move(job, Phase.RUNNING)
    stopping.watch_run(state, job)
    state.quotas.refresh_quota_classes(state.now)
    state.decisions.append(CancelEviction(job.id, state.admitted(job)))
    return True


def cancel_unneeded_evictions(state: State, *, preemptors_have_tried: bool) -> bool:
    """Cancel each preemption whose place nobody wants any longer, and say whether there was one.

    A preemptor that has lost its nomination may win the same place again, so it tries first.
    """
    cancelled_any = False
    for job in list(state.stopping):
        if not isinstance(job.stop_reason, Preempted):
            continue
        if preemptor := state.jobs.get(job.stop_reason.preemptor):
            may_try_again = preemptor.phase is Phase.WAITING and not preemptors_have_tried
            if may_try_again or state.now >= job.grace_ends:
                continue
        if cancel_eviction(state, job):
            cancelled_any = True
    return cancelled_any


def _place_is_still_free(state: State, job: JobInfo) -> bool:
    """Say whether the job could go back into the plan. Its node need not be open to new work."""
    cluster = state.cluster
    if not cluster.has_room_for(job.placement, as_allocated=False):
        return False
    if state.limits_for(job, job.usage).obstacle():
        return False
    affinity = InterPodAffinity(cluster, job.request, (cluster.planned_tasks,))
    for binding in job.placement:
        if affinity.filter_anti_affinity(cluster.nodes[binding.node], binding.task):
            return False
    # A nominated job may have needed it gone, to keep a topology spread even.
    nodes = job.nodes
    return not any(
        binding.node in nodes and binding.task.constraints and binding.task.constraints.spread
        for reservation in state.all_reservations()
        if reservation.is_firm
        for binding in reservation.placement
    )
