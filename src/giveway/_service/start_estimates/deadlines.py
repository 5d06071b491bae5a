"""This module says whether a job's deadline looks safe, if the job needs all of its time limit."""

from giveway._engine import ALLOCATED, JobView, Phase
from giveway._model.calendar import DeadlineState
from giveway._model.reasons import Booked, Reason
from giveway._protocol.status import DeadlineVerdict
from giveway._service.start_estimates.forecast import Prospect, StartEstimate

_ROUGH_WAITS_ARE_OFF_BY = 3
_IN_DANGER = "Its deadline is in danger: "


def _safe(grounds: str) -> DeadlineVerdict:
    return {"verdict": "safe", "text": f"Its deadline looks safe: {grounds}."}


def _in_danger(grounds: str) -> DeadlineVerdict:
    return {"verdict": "in-danger", "text": f"{_IN_DANGER}{grounds}."}


def danger_in(verdict: DeadlineVerdict) -> str | None:
    """Return the clause on why a deadline is in danger, if a verdict says that it is."""
    is_in_danger = verdict["verdict"] == "in-danger"
    return verdict["text"].removeprefix(_IN_DANGER).removesuffix(".") if is_in_danger else None


def _unknown(grounds: str) -> DeadlineVerdict:
    text = f"Giveway cannot tell whether its deadline is safe: {grounds}."
    return {"verdict": "unknown", "text": text}


NOT_WORKED_OUT = _unknown("the estimate took too long")
ONLY_THE_FIRST_TASK = _unknown("a dry run looks only at the first task")
_RUNS_AGAIN = _unknown("it is queued again at its time limit, and may need any number of runs")


def verdict_if_undisturbed(view: JobView) -> DeadlineVerdict:
    """Return the verdict on a running job that nothing is known to stop."""
    if view.job.requeue_at_limit:
        return _RUNS_AGAIN
    return _safe("its time limit ends before it, unless the job is interrupted")


def plain_verdict(view: JobView) -> DeadlineVerdict | None:
    """Return the verdict on a job that is too late whatever else happens."""
    deadline = view.deadline
    assert deadline
    if deadline.state is DeadlineState.MISSED:
        return {"verdict": "missed", "text": "It has missed its deadline, and carries on."}
    if deadline.begins_at is not None and deadline.begins_at >= deadline.at:
        return _in_danger("its --begin is after the deadline")
    if verdict := _if_it_never_fits(view, view.reason):
        return verdict
    # An earlier forecast must not be taken as proof, or no job would ever be out of danger again.
    if deadline.state is DeadlineState.AT_RISK and not deadline.is_only_forecast:
        lack = "it has too little time left to run in, if it needs all of its time limit"
        return _in_danger(deadline.danger or lack)
    if deadline.begins_at is not None and deadline.begins_at > deadline.latest_start + 1:
        return _in_danger("its --begin is after its latest start")
    return None


def _if_it_never_fits(view: JobView, reason: Reason | None) -> DeadlineVerdict | None:
    assert view.deadline
    if not (isinstance(reason, Booked) and reason.repeat):
        return None
    if reason.repeats_until is not None and reason.repeats_until < view.deadline.latest_start:
        return None
    return _in_danger(f"as it is, it never fits between the periods of {reason.period.title}")


def judge(
    view: JobView, prospect: Prospect, estimate: StartEstimate, now: float
) -> DeadlineVerdict:
    """Go by the forecast as far as it holds, then by like jobs, and then by a rough start."""
    verdict = (
        plain_verdict(view)
        or _if_it_never_fits(view, estimate.reason)
        or _judge_by_the_forecast(view, prospect, estimate)
        or _judge_by_the_wait(view, estimate, now)
    )
    return _RUNS_AGAIN if view.job.requeue_at_limit and verdict["verdict"] == "safe" else verdict


def _judge_by_the_forecast(
    view: JobView, prospect: Prospect, estimate: StartEstimate
) -> DeadlineVerdict | None:
    is_late = prospect.is_in_time is False
    if is_late and (period := prospect.cleared_for):
        return _in_danger(f"it has to give way to {period.title}, and may not be back in time")
    if view.phase in ALLOCATED and is_late:
        return _in_danger("it has to give way to another job, and may not be back in time")
    if view.phase in ALLOCATED:
        return verdict_if_undisturbed(view)
    if prospect.is_in_time:
        when = " once it is promoted" if prospect.is_promoted else ""
        return _safe(f"it should end in time{when}, unless new jobs go ahead of it")
    if not is_late:
        return None
    if period := prospect.kept_off_by:
        return _in_danger(f"the GPUs that it needs are set aside for {period.title} until too late")
    if estimate.is_open_ended:
        return None
    if view.is_sweep:
        return _in_danger("its last task ends too late if every job runs to its time limit")
    return _in_danger("it ends too late if it and the jobs ahead run to their time limits")


def _judge_by_the_wait(view: JobView, estimate: StartEstimate, now: float) -> DeadlineVerdict:
    assert view.deadline
    # A sweep's next start says nothing of its last.
    if view.is_sweep or (view.phase is Phase.GATED and estimate.start_at is None):
        return _unknown("there is no estimate of its end")
    since = view.deadline.begins_at or now
    slack = view.deadline.latest_start - since
    if estimate.like_jobs:
        if estimate.like_jobs["within"] <= slack:
            return _safe("most like jobs started sooner than it has to")
        return _in_danger("like jobs have often waited about as long as it can, or longer")
    if estimate.start_at is None and isinstance(estimate.reason, Booked):
        return _unknown("the GPUs that it needs are set aside, and it has no estimated start")
    if estimate.start_at is None:
        return _unknown("its start depends on when other jobs end")
    wait = estimate.start_at - since
    if wait > slack and estimate.is_open_ended:
        return _unknown("it starts in time only if jobs with no time limit end soon enough")
    if wait > slack:
        return _in_danger("by a rough estimate, it starts too late")
    if wait * _ROUGH_WAITS_ARE_OFF_BY <= slack:
        return _safe("even by a rough estimate, it starts well in time")
    return _unknown("there is only a rough estimate of its start, and little time to spare")
