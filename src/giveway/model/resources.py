"""What a fleet has and what a job asks of it.

Amounts are integers: thousandths of a GPU, thousandths of a CPU, and MiB.
"""

from collections.abc import Iterable
from enum import StrEnum

from msgspec import Struct
from msgspec.structs import replace

from giveway.model.constraints import Labels, Taint, Terms
from giveway.protocol.units import count_of

WHOLE = 1000
UNLIMITED = 1 << 60
ALL_MODELS = "*"

Amounts = dict[str, int]
"""Thousandths of a GPU by model. The key ALL_MODELS holds an amount over all of them."""

Extras = tuple[tuple[str, int], ...]
"""Any other resources that a node counts, by name. A node has none of one that it omits."""


class CardState(StrEnum):
    OPEN = "open"
    DRAINED = "drained"
    FAILED = "failed"


class Card(Struct, frozen=True):
    """Anything that can be handed to a job as one device."""

    model: str = ""
    state: CardState = CardState.OPEN


class Node(Struct, frozen=True):
    """A node that takes no new work has words for why in `closed`."""

    name: str
    cards: tuple[Card, ...]
    cpu: int = UNLIMITED
    memory: int = UNLIMITED
    extras: Extras = ()
    labels: Labels = ()
    taints: tuple[Taint, ...] = ()
    closed: str | None = None


class Part(Struct, frozen=True, cache_hash=True, omit_defaults=True):
    """What a job needs on one node: `share` of each of `cards` cards, with CPU and memory."""

    cards: int
    share: int = WHOLE
    cpu: int = 0
    memory: int = 0
    extras: Extras = ()
    terms: Terms | None = None

    @property
    def gpus(self) -> int:
        return self.cards * self.share

    def shape(self) -> "Part":
        """Its size alone, which is all that packing looks at."""
        return Part(self.cards, self.share, self.cpu, self.memory)


class Demand(Struct, frozen=True, cache_hash=True):
    """All that a job needs at once. More than one part makes it a gang."""

    parts: tuple[Part, ...]
    models: tuple[str, ...] = ()
    parts_apart: bool = True

    @property
    def gpus(self) -> int:
        return sum(part.gpus for part in self.parts)

    def cards_alone(self) -> "Demand":
        return replace(self, parts=tuple(Part(part.cards, part.share) for part in self.parts))


class Spot(Struct, frozen=True):
    """Where one part runs."""

    node: str
    cards: tuple[int, ...]
    part: Part


Placement = tuple[Spot, ...]


def sum_amounts(many: Iterable[Amounts]) -> Amounts:
    total: Amounts = {}
    for amounts in many:
        add_amounts(total, amounts)
    return total


def add_amounts(total: Amounts, amounts: Amounts, sign: int = 1) -> None:
    for key, amount in amounts.items():
        total[key] = total.get(key, 0) + sign * amount


def quota_total(quota: Amounts) -> int:
    """The size of a quota, which is stated either in all or by model."""
    return sum(quota.values())


def show_gpus(amount: int, model: str = ALL_MODELS) -> str:
    return count_of(amount / WHOLE, "GPU" if model in (ALL_MODELS, "") else f"{model} GPU")
