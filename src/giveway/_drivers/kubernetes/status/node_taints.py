"""Marking nodes on which room is kept: against scale-down, and against other schedulers."""

import asyncio
import logging
from typing import Any

from giveway._drivers.kubernetes.driver import Driver
from giveway._kube.client.api import Api, ApiError
from giveway._kube.objects.core import KubeNode
from giveway._kube.objects.kinds import NODES
from giveway._kube.translate.resources import RESERVATION_TAINT

log = logging.getLogger(__name__)

_AGAINST_SCALE_DOWN = (
    "cluster-autoscaler.kubernetes.io/scale-down-disabled",
    "karpenter.sh/do-not-disrupt",
)
_TRIES = 3
_IN_FLIGHT = 16


def _is_tainted(node: KubeNode) -> bool:
    return any(taint.key == RESERVATION_TAINT for taint in node.spec.taints)


class NodeMarks:
    """The annotation KEPT lists the others that we added, so that nobody else's are removed."""

    def __init__(self, api: Api, driver: Driver) -> None:
        self._api, self._driver = api, driver
        self._marked: dict[str, bool] | None = None
        """Each marked node, and whether it is tainted too."""
        self._lock, self._lane = asyncio.Lock(), asyncio.Semaphore(_IN_FLIGHT)
        self.problem: str | None = None

    async def fence(self) -> None:
        """Before an eviction: keep other schedulers' waiting pods off the GPUs that it frees."""
        if self._driver.roster.rivals:
            await self.settle()

    async def settle(self, *, clear: bool = False) -> None:
        async with self._lock:
            if self._marked is None:
                nodes = self._driver.mirror.by_name(NODES).items()
                self._marked = {
                    name: _is_tainted(node)
                    for name, node in nodes
                    if RESERVATION_TAINT in node.metadata.annotations or _is_tainted(node)
                }
            marked, wanted = self._marked, {} if clear else self._wanted(self._marked)
            differing = [n for n in marked.keys() | wanted.keys() if marked.get(n) != wanted.get(n)]
            await asyncio.gather(
                *(self._mark(marked, name, wanted.get(name)) for name in differing)
            )

    def _wanted(self, marked: dict[str, bool]) -> dict[str, bool]:
        driver = self._driver
        wanted = {
            name: claimed and (bool(driver.roster.rivals) or marked.get(name, False))
            for name, claimed in driver.engine.reserved_nodes().items()
        }
        # A taint stays until the pod that it was for has been bound.
        tainted = {name for name, is_tainted in marked.items() if is_tainted}
        members = driver.roster.members.values() if tainted - wanted.keys() else ()
        return wanted | {m.assumed_on: True for m in members if m.assumed_on in tainted}

    async def _mark(self, marked: dict[str, bool], name: str, tainted: bool | None) -> None:
        path = f"/api/v1/nodes/{name}"
        for _ in range(_TRIES):
            try:
                async with self._lane:
                    if node := await self._api.find(path):
                        await self._api.patch(path, _patch(node, tainted))
                self.problem = None
            except ApiError as error:
                if error.status == 409:
                    continue
                if error.is_transient:
                    return
                if self.problem is None:
                    log.warning("cannot mark node %s: %s", name, error)
                self.problem = f"kept nodes cannot be marked: {error}"
            if tainted is None:
                del marked[name]
            else:
                marked[name] = tainted
            return


def _patch(node: dict[str, Any], tainted: bool | None) -> dict[str, Any]:
    present = node["metadata"].get("annotations", {})
    ours = [
        k
        for k in _AGAINST_SCALE_DOWN
        if k not in present or k in present.get(RESERVATION_TAINT, "").split()
    ]
    annotations: dict[str, str | None] = dict.fromkeys([*ours, RESERVATION_TAINT])
    if tainted is not None:
        annotations = {**dict.fromkeys(ours, "true"), RESERVATION_TAINT: " ".join(ours)}
    taints = [
        taint for taint in node["spec"].get("taints", ()) if taint["key"] != RESERVATION_TAINT
    ]
    return {
        "metadata": {
            "resourceVersion": node["metadata"]["resourceVersion"],
            "annotations": annotations,
        },
        "spec": {
            "taints": taints + [{"key": RESERVATION_TAINT, "effect": "NoSchedule"}] * bool(tainted)
        },
    }
