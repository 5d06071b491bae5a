"""This module records the pods that really run, so that the dashboard has the fleet's use."""

from collections.abc import Sequence

from giveway._drivers.kubernetes.driver import KubernetesDriver
from giveway._drivers.kubernetes.metering.runs import exit_of, run_of
from giveway._drivers.kubernetes.sync.desired_jobs import PodJob
from giveway._drivers.kubernetes.sync.pod_info import PodGroup, PodInfo
from giveway._kube.objects.core import Pod
from giveway._kube.stored.binding_record import BindingRecord
from giveway._kube.translate.attributes import default_attributes
from giveway._kube.translate.keys import SCHEDULER_NAME
from giveway._model.decisions import Decision
from giveway._model.reasons import Deleted
from giveway._service.metering.meter import Meter
from giveway._store.ledger.rows import EXTERNAL_TIER, Ending


class RealRuns:
    """This listener records other schedulers' pods as outside work, as a leader would.

    They have the same keys, so a ledger that both write has each second once. No pretended start
    or stop gets here. Giveway's own pods are left to their leader, which knows why they end.
    """

    def __init__(self, driver: KubernetesDriver, meter: Meter) -> None:
        self._driver = driver
        self._meter = meter

    def on_pod_changed(self, info: PodInfo, before: Pod | None) -> None:
        if info.deleted or info.pod.has_ended:
            now = self._driver.clock.now()
            # A stop in its record is only pretended.
            reason = exit_of(info) or Deleted()
            self._meter.ended(info.run_key, now, Ending(reason.kind, reason.describe(now)))

    def on_decision(self, decision: Decision, desired: PodJob) -> None:
        pass

    def on_step_finished(self, groups: Sequence[PodGroup]) -> None:
        for group in groups:
            for info in group.pods:
                if not (info.run_key or info.treat_as_pending or info.pod.has_ended):
                    self._begin_run(info)

    def _begin_run(self, info: PodInfo) -> None:
        pod = info.pod
        node = self._driver.nodes.by_name.get(pod.spec.node_name)
        if node is None or pod.spec.scheduler_name == SCHEDULER_NAME:
            return
        if not all(claim.terms.is_allocated for claim in info.claims):
            return  # The watch of claims is behind that of pods.
        record = BindingRecord(
            attributes=info.attributes or default_attributes(pod, self._driver.engine.policy),
            submitted_at=pod.metadata.created_at,
            started_at=pod.bound_at or info.created_at,
        )
        run = run_of(info, record, node, EXTERNAL_TIER)
        if run.gpus:
            run.job = info.running_job_id
            run.shadow_tier = info.attributes.tier if info.attributes else None
            info.run_key = run.key
            self._meter.began(run)
