"""This module keeps a pod from holding its GPUs by a long `terminationGracePeriodSeconds`.

An eviction states how long the pod may take. A pod that its owner deletes takes as long as it asks,
unless it is evicted as well, which the API server allows whatever its disruption budget.
"""

from collections.abc import Sequence
from functools import partial

from giveway._drivers.kubernetes.background_writer import BackgroundWriter
from giveway._drivers.kubernetes.driver import KubernetesDriver
from giveway._drivers.kubernetes.execute.eviction_api import post_eviction, whole_seconds
from giveway._drivers.kubernetes.sync.pod_info import PodGroup, PodInfo
from giveway._kube.client.api import Api


class SlowExits:
    """This follows the terminating pods, and shortens the time of those that have too much."""

    def __init__(self, api: Api, driver: KubernetesDriver, writer: BackgroundWriter) -> None:
        self._api = api
        self._driver = driver
        self._writer = writer
        self._slow: dict[PodInfo, int] = {}
        """Each pod that asks for more time than it may have, and how much it may have."""

    def on_step_finished(self, groups: Sequence[PodGroup]) -> None:
        for group in groups:
            for info in group.pods:
                self._slow.pop(info, None)
                if info.is_terminating and (limit := self._limit_exceeded_by(info)):
                    self._slow[info] = limit
        if not self._slow:
            return
        nominated = self._driver.engine.reserved_nodes()
        for info, limit in list(self._slow.items()):
            if info.deleted:
                del self._slow[info]
            # One that we did not stop is left alone until a job waits for its node.
            elif info.bound_record.stopping or nominated.get(info.node or ""):
                del self._slow[info]
                write = partial(post_eviction, self._api, info.pod, limit)
                self._writer.enqueue((info, "exit"), write)

    def _limit_exceeded_by(self, info: PodInfo) -> int | None:
        record = info.record
        if record is None or info.pod.has_ended:
            return None
        policy = self._driver.engine.policy
        is_exempt = record.attributes.untiered_service and not policy.kubernetes.preempt_serving
        if record.stopping and record.exit_within is not None:
            limit = whole_seconds(record.exit_within)
        elif record.protected or is_exempt:
            return None
        else:
            limit = whole_seconds(policy.preemption.longest_grace)
        return limit if info.pod.metadata.deletion_grace_period_seconds > limit else None
