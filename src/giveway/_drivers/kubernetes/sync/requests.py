"""This module acts on what users ask of running jobs: to cancel, requeue or update them."""

from collections.abc import Iterable, Iterator
from typing import NamedTuple

from msgspec.structs import replace

from giveway._drivers.kubernetes.sync.desired_jobs import PodJob
from giveway._drivers.kubernetes.sync.gang_attributes import (
    conflict_among,
    deadline_problem,
    gang_attributes,
)
from giveway._engine import Engine
from giveway._kube.translate.attributes import JobAttributes
from giveway._kube.translate.steering import NEW_TIER, NEW_TIME_LIMIT, NO_STEERING, requeued_by
from giveway._model.events import Adopted, CancelRequested, Event, StopRequested
from giveway._model.reasons import Cancelled, Requeued
from giveway._policy.admission import time_limit_for
from giveway._protocol.errors import UserError
from giveway._protocol.units import show_duration

UPDATABLE = (
    "tier",
    "has_explicit_tier",
    "untiered_service",
    "time_limit",
    "deadline",
    "escalate_to",
)
"""These are the attributes that a change can give other values."""


class Update(NamedTuple):
    """This is the answer to a user's change to a running job."""

    job: PodJob
    attributes: JobAttributes | None = None
    """What the job has from now on, unless the change is refused."""
    refusal: str = ""


def stop_requests(jobs: Iterable[PodJob], now: float) -> Iterator[Event]:
    """Yield an event for each running job that is cancelled, or has a new request to requeue."""
    for desired in jobs:
        pods = desired.pods
        if not _is_running(desired) or all(info.steering is NO_STEERING for info in pods):
            continue
        if any(info.bound_record.stopping or info.no_eviction_until > now for info in pods):
            continue
        job = desired.job
        if user := next(filter(None, (info.steering.cancelled_by for info in pods)), None):
            uses_notice = job.checkpointing.on_notice or job.grace is not None
            if uses_notice or any(info.bound_record.has_reported for info in pods):
                yield StopRequested(job.id, Cancelled(user))
            else:
                yield CancelRequested(job.id, user)
            continue
        request = next(filter(None, (info.new_requeue_request for info in pods)), None)
        if request and desired.attributes.requeue:
            yield StopRequested(job.id, Requeued(requeued_by(request)))


def update_of(desired: PodJob, engine: Engine, now: float) -> Update | None:
    """Answer a change to the `new-` keys of a running job, which the engine must know already."""
    if not _is_running(desired):
        return None
    changed = {
        key
        for info in desired.pods
        for key, _ in info.changes.items() ^ info.bound_record.changes.items()
    }
    if not changed:
        return None
    try:
        attributes = _updated(desired, changed, engine)
        _check_time_limit(desired, attributes, changed, engine, now)
    except UserError as error:
        return Update(desired, refusal=str(error))
    return Update(desired, attributes)


def _is_running(desired: PodJob) -> bool:
    return isinstance(desired.event, Adopted) and not desired.event.external


def _updated(desired: PodJob, changed: set[str], engine: Engine) -> JobAttributes:
    """The pods' keys were checked against the policy when they were parsed, as if they waited."""
    pods = desired.pods
    for info in pods:
        if info.attributes is None:
            raise UserError(str(info.not_schedulable))
    if problem := conflict_among(pods) or deadline_problem(pods, engine.policy):
        raise UserError(problem)
    running = desired.attributes
    stated = gang_attributes(pods)
    if stated.team != running.team:
        raise UserError(f"it runs for team {running.team}, and now names team {stated.team}.")
    if NEW_TIER not in changed and stated.escalate_to == running.tier:
        stated = stated.promoted_to(running.tier)
    time_limit = stated.time_limit
    untiered_service = running.untiered_service and stated.untiered_service
    if not untiered_service and (tier := engine.policy.tier(stated.tier)):
        time_limit = time_limit_for(tier, time_limit)
    return replace(
        running,
        tier=stated.tier,
        has_explicit_tier=stated.has_explicit_tier,
        untiered_service=untiered_service,
        time_limit=time_limit,
        deadline=stated.deadline,
        escalate_to=stated.escalate_to,
    )


def _check_time_limit(
    desired: PodJob, new: JobAttributes, changed: set[str], engine: Engine, now: float
) -> None:
    limit = new.time_limit
    if limit == desired.attributes.time_limit:
        return
    started_at = min(info.bound_record.started_at for info in desired.pods)
    if limit and NEW_TIME_LIMIT not in changed and started_at + limit < now:
        raise UserError(
            f"it is past the {show_duration(limit)} that it would get in tier '{new.tier}', and "
            f"would be stopped. To move it anyway, set {NEW_TIME_LIMIT} too."
        )
    for period, would_stay in engine.periods_outlasted(desired.job.id, limit):
        if would_stay:
            raise UserError(
                f"that time limit puts it in the way of {period.title}, "
                "and it would not be stopped for that."
            )
