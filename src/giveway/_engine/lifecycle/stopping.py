"""This module brings a run to its end: notice, then grace, then a stop."""

from msgspec.structs import replace

from giveway._engine.base.backoff import AFTER_A_FAILED_RUN
from giveway._engine.base.job_info import ALLOCATED, JobInfo, Phase
from giveway._engine.base.reservation import RESTART
from giveway._engine.base.timers import earliest
from giveway._engine.lifecycle import gates
from giveway._engine.lifecycle.restarts import reserve_for_restart, take_restart_reservation
from giveway._engine.rules.clearing import next_to_clear, notice_due_at, stop_due_at
from giveway._engine.rules.grace import full_grace_for, grace_for, time_limit_at, time_to_clear
from giveway._engine.state import State
from giveway._model.decisions import Finish, GiveNotice, Requeue, Stop
from giveway._model.gates import Gate
from giveway._model.job import Checkpointing, Outcome
from giveway._model.progress import JobProgress
from giveway._model.reasons import (
    Cancelled,
    Cleared,
    Exited,
    Preempted,
    Reason,
    Reclaimed,
    Requeued,
    Resized,
    RunLost,
    StopReason,
    TimeLimitReached,
)

STUCK_AFTER = 30.0
"""How long past its deadline a job may take to go, before plans stop counting on it."""
MOST_TIME_OUTS = 100
"""A job that is queued again at its time limit may be getting nowhere, so that too has an end."""


# Notice and stop.


def give_notice(state: State, job: JobInfo, reason: StopReason, grace: float) -> None:
    begin_stopping(state, job, reason, state.now + grace)
    state.decisions.append(GiveNotice(job.id, reason, job.grace_ends))


def give_notice_to_sharers(state: State, job: JobInfo, grace_cap: float) -> None:
    """Stop the jobs that use a stopping job's GPUs too, since those are free only once all go."""
    assert job.stop_reason is not None
    for sharer in state.stopped_with(job):
        grace = grace_for(sharer, grace_cap, state.policy.preemption)
        give_notice(state, sharer, job.stop_reason, grace)


def begin_stopping(state: State, job: JobInfo, reason: StopReason, deadline: float) -> None:
    """Move a job to STOPPING, without telling the driver."""
    job.stop_reason = reason
    job.grace_ends = deadline
    # Whoever started an external job stops it too, so the engine only waits for it to go.
    job.stop_sent = job.external
    time_to_go = STUCK_AFTER if job.external else 0.0
    state.move(job, Phase.STOPPING)
    state.timers.set(job, deadline + time_to_go)


def request_stop(state: State, job: JobInfo, reason: StopReason) -> None:
    """Give notice for a reason other than preemption, and so with the job's full grace."""
    if job.phase is Phase.RUNNING and not job.external:
        give_notice(state, job, reason, full_grace_for(job, state.policy.preemption))


def shorten_grace(state: State, job: JobInfo, grace: float) -> None:
    if job.stop_reason and not job.stop_sent and state.now + grace < job.grace_ends:
        job.grace_ends = state.now + grace
        state.timers.set(job, job.grace_ends)
        state.decisions.append(GiveNotice(job.id, job.stop_reason, job.grace_ends))


def stop_now(state: State, job: JobInfo) -> None:
    """End the grace of a job that is under notice."""
    if job.stop_reason and not job.stop_sent:
        job.stop_sent = True
        job.grace_ends = state.now
        state.timers.set(job, state.now + STUCK_AFTER)
        state.decisions.append(Stop(job.id, job.stop_reason))


def skip_unused_grace(state: State, job: JobInfo) -> None:
    """Stop a victim that is not looking for its notice, unless it could use the time even so."""
    spec = job.spec
    saves = spec.checkpointing != Checkpointing() or job.progress.checkpoints.at is not None
    wants_time = saves or spec.interactive or spec.grace is not None
    is_victim = isinstance(job.stop_reason, Preempted)
    if state.policy.preemption.skip_unused_grace and is_victim and not wants_time:
        stop_now(state, job)


def note_save(state: State, job: JobInfo, at: float, since_notice: bool) -> None:
    if job.phase not in ALLOCATED:
        return
    job.saved_at = min(max(at, job.started_at), state.now)
    state.note_cost_changed(job)
    if since_notice:
        stop_now(state, job)


def cancel(state: State, job: JobInfo, reason: Cancelled) -> None:
    if job.phase not in ALLOCATED:
        sweep = state.gated.sweeps.get(job.id)
        gates.cancel_waiting(state, job, reason)
        for task in list(sweep.active) if sweep else ():
            cancel(state, task, reason)
    elif job.phase is Phase.RUNNING:
        begin_stopping(state, job, reason, state.now)
        stop_now(state, job)
    elif job.stop_sent:
        # The driver has to learn that the job will not come back.
        job.stop_reason = reason
        state.decisions.append(Stop(job.id, reason))
    else:
        job.stop_reason = reason
        stop_now(state, job)


# Timers.


