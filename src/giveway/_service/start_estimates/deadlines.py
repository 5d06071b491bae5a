"""This module says whether a job's deadline looks safe, if the job needs all of its time limit."""

from giveway._engine import ALLOCATED, JobView, Phase
from giveway._model.calendar import DeadlineState
from giveway._model.reasons import Booked
from giveway._protocol.status import DeadlineVerdict
from giveway._service.start_estimates.forecast import Prospect, StartEstimate

_ROUGH_WAITS_ARE_OFF_BY = 3


def _safe(grounds: str) -> DeadlineVerdict:
    return {"verdict": "safe", "text": f"Its deadline looks safe: {grounds}."}


def _in_danger(grounds: str) -> DeadlineVerdict:
    return {"verdict": "in-danger", "text": f"Its deadline is in danger: {grounds}."}


def _unknown(grounds: str) -> DeadlineVerdict:
    text = f"Giveway cannot tell whether its deadline is safe: {grounds}."
    return {"verdict": "unknown", "text": text}


NOT_WORKED_OUT = _unknown("the estimate took too long")
ONLY_THE_FIRST_TASK = _unknown("a dry run looks only at the first task")
RUNS_IN_TIME = _safe("its time limit ends before it, unless the job is interrupted")


def plain_verdict(view: JobView) -> DeadlineVerdict | None:
    """Return the verdict on a job that is too late whatever else happens."""
    assert view.deadline
    if view.deadline.state is DeadlineState.MISSED:
        return {"verdict": "missed", "text": "It has missed its deadline, and carries on."}
    if view.deadline.state is DeadlineState.AT_RISK:
        return _in_danger(
            "it has too little time left to run in, if it needs all of its time limit"
        )
    return None


def judge(
    view: JobView, prospect: Prospect, estimate: StartEstimate, now: float
) -> DeadlineVerdict:
    """Go by the forecast as far as it holds, then by like jobs, and then by a rough start."""
    if verdict := plain_verdict(view):
        return verdict
    is_running = view.phase in ALLOCATED
    if prospect.is_in_time is False and prospect.is_cleared:
        return _in_danger("it has to give way to the calendar, and may not be back in time")
    if is_running and prospect.is_in_time is False:
        return _in_danger("it has to give way to another job, and may not be back in time")
    if is_running:
        return RUNS_IN_TIME
    if prospect.is_in_time:
        when = " once it is promoted" if prospect.is_promoted else ""
        return _safe(f"it should end in time{when}, unless new jobs go ahead of it")
    if prospect.is_in_time is False and isinstance(estimate.reason, Booked):
        return _in_danger("the GPUs that it needs are set aside until too late")
    if prospect.is_in_time is False and not estimate.is_open_ended:
        return _in_danger("it ends too late if it and the jobs ahead run to their time limits")
    if view.phase is Phase.GATED:  # So is a sweep, whose next start says nothing of its last.
        return _unknown("there is no estimate of its end")
    return _judge_by_the_wait(view, estimate, now)


def _judge_by_the_wait(view: JobView, estimate: StartEstimate, now: float) -> DeadlineVerdict:
    assert view.deadline
    slack = view.deadline.latest_start - now
    if estimate.like_jobs:
        if estimate.like_jobs["within"] <= slack:
            return _safe("most like jobs started sooner than it has to")
        return _in_danger("like jobs have often waited about as long as it can, or longer")
    if estimate.start_at is None and isinstance(estimate.reason, Booked):
        return _unknown("the GPUs that it needs are set aside, and it has no estimated start")
    if estimate.start_at is None or estimate.is_open_ended:
        return _unknown("its start depends on when other jobs end")
    wait = estimate.start_at - now
    if wait > slack:
        return _in_danger("it is likely to start too late if the jobs ahead run to their limits")
    if wait * _ROUGH_WAITS_ARE_OFF_BY <= slack:
        return _safe("even by a rough estimate, it starts well in time")
    return _unknown("there is only a rough estimate of its start, and little time to spare")
