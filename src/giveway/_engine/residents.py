"""Which labelled parts are on which hosts, and whom they keep away."""

from __future__ import annotations

from functools import lru_cache
from typing import TYPE_CHECKING, TypeVar

from giveway._model.constraints import Labels, Peers, Terms, selects

if TYPE_CHECKING:
    from giveway._engine.host import Host

K = TypeVar("K")


@lru_cache(maxsize=1 << 16)
def is_among(peers: Peers, labels: Labels) -> bool:
    return selects((peers.checks,), dict(labels))


class Residents:
    def __init__(self) -> None:
        self.by_labels: dict[Labels, dict[Host, int]] = {}
        self.repelling: dict[Peers, dict[Host, int]] = {}

    def book(self, host: Host, terms: Terms, sign: int) -> None:
        _count(self.by_labels, terms.labels, host, sign)
        for peers in terms.apart:
            _count(self.repelling, peers, host, sign)


def _count(book: dict[K, dict[Host, int]], key: K, host: Host, sign: int) -> None:
    hosts = book.setdefault(key, {})
    hosts[host] = hosts.get(host, 0) + sign
    if not hosts[host]:
        del hosts[host]
        if not hosts:
            del book[key]
