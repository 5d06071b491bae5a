"""This module marks the nodes on which room is reserved for a job, or for a team.

Such a node looks empty, so it is annotated to keep autoscalers from removing it. If the job only
waits for its victims to go, and other schedulers have pods that want GPUs, it is tainted too.
"""

import asyncio
import logging
from enum import Enum, auto
from typing import Any

from giveway._drivers.kubernetes.driver import KubernetesDriver
from giveway._kube.client.api import Api, ApiError
from giveway._kube.objects.kinds import NODES
from giveway._kube.translate.resources import OWN_TAINTS, RESERVATION_TAINT

log = logging.getLogger(__name__)

_AGAINST_SCALE_DOWN = (
    "cluster-autoscaler.kubernetes.io/scale-down-disabled",
    "karpenter.sh/do-not-disrupt",
)
# This annotation lists those of the above that we added, so that nobody else's are removed.
_ADDED_BY_US = RESERVATION_TAINT

_MAX_TRIES = 3
_MAX_IN_FLIGHT = 16


class _Mark(Enum):
    """This is how a reserved node is marked. A tainted node is annotated as well."""

    ANNOTATED = auto()
    TAINTED = auto()


class NodeMarker:
    """This keeps the nodes' annotations and taints in line with the engine's reservations."""

    def __init__(self, api: Api, driver: KubernetesDriver, taint_key: str) -> None:
        self._api = api
        self._taint_key = taint_key
        self._driver = driver
        self._marks: dict[str, _Mark] = {}
        """The marks that the nodes have, by name."""
        self._has_read_marks = False
        self._lock = asyncio.Lock()
        self._limit = asyncio.Semaphore(_MAX_IN_FLIGHT)
        self.problem: str | None = None
        self.booked_nodes: set[str] = set()
        """The nodes that the calendar is emptying, or has emptied, for a team."""

    @property
    def is_contended(self) -> bool:
        """Whether a taint may have to be added or removed. Unlike annotations, that cannot wait."""
        return bool(self._driver.pods.foreign_pending) or _Mark.TAINTED in self._marks.values()

    async def sync(self) -> None:
        async with self._lock:
            self._read_marks_once()
            await self._apply(self._wanted_marks())

    async def sync_if_contended(self) -> None:
        """Sync now if other schedulers' pods could take the GPUs that an eviction will free."""
        if self._driver.pods.foreign_pending:
            await self.sync()

    async def remove_all(self) -> None:
        async with self._lock:
            self._read_marks_once()
            await self._apply({})

    def _read_marks_once(self) -> None:
        """Take over the marks that an earlier leader has left."""
        if self._has_read_marks:
            return
        self._has_read_marks = True
        for name, node in self._driver.informers.by_name(NODES).items():
            if any(taint.key in OWN_TAINTS for taint in node.spec.taints):
                self._marks[name] = _Mark.TAINTED
            elif _ADDED_BY_US in node.metadata.annotations:
                self._marks[name] = _Mark.ANNOTATED

    def _wanted_marks(self) -> dict[str, _Mark]:
        pods = self._driver.pods
        tainted = {name for name, mark in self._marks.items() if mark is _Mark.TAINTED}
        wanted = dict.fromkeys(self.booked_nodes, _Mark.ANNOTATED)
        for name, is_nominated in self._driver.engine.reserved_nodes().items():
            needs_taint = is_nominated and (bool(pods.foreign_pending) or name in tainted)
            wanted[name] = _Mark.TAINTED if needs_taint else _Mark.ANNOTATED
        # A taint stays until the pod that it was for has been bound.
        if tainted - wanted.keys():
            for info in pods.by_id.values():
                if info.assumed_node and info.assumed_node in tainted:
                    wanted[info.assumed_node] = _Mark.TAINTED
        return wanted

    async def _apply(self, wanted: dict[str, _Mark]) -> None:
        names = self._marks.keys() | wanted.keys()
        differing = [name for name in names if self._marks.get(name) != wanted.get(name)]
        await asyncio.gather(*(self._set_mark(name, wanted.get(name)) for name in differing))

    async def _set_mark(self, name: str, mark: _Mark | None) -> None:
        """Mark a node. After a transient error the next sync tries again, but not after others."""
        path = f"/api/v1/nodes/{name}"
        for _ in range(_MAX_TRIES):
            try:
                async with self._limit:
                    if node := await self._api.find(path):
                        await self._api.patch(path, _patch_for(node, mark, self._taint_key))
                self.problem = None
            except ApiError as error:
                if error.status == 409:
                    continue
                if error.is_transient:
                    return
                if self.problem is None:
                    log.warning("cannot mark node %s: %s", name, error)
                self.problem = f"reserved nodes cannot be marked: {error}"
            if mark is None:
                del self._marks[name]
            else:
                self._marks[name] = mark
            return


def _patch_for(node: dict[str, Any], mark: _Mark | None, taint_key: str) -> dict[str, Any]:
    """Return the merge patch that gives a node this mark, or takes ours away."""
    present = node["metadata"].get("annotations", {})
    added_before = present.get(_ADDED_BY_US, "").split()
    ours = [key for key in _AGAINST_SCALE_DOWN if key not in present or key in added_before]
    annotations: dict[str, str | None]
    if mark is None:
        annotations = dict.fromkeys([*ours, _ADDED_BY_US], None)
    else:
        annotations = dict.fromkeys(ours, "true")
        annotations[_ADDED_BY_US] = " ".join(ours)
    taints = [each for each in node["spec"].get("taints", ()) if each["key"] not in OWN_TAINTS]
    if mark is _Mark.TAINTED:
        taints.append({"key": taint_key, "effect": "NoSchedule"})
    return {
        "metadata": {
            "resourceVersion": node["metadata"]["resourceVersion"],
            "annotations": annotations,
        },
        "spec": {"taints": taints},
    }
