"""Showing on each waiting pod why it waits."""

import re
from functools import partial
from typing import NamedTuple

from giveway._drivers.kubernetes.driver import Driver
from giveway._drivers.kubernetes.execute.writer import Writer, timestamp
from giveway._drivers.kubernetes.sync.pod_info import PodInfo
from giveway._engine import JobView
from giveway._kube.client.api import STRATEGIC_MERGE, Api, ApiError
from giveway._kube.translate.not_schedulable import PendingReason
from giveway._model.reasons import HELD_BY_POLICY, AwaitingRelease, InsufficientGpus

# Autoscalers buy nodes for a pod with exactly this reason.
_MORE_NODES_WOULD_HELP = "Unschedulable"
_SAME_REASON_AT_MOST_EVERY = 20.0


class Verdict(NamedTuple):
    """Its `gist` leaves out the counts and countdowns, which change all the time."""

    reason: str
    gist: str
    message: str
    nominated: str = ""


def verdicts(driver: Driver) -> dict[PodInfo, Verdict]:
    now, short_of_nodes = driver.clock.now(), driver.engine.short_of_nodes()
    found: dict[PodInfo, Verdict] = {}
    by_job: dict[str, Verdict] = {}
    nominations: dict[PodInfo, str] = {}
    sheltered = bool(driver.roster.pending) and any(
        picture.traits.untiered_service and picture.event.job.request.gpus
        for picture in driver.briefing.told.values()
        if not picture.event.job.preemptible
    )
    for member in driver.roster.pending:
        job_id = member.job_id
        if hold := member.own_hold(now) or (None if job_id else member.gang_hold):
            found[member] = Verdict(hold.reason, str(hold), str(hold))
        elif job_id:
            if job_id not in by_job and (view := driver.engine.job(job_id)):
                by_job[job_id] = _of_job(view, job_id in short_of_nodes, sheltered, now)
                nominations |= _nominations(driver, view)
            if job_id in by_job:
                found[member] = by_job[job_id]._replace(nominated=nominations.get(member, ""))
    return found


def _of_job(view: JobView, short_of_nodes: bool, any_sheltered: bool, now: float) -> Verdict:
    reason, text = view.reason, view.reason.describe(now)
    if any_sheltered and isinstance(reason, InsufficientGpus):
        text += "; serving pods that name no tier are spared unless the policy has preempt_serving"
    if short_of_nodes:
        name = _MORE_NODES_WOULD_HELP
    elif isinstance(reason, AwaitingRelease):
        name = "WaitingForVictims"
    else:
        name = "HeldByPolicy"
        if not isinstance(reason, HELD_BY_POLICY):
            text += "; with more nodes, its team's limit would still hold it"
    return Verdict(name, reason.kind, f"{text}.")


def _nominations(driver: Driver, view: JobView) -> dict[PodInfo, str]:
    spots, found = list(view.placement), {}
    for member in driver.briefing.told[view.job.id].members if spots else ():
        spot = next(spot for spot in spots if spot.task.as_requested() == member.part)
        spots.remove(spot)
        found[member] = spot.node
    return found


class Conditions:
    def __init__(self, api: Api, driver: Driver, writer: Writer) -> None:
        self._api, self._driver, self._writer = api, driver, writer
        self._shown: dict[PodInfo, tuple[Verdict, float]] = {}
        self._warned: dict[PodInfo, tuple[str, ...]] = {}
        self.unsettled = False
        """Whether something is left to show, even if nothing more changes."""

    def warn(self, member: PodInfo) -> None:
        for warning in member.warnings:
            self._writer.event(member.pod, "Advice", warning, warning=True, once=True)

    def show(self, found: dict[PodInfo, Verdict]) -> None:
        now, shown, self.unsettled = self._driver.clock.now(), self._shown, False
        for member in shown.keys() - found.keys():
            if not member.assumed_on or member.gone:
                del shown[member]
        self._warned = {member: self._warned.get(member, ()) for member in found}
        for member, verdict in found.items():
            if member.warnings != self._warned[member]:
                self._warned[member] = member.warnings
                self.warn(member)
            last, at = shown.get(member) or (_left_by_last_leader(member, verdict), 0.0)
            same_reason = last and (last.reason, last.nominated) == (
                verdict.reason,
                verdict.nominated,
            )
            if last and same_reason and last.gist == verdict.gist:
                shown[member] = (last, at)
            elif same_reason and now - at < _SAME_REASON_AT_MOST_EVERY:
                self.unsettled = True
            else:
                shown[member] = (verdict, now)
                self._writer.soon((member, "condition"), partial(self._write, member, verdict))

    async def _write(self, member: PodInfo, verdict: Verdict) -> None:
        if not member.is_pending:
            self._shown.pop(member, None)
            return
        pod = member.pod
        condition = {
            "type": "PodScheduled",
            "status": "False",
            "reason": verdict.reason,
            "message": verdict.message,
            "lastProbeTime": timestamp(),
        }
        if not pod.condition("PodScheduled"):
            condition["lastTransitionTime"] = timestamp()
        body = {
            # Or this could land after the bind, and call a bound pod unscheduled.
            "metadata": {"resourceVersion": pod.metadata.resource_version},
            "status": {"conditions": [condition], "nominatedNodeName": verdict.nominated or None},
        }
        try:
            await self._api.patch(f"{pod.path}/status", body, STRATEGIC_MERGE)
        except ApiError as error:
            if error.status == 409:
                self._shown.pop(member, None)
                self.unsettled = True
            raise
        usual = verdict.reason in ("WaitingForVictims", PendingReason.WAITING_FOR_GANG)
        name = "Waiting" if usual else "FailedScheduling"
        self._writer.event(pod, name, verdict.message, warning=not usual)


def _left_by_last_leader(member: PodInfo, verdict: Verdict) -> Verdict | None:
    """The verdict, if the pod's condition says as much already."""
    condition, nominated = (
        member.pod.condition("PodScheduled"),
        member.pod.status.nominated_node_name,
    )
    if condition is None or (condition.reason, nominated) != (verdict.reason, verdict.nominated):
        return None
    return (
        verdict
        if _without_figures(condition.message) == _without_figures(verdict.message)
        else None
    )


def _without_figures(message: str) -> str:
    return re.sub(r"\b[\d.,]+[dhms]?\b ?", "", message)
