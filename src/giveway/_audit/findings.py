"""The kinds of waste, and the tally by which no GPU is in two findings."""

from collections import Counter
from enum import StrEnum
from typing import NamedTuple

from giveway._audit.fleet import Holder, Seat


class Kind(StrEnum):
    IDLE = "idle"
    HALF_PLACED = "half-placed"
    UNUSED_CARDS = "unused-cards"
    SLICEABLE = "sliceable"
    FRAGMENTED = "fragmented"
    RESERVED = "reserved"
    IDLE_QUOTA = "idle-quota"
    INVERTED = "inverted"


TITLES = {
    Kind.IDLE: "Held but idle",
    Kind.HALF_PLACED: "Gangs that are half placed",
    Kind.UNUSED_CARDS: "More cards than they use",
    Kind.SLICEABLE: "Whole cards that a slice would serve",
    Kind.FRAGMENTED: "Stranded by fragmentation",
    Kind.RESERVED: "Reserved and empty while others queue",
    Kind.IDLE_QUOTA: "Quota idle while another team waits",
    Kind.INVERTED: "Important work behind less important work",
}


class Basis(StrEnum):
    HISTORY = "history"
    SNAPSHOT = "snapshot"


class Finding(NamedTuple):
    """`gpus` are thousandths by model."""

    kind: Kind
    subject: str
    team: str
    gpus: Counter[str]
    evidence: str
    mend: str
    basis: Basis = Basis.SNAPSHOT


class Uncounted:
    """What is left of each holder's seats that no finding has yet."""

    def __init__(self, holders: list[Holder]) -> None:
        self._left = {holder: [seat.gpus for seat in holder.seats] for holder in holders}

    def take(self, holder: Holder, most: int, of: Seat | None = None) -> Counter[str]:
        taken, left = Counter[str](), self._left[holder]
        for number, seat in enumerate(holder.seats):
            if of is None or of is seat:
                amount = min(left[number], most - taken.total())
                left[number] -= amount
                taken[seat.model] += amount
        return +taken
