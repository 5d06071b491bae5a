"""This module prints reservations and maintenance, for `status`, `drain`, `run` and `why`."""

from __future__ import annotations

import time
from collections.abc import Iterator, Sequence
from typing import TYPE_CHECKING

from giveway._cli.printing.output import print_table, ranges
from giveway._protocol.dates import show_moment
from giveway._protocol.units import count_of, show_duration

if TYPE_CHECKING:
    from giveway._protocol.status import BookingStatus, DrainResult, ReasonStatus

_MOST_NAMED = 10
_MOST_NODES_NAMED = 3


def print_calendar(calendar: Sequence[BookingStatus], *, of_cluster: bool) -> None:
    rows = (
        (
            booking["name"],
            f"team {booking['team']}" if booking["team"] else booking["kind"],
            _describe_devices(booking, of_cluster=of_cluster),
            show_moment(booking["starts_at"]),
            "when undone" if booking["ends_at"] is None else show_moment(booking["ends_at"]),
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
    unused = f"{booking['unused']:g} unused" if booking["unused"] else None
    return "; ".join(filter(None, [booking["reason"], timing, booking["repeat"], unused]))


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
    end = "it is undone" if ends_at is None else show_moment(ends_at)
    return f"from {show_moment(starts_at)} until {end}"


def describe_closure(reason: ReasonStatus | None) -> str | None:
    """Return a sentence with the dates, if it is the calendar that keeps a job waiting."""
    if not reason or "starts_at" not in reason:
        return None
    return f"The GPUs are set aside {describe_dates(reason['starts_at'], reason['ends_at'])}."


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
        if is_maintenance:
            yield from _describe_jobs(drain)
        else:
            yield "It stops no job. To move running work off, add --now or --at."
        for name in result.get("displaced", ()):
            yield f"It takes GPUs from reservation '{name}'."
        how = "" if "gpus" in result else " --kubernetes"
        yield f"To undo it: giveway drain{how} --undo '{drain['name']}'"


def _describe_jobs(drain: BookingStatus) -> Iterator[str]:
    when = "now" if drain["has_begun"] else "before it begins"
    if leaving := drain["leaving"]:
        yield f"To save and move {when}: {_some_jobs(leaving)}."
    if losing := drain["losing_work"]:
        yield f"To be stopped {when}, losing what is not saved: {_some_jobs(losing)}."
    if staying := drain["in_the_way"]:
        yield (
            f"In the way, and not to be stopped: {_some_jobs(staying)}. Giveway stops no job "
            "that is protected, cannot be preempted or was started by something else."
        )
    if not drain["has_begun"]:
        yield (
            "From now on, a job starts there only if its time limit ends before that, or if it "
            "saves on notice and is not protected. Others run elsewhere, or wait."
        )


def describe_undone_drains(result: DrainResult) -> Iterator[str]:
    remaining = {booking["name"]: booking for booking in result["calendar"]}
    for drain in result["drains"]:
        if rest := remaining.get(drain["name"]):
            devices = _describe_devices(rest, of_cluster="gpus" not in result)
            yield f"'{drain['name']}' now takes only {devices}."
        else:
            yield f"'{drain['name']}' is undone."


def _some_jobs(job_ids: Sequence[str]) -> str:
    more = len(job_ids) - _MOST_NAMED
    named = ", ".join(job_ids[:_MOST_NAMED]) + (f" and {more:,} more" if more > 0 else "")
    return f"job{'s' * (len(job_ids) > 1)} {named}"
