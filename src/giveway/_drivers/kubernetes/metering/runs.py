"""This module records each pod as a run in the ledger, including other schedulers' GPU pods."""

from collections.abc import Sequence

from giveway._drivers.kubernetes.driver import KubernetesDriver
from giveway._drivers.kubernetes.sync.checkpoint_stats import outcome_of_notice
from giveway._drivers.kubernetes.sync.desired_jobs import PodJob
from giveway._drivers.kubernetes.sync.pod_info import PodGroup, PodInfo
from giveway._kube.objects.core import Pod
from giveway._kube.stored.binding_record import BindingRecord
from giveway._kube.translate.attributes import default_attributes
from giveway._kube.translate.devices import as_bound
from giveway._model.checkpoints import NO_CHECKPOINTS
from giveway._model.decisions import Decision, Stop
from giveway._model.job import Checkpointing
from giveway._model.reasons import Deleted, Exited, Reason
from giveway._model.resources import Node
from giveway._service.meter import ending_of
from giveway._service.monitoring import EXTERNAL, Monitoring
from giveway._store.ledger.rows import Run


class RunRecorder:
    """This listener tells the ledger of each decision, and of each pod's start and end."""

    def __init__(self, driver: KubernetesDriver, monitoring: Monitoring) -> None:
        self._driver = driver
        self._monitoring = monitoring
        self._meter = monitoring.ledger_writer.meter

    def on_pod_changed(self, info: PodInfo, before: Pod | None) -> None:
        if not info.deleted and not info.pod.has_ended:
            return
        if before and not before.has_ended:
            self._begin_run(info)  # It may have been bound, and have ended, between two steps.
        now = self._driver.clock.now()
        reason = _why_it_ended(info)
        if record := info.record:
            checkpoints = record.progress.checkpoints.with_outcome(outcome_of_notice(info, before))
            checkpointing = record.attributes.checkpointing
            ending = ending_of(reason, record.started_at, now, checkpointing, checkpoints)
        else:
            ending = ending_of(reason, now, now, Checkpointing(), NO_CHECKPOINTS)
        self._meter.ended(info.pod.metadata.uid, now, ending)

    def on_decision(self, decision: Decision, desired: PodJob) -> None:
        if isinstance(decision, Stop) and any(info.being_evicted for info in desired.pods):
            return  # The engine repeats this whenever a stopping job is sent to it again.
        pod_id = desired.pods[0].pod.id if desired.pods else ""
        self._monitoring.record_decision(decision, desired.job, self._driver.clock.now(), pod_id)

    def on_step_finished(self, groups: Sequence[PodGroup]) -> None:
        for group in groups:
            for info in group.pods:
                if not info.pod.has_ended:
                    self._begin_run(info)

    def _begin_run(self, info: PodInfo) -> None:
        """Start metering a bound pod, unless that has begun already."""
        pod = info.pod
        node = self._driver.nodes.by_name.get(pod.spec.node_name)
        if node is None or pod.metadata.uid in self._meter:
            return
        if info.record:
            self._meter.began(_run_of(info, info.record, node, info.record.attributes.tier))
        elif info.task.devices:
            stand_in = BindingRecord(
                attributes=default_attributes(pod, self._driver.engine.policy),
                submitted_at=info.created_at,
                started_at=pod.bound_at or info.created_at,
            )
            self._meter.began(_run_of(info, stand_in, node, EXTERNAL))


def _run_of(info: PodInfo, record: BindingRecord, node: Node, tier: str) -> Run:
    pod = info.pod
    gpus = as_bound(info.task, node).gpus
    model = node.devices[0].model if node.devices else ""
    return Run(
        key=pod.metadata.uid,
        job=record.gang if record.in_core and record.gang else pod.id,
        kin=record.owner_key or pod.id,
        team=record.attributes.team,
        user=record.attributes.user,
        tier=tier,
        gpus={model: gpus} if gpus else {},
        node=node.name,
        attempt=record.progress.attempts,
        checkpoint=str(record.attributes.checkpointing),
        submitted_at=record.submitted_at,
        waited=max(0.0, record.started_at - info.created_at),
        started_at=record.started_at,
    )


def _why_it_ended(info: PodInfo) -> Reason:
    if info.pod.has_ended and not info.is_terminating:
        return Exited()
    if info.record and info.record.stopping:
        return info.record.stopping.reason
    return Deleted()
