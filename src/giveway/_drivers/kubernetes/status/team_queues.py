"""This module works out what each TeamQueue should show: one team, as one namespace may see it."""

import math
import re
from collections import defaultdict
from collections.abc import Iterable
from datetime import datetime
from typing import NamedTuple
from urllib.parse import unquote

from msgspec.structs import replace

from giveway._drivers.kubernetes.driver import KubernetesDriver
from giveway._drivers.kubernetes.status.conditions import PendingStatus, pending_statuses
from giveway._drivers.kubernetes.sync.pod_info import PodInfo
from giveway._kube.objects.kinds import NAMESPACES
from giveway._kube.objects.teams import MAX_WORKLOADS_LISTED, TeamQueueStatus, WaitingWorkload
from giveway._kube.stored.status import StartEstimates, key_of
from giveway._kube.translate.steering import date_text
from giveway._model.resources import WHOLE
from giveway._policy.admission import teams_of_namespace
from giveway._policy.schema import Policy
from giveway._protocol.status import TeamStatus
from giveway._service.reports import in_gpus, quota_report, team_reports

_MAX_MESSAGE_LENGTH = 400
_MAX_NAME_LENGTH = 320
_START_MOVES_BY = 60.0
_START_MOVES_BY_SHARE = 0.1
"""A start is written again once it has moved by a minute, and by this share of the wait."""
_ID = re.compile(r"(?<![\w./-])([a-z0-9-]+)/[^\s,;]*[^\s,;.)]")
"""The id of a job or a disruption budget. Unlike a label's prefix, a namespace has no dot."""
_DURATION = re.compile(r"\b\d+(\.\d+)?[dhms]\b( \d+[hms]\b)*")


class QueueKey(NamedTuple):
    """This says which TeamQueue is meant."""

    namespace: str
    team: str


class TeamQueues:
    """This works out the TeamQueues that there should be."""

    def __init__(self, driver: KubernetesDriver) -> None:
        self._driver = driver
        self._policy: Policy | None = None
        self._teams_by_namespace: dict[str, list[str]] = {}

    def wanted(
        self, estimates: StartEstimates, existing: Iterable[QueueKey]
    ) -> dict[QueueKey, TeamQueueStatus]:
        """Return one for each namespace of a team in the policy, and each that has had pods."""
        driver = self._driver
        policy = driver.engine.policy
        if policy is not self._policy:
            self._policy, self._teams_by_namespace = policy, {}
        pending = pending_statuses(driver)
        waiting: defaultdict[QueueKey, dict[str, list[PodInfo]]] = defaultdict(dict)
        for info in pending:
            waiting[self._key_of(info)].setdefault(_workload_name(info), []).append(info)

        keys = {*existing, *waiting}
        keys.update(
            QueueKey(namespace, name)
            for name, team in policy.teams.items()
            for namespace in team.namespaces or [name]
        )
        keys.update(
            self._key_of(desired.pods[0])
            for desired in driver.jobs.known.values()
            if desired.pods and desired.pods[0].managed
        )
        namespaces = driver.informers.by_name(NAMESPACES)
        reports = {report["name"]: report for report in team_reports(driver.engine)}
        return {
            key: replace(
                _quotas_and_use(key.team, reports.get(key.team), policy),
                waiting=len(waiting[key]),
                workloads=self._first_in_line(waiting[key], pending, estimates),
            )
            for key in keys
            if key.namespace in namespaces
            and not namespaces[key.namespace].metadata.deletion_timestamp
            and key.team in self._teams_of(key.namespace)
        }

    def _teams_of(self, namespace: str) -> list[str]:
        if namespace not in self._teams_by_namespace:
            teams = teams_of_namespace(self._driver.engine.policy, namespace)
            self._teams_by_namespace[namespace] = teams
        return self._teams_by_namespace[namespace]

    def _key_of(self, info: PodInfo) -> QueueKey:
        """A pod whose team is refused, or not known yet, is shown under its namespace's first."""
        namespace = info.pod.metadata.namespace
        teams = self._teams_of(namespace)
        team = info.attributes.team if info.attributes else teams[0]
        return QueueKey(namespace, team if team in teams else teams[0])

    def _first_in_line(
        self,
        workloads: dict[str, list[PodInfo]],
        pending: dict[PodInfo, PendingStatus],
        estimates: StartEstimates,
    ) -> tuple[WaitingWorkload, ...]:
        def order(info: PodInfo) -> tuple[float, bool, float, str]:
            meta = info.pod.metadata
            place, _ = estimates.of.get(key_of(meta.uid), (math.inf, None))
            # Unlike the driver's own finer times, this is the same for every leader.
            # A place takes some seconds to appear, and what is outside the queue never has one.
            return place, not pending[info].is_in_queue, meta.created_at, meta.name

        firsts = {name: min(pods, key=order) for name, pods in workloads.items()}
        names = sorted(firsts, key=lambda name: order(firsts[name]))[:MAX_WORKLOADS_LISTED]
        return tuple(
            self._describe(name, workloads[name], firsts[name], pending[firsts[name]], estimates)
            for name in names
        )

    def _gpus_of(self, pods: list[PodInfo]) -> int:
        """Only the engine knows the size of what a pod claims."""
        gpus = sum(info.task.gpus for info in pods if not info.task.claims)
        claiming: defaultdict[str | None, list[PodInfo]] = defaultdict(list)
        for info in pods:
            if info.task.claims:
                claiming[info.job_id].append(info)
        for job_id, its in claiming.items():
            view = self._driver.engine.job(job_id) if job_id else None
            if view:
                tasks = view.job.request.tasks
                gpus += view.gpus - sum(task.gpus for task in tasks if not task.claims)
            else:
                gpus += WHOLE * sum(info.task.devices for info in its)
        return gpus

    def _describe(
        self,
        name: str,
        pods: list[PodInfo],
        first: PodInfo,
        status: PendingStatus,
        estimates: StartEstimates,
    ) -> WaitingWorkload:
        driver = self._driver
        tier = first.attributes.tier if first.attributes else None
        workload = WaitingWorkload(
            name=name[:_MAX_NAME_LENGTH],
            pods=len(pods),
            gpus=in_gpus(self._gpus_of(pods)),
            reason=str(status.reason),
            message=status.message[:_MAX_MESSAGE_LENGTH],
            tier=tier,
        )
        view = driver.engine.job(first.job_id) if first.job_id and first.is_pending else None
        if view is None:
            return workload
        place, start_at = estimates.of.get(key_of(first.pod.metadata.uid), (None, None))
        message = without_other_namespaces(status.message, first.pod.metadata.namespace)
        return replace(
            workload,
            reason=view.reason.kind,
            message=message[:_MAX_MESSAGE_LENGTH],
            tier=view.tier,
            place=place,
            estimated_start=None if start_at is None else _date(start_at + driver.loop.date_ahead),
            rough=bool(place and start_at and place >= (estimates.rough_from or math.inf)),
        )


