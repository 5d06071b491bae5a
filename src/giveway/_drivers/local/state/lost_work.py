"""This module finds the jobs whose owners are due a warning that the calendar will cost work."""

from collections.abc import Iterable, Iterator

from giveway._drivers.local.state.journal import Journal
from giveway._model.calendar import BookingView
from giveway._model.reasons import WillLoseWork
from giveway._store.records import DecisionRecord, JobState

_WARN_AHEAD = 86400
"""Any sooner, and the many jobs with no time limit that end long before would all be warned."""


def record_warnings(
    journal: Journal, bookings: Iterable[BookingView], now: float
) -> Iterator[DecisionRecord]:
    """Warn each run once of the first period that will stop it, and yield the new records."""
    seen: set[str] = set()
    for booking in (each for each in bookings if each.period.starts_at <= now + _WARN_AHEAD):
        for job in filter(None, map(journal.jobs.get, booking.losing_work)):
            mark = f"{job.progress.attempts} {booking.period.name}"
            is_due = job.id not in seen and job.launch.get("warned_of") != mark
            seen.add(job.id)
            if is_due and job.state is JobState.RUNNING:
                job.launch["warned_of"] = mark
                reason = WillLoseWork(booking.period)
                warning = DecisionRecord(at=now, job_id=job.id, action="warn", reason=reason)
                journal.mark_changed(job, warning)
                yield warning
