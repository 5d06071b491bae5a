"""This module says which periods of a reported calendar bear on a job, or lose GPUs to a drain."""

from collections.abc import Iterable, Sequence, Set
from datetime import tzinfo

from giveway._protocol.dates import show_moment
from giveway._protocol.status import BookingStatus, DisplacedStatus, PeriodStatus
from giveway._protocol.units import count_of, first_few

WHO_STAYS = (
    "Giveway stops no job that is protected, cannot be preempted, is kept by a disruption budget "
    "or was started by something else."
)
_MOST_NAMED = 10


def some_jobs(job_ids: Sequence[str]) -> str:
    """Return words such as "jobs 3, 4 and 20 more"."""
    return f"job{'s' * (len(job_ids) > 1)} {first_few(job_ids, _MOST_NAMED)}"


def periods_of(calendar: Iterable[BookingStatus], job_ids: Set[str]) -> list[PeriodStatus]:
    """Return the first period that will stop one of these jobs, and those that they stay in."""
    found: dict[tuple[str, str], PeriodStatus] = {}
    for booking in calendar:
        for fate, concerned in (
            ("leaving", booking["leaving"]),
            ("losing-work", booking["losing_work"]),
            ("in-the-way", booking["in_the_way"]),
        ):
            if not job_ids.isdisjoint(concerned):
                key = fate, booking["name"] if fate == "in-the-way" else ""
                period: PeriodStatus = {
                    "name": booking["name"],
                    "team": booking["team"],
                    "reason": booking["reason"],
                    "starts_at": booking["starts_at"],
                    "ends_at": booking["ends_at"],
                    "fate": fate,
                }
                found.setdefault(key, period)
    return list(found.values())


def describe_displaced(displaced: DisplacedStatus, zone: tzinfo | None = None) -> str:
    """Return the words that follow a drain's name, as in "takes 4 GPUs from reservation ..."."""
    text = (
        f"takes {count_of(displaced['gpus'], 'GPU')} from reservation '{displaced['name']}' "
        f"in its period of {show_moment(displaced['starts_at'], zone)}"
    )
    later = displaced.get("later_periods", 0)
    if later is None:
        return f"{text}, and overlaps every later one"
    return f"{text}, and overlaps {count_of(later, 'later one')}" if later else text
