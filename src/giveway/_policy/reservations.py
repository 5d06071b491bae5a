"""This module completes a reservation's keys as the file states them, and checks them together.

Dates are read here and not by their notation, since they depend on the reservation's time zone.
"""

from datetime import UTC, datetime, tzinfo
from typing import Any
from zoneinfo import ZoneInfo

from giveway._model.resources import WHOLE
from giveway._policy.document import Value
from giveway._policy.schema import DAY, Repeat
from giveway._protocol.dates import Moment, NoZoneError, parse_moment, parse_zone, show_moment

_Fields = dict[str, Any]


def complete_reservation(name: str, stated: _Fields, entry: Value) -> _Fields:
    """Return the fields of a CalendarEntry. An error points into `entry`."""
    if " " in name:
        entry.fail(f"names with a space are kept for drains. Write {name.replace(' ', '-')}.")
    if "start" not in stated:
        entry.fail("it needs a start, as in start: 2027-01-12 14:00 Europe/Berlin.")
    if "duration" not in stated:
        entry.fail("it needs a duration, as in duration: 4h.")
    _check_what_it_takes(stated, entry)
    fields = stated | _times(stated, entry)
    _check_recurrence(fields, entry)
    return fields


def _check_what_it_takes(stated: _Fields, entry: Value) -> None:
    # Elsewhere an empty key counts as absent. Here that could close the whole fleet.
    for key, value in entry.items():
        if key.lower() in ("team", "gpus", "nodes", "cards") and not stated.get(key.lower()):
            value.fail("this is empty. Fill it in, or remove the key.")
    if any(not amount or amount % WHOLE for amount in stated.get("gpus", {}).values()):
        entry.get("gpus").fail("this must be a whole number of GPUs, from 1.")
    if "gpus" in stated and "cards" in stated:
        entry.get("cards").fail("gpus asks for any GPUs, and cards for these. Keep one of the two.")
    if "team" in stated and not stated.keys() & {"gpus", "nodes", "cards"}:
        entry.fail("it does not say what the team gets. Give gpus, nodes or cards.")
    if "lend" in stated and "team" not in stated:
        entry.get("lend").fail(
            "with no team this is maintenance, which lends nothing. Name a team, or remove the key."
        )


def _times(stated: _Fields, entry: Value) -> _Fields:
    zone = _named_zone(entry.get("time_zone")) if "time_zone" in stated else None
    times: _Fields = {"time_zone": str(zone)} if zone else {}
    on_trace_clock = not isinstance(stated["start"], str)
    if "until" in stated and isinstance(stated["until"], str) == on_trace_clock:
        entry.get("until").fail("write start and until both as dates, or both as seconds.")
    if on_trace_clock:
        return times | {"on_trace_clock": True}

    start = _moment(entry.get("start"), zone)
    as_written = datetime.fromtimestamp(start.at, start.zone or zone)
    times["start"] = start.at
    if start.is_whole_day:
        entry.remarks.append(
            f"{entry.path}: its start has no time of day, so it begins at midnight, "
            f"{show_moment(start.at, start.zone or zone)}. Add a time, as in 14:00."
        )
    if zone is None:
        zone = start.zone
        offset = as_written.isoformat(timespec="minutes")[-len("+00:00") :]
        times["time_zone"] = zone.key if isinstance(zone, ZoneInfo) else offset
    elif "repeat" in stated and as_written.utcoffset() != as_written.astimezone(zone).utcoffset():
        entry.remarks.append(
            f"{entry.path}: its start is {show_moment(start.at, zone)}, "
            "and that is the time of day at which it repeats."
        )
    if "until" in stated:
        until = _moment(entry.get("until"), zone)
        last = datetime.fromtimestamp(until.at, until.zone or zone)
        if until.is_whole_day:
            last = last.replace(hour=23, minute=59, second=59)
        times["until"] = last.timestamp()
    return times


def _named_zone(value: Value) -> tzinfo:
    try:
        zone = parse_zone(value.name())
    except ValueError as error:
        value.fail(str(error))
    if zone is not UTC and not isinstance(zone, ZoneInfo):
        value.fail("this takes a zone's name, such as Europe/Berlin. An offset belongs in start.")
    return zone


def _moment(value: Value, zone: tzinfo | None) -> Moment:
    try:
        return parse_moment(value.raw, zone=zone, is_stored=True)
    except NoZoneError:
        value.fail(
            f"'{value.raw}' has no time zone. Add a key such as time_zone: Europe/Berlin, "
            "or time_zone: UTC."
        )
    except ValueError as error:
        value.fail(str(error))


def _check_recurrence(fields: _Fields, entry: Value) -> None:
    if "repeat" not in fields:
        if "until" in fields:
            entry.get("until").fail(
                "this ends a repeat, and there is none. For one period, duration says when it ends."
            )
        return
    days, interval = (7, "a week") if fields["repeat"] == Repeat.WEEKLY else (1, "a day")
    if fields["duration"] > days * DAY:
        entry.get("duration").fail(
            f"this is longer than {interval}, so each period would run into the next. "
            "Shorten it. To end the repeats, use until."
        )
    if fields.get("until", fields["start"]) < fields["start"]:
        entry.get("until").fail("this is before start, so it would never begin. Correct one.")
