"""This module makes nodes from sinfo's rows, and partitions from scontrol's lines."""

import re
from collections.abc import Iterable, Mapping, Sequence
from typing import NamedTuple

from giveway._slurm import cells
from giveway._slurm.gres import gpu_counts, gpu_indexes
from giveway._slurm.hostlist import expand_hostlist

NODE_FIELDS = {
    "NodeList": "NODELIST",
    "PartitionName": "PARTITION",
    "StateComplete": "STATECOMPLETE",
    "CPUsState": "CPUS(A/I/O/T)",
    "Memory": "MEMORY",
    "AllocMem": "ALLOCMEM",
    "Gres": "GRES",
    "GresUsed": "GRES_USED",
    "Features": "AVAIL_FEATURES",
    "TimeStamp": "TIMESTAMP",
    "Reason": "REASON",
}
"""These are sinfo's fields, in the order that `node_from` takes them, each with its header."""

_OUT_OF_SERVICE = frozenset(
    ["down", "drain", "error", "fail", "future", "invalid_reg", "not_responding", "unknown"]
)


class Node(NamedTuple):
    """This is a node, with what its jobs hold now. Memory is in MiB."""

    name: str
    partitions: tuple[str, ...]
    states: frozenset[str]
    """In lower case, such as `mixed` and `drain`."""
    cpus: int
    cpus_used: int
    memory: int
    memory_used: int
    gpus: Mapping[str, int]
    """How many it has of each model. The model is "" if it has no name."""
    gpus_used: Mapping[str, int]
    used_indexes: tuple[int, ...]
    features: tuple[str, ...]
    reason: str
    """Why it is down or drained."""
    reason_time: float | None

    @property
    def is_available(self) -> bool:
        """Return whether Slurm starts jobs on it, if it has room."""
        return self.states.isdisjoint(_OUT_OF_SERVICE)


class Partition(NamedTuple):
    """A partition is one of Slurm's queues."""

    name: str
    nodelist: str
    is_default: bool
    state: str
    max_time: float | None
    default_time: float | None
    priority_tier: int
    preempt_mode: str
    grace_time: float
    settings: Mapping[str, str]
    """Everything that scontrol shows, such as `AllowQos`."""

    @property
    def nodes(self) -> list[str]:
        return expand_hostlist(self.nodelist)


def node_from(row: Sequence[str]) -> Node:
    """Raises ValueError."""
    name, partition, state, cpus, memory, memory_used, gres, used, features, since, reason = row
    cpu_counts = cpus.split("/")
    return Node(
        name=name,
        partitions=(partition,) if partition else (),
        states=frozenset(state.lower().split("+")),
        cpus=cells.number(cpu_counts[-1]),
        cpus_used=cells.number(cpu_counts[0]),
        memory=cells.number(memory),
        memory_used=cells.number(memory_used),
        gpus=gpu_counts(gres),
        gpus_used=gpu_counts(used),
        used_indexes=gpu_indexes(used),
        features=tuple(filter(None, cells.text(features).split(","))),
        reason=cells.word(reason),
        reason_time=cells.timestamp(since),
    )


def merged(mentions: Iterable[Node]) -> list[Node]:
    """Return each node once. sinfo lists it again for each of its partitions."""
    nodes: dict[str, Node] = {}
    for node in mentions:
        if known := nodes.get(node.name):
            partitions = dict.fromkeys(known.partitions + node.partitions)
            node = node._replace(partitions=tuple(partitions))
        nodes[node.name] = node
    return list(nodes.values())


def partition_from(line: str) -> Partition:
    """Parse a line of `scontrol --oneliner show partition`. Raises ValueError."""
    settings: dict[str, str] = dict(re.findall(r"(?<!\S)(\w+)=(\S*)", line))
    return Partition(
        name=settings.get("PartitionName", ""),
        nodelist=cells.text(settings.get("Nodes", "")),
        is_default=settings.get("Default") == "YES",
        state=settings.get("State", ""),
        max_time=cells.duration(settings.get("MaxTime", "")),
        default_time=cells.duration(settings.get("DefaultTime", "")),
        priority_tier=cells.number(settings.get("PriorityTier", "")),
        preempt_mode=settings.get("PreemptMode", ""),
        grace_time=cells.number(settings.get("GraceTime", "")),
        settings=settings,
    )
