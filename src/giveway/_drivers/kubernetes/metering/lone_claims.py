"""This module records as a run each claim that holds GPUs with no pod."""

from giveway._drivers.kubernetes.driver import KubernetesDriver
from giveway._drivers.kubernetes.sync.pod_info import ClaimInfo
from giveway._kube.translate.dra.holdings import gpus_by_model
from giveway._model.job import Checkpointing
from giveway._service.metering.meter import Meter
from giveway._service.monitoring import EXTERNAL
from giveway._store.ledger.rows import Ending, Run

RECHARGED = Ending("recharged", "what it is charged for through claims has changed")


class LoneClaims:
    """This meters claims from when this scheduler sees them alone, since no object says when."""

    def __init__(self, driver: KubernetesDriver, meter: Meter) -> None:
        self._driver = driver
        self._meter = meter
        self._keys: dict[str, str] = {}
        """The key of each open run, by the id of its claim."""

    def update(self, claim: ClaimInfo) -> None:
        now = self._driver.clock.now()
        node = self._driver.nodes.by_name.get(claim.node)
        attributes = claim.charged_as
        if not (node and attributes and claim.is_left_alone):
            if key := self._keys.pop(claim.id, None):
                self._meter.ended(key, now, RECHARGED)
        elif claim.id not in self._keys:
            key = self._keys[claim.id] = f"{claim.id}/{now:.3f}"
            run = Run(
                key=key,
                job=claim.id,
                kin=claim.id,
                team=attributes.team,
                user=attributes.user,
                tier=EXTERNAL,
                gpus=dict(gpus_by_model(claim.devices, node)),
                node=node.name,
                attempt=0,
                checkpoint=str(Checkpointing()),
                submitted_at=now,
                waited=None,
                started_at=now,
            )
            self._meter.began(run)
