"""A job as its owner describes it, and how it stands against others."""

from enum import StrEnum

from msgspec import Struct

from giveway._model.resources import Demand
from giveway._protocol.units import parse_duration


class Checkpointing(Struct, frozen=True):
    """How a job says that it saves. With neither field set, it never does."""

    on_notice: bool = False
    interval: float | None = None

    @classmethod
    def parse(cls, text: str) -> "Checkpointing":
        word = text.strip().lower().replace("_", "-").replace(" ", "-")
        if word in ("never", "on-notice"):
            return cls(on_notice=word == "on-notice")
        try:
            interval = parse_duration(text)
        except ValueError:
            interval = 0
        if not interval:
            raise ValueError(
                f"'{text}' is not a way to checkpoint. "
                "Write on-notice, never, or an interval such as 30m."
            )
        return cls(interval=interval)

    def __str__(self) -> str:
        if self.interval:
            return f"{self.interval:.10g}s"
        return "on-notice" if self.on_notice else "never"


class Relabelled(Struct, frozen=True):
    """What its owner has called a job since it started. That can only keep it from a reclaim."""

    tier: str
    serving: bool


class Job(Struct, frozen=True, kw_only=True, omit_defaults=True):
    """`budgets` says how much stopping it would take from each disruption budget.

    `return_delay` is how long its owner would take to bring it back. A job that `completes_gang`
    is the missing part of one that is running. If a stopped job comes back under another id, the
    two share a `lineage`. If it `fails_others`, its owner may end its other jobs when it stops.

    An elastic job has either `most_cards`, to which the engine grows its one part, or a job for
    each further worker, which is a `spare_of` it.
    """

    id: str
    team: str
    user: str
    tier: str
    demand: Demand
    submitted_at: float
    checkpointing: Checkpointing = Checkpointing()
    grace: float | None = None
    time_limit: float | None = None
    interactive: bool = False
    requeue: bool = True
    serving: bool = False
    displaces: bool = True
    displaceable: bool = True
    completes_gang: bool = False
    budgets: tuple[tuple[str, int], ...] = ()
    return_delay: float = 0
    lineage: str | None = None
    movable: bool = True
    fails_others: bool = False
    relabelled: Relabelled | None = None
    most_cards: int | None = None
    spare_of: str | None = None

    @property
    def comes_back(self) -> bool:
        return self.requeue and not self.interactive


class History(Struct, frozen=True):
    """What has happened to a job that an engine meets in mid-life.

    `losses` counts the times that it won a place and could not take it; `lost_at` is the last.
    `time_used` is how much of its time limit went before a resize.
    """

    attempts: int = 0
    preemptions: int = 0
    waiting_since: float | None = None
    losses: int = 0
    lost_at: float = 0
    time_used: float = 0


class Standing(StrEnum):
    PROTECTED = "protected"
    GUARANTEED = "guaranteed"
    BORROWING = "borrowing"
    SPARE = "spare"


class Outcome(StrEnum):
    """How a job left the scheduler for good."""

    FINISHED = "finished"
    CANCELLED = "cancelled"
    TIMED_OUT = "timed-out"
    PREEMPTED = "preempted"
    RECLAIMED = "reclaimed"
