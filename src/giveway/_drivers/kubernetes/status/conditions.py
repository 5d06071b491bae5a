"""This module shows why each pending pod waits, in its PodScheduled condition and in an Event."""

import math
import re
from collections.abc import Callable
from datetime import UTC
from functools import cache, partial
from typing import NamedTuple

from msgspec.structs import replace

from giveway._drivers.kubernetes.background_writer import BackgroundWriter, timestamp
from giveway._drivers.kubernetes.driver import KubernetesDriver
from giveway._drivers.kubernetes.sync.pod_info import PodInfo
from giveway._engine import JobView
from giveway._kube.client.api import STRATEGIC_MERGE, Api, ApiError
from giveway._kube.stored.status import (
    NODES_WOULD_NOT_HELP,
    SERVICES_ARE_EXEMPT,
    checksum_of_condition,
)
from giveway._kube.translate.not_schedulable import AT_A_GATE, PendingReason
from giveway._model.calendar import Period
from giveway._model.events import Adopted
from giveway._model.reasons import (
    HELD_BY_POLICY,
    AwaitingJobs,
    AwaitingLayout,
    AwaitingRelease,
    AwaitingTasks,
    Booked,
    InsufficientGpus,
    LayoutStays,
    NotBefore,
    OnHold,
    PreemptionOff,
    Reason,
    VictimsCannotSave,
)
from giveway._protocol.dates import show_moment, show_period

# These are reasons of the condition. Autoscalers add nodes for a pod with exactly the first.
_UNSCHEDULABLE = "Unschedulable"
_WAITING_FOR_VICTIMS = "WaitingForVictims"
_HELD_BY_POLICY = "HeldByPolicy"

_REASONS_AT_GATES: dict[type[Reason], PendingReason] = {
    OnHold: PendingReason.ON_HOLD,
    AwaitingJobs: PendingReason.WAITING_FOR_JOBS,
    NotBefore: PendingReason.WAITING_TO_BEGIN,
    AwaitingTasks: PendingReason.WAITING_FOR_TURN,
}

_SAME_REASON_AT_MOST_EVERY = 20.0
_CLAIM_IS_MADE_WITHIN = 2.0
"""Every new pod waits a moment for its template's claim, which is not worth a warning."""
_EDITED = (
    PendingReason.WAITING_FOR_VOLUME,
    PendingReason.WAITING_FOR_CLAIM,
    PendingReason.INVALID,
    PendingReason.ON_HOLD,
    PendingReason.WAITING_TO_BEGIN,
)
"""The words for these change only with a claim or a key, and the old ones are then false."""

_DATES = ". They are set aside from "


class PendingStatus(NamedTuple):
    """This is what a pending pod's status should say."""

    reason: str
    kind: str
    """What sort of message it is. This leaves out counts and countdowns, which always change."""
    message: str
    nominated_node: str = ""

    @property
    def is_in_queue(self) -> bool:
        return self.reason in (_UNSCHEDULABLE, _WAITING_FOR_VICTIMS, _HELD_BY_POLICY)

    def has_reason_of(self, other: "PendingStatus") -> bool:
        return self.reason == other.reason and self.nominated_node == other.nominated_node


def pending_statuses(driver: KubernetesDriver) -> dict[PodInfo, PendingStatus]:
    """Return why each pending pod waits, in the words of the driver or else of the engine."""
    statuses = {
        info: PendingStatus(why.reason, str(why), str(why), info.assumed_node or "")
        for info, why in driver.pods.being_prepared.items()
    }
    if not driver.pods.pending:
        return statuses
    now = driver.clock.now()
    short_of_nodes = driver.engine.short_of_nodes()
    # This looks at every job, and few reasons need the answer.
    has_exempt_services = cache(partial(_has_exempt_services, driver))
    by_job: dict[str, PendingStatus] = {}
    nominated_nodes: dict[PodInfo, str] = {}
    for info in driver.pods.pending:
        job_id = info.job_id
        problem = info.why_not_schedulable(now)
        if not problem and not job_id:
            problem = info.group_not_schedulable
        if problem:
            statuses[info] = PendingStatus(problem.reason, str(problem), str(problem))
            continue
        if not job_id:
            continue
        if job_id not in by_job:
            view = driver.engine.job(job_id)
            if view is None:
                continue
            by_job[job_id] = _job_status(
                view, job_id in short_of_nodes, has_exempt_services, now, driver.loop.date_ahead
            )
            nominated_nodes |= _nominated_nodes(driver, view)
        status = by_job[job_id]._replace(nominated_node=nominated_nodes.get(info, ""))
        if status.reason == _UNSCHEDULABLE and (way := info.way_to_more_gpus):
            status = status._replace(kind=status.kind + way, message=f"{status.message} {way}")
        statuses[info] = status
    return statuses