def without_other_namespaces(message: str, namespace: str) -> str:
    """Take the names of other namespaces' jobs and disruption budgets out of a reason."""
    return _ID.sub(lambda found: found[0] if found[1] == namespace else "(elsewhere)", message)


def says_the_same(old: TeamQueueStatus, new: TeamQueueStatus, date: float) -> bool:
    """Say whether two differ only as time makes them: by countdowns, and by drifting estimates."""
    if replace(old, workloads=(), updated_at="") != replace(new, workloads=(), updated_at=""):
        return False
    return len(old.workloads) == len(new.workloads) and all(
        _timeless(one) == _timeless(two) and _starts_alike(one, two, date)
        for one, two in zip(old.workloads, new.workloads, strict=True)
    )


def _timeless(workload: WaitingWorkload) -> WaitingWorkload:
    return replace(workload, message=_DURATION.sub("", workload.message), estimated_start=None)


def _starts_alike(one: WaitingWorkload, two: WaitingWorkload, date: float) -> bool:
    if not (one.estimated_start and two.estimated_start):
        return one.estimated_start == two.estimated_start
    # A start that is in the past means "at any moment".
    old, new = (
        max(0, datetime.fromisoformat(start).timestamp() - date)
        for start in (one.estimated_start, two.estimated_start)
    )
    return abs(old - new) <= max(_START_MOVES_BY, new * _START_MOVES_BY_SHARE)


def _date(moment: float) -> str:
    return date_text(round(moment))


def _workload_name(info: PodInfo) -> str:
    """Return KIND/NAME of a pod's gang, or else of its controller, or else of itself."""
    if info.gang:
        return unquote(info.gang.id).partition("/")[2]
    if owner := info.pod.metadata.controller:
        return f"{owner.kind.lower()}/{owner.name}"
    return f"pod/{info.pod.metadata.name}"


def _quotas_and_use(team: str, report: TeamStatus | None, policy: Policy) -> TeamQueueStatus:
    rules = policy.team(team)
    return TeamQueueStatus(
        team=team,
        guarantee=(report["guarantee"] or 0) if report else 0,
        limit=quota_report(rules.limit),
        protected_cap=rules.protected and in_gpus(rules.protected),
        used=report["used"] if report else 0,
        borrowed=report["borrowed"] if report else 0,
        protected=report["protected"] if report else 0,
        waiting=0,
    )
