"""This module describes a change of MIG layout, from its plan to its end.

A node has one record, of its present or last change. Its driver stores that, and nothing else is
needed after a restart. The times in it are dates, in Unix time.
"""

import itertools
from collections import Counter
from enum import StrEnum
from typing import NamedTuple

from msgspec import Struct
from msgspec.structs import replace

_MOST_REMEMBERED = 64


class Cut(NamedTuple):
    """A Cut is one slice of a card's layout."""

    profile: str
    start: int | None = None
    """The memory slice at which it begins, if that is known."""


CardLayout = tuple[Cut, ...] | None
"""A card's slices. None is a whole card, with MIG off."""


def show_layout(layout: CardLayout) -> str:
    if layout is None:
        return "whole"
    counts = Counter(cut.profile for cut in layout)
    return ", ".join(f"{count} x {profile}" for profile, count in counts.items()) or "MIG on"


class CardChange(Struct, frozen=True):
    """A CardChange is what becomes of one card."""

    number: int
    """Its place among its node's cards."""
    before: CardLayout
    after: CardLayout

    @property
    def kept(self) -> frozenset[Cut]:
        """The slices that stay where they are. On one machine, their jobs run on."""
        return frozenset(self.before or ()) & frozenset(self.after or ())


class MigStep(StrEnum):
    """A MigStep says how far a change has come. These names are public."""

    PLANNED = "planned"
    """Nothing is drained yet. The rule has still to see that no job is in the way."""
    CLEARING = "clearing"
    CUTTING = "cutting"
    """The driver makes each card's `after`."""
    REVERTING = "reverting"
    """The driver makes each card's `before`."""
    BROKEN = "broken"
    """Going back has failed too, so the cards stay drained."""
    DONE = "done"
    REVERTED = "reverted"
    CALLED_OFF = "called-off"
    """It has ended before any card was touched."""


UNDER_WAY = (MigStep.PLANNED, MigStep.CLEARING, MigStep.CUTTING, MigStep.REVERTING, MigStep.BROKEN)
OUTCOMES = (MigStep.DONE, MigStep.CALLED_OFF, MigStep.REVERTED, MigStep.BROKEN)


class PastChange(Struct, frozen=True, omit_defaults=True):
    """A PastChange is what is remembered of an earlier change, so that layouts do not flap."""

    cards: tuple[int, ...]
    ended_at: float
    served: str = ""
    """The job for which it was made, if it was completed."""


class MigChange(Struct, frozen=True, kw_only=True, omit_defaults=True):
    """A MigChange gives some cards of one node a new layout."""

    node: str
    cards: tuple[CardChange, ...]
    planned_at: float
    for_job: str = ""
    """The waiting job for which the rule planned it."""
    by: str = ""
    """The user who asked for it, if the rule did not plan it."""
    victims: tuple[str, ...] | None = ()
    """The jobs that may be asked to leave. With None, any that maintenance could stop."""
    step: MigStep = MigStep.PLANNED
    step_at: float = 0
    """When the step began."""
    problem: str = ""
    """A clause on why it was not completed."""
    failures: int = 0
    """How many of the node's changes in a row have had to go back."""
    past: tuple[PastChange, ...] = ()

    @property
    def name(self) -> str:
        """The name of its drain in the calendar."""
        return drain_name(self.node)

    @property
    def has_ended(self) -> bool:
        return self.step not in UNDER_WAY

    @property
    def drains(self) -> bool:
        """Whether its cards are closed to jobs."""
        return not self.has_ended and self.step is not MigStep.PLANNED

    @property
    def history(self) -> tuple[PastChange, ...]:
        """The node's changes that have ended, with this one if it has. The oldest comes first."""
        if not self.has_ended:
            return self.past
        served = self.for_job if self.step is MigStep.DONE else ""
        this = PastChange(tuple(card.number for card in self.cards), self.step_at, served)
        return (*self.past, this)[-_MOST_REMEMBERED:]

    def following(self, last: "MigChange | None") -> "MigChange":
        """Return a new change as it is to be stored in place of its node's last one."""
        return replace(self, past=last.history, failures=last.failures) if last else self

    def after_attempt(self, date: float, problem: str | None) -> "MigChange":
        """Return the record once its driver has made the layout that the step wants, or failed."""
        if self.step is MigStep.CUTTING:
            if problem is None:
                return replace(self, step=MigStep.DONE, step_at=date, failures=0)
            failed = replace(self, problem=problem, failures=self.failures + 1)
            return replace(failed, step=MigStep.REVERTING, step_at=date)
        if problem is None:
            return replace(self, step=MigStep.REVERTED, step_at=date)
        if self.step is MigStep.BROKEN:
            return self
        problem = f"{self.problem}; and on the way back, {problem}"
        return replace(self, step=MigStep.BROKEN, step_at=date, problem=problem)

    def called_off(self, date: float, problem: str) -> "MigChange":
        return replace(self, step=MigStep.CALLED_OFF, step_at=date, problem=problem)

    @property
    def layout_text(self) -> str:
        """The new layouts, as in "GPU 0, 1: 2 x 3g.40gb; GPU 2: whole"."""
        changed = [card for card in self.cards if card.before != card.after]
        groups = itertools.groupby(changed, key=lambda card: show_layout(card.after))
        return "; ".join(
            f"GPU {', '.join(str(card.number) for card in cards)}: {layout}"
            for layout, cards in groups
        )

    @property
    def purpose(self) -> str:
        return f"for job {self.for_job}" if self.for_job else f"asked for by {self.by or 'a user'}"

    def describe(self) -> str:
        """Return a sentence on how it stands, without its node's name or a full stop."""
        state = {
            MigStep.PLANNED: "is planned",
            MigStep.CLEARING: "waits for jobs to leave",
            MigStep.CUTTING: "is being made",
            MigStep.REVERTING: "has failed, and the old one is being restored",
            MigStep.BROKEN: "has failed, and so has going back, so its GPUs stay drained",
            MigStep.DONE: "is in place",
            MigStep.REVERTED: "has failed, and the old one is back",
            MigStep.CALLED_OFF: "was called off",
        }[self.step]
        text = f"the MIG layout {self.purpose} ({self.layout_text}) {state}"
        return f"{text}: {self.problem}" if self.problem else text


def drain_name(node: str) -> str:
    return f"mig {node}"
