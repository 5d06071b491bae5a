"""Notice, grace and stop: how a running job is brought to an end."""

from giveway._engine.costs import grace_at_limit, limit_reached_at
from giveway._engine.entry import ALLOCATED, JobInfo, Phase
from giveway._engine.standby import take_kept_place
from giveway._engine.state import State
from giveway._model.decisions import Finish, GiveNotice, Requeue, Stop
from giveway._model.job import Outcome
from giveway._model.reasons import (
    Cancelled,
    Exited,
    Preempted,
    Reclaimed,
    Resized,
    RunLost,
    StopReason,
    TimeLimitReached,
)

STUCK_AFTER = 30.0
"""How long past its deadline a job may take to go, before plans stop counting on it."""


def give_notice(state: State, entry: JobInfo, reason: StopReason, grace: float) -> None:
    begin_stopping(state, entry, reason, state.now + grace)
    state.decisions.append(GiveNotice(entry.job.id, reason, entry.deadline))


def begin_stopping(state: State, entry: JobInfo, reason: StopReason, deadline: float) -> None:
    entry.stop_reason, entry.deadline, entry.stop_sent = reason, deadline, entry.outside
    state.move(entry, Phase.STOPPING)
    state.alarms.set(entry, deadline + STUCK_AFTER * entry.outside)


def request_stop(state: State, entry: JobInfo, reason: StopReason) -> None:
    if entry.phase is Phase.RUNNING and not entry.outside:
        give_notice(state, entry, reason, grace_at_limit(entry, state.policy.preemption))


def shorten_grace(state: State, entry: JobInfo, grace: float) -> None:
    if entry.stop_reason and not entry.stop_sent and state.now + grace < entry.deadline:
        entry.deadline = state.now + grace
        state.alarms.set(entry, entry.deadline)
        state.decisions.append(GiveNotice(entry.job.id, entry.stop_reason, entry.deadline))


def stop_now(state: State, entry: JobInfo) -> None:
    if entry.stop_reason and not entry.stop_sent:
        entry.stop_sent, entry.deadline = True, state.now
        state.alarms.set(entry, state.now + STUCK_AFTER)
        state.decisions.append(Stop(entry.job.id, entry.stop_reason))


def note_save(state: State, entry: JobInfo, at: float, since_notice: bool) -> None:
    if entry.phase in ALLOCATED:
        entry.saved_at, entry.exposure = min(max(at, entry.started_at), state.now), None
        state.touch()
        if since_notice:
            stop_now(state, entry)


def cancel(state: State, entry: JobInfo, reason: Cancelled) -> None:
    if entry.phase in (Phase.WAITING, Phase.NOMINATED):
        state.move(entry, Phase.CLOSED)
        state.decisions.append(Finish(entry.job.id, reason, Outcome.CANCELLED))
    elif entry.phase is Phase.RUNNING:
        begin_stopping(state, entry, reason, state.now)
        stop_now(state, entry)
    elif entry.stop_sent:
        entry.stop_reason = reason
        state.decisions.append(Stop(entry.job.id, reason))
    else:
        entry.stop_reason = reason
        stop_now(state, entry)


def watch_time_limit(state: State, entry: JobInfo) -> None:
    if entry.phase is Phase.RUNNING and not entry.outside:
        state.alarms.set(entry, limit_reached_at(entry, entry.started_at))


def has_more_time(entry: JobInfo) -> bool:
    """Whether the time limit that the job is being stopped for has been raised since."""
    reason, limit = entry.stop_reason, entry.job.time_limit
    return isinstance(reason, TimeLimitReached) and (limit is None or limit > reason.limit)


def ring(state: State, entry: JobInfo) -> None:
    """A job's alarm went off."""
    if entry.standby:
        state.withdraw(entry)
    elif entry.phase is Phase.RUNNING:
        request_stop(state, entry, TimeLimitReached(entry.job.time_limit or 0))
    elif not entry.stop_sent:
        stop_now(state, entry)
    else:
        state.drop_standby(entry.job.id)
        state.move(entry, Phase.STUCK)


def finish(state: State, entry: JobInfo, interrupted: bool) -> None:
    """Nothing of the run is left: the job queues again with its age kept, or is closed."""
    job, reason, more_time = entry.job, entry.stop_reason, has_more_time(entry)
    limit_at = limit_reached_at(entry, entry.started_at)
    entry.stop_reason = entry.saved_at = None
    state.alarms.set(entry, None)
    if not interrupted or entry.outside:
        closing = Finish(job.id, Exited(), Outcome.FINISHED)
    elif isinstance(reason, Cancelled):
        closing = Finish(job.id, reason, Outcome.CANCELLED)
    elif isinstance(reason, Reclaimed):
        closing = Finish(job.id, reason, Outcome.RECLAIMED)
    elif isinstance(reason, Resized) and limit_at is not None and limit_at <= state.now:
        closing = Finish(job.id, TimeLimitReached(job.time_limit or 0), Outcome.TIMED_OUT)
    elif isinstance(reason, TimeLimitReached) and not (more_time and job.comes_back):
        closing = Finish(job.id, reason, Outcome.TIMED_OUT)
    elif not job.comes_back:
        closing = Finish(job.id, reason or RunLost(), Outcome.PREEMPTED)
    else:
        entry.preemptions += isinstance(reason, Preempted)
        ran = entry.time_used + state.now - entry.started_at
        entry.time_used = ran if isinstance(reason, Resized) else 0
        entry.waiting_since = state.now
        state.move(entry, Phase.WAITING)
        state.decisions.append(Requeue(job.id, reason or RunLost()))
        take_kept_place(state, entry)
        return
    state.move(entry, Phase.CLOSED)
    if not entry.outside:
        state.decisions.append(closing)
