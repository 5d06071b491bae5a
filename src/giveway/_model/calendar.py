"""This module describes the calendar as the engine reports it: bookings, and jobs' deadlines.

The policy's reservations and a job's deadline are dates, in Unix time. The engine's own clock does
not jump when the date is set, so it converts them. All times here are on the engine's clock.
"""

from enum import StrEnum

from msgspec import Struct


class Period(Struct, frozen=True, omit_defaults=True):
    """A Period is one occurrence of a reservation. With no team, it is maintenance."""

    name: str
    starts_at: float
    ends_at: float | None
    """None for maintenance that lasts until it is undone."""
    team: str | None = None
    reason: str = ""

    def has_begun(self, now: float) -> bool:
        return self.starts_at <= now

    @property
    def title(self) -> str:
        text = f"reservation {self.name} of team {self.team}" if self.team else "maintenance"
        words = self.reason or ("" if self.team else self.name)
        return f"{text} ({words})" if words else text


class BookingView(Struct, frozen=True):
    """A BookingView says how the present or next period of one reservation stands."""

    period: Period
    devices: dict[str, tuple[int, ...]]
    """The devices that are set aside for it, by node. For a count of GPUs, these can change."""
    gpus: dict[str, int]
    """Their thousandths of a GPU, by model."""
    missing: int
    """The thousandths of a GPU that it asks for, and that the fleet cannot give it."""
    unused: dict[str, int]
    """What its team does not use now, by model. This is empty until it begins, and for nobody."""
    lent: dict[str, int]
    """The part of that which other teams' jobs hold."""
    leaving: tuple[str, ...]
    """The jobs that save on notice, and that are being stopped for it or will be."""
    in_the_way: tuple[str, ...]
    """The jobs on its devices that may outlast its start, and that Giveway will not stop."""
    losing_work: tuple[str, ...]
    """The same as `leaving`, for the jobs that do not save on notice."""
    lead_time: float | None = None


class DeadlineState(StrEnum):
    """This says whether a job can still meet its deadline, if it needs all of its time limit."""

    ON_TRACK = "on-track"
    AT_RISK = "at-risk"
    MISSED = "missed"


class DeadlineView(Struct, frozen=True):
    """A DeadlineView says how a job stands to its deadline."""

    at: float
    state: DeadlineState
    latest_start: float
    """When it has to start, to have what is left of its time limit before the deadline."""
    promote_at: float | None
    """When it is to be promoted, as things stand. None if it has been, or will not need to be."""
    promotion_refused: str | None
    """Why it cannot be promoted: the policy rules that out, or the time has come and it waits."""
    danger: str = ""
    """A clause on why it is at risk, unless that is simply for lack of time."""
    is_only_forecast: bool = False
    """Whether it is at risk only by what a driver has forecast."""
    begins_at: float | None = None
    """The time before which its owner does not let it begin, while that is ahead."""
