"""This module drains a cluster's nodes, and waits for the scheduler to confirm it."""

import asyncio
import time
from collections.abc import Callable, Collection, Sequence

from giveway._backends.kubernetes import node_drains
from giveway._backends.kubernetes.cluster import Cluster, refuse
from giveway._backends.kubernetes.published import Published
from giveway._backends.protocol import (
    DrainSpec,
    DrainTargets,
)
from giveway._kube.client.api import Api
from giveway._kube.stored.mig_record import MIG_CHANGE
from giveway._kube.translate.dra.holdings import list_inventory
from giveway._kube.translate.maintenance import Window, parse_window
from giveway._model.mig_changes import drain_name
from giveway._protocol.errors import UserError
from giveway._protocol.quoting import quoted
from giveway._protocol.status import (
    BookingStatus,
    DisplacedStatus,
    DrainResult,
)

_DRAIN_SEEN_WITHIN = 10.0
_POLL_EVERY = 0.25


class Drains:
    """This makes and undoes the drains of one cluster."""

    def __init__(self, cluster: Cluster) -> None:
        self._cluster = cluster

    def drain(self, spec: DrainSpec) -> DrainResult:
        """Annotate the nodes. With none named, those are all that the cluster has now."""
        _refuse_cards(spec)
        window = _window_of(spec)

        async def annotate(api: Api) -> DrainResult:
            nodes = await node_drains.read_nodes(api, spec["nodes"])
            if not nodes:
                raise UserError("the cluster has no nodes.")
            before = {
                each["name"]: each
                for each in await Published(api, self._cluster.scheduler_namespace).read_calendar()
                or ()
            }
            booking = node_drains.booking_of(window, nodes, await list_inventory(api))
            await node_drains.add_window(api, nodes, window)
            calendar = await self._confirm(
                api, [window.name], lambda name, node_count: node_count >= len(nodes)
            )
            displaced: list[DisplacedStatus] = [
                {"name": each["name"], "gpus": taken, "starts_at": each["starts_at"]}
                for each in calendar
                if (taken := each["missing"] - before.get(each["name"], each)["missing"]) > 0
            ]
            seen = next((each for each in calendar if each["name"] == window.name), booking)
            return {"drains": [seen], "calendar": calendar, "displaced": displaced}

        result = self._cluster.call(annotate)
        if not spec["nodes"]:
            self._cluster.remark(
                "this does not cover nodes that join later. "
                "Maintenance in the policy that names no nodes does"
            )
        return result

    def undo_drains(self, targets: DrainTargets) -> DrainResult:
        _refuse_cards(targets)
        return self._undo(targets["nodes"], name=None)

    def undo_drain_named(self, name: str) -> DrainResult:
        result = self._undo([], name)
        if not result["drains"]:
            raise UserError(
                f"no node has a drain named {quoted(name)}. 'giveway status' lists them."
            )
        return result

    def _undo(self, node_names: Sequence[str], name: str | None) -> DrainResult:
        async def remove(api: Api) -> DrainResult:
            calendar = await Published(api, self._cluster.scheduler_namespace).read_calendar() or []
            in_policy = {each["name"] for each in calendar if each["in_policy"]}
            for word in in_policy.intersection([name] if name else node_names):
                if not await node_drains.is_node(api, word):
                    raise UserError(
                        f"{quoted(word)} is the policy's, and no drain. "
                        "To end it, remove it from the policy's reservations."
                    )
            nodes = await node_drains.read_nodes(api, node_names)
            before = {each["name"]: _nodes_in(each) for each in calendar}
            undone = await node_drains.remove_windows(api, nodes, name)
            if not undone:
                _refuse_mig_drains(calendar, [name] if name else node_names)
            left = {
                each["name"]: max(0, before.get(each["name"], 0) - _nodes_in(each))
                for each in undone
            }
            calendar = await self._confirm(
                api, left, lambda name, node_count: node_count <= left[name]
            )
            return {"drains": undone, "calendar": calendar}

        return self._cluster.call(remove)

    async def _confirm(
        self, api: Api, names: Collection[str], is_current: Callable[[str, int], bool]
    ) -> list[BookingStatus]:
        """Return the calendar once these drains are on as many nodes as they should be.

        If that is not seen in time, say so, and leave them out.
        """
        give_up_at = time.monotonic() + _DRAIN_SEEN_WITHIN
        while (
            calendar := await Published(api, self._cluster.scheduler_namespace).read_calendar()
        ) is not None:
            node_counts = {each["name"]: _nodes_in(each) for each in calendar}
            if all(is_current(name, node_counts.get(name, 0)) for name in names):
                return calendar
            if time.monotonic() > give_up_at:
                break
            await asyncio.sleep(_POLL_EVERY)
        self._cluster.remark(
            "the nodes' annotations are written, but no scheduler has confirmed it, so what that "
            "means for jobs is not known. Check with 'giveway status --kubernetes'"
        )
        return [each for each in calendar or () if each["name"] not in names]


def _refuse_cards(targets: DrainTargets) -> None:
    if targets["cards"]:
        advice = "The device plugin chooses a pod's cards, so name their node, as in n0 or node/7"
        refuse("drain single GPUs", advice)


def _refuse_mig_drains(calendar: Sequence[BookingStatus], words: Sequence[str]) -> None:
    """`status` lists these beside the others, so their names and nodes are tried too."""
    for each in calendar:
        for node in each["devices"]:
            if each["name"] == drain_name(node) and not {node, each["name"]}.isdisjoint(words):
                raise UserError(
                    f"{quoted(each['name'])} ends with its change of MIG layout. If that is "
                    f"broken, end it with: kubectl annotate node {node} {MIG_CHANGE}-"
                )


def _window_of(spec: DrainSpec) -> Window:
    """Return a drain as the scheduler will read it back."""
    if spec["start"] is None:
        advice = "Add --now or --at to move them off, or use 'kubectl cordon'"
        refuse("drain a node and leave its pods running", advice)
    # In the annotation, a semicolon would begin another window.
    reason = " ".join(spec["reason"].replace(";", ",").split())
    try:
        return parse_window(
            str(Window(spec["start"], spec["duration"], reason, spec.get("lead_time")))
        )
    except ValueError as error:
        raise UserError(str(error)) from None


def _nodes_in(booking: BookingStatus) -> int:
    return booking.get("node_count", len(booking["devices"]))
