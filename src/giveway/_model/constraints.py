"""Where one part of a job may run: on which nodes, and beside which others."""

from collections.abc import Mapping
from enum import StrEnum

from msgspec import Struct

Labels = tuple[tuple[str, str], ...]

# Labels that every node has. No user's label can start with a colon.
NODE_NAME = ":node"
WHOLE_CLUSTER = ":cluster"


class Op(StrEnum):
    IN = "In"
    NOT_IN = "NotIn"
    EXISTS = "Exists"
    ABSENT = "DoesNotExist"
    ABOVE = "Gt"
    BELOW = "Lt"


def _integer(text: str) -> int | None:
    digits = text[1:] if text[:1] in "+-" else text
    return int(text) if digits.isascii() and digits.isdecimal() and len(digits) < 20 else None


class Check(Struct, frozen=True):
    """A test of one label."""

    key: str
    op: Op
    values: tuple[str, ...] = ()

    def passes(self, value: str | None) -> bool:
        if self.op in (Op.IN, Op.NOT_IN):
            return (value in self.values) == (self.op is Op.IN)
        if self.op in (Op.EXISTS, Op.ABSENT):
            return (value is not None) == (self.op is Op.EXISTS)
        number, bound = _integer(value or ""), _integer("".join(self.values[:1]))
        if number is None or bound is None:
            return False
        return number > bound if self.op is Op.ABOVE else number < bound


Selector = tuple[tuple[Check, ...], ...]
"""Alternatives, in one of which every check must pass. With none, it selects nothing."""


def selects(selector: Selector, labels: Mapping[str, str]) -> bool:
    return any(all(c.passes(labels.get(c.key)) for c in checks) for checks in selector)


class Taint(Struct, frozen=True):
    key: str
    value: str = ""
    effect: str = "NoSchedule"

    @property
    def only_discourages(self) -> bool:
        return self.effect == "PreferNoSchedule"


class Toleration(Struct, frozen=True):
    """An empty key or effect stands for any."""

    check: Check
    effect: str = ""

    def covers(self, taint: Taint) -> bool:
        alike = self.check.key in ("", taint.key) and self.effect in ("", taint.effect)
        return alike and self.check.passes(taint.value)


class NodeRule(Struct, frozen=True, cache_hash=True):
    """Each selector comes with words for the nodes that fail it."""

    selectors: tuple[tuple[str, Selector], ...] = ()
    tolerations: tuple[Toleration, ...] = ()

    def tolerates(self, taint: Taint) -> bool:
        return any(toleration.covers(taint) for toleration in self.tolerations)


class Peers(Struct, frozen=True, cache_hash=True):
    """The parts whose labels pass the checks, counted by the node label `domain`."""

    checks: tuple[Check, ...]
    domain: str
    what: str


class Spread(Struct, frozen=True, cache_hash=True):
    """Peers are counted on the nodes that `among` allows."""

    peers: Peers
    max_skew: int
    among: NodeRule
    min_domains: int = 1
    required: bool = True


class Terms(Struct, frozen=True, cache_hash=True):
    """`apart` binds both ways. A liking is a weight, which is negative for a dislike."""

    labels: Labels = ()
    nodes: NodeRule = NodeRule()
    near: tuple[Peers, ...] = ()
    apart: tuple[Peers, ...] = ()
    spread: tuple[Spread, ...] = ()
    liked_nodes: tuple[tuple[int, Selector], ...] = ()
    liked_peers: tuple[tuple[int, Peers], ...] = ()