def _has_exempt_services(driver: KubernetesDriver) -> bool:
    """Say whether any GPUs are held by a service that is not preempted because it names no tier."""
    return any(
        desired.attributes.untiered_service and desired.job.request.gpus
        for desired in driver.jobs.known.values()
        if not desired.job.preemptible and isinstance(desired.event, Adopted)
    )


def _job_status(
    view: JobView,
    is_short_of_nodes: bool,
    has_exempt_services: Callable[[], bool],
    now: float,
    date_ahead: float,
) -> PendingStatus:
    reason = view.reason
    message = reason.describe(now)
    if isinstance(reason, NotBefore):
        message = f"it is to begin at {show_moment(round(reason.until + date_ahead), UTC)}"
    if at_gate := _REASONS_AT_GATES.get(type(reason)):
        return PendingStatus(at_gate, message, f"{message}.")
    if isinstance(reason, InsufficientGpus) and has_exempt_services():
        message += SERVICES_ARE_EXEMPT
    kind = reason.kind
    if isinstance(reason, PreemptionOff | VictimsCannotSave):
        kind += f" {reason.shortage.kind}"
    if isinstance(reason, Booked):
        # A countdown would soon be wrong, as the condition is written again only for a new kind.
        kind += f" {reason.period} {reason.period.has_begun(now)}"
        message = _describe_by_dates(reason, now, date_ahead)
    if isinstance(reason, AwaitingLayout | LayoutStays):
        kind += f" {reason}"
        message = reason.describe(math.inf)  # This leaves out the countdown.
    if is_short_of_nodes:
        condition_reason = _UNSCHEDULABLE
    elif isinstance(reason, AwaitingRelease):
        condition_reason = _WAITING_FOR_VICTIMS
    else:
        condition_reason = _HELD_BY_POLICY
        if not isinstance(reason, (*HELD_BY_POLICY, AwaitingLayout)):
            message += NODES_WOULD_NOT_HELP
    return PendingStatus(condition_reason, kind, f"{message}.")


def _describe_by_dates(reason: Booked, now: float, date_ahead: float) -> str:
    # A period that begins and ends at this moment is described with no countdown.
    period = replace(reason.period, starts_at=now, ends_at=now)
    text = replace(reason, period=period, end_by=None, repeats_until=None).describe(now)
    if not reason.repeat and reason.end_by is not None and reason.end_by > now:
        joint = " or" if reason.could_save else "; it could use them if it"
        end_by = show_moment(round(reason.end_by + date_ahead), UTC)
        text += f"{joint} had a time limit that ended by {end_by}"
    return text + _dates_of(reason.period, date_ahead)


def _dates_of(period: Period, date_ahead: float) -> str:
    # Rounding keeps a date that is on the minute from being shown as the minute before.
    starts_at = round(period.starts_at + date_ahead)
    if period.ends_at is None:
        return f"{_DATES}{show_moment(starts_at, UTC)}"
    return _DATES + " until ".join(show_period(starts_at, round(period.ends_at + date_ahead), UTC))


def _nominated_nodes(driver: KubernetesDriver, view: JobView) -> dict[PodInfo, str]:
    """Match the pods of a job that waits for its victims with the nodes that it will get."""
    if not view.placement:
        return {}
    unmatched = list(view.placement)
    nodes = {}
    for info in driver.jobs.known[view.job.id].pods:
        binding = next(each for each in unmatched if each.task.as_requested() == info.task)
        unmatched.remove(binding)
        nodes[info] = binding.node
    return nodes


class _Written(NamedTuple):
    """This is a status that a pod has been given, and when."""

    status: PendingStatus
    at: float


