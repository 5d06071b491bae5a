"""Which labelled parts are on which hosts, and whom they keep away."""

from __future__ import annotations

from functools import lru_cache
from typing import TYPE_CHECKING, TypeVar

from giveway._model.constraints import Constraints, Labels, PodAffinityTerm, selects

if TYPE_CHECKING:
    from giveway._engine.host import NodeInfo

K = TypeVar("K")


@lru_cache(maxsize=1 << 16)
def is_among(peers: PodAffinityTerm, labels: Labels) -> bool:
    return selects((peers.requirements,), dict(labels))


class Residents:
    def __init__(self) -> None:
        self.by_labels: dict[Labels, dict[NodeInfo, int]] = {}
        self.repelling: dict[PodAffinityTerm, dict[NodeInfo, int]] = {}

    def book(self, host: NodeInfo, terms: Constraints, sign: int) -> None:
        _count(self.by_labels, terms.labels, host, sign)
        for peers in terms.anti_affinity:
            _count(self.repelling, peers, host, sign)


def _count(book: dict[K, dict[NodeInfo, int]], key: K, host: NodeInfo, sign: int) -> None:
    hosts = book.setdefault(key, {})
    hosts[host] = hosts.get(host, 0) + sign
    if not hosts[host]:
        del hosts[host]
        if not hosts:
            del book[key]
