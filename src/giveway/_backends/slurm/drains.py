"""This module drains whole nodes, which keeps new jobs off them and stops none."""

import time

from giveway._backends.option_support import SLURM, unsupported
from giveway._backends.protocol import DrainSpec, DrainTargets
from giveway._protocol.errors import UserError, suggest
from giveway._protocol.quoting import quoted
from giveway._protocol.status import BookingStatus, DrainResult
from giveway._slurm.cluster import Cluster
from giveway._slurm.nodes import Node

_MARK = "giveway drain"


def drain(cluster: Cluster, spec: DrainSpec) -> DrainResult:
    if spec["start"] is not None or spec["duration"] is not None:
        advice = "Plan maintenance with 'scontrol create reservation Flags=MAINT'"
        raise unsupported(SLURM, "a drain with --at, --now or --for", advice)
    nodes = _nodes_of(cluster, spec)
    # A node that is out of service keeps its reason, which may tell of a fault.
    if fresh := [node for node in nodes if node.states.isdisjoint(["drain", "down"])]:
        reason = f"{spec['reason']} ({_MARK})" if spec["reason"] else _MARK
        _update(cluster, fresh, "State=DRAIN", f"Reason={reason}")
    names = " ".join(spec["nodes"]) or "--all"
    advice = f"It stops no job. To undo it: giveway drain --slurm --undo {names}"
    return {"drains": [_booking_of(nodes, spec["reason"])], "calendar": [], "advice": advice}


def undo_drains(cluster: Cluster, targets: DrainTargets) -> DrainResult:
    """With no names, only Giveway's own drains are undone. Another may be for a fault."""
    nodes = [
        node
        for node in _nodes_of(cluster, targets)
        if "drain" in node.states and (targets["nodes"] or _MARK in node.reason)
    ]
    if nodes:
        _update(cluster, nodes, "State=UNDRAIN")
    return {"drains": [_booking_of([node], node.reason) for node in nodes], "calendar": []}


def _nodes_of(cluster: Cluster, targets: DrainTargets) -> list[Node]:
    if targets["cards"]:
        raise unsupported(SLURM, "a drain of single GPUs", "Name whole nodes")
    nodes = {node.name: node for node in cluster.nodes()}
    for name in targets["nodes"]:
        if name not in nodes:
            raise UserError(
                f"Slurm has no node {quoted(name)}. {suggest(name, list(nodes)[:1000])}"
            )
    return [nodes[name] for name in targets["nodes"]] or [n for n in nodes.values() if n.gpus]


def _update(cluster: Cluster, nodes: list[Node], *settings: str) -> None:
    names = ",".join(node.name for node in nodes)
    cluster.commands.run("scontrol", "update", f"NodeName={names}", *settings)


def _booking_of(nodes: list[Node], reason: str) -> BookingStatus:
    devices = {node.name: list(range(sum(node.gpus.values()))) for node in nodes}
    return {
        "name": f"drain of {', '.join(devices)}",
        "kind": "drained",
        "team": None,
        "reason": reason,
        "starts_at": time.time(),
        "ends_at": None,
        "has_begun": True,
        "repeat": None,
        "lead_time": None,
        "in_policy": False,
        "devices": devices,
        "gpus": sum(map(len, devices.values())),
        "missing": 0,
        "unused": 0,
        "lent": 0,
        "in_the_way": [],
        "leaving": [],
        "losing_work": [],
    }
