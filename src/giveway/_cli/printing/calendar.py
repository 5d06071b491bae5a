"""This module prints reservations and maintenance, for `status`, `drain`, `run` and `why`."""

from __future__ import annotations

import time
from collections.abc import Iterator, Sequence
from typing import TYPE_CHECKING

from giveway._cli.printing.output import print_table, ranges
from giveway._protocol.dates import show_moment, show_period
from giveway._protocol.periods import WHO_STAYS, describe_displaced, some_jobs
from giveway._protocol.units import count_of, show_duration

if TYPE_CHECKING:
    from giveway._protocol.status import (
        BookingStatus,
        DrainResult,
        JobStory,
        PeriodStatus,
        ReasonStatus,
    )

_MOST_NODES_NAMED = 3
_DAY = 86400
_FATES = {
    "leaving": "If it still runs, {} will get notice to save and move, for {}.",
    "losing-work": "If it still runs, {} will be stopped, and lose what it has not saved, for {}.",
    "in-the-way": "Giveway will not stop it, so {} is in the way of {}.",
}


def print_calendar(calendar: Sequence[BookingStatus], *, of_cluster: bool) -> None:
    rows = (
        (
            booking["name"],
            f"team {booking['team']}" if booking["team"] else booking["kind"],
            _describe_devices(booking, of_cluster=of_cluster),
            *_shown(booking["starts_at"], booking["ends_at"], "when undone"),
            _detail(booking),
        )
        for booking in calendar
    )
    print_table(["CALENDAR", "FOR", "ON", "FROM", "UNTIL", "DETAIL"], rows, wrap_last=True)


def _detail(booking: BookingStatus) -> str:
    now = time.time()
    if not booking["has_begun"]:
        timing = f"begins in {show_duration(booking['starts_at'] - now)}"
    elif booking["ends_at"] is None:
        timing = "has begun"
    else:
        timing = f"ends in {show_duration(booking['ends_at'] - now)}"
    amounts = {"lent": booking["lent"], "unused": booking["unused"] - booking["lent"]}
    use = ", ".join(f"{gpus:g} {word}" for word, gpus in amounts.items() if gpus > 0)
    return "; ".join(filter(None, [booking["reason"], timing, booking["repeat"], use]))


def _describe_devices(booking: BookingStatus, *, of_cluster: bool) -> str:
    devices = booking["devices"]
    if of_cluster:
        count = booking.get("node_count", len(devices))
        nodes = ", ".join(devices) if count == len(devices) <= _MOST_NODES_NAMED else None
        return f"{count_of(booking['gpus'], 'GPU')} of {nodes or count_of(count, 'node')}"
    cards = cards_of(booking)
    return f"GPU{'s' * (len(cards) > 1)} {ranges(cards)}" if cards else "no GPU"


def cards_of(booking: BookingStatus) -> list[int]:
    """Return the numbers of a booking's GPUs on one machine."""
    return [number for numbers in booking["devices"].values() for number in numbers]


def mark_of(booking: BookingStatus) -> str:
    """Return what to say beside a GPU that is set aside."""
    what = f"reserved for team {booking['team']}" if booking["team"] else "maintenance"
    if booking["has_begun"]:
        return what
    return f"{what} in {show_duration(booking['starts_at'] - time.time())}"


def describe_dates(starts_at: float, ends_at: float | None) -> str:
    start, end = _shown(starts_at, ends_at, "it is undone")
    return f"from {start} until {end}"


def _shown(starts_at: float, ends_at: float | None, no_end: str) -> tuple[str, str]:
    return (show_moment(starts_at), no_end) if ends_at is None else show_period(starts_at, ends_at)


def describe_period(period: BookingStatus | PeriodStatus) -> str:
    name, team = period["name"], period["team"]
    what = f"reservation '{name}' of team {team}" if team else f"maintenance '{name}'"
    reason = f" ({period['reason']})" if period["reason"] else ""
    return f"{what}{reason}, {describe_dates(period['starts_at'], period['ends_at'])}"


def describe_periods_ahead(story: JobStory) -> Iterator[str]:
    """Yield a sentence on each period that will stop a running job, or that it is in the way of."""
    who = "a task" if story.get("tasks") else "the job"
    for period in story.get("periods", ()):
        yield _FATES[period["fate"]].format(who, describe_period(period))


def describe_closure(reason: ReasonStatus | None) -> str | None:
    """Return a sentence with the dates, if it is the calendar that keeps a job waiting."""
    if not reason or "starts_at" not in reason:
        return None
    dates = describe_dates(reason["starts_at"], reason["ends_at"])
    return f"The GPUs are set aside {dates}{', and that repeats' if 'repeat' in reason else ''}."


def describe_new_drain(result: DrainResult) -> Iterator[str]:
    """Yield sentences on a dated drain that has just been made, and on what it means for jobs."""
    for drain in result["drains"]:
        is_maintenance = drain["kind"] == "maintenance"
        reason = f" ({drain['reason']})" if drain["reason"] else ""
        yield (
            f"{'Maintenance' if is_maintenance else 'The drain'}{reason} takes "
            f"{_describe_devices(drain, of_cluster='gpus' not in result)} "
            f"{describe_dates(drain['starts_at'], drain['ends_at'])}."
        )
        if "advice" in result:
            yield result["advice"]
            continue
        if is_maintenance:
            yield from _describe_jobs(drain)
        else:
            yield "It stops no job. To move running work off, add --now or --at."
        for displaced in result.get("displaced", ()):
            yield f"It {describe_displaced(displaced)}."
        how = "" if "gpus" in result else " --kubernetes"
        yield f"To undo it: giveway drain{how} --undo '{drain['name']}'"


def _describe_jobs(drain: BookingStatus) -> Iterator[str]:
    when = "now" if drain["has_begun"] else "before it begins"
    if leaving := drain["leaving"]:
        yield f"To save and move {when}: {some_jobs(leaving)}."
    if losing := drain["losing_work"]:
        yield f"To be stopped {when}, losing what is not saved: {some_jobs(losing)}."
    if failing := drain.get("may_fail"):
        yield (
            f"Kubernetes counts the eviction as a failure, and may not start {some_jobs(failing)} "
            "again. A podFailurePolicy prevents that: see the pod's Event 'Advice'."
        )
    if staying := drain["in_the_way"]:
        yield (f"In the way, and not to be stopped: {some_jobs(staying)}. {WHO_STAYS}")
    if drain["has_begun"]:
        return
    time_left = drain["starts_at"] - time.time()
    lead_time = drain["lead_time"]
    since = "now on"
    if lead_time and lead_time < time_left:
        since = show_moment(drain["starts_at"] - lead_time)
    yield (
        f"From {since}, a job starts there only if its time limit ends in time, or if it "
        "saves on notice and is not protected. Others run elsewhere, or wait."
    )
    if since != "now on":
        yield "Until then any job may start there. One that is protected will not be stopped."
    elif lead_time is None and time_left > _DAY:
        yield (
            f"So a job with no time limit may wait for {show_duration(time_left)} and more. To let "
            "such jobs start until a day before, undo this, and give it --lead-time 1d."
        )


def describe_undone_drains(result: DrainResult) -> Iterator[str]:
    remaining = {booking["name"]: booking for booking in result["calendar"]}
    for drain in result["drains"]:
        if rest := remaining.get(drain["name"]):
            devices = _describe_devices(rest, of_cluster="gpus" not in result)
            yield f"'{drain['name']}' now takes only {devices}."
        else:
            yield f"'{drain['name']}' is undone."