def watch_run(state: State, job: JobInfo) -> None:
    """Set a running job's timer to its notice: at its time limit, or for the calendar."""
    if job.phase is Phase.RUNNING and not job.external:
        notice_at = time_limit_at(job, job.started_at)
        if booking := next_to_clear(state, job):
            notice_at = earliest(notice_at, notice_due_at(state, job, booking))
        state.timers.set(job, notice_at)


def _give_due_notice(state: State, job: JobInfo) -> None:
    limit_at = time_limit_at(job, job.started_at)
    booking = next_to_clear(state, job)
    if limit_at is not None and limit_at <= state.now:
        request_stop(state, job, TimeLimitReached(job.spec.time_limit or 0))
    elif booking and notice_due_at(state, job, booking) <= state.now:
        grace = full_grace_for(job, state.policy.preemption)
        # At short notice, a job that saves is let finish that, even if the period begins late.
        if not (booking.period.has_begun(state.now) or job.spec.checkpointing.on_notice):
            grace = min(grace, max(0, stop_due_at(job, booking) - time_to_clear(0) - state.now))
        give_notice(state, job, Cleared(booking.period), grace)
        give_notice_to_sharers(state, job, grace)
        if not booking.touches(job.placement):
            reserve_for_restart(state, job, job.placement)  # It loses only its extra devices.
    else:
        watch_run(state, job)


def has_more_time(job: JobInfo) -> bool:
    """Say whether the time limit for which the job is being stopped has since been raised."""
    if not isinstance(job.stop_reason, TimeLimitReached):
        return False
    return job.spec.time_limit is None or job.spec.time_limit > job.stop_reason.limit


def fire_timer(state: State, job: JobInfo) -> None:
    """Act on a job's timer, whose meaning depends on the job's phase."""
    if job.phase is Phase.RUNNING:
        _give_due_notice(state, job)
    elif not job.stop_sent:
        stop_now(state, job)
    else:
        state.release(state.reservations[RESTART].get(job.id))
        state.move(job, Phase.STUCK)


# The end of a run.


def end_run(state: State, job: JobInfo, interrupted: bool, exit_code: int | None) -> None:
    """Finish a job of whose run nothing is left, or queue it again."""
    if isinstance(job.stop_reason, Resized):
        limit_at = time_limit_at(job, job.started_at)
        if limit_at is not None and limit_at <= state.now:
            job.stop_reason = TimeLimitReached(job.spec.time_limit or 0)
    finish = _finish_of(job) if interrupted else _finish_at_exit(job, exit_code)
    reason = (job.stop_reason or RunLost()) if interrupted else Exited(exit_code)
    job.stop_reason = None
    job.saved_at = None
    if job.external:
        state.move(job, Phase.FINISHED)
    elif finish:
        gates.finish(state, job, finish, succeeded=not interrupted and exit_code == 0)
    else:
        progress = job.progress.after_requeue(reason, state.now, state.now - job.started_at)
        job.progress = progress.after_saving(
            job.spec.checkpointing, reason, job.started_at, state.now
        )
        state.move(job, Phase.WAITING)
        state.decisions.append(Requeue(job.id, reason))
        take_restart_reservation(state, job)
        if gate := _gate_after_run(state, job, reason):
            gates.set_gate(state, job, gate)


def _gate_after_run(state: State, job: JobInfo, reason: Reason) -> Gate | None:
    """Return None if the job keeps its age, as it does when it was stopped for others' sake."""
    if isinstance(reason, Exited):
        pause = AFTER_A_FAILED_RUN.after(job.progress.retries)
        return replace(job.gate or Gate(), not_before=state.now + pause, is_back_off=True)
    has_had_its_turn = isinstance(reason, TimeLimitReached) and job.spec.requeue_at_limit
    if has_had_its_turn or isinstance(reason, Requeued):
        return job.gate or Gate()
    return job.gate


def _finish_at_exit(job: JobInfo, exit_code: int | None) -> Finish | None:
    """Return how a job leaves whose command has ended by itself, or None if it gets a retry."""
    has_a_retry = exit_code and job.progress.retries < job.spec.retries
    if has_a_retry and not isinstance(job.stop_reason, Cancelled | Reclaimed):
        return None
    return Finish(job.id, Exited(), Outcome.FINISHED)


def goes_on_at_limit(requeue_at_limit: bool, progress: JobProgress) -> bool:
    """Say whether a job that has reached its time limit is queued again."""
    return requeue_at_limit and progress.time_outs < MOST_TIME_OUTS


def _finish_of(job: JobInfo) -> Finish | None:
    """Return how a job leaves whose run was interrupted, or None if it is to run again."""
    reason = job.stop_reason
    if isinstance(reason, Cancelled):
        return Finish(job.id, reason, Outcome.CANCELLED)
    if isinstance(reason, Reclaimed):
        return Finish(job.id, reason, Outcome.RECLAIMED)
    has_time = has_more_time(job) or goes_on_at_limit(job.spec.requeue_at_limit, job.progress)
    if isinstance(reason, TimeLimitReached) and not (has_time and job.spec.comes_back):
        return Finish(job.id, reason, Outcome.TIMED_OUT)
    if not job.spec.comes_back:
        return Finish(job.id, reason or RunLost(), Outcome.PREEMPTED)
    return None
