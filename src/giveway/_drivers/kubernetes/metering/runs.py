"""Pods as the ledger's runs. Other schedulers' GPU pods are in it too."""

from collections.abc import Sequence

from giveway._drivers.kubernetes.driver import Driver
from giveway._drivers.kubernetes.sync.checkpoint_stats import outcome_of_notice
from giveway._drivers.kubernetes.sync.desired_jobs import DesiredJob
from giveway._drivers.kubernetes.sync.pod_info import PodGroup, PodInfo
from giveway._kube.objects.core import Pod
from giveway._kube.translate.attributes import default_attributes
from giveway._kube.translate.devices import as_bound
from giveway._model.checkpoints import NO_CHECKPOINTS
from giveway._model.decisions import Decision, Stop
from giveway._model.job import Checkpointing
from giveway._model.reasons import Deleted, Exited, Reason
from giveway._service.meter import ending_of
from giveway._service.monitoring import EXTERNAL, Monitoring
from giveway._store.ledger.rows import Run


class Accounts:
    def __init__(self, driver: Driver, overseer: Monitoring) -> None:
        self._driver, self._overseer, self._meter = driver, overseer, overseer.ledger_writer.meter

    def decided(self, decision: Decision, picture: DesiredJob) -> None:
        # The engine says it again each time that a stopping job is described anew.
        if not (isinstance(decision, Stop) and any(m.being_evicted for m in picture.members)):
            pod = next((member.pod.id for member in picture.members), "")
            self._overseer.record_decision(
                decision, picture.event.job, self._driver.clock.now(), pod
            )

    def stepped(self, groups: Sequence[PodGroup]) -> None:
        for member in (member for group in groups for member in group.members):
            if not member.pod.has_ended:
                self._begin(member)

    def pod_changed(self, member: PodInfo, before: Pod | None) -> None:
        pod, record, now = member.pod, member.record, self._driver.clock.now()
        if not (member.gone or pod.has_ended):
            return
        if before and not before.has_ended:
            self._begin(member)  # It may have been bound and have ended between two steps.
        reason: Reason = Deleted() if member.is_leaving or not pod.has_ended else Exited()
        if record and record.stopping and isinstance(reason, Deleted):
            reason = record.stopping.reason
        saving = record.saving.with_outcome(outcome_of_notice(member, before)) if record else None
        declared = record.traits.checkpointing if record else Checkpointing()
        started_at = record.started_at if record else now
        ending = ending_of(reason, started_at, now, declared, saving or NO_CHECKPOINTS)
        self._meter.ended(pod.metadata.uid, now, ending)

    def _begin(self, member: PodInfo) -> None:
        pod, record = member.pod, member.record
        node = self._driver.fleet.nodes.get(pod.spec.node_name)
        if not node or pod.metadata.uid in self._meter or not (record or member.part.devices):
            return
        traits = record.traits if record else default_attributes(pod, self._driver.engine.policy)
        started_at = record.started_at if record else pod.bound_at or member.born_at
        gpus = as_bound(member.part, node).gpus
        self._meter.began(
            Run(
                key=pod.metadata.uid,
                job=record.gang if record and record.core and record.gang else pod.id,
                kin=(record and record.lineage) or pod.id,
                team=traits.team,
                user=traits.user,
                tier=traits.tier if record else EXTERNAL,
                gpus={node.devices[0].model if node.devices else "": gpus} if gpus else {},
                node=node.name,
                attempt=record.attempt if record else 1,
                checkpoint=str(traits.checkpointing),
                submitted_at=record.submitted_at if record else member.born_at,
                waited=max(0.0, started_at - member.born_at),
                started_at=started_at,
            )
        )
