"""This module turns any group of pods into jobs."""

import logging

from msgspec.structs import replace

from giveway._drivers.kubernetes.sync.desired_jobs import GroupJobs, JobBuilder, keep_waiting
from giveway._drivers.kubernetes.sync.gangs import GangBuilder
from giveway._drivers.kubernetes.sync.gating.gates import CircularDependency
from giveway._kube.translate.not_schedulable import PendingReason

log = logging.getLogger(__name__)

_CIRCLE_CHECKED_EVERY = 5.0
"""A circle of dependencies can be broken at any of its Jobs, which a pod does not watch."""


def jobs_from_pods(builder: JobBuilder) -> GroupJobs:
    """Return the jobs of the builder's group, and note on each pod its job or why it has none."""
    group = builder.group
    for info in group.pods:
        info.job_id = None
        info.group_not_schedulable = None
    if group.claim:
        result = GroupJobs(list(filter(None, [builder.claim_job(group.claim)])))
    elif group.is_gang:
        result = _gang_jobs(builder)
    else:
        result = GroupJobs(list(filter(None, map(builder.single_pod_job, group.pods))))
    for desired in result.jobs:
        for info in desired.pods:
            info.job_id = desired.job.id

    # To snooze one pod is to snooze its whole gang.
    if snoozed_until := max((info.snoozed_until for info in group.pods), default=0):
        result.jobs = [replace(desired, snoozed_until=snoozed_until) for desired in result.jobs]

    for info in group.pods:
        result.recheck_at.append(info.no_eviction_until)
        if isinstance(info.group_not_schedulable, CircularDependency):
            result.recheck_at.append(builder.now + _CIRCLE_CHECKED_EVERY)
        if info.bind_failure:
            result.recheck_at.append(info.bind_failure.retry_at)
    result.recheck_at = [moment for moment in result.recheck_at if moment > builder.now]
    return result


def _gang_jobs(builder: JobBuilder) -> GroupJobs:
    try:
        return GangBuilder(builder).build()
    except Exception as error:
        # Whatever one gang says, its pods must count and the others must be scheduled.
        group = builder.group
        log.exception("cannot read gang %s", group.id)
        keep_waiting(
            group.pods, f"Giveway cannot read its gang: {error}", PendingReason.UNSUPPORTED
        )
        live = [info for info in group.pods if info.is_live]
        return GroupJobs(list(filter(None, map(builder.external_job, live))))