class ConditionWriter:
    """This writes a pod's condition when the reason changes, and not whenever a number does."""

    def __init__(self, api: Api, driver: KubernetesDriver, writer: BackgroundWriter) -> None:
        self._api = api
        self._driver = driver
        self._writer = writer
        self._written: dict[PodInfo, _Written] = {}
        self._advised: dict[PodInfo, tuple[str, ...]] = {}
        """The warnings that each pending pod has been sent."""
        self.has_backlog = False
        """Whether something is left to write, even if nothing more changes."""

    def update(self, statuses: dict[PodInfo, PendingStatus]) -> None:
        """Queue a write for each pod whose condition is out of date."""
        now = self._driver.clock.now()
        self.has_backlog = False
        for info in self._written.keys() - statuses.keys():
            # A pod that is being bound is remembered, as it comes back if the bind fails.
            if not info.assumed_node or info.deleted:
                del self._written[info]
        for info, status in statuses.items():
            if info.warnings != self._advised.get(info, ()):
                self._writer.advise(info.pod, *info.warnings)
            self._update_pod(info, status, now)
        self._advised = {info: info.warnings for info in statuses}

    def checksums_of_current(
        self, statuses: dict[PodInfo, PendingStatus], job_ids: set[str]
    ) -> set[int]:
        """Return the checksums of these jobs' conditions in which only counts can be stale."""
        return {
            checksum_of_condition(info.job_id, written.status.message)
            for info, written in self._written.items()
            if info.job_id in job_ids
            and (status := statuses.get(info))
            and written.status.has_reason_of(status)
            and written.status.kind == status.kind
        }

    def _update_pod(self, info: PodInfo, status: PendingStatus, now: float) -> None:
        is_new = now - info.created_at < _CLAIM_IS_MADE_WITHIN
        if is_new and status.reason == PendingReason.WAITING_FOR_CLAIM:
            self.has_backlog = True
            return
        last = self._written.get(info)
        if last is None and _shows_already(info, status):
            condition = info.pod.condition("PodScheduled")
            assert condition
            self._written[info] = _Written(status._replace(message=condition.message), at=0.0)
            return
        if last and last.status.has_reason_of(status):
            if last.status.kind == status.kind:
                return
            if now - last.at < _SAME_REASON_AT_MOST_EVERY and status.reason not in _EDITED:
                self.has_backlog = True
                return
        self._written[info] = _Written(status, now)
        self._writer.enqueue((info, "condition"), partial(self._write, info, status))

    async def _write(self, info: PodInfo, status: PendingStatus) -> None:
        is_being_prepared = str(self._driver.pods.being_prepared.get(info)) == status.message
        if not info.is_pending and not is_being_prepared:
            self._written.pop(info, None)
            return
        pod = info.pod
        condition = {
            "type": "PodScheduled",
            "status": "False",
            "reason": status.reason,
            "message": status.message,
            "lastProbeTime": timestamp(),
        }
        if not pod.condition("PodScheduled"):
            condition["lastTransitionTime"] = timestamp()
        body = {
            # Without the version, this could land after the bind and call a bound pod unscheduled.
            "metadata": {"resourceVersion": pod.metadata.resource_version},
            "status": {
                "conditions": [condition],
                "nominatedNodeName": status.nominated_node or None,
            },
        }
        try:
            await self._api.patch(f"{pod.path}/status", body, STRATEGIC_MERGE)
        except ApiError as error:
            if error.status == 409:
                self._written.pop(info, None)
                self.has_backlog = True
            raise
        if status.nominated_node or status.reason in (
            _WAITING_FOR_VICTIMS,
            PendingReason.WAITING_FOR_GANG,
            *AT_A_GATE,
        ):
            self._writer.event(pod, "Waiting", status.message)
        else:
            self._writer.event(pod, "FailedScheduling", status.message, warning=True)


def _shows_already(info: PodInfo, status: PendingStatus) -> bool:
    """Say whether the pod's condition says as much, as it will if the last leader wrote it."""
    condition = info.pod.condition("PodScheduled")
    return (
        condition is not None
        and condition.reason == status.reason
        and info.pod.status.nominated_node_name == status.nominated_node
        and _without_numbers(condition.message) == _without_numbers(status.message)
        and (status.reason not in AT_A_GATE or condition.message == status.message)
        and condition.message.partition(_DATES)[2] == status.message.partition(_DATES)[2]
    )


def _without_numbers(message: str) -> str:
    return re.sub(r"\b[\d.,]+[dhms]?\b ?", "", message)
