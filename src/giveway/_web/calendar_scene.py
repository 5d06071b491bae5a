"""This module builds the calendar's part of the overview. Its moments are dates, in Unix time."""

import heapq
from collections import Counter

from giveway._engine import JobView, Phase
from giveway._model.calendar import DeadlineState
from giveway._model.reasons import Eligible
from giveway._protocol.status import BookingStatus
from giveway._service.monitoring import Monitoring
from giveway._service.reports import Report, deadline_report

Marks = dict[tuple[str, int], int]
"""By a device's node and number, the index of the booking that the map shows on it."""

_MARKED_AHEAD = 86400
_JOBS_NAMED = 5
_DEADLINES_SHOWN = 100
_STATES_IN_ORDER = (DeadlineState.AT_RISK, DeadlineState.MISSED, DeadlineState.ON_TRACK)


def marks_of(calendar: list[BookingStatus], date: float) -> Marks:
    """Mark each device with its earliest period, and during maintenance with that."""
    soon = [each for each in enumerate(calendar) if each[1]["starts_at"] <= date + _MARKED_AHEAD]
    soon.sort(key=lambda each: not (each[1]["has_begun"] and each[1]["team"] is None))
    marks: Marks = {}
    for index, booking in soon:
        for node, numbers in booking["devices"].items():
            for number in numbers:
                marks.setdefault((node, number), index)
    return marks


def booking_rows(monitoring: Monitoring, calendar: list[BookingStatus]) -> list[Report]:
    def some_of(job_ids: list[str]) -> Report:
        names = [job_label(monitoring, job_id) for job_id in job_ids[:_JOBS_NAMED]]
        return {"names": names, "count": len(job_ids)}

    return [
        {key: value for key, value in booking.items() if key not in ("devices", "leaving")}
        | {key: some_of(booking[key]) for key in ("in_the_way", "losing_work")}
        for booking in calendar
    ]


def deadline_rows(monitoring: Monitoring, now: float, date_ahead: float) -> Report:
    """List the jobs in danger first, since something can still be done for them."""
    engine = monitoring.engine
    states = engine.deadline_states()
    shown = heapq.nsmallest(
        _DEADLINES_SHOWN, states, lambda each: (_STATES_IN_ORDER.index(each[1]), each[0].deadline)
    )
    rows = [
        {
            **(deadline_report(view, date_ahead) or {}),
            "id": view.job.id,
            "name": job_label(monitoring, view.job.id),
            "team": view.job.team,
            "tier": view.tier,
            "reason": _what_it_does(view, now),
        }
        for view in filter(None, (engine.job(job.id) for job, _ in shown))
    ]
    return {"counts": Counter(state.value for _, state in states), "jobs": rows}


def _what_it_does(view: JobView, now: float) -> str:
    if view.phase is Phase.RUNNING:
        return "running"
    # Only a sweep stays at a gate that is open.
    if isinstance(view.reason, Eligible):
        return "its tasks run or are in the queue"
    return view.reason.describe(now)


def job_label(monitoring: Monitoring, job_id: str) -> str:
    name = monitoring.driver_info.job_name(job_id)
    return f"{job_id} {name}" if name else job_id
