"""What a fleet has and what a job asks of it.

Amounts are integers: thousandths of a GPU, thousandths of a CPU, and MiB.
"""

from collections.abc import Iterable
from enum import StrEnum

from msgspec import Struct
from msgspec.structs import replace

from giveway._model.constraints import Labels, Taint, Terms
from giveway._protocol.units import count_of, show_memory

WHOLE = 1000
UNLIMITED = 1 << 60
ALL_MODELS = "*"
LEVELS = ("clique", "rack", "block")
"""The levels of topology that have names, narrowest first."""

Amounts = dict[str, int]
"""Thousandths of a GPU by model. The key ALL_MODELS holds an amount over all of them."""

Extras = tuple[tuple[str, int], ...]
"""Any other resources that a node counts, by name. A node has none of one that it omits."""


class CardState(StrEnum):
    OPEN = "open"
    DRAINED = "drained"
    FAILED = "failed"


class Slice(Struct, frozen=True, cache_hash=True, order=True, omit_defaults=True):
    """How much of a GPU a device is: all, a MIG instance, or one of some time-sliced replicas.

    `size` is what it is charged as. `resource` names the extra by which a job has to ask for it.
    With `one_each`, a part may have only one.
    """

    size: int = WHOLE
    profile: str = ""
    replicas: int = 1
    resource: str = ""
    one_each: bool = False

    def __str__(self) -> str:
        words = [f"MIG {self.profile}"] * bool(self.profile)
        return ", ".join(words + [f"1 of {self.replicas} time-slices"] * (self.replicas > 1))


UNCUT = Slice()


class Card(Struct, frozen=True):
    """Anything that can be handed to a job as one device. A `memory` of 0 is unknown."""

    model: str = ""
    state: CardState = CardState.OPEN
    memory: int = 0
    slice: Slice = UNCUT


Links = tuple[tuple[int, ...], ...]
"""How well each of a node's cards is connected to each other. More is better."""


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
    links: Links = ()


class Way(StrEnum):
    """A way to give a job a device."""

    SHARE = "share"
    REPLICA = "replica"
    MIG = "mig"
    WHOLE = "whole"


class Wish(Struct, frozen=True, cache_hash=True, omit_defaults=True):
    """What each device must offer, where the share that this comes to depends on the card.

    It gets a whole card only if no slice of the fleet could ever serve.
    """

    ways: tuple[Way, ...]
    memory: int = 0
    size: int = 0
    profile: str = ""

    def __str__(self) -> str:
        names = {Way.SHARE: "shared card", Way.REPLICA: "time-slice", Way.MIG: "MIG slice"}
        what = " or ".join(names.get(way, "whole card") for way in self.ways)
        memory = f" with {show_memory(self.memory)} of GPU memory" if self.memory else ""
        return f"a {what}{f' {self.profile}' if self.profile else ''}{memory}"


class Part(Struct, frozen=True, cache_hash=True, omit_defaults=True):
    """What a job needs on one node: `share` of each of `cards` cards, with CPU and memory.

    For a part with a `wish`, the engine works out `share` and `slice` when it places it.
    """

    cards: int
    share: int = WHOLE
    cpu: int = 0
    memory: int = 0
    extras: Extras = ()
    terms: Terms | None = None
    slice: Slice = UNCUT
    wish: Wish | None = None

    @property
    def gpus(self) -> int:
        return self.cards * self.share

    def as_asked(self) -> "Part":
        """The part as its job states it. An open wish counts as the least share that there is."""
        return replace(self, share=1, slice=UNCUT) if self.wish else self

    def shape(self) -> "Part":
        """Its size alone, which is all that packing looks at."""
        return Part(self.cards, self.share, self.cpu, self.memory, slice=self.slice)


class Topology(Struct, frozen=True, cache_hash=True, omit_defaults=True):
    """Node labels of which all of a job's GPUs must, or had better, share one value.

    `preferred` runs from the narrowest. `beside` is a node on which the job's gang runs already.
    """

    required: str | None = None
    preferred: tuple[str, ...] = ()
    beside: str | None = None


class Demand(Struct, frozen=True, cache_hash=True):
    """All that a job needs at once. More than one part makes it a gang."""

    parts: tuple[Part, ...]
    models: tuple[str, ...] = ()
    parts_apart: bool = True
    topology: Topology | None = None

    @property
    def gpus(self) -> int:
        return sum([part.cards * part.share for part in self.parts])

    @property
    def seeks_company(self) -> bool:
        """Whether another job's arrival could make a node suit it."""
        return any(part.terms and (part.terms.near or part.terms.spread) for part in self.parts)

    def cards_alone(self) -> "Demand":
        parts = (Part(part.cards, part.share, slice=part.slice) for part in self.parts)
        return replace(self, parts=tuple(parts))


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
