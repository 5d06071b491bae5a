"""This module reads moments as people type them, and shows them with their time zone.

Its imports are slow, so what `giveway run` loads imports it only inside functions. Each function
that reads raises ValueError, with a message for the user.
"""

import re
import time
from datetime import UTC, date, datetime, timedelta, timezone, tzinfo
from difflib import get_close_matches
from typing import NamedTuple
from zoneinfo import ZoneInfo, available_timezones

from giveway._protocol.quoting import quoted
from giveway._protocol.units import parse_duration, show_duration, unit_remark

_MONTHS = (
    *("january", "february", "march", "april", "may", "june", "july"),
    *("august", "september", "october", "november", "december"),
)
_WEEKDAYS = ("monday", "tuesday", "wednesday", "thursday", "friday", "saturday", "sunday")
# Conferences set their deadlines in AoE, which is short for "anywhere on Earth".
_FIXED_ZONES = {"z": UTC, "utc": UTC, "gmt": UTC, "aoe": timezone(timedelta(hours=-12))}
_YEARS = range(1970, 3000)
_MAX_TEXT_LENGTH = 100
# `now`, or this minute's time of day, is not refused as the past.
_MOMENTS_AGO = 60
_SHORT_PERIOD = 600
_DAYS_AHEAD = {"yesterday": -1, "today": 0, "tomorrow": 1}

_DELAY = r"(?:now ?\+|\+|in ) ?(.+)|([0-9.]+ ?[wdhms][^:]*)"
_OFFSET = r"(?:utc|gmt)? ?([+-])([01]?[0-9]|2[0-3])(?::?([0-5][0-9]))?"
_END_OF_A_RANGE = "[-\N{EN DASH}] ?[0-9]{1,2}(?::[0-9]{2})?(?: .*)?"
_CLOCK = (
    r"(?<![0-9:+])(?P<hour>[0-9]{1,2})(?=:|\ ?[ap]\.?m)"
    r"(?::(?P<minute>[0-9]{2})(?::(?P<second>[0-9]{2}(?:\.[0-9]+)?))?)?"
    r"(?:\ ?(?P<half>[ap])\.?m\.?(?![a-z]))?"
)
_NEEDS_A_REMARK = "midnight|yesterday|today|tomorrow"
_DAY = r"(?P<day>[0-9]{1,2})(?:st|nd|rd|th|\.)?"
_DATES = (
    r"(?P<year>[0-9]{4})[-/.](?P<month>[0-9]{1,2})[-/.](?P<day>[0-9]{1,2})",
    r"(?P<first>[0-9]{1,2})[-/.](?P<second>[0-9]{1,2})[-/.](?P<year>[0-9]{4})",
    rf"{_DAY}[ -]?(?P<month>[a-z]+)\.?(?:[ -](?P<year>[0-9]{{4}}))?",
    rf"(?P<month>[a-z]+)\.? {_DAY}(?: (?P<year>[0-9]{{4}}))?",
)


class Moment(NamedTuple):
    """This is a moment that someone typed, and how it was read."""

    at: float
    """The Unix time."""
    zone: tzinfo | None = None
    """The zone or the offset that the text names, if it names one."""
    remark: str | None = None
    """What a command tells its user, if the text left the zone, the day or a unit open."""
    is_whole_day: bool = False
    """Whether the text has no time of day, so that `at` is the start of its day."""


class NoZoneError(ValueError):
    """This error says that a time needs a zone, and has none."""


class _NotATimeError(Exception):
    """This error says that a text has none of the known forms."""


def parse_moment(
    text: str,
    *,
    zone: tzinfo | None = None,
    is_stored: bool = False,
    needs_time: bool = False,
    refuse_past: bool = False,
    refuse_range: bool = True,
    now: float | None = None,
) -> Moment:
    """Read `22:00`, `friday 5pm`, `2027-01-15 17:00 Europe/Berlin`, `+2h` or the like.

    A text that names no zone is read in `zone`, or else in the local one. A text that `is_stored`,
    as in a file or an annotation, must mean the same wherever and whenever it is read, so it needs
    a whole date and a zone. A date alone is the start of its day, unless the caller `needs_time`.
    With `refuse_range`, the end of `08:00-12:00` is not taken for an offset from UTC.
    """
    now = time.time() if now is None else now
    try:
        if len(text) > _MAX_TEXT_LENGTH:
            raise _NotATimeError
        moment = _Reader(text, zone, is_stored, needs_time, now).read(refuse_range)
    except (_NotATimeError, OverflowError):
        examples = (
            "2027-01-15T17:00Z or '2027-01-15 17:00 Europe/Berlin'"
            if is_stored
            else "22:00, 'tomorrow 8:00', '2027-01-15 17:00' or +2h"
        )
        raise ValueError(f"{quoted(text)} is not a time. Write it like {examples}") from None
    if refuse_past and moment.at < now - _MOMENTS_AGO:
        raise ValueError(
            f"{quoted(text)} is in the past: {show_moment(moment.at, moment.zone or zone)} "
            f"was {show_duration(now - moment.at)} ago"
        )
    return moment


def parse_begin(text: str) -> float:
    """Return the Unix time before which a job must not start."""
    # Release 0.1.0 took any offset that ISO 8601 allows.
    return parse_moment(text, refuse_range=False).at


def parse_zone(text: str) -> tzinfo:
    """Return the zone that `Europe/Berlin`, `UTC` or `+01:00` names."""
    name = text.strip()
    if fixed := _FIXED_ZONES.get(name.lower()):
        return fixed
    if offset := re.fullmatch(_OFFSET, name.lower()):
        ahead = timedelta(hours=int(offset[2]), minutes=int(offset[3] or 0))
        return timezone(-ahead if offset[1] == "-" else ahead)
    # Short names are refused. CST has three meanings, and EST is often written for EDT.
    if re.fullmatch(r"[\w+-]{1,30}(/[\w+-]{1,30}){1,2}", name, re.ASCII):
        try:
            return ZoneInfo(name)
        except (KeyError, ValueError, OSError):
            pass
    known = {key.lower(): key for key in available_timezones() if "/" in key}
    if not known:
        raise ValueError(f"{quoted(name)} cannot be looked up. Install the package tzdata")
    wanted = name.lower().replace(" ", "_")
    if wanted in known:
        return ZoneInfo(known[wanted])
    cities = sorted(key for lower, key in known.items() if lower.endswith(f"/{wanted}"))
    close = cities or [known[key] for key in get_close_matches(wanted, known, n=1)]
    hint = f"Did you mean '{close[0]}'?" if close else "Write it like Europe/Berlin or UTC"
    raise ValueError(f"{quoted(name)} is not a time zone's full name. {hint}")


def show_period(start: float, end: float, zone: tzinfo | None = None) -> tuple[str, str]:
    """Return the two ends of a period, with their seconds if minutes would misstate its length."""
    exact = end - start < _SHORT_PERIOD and bool(round(start) % 60 or round(end) % 60)
    return show_moment(start, zone, seconds=exact), show_moment(end, zone, seconds=exact)


def show_moment(at: float, zone: tzinfo | None = None, *, seconds: bool = False) -> str:
    """Return a Unix time as in `Fri 2027-01-15 17:00 CET`, in `zone` or else in the local one."""
    try:
        moment = datetime.fromtimestamp(at, UTC).astimezone(zone)
    except (ValueError, OverflowError, OSError):
        return "a date beyond the calendar"
    name = zone.key if isinstance(zone, ZoneInfo) else moment.tzname() or ""
    if not name[:1].isalpha():
        name = f"UTC{_offset_of(moment)}"
    clock = f"{moment:%H:%M:%S}" if seconds else f"{moment:%H:%M}"
    return f"{_WEEKDAYS[moment.weekday()][:3].title()} {moment:%Y-%m-%d} {clock} {name}"


class _Reader:
    """This reads one text. It finds the zone, the time of day and the day, in that order."""

    def __init__(
        self, text: str, zone: tzinfo | None, is_stored: bool, needs_time: bool, now: float
    ) -> None:
        self._shown = quoted(text)
        self._words = " ".join(text.replace("\N{MINUS SIGN}", "-").lower().split())
        self._text = " ".join(text.split())
        self._zone = zone
        self._is_stored = is_stored
        self._needs_time = needs_time
        self._now = now

    def read(self, refuse_range: bool) -> Moment:
        if delayed := self._after_delay():
            return delayed
        day_text, clock, zone_text = self._split()
        if not day_text and clock is None:
            raise _NotATimeError
        if refuse_range and re.fullmatch(_END_OF_A_RANGE, zone_text):
            self._refuse_unless_iso()
        # The local zone's short name is how a moment is shown, so it can be pasted back.
        is_local_name = not self._is_stored and zone_text.upper() in time.tzname
        is_local_name = is_local_name and zone_text not in _FIXED_ZONES
        named = self._named_zone(zone_text) if zone_text and not is_local_name else None
        zone = None if is_local_name else named or self._zone
        # "Tomorrow" is the user's own tomorrow, in whatever zone the time of day is.
        today = datetime.fromtimestamp(self._now, self._zone if day_text in _DAYS_AHEAD else zone)
        days = self._days(day_text, today.date())
        if clock is None and self._needs_time:
            if self._is_stored and zone is None:
                zone_text = "UTC"
            raise ValueError(
                f"{self._shown} could be the start or the end of that day. "
                f"Add a time, as in {quoted(f'{day_text} 23:59 {zone_text}'.strip())}"
            )
        walls = [
            datetime(d.year, d.month, d.day, tzinfo=zone) + (clock or timedelta()) for d in days
        ]
        if zone is None and self._is_stored:
            raise NoZoneError(
                f"{self._shown} has no time zone. Write it like "
                f"'{walls[0]:%Y-%m-%d %H:%M} Europe/Berlin', or {walls[0]:%Y-%m-%dT%H:%M}Z for UTC"
            )
        wall = next((w for w in walls if w.replace(fold=1).timestamp() >= self._now), walls[-1])
        at = self._by_short_name(wall, zone_text) if is_local_name else self._only_instant(wall)
        is_plain = named and len(days) == 1 and not re.search(_NEEDS_A_REMARK, self._words)
        remark = f"{self._shown} is read as {show_moment(at, zone)}."
        return Moment(at, named, None if is_plain else remark, is_whole_day=clock is None)

    def _refuse_unless_iso(self) -> None:
        if not re.search("[0-9]t[0-9]|:[0-9]{2}:[0-9]{2}", self._words.lower()):
            raise ValueError(
                f"{self._shown} could be a span of time, or have an offset from UTC. Give one "
                "time, and any length apart from it. Write an offset like '08:00 UTC-05:00'"
            )

    def _after_delay(self) -> Moment | None:
        delay = re.fullmatch(_DELAY, self._words)
        has_month = any(_index_in(_MONTHS, word) for word in re.findall("[a-z]+", self._words))
        if self._words != "now" and (not delay or has_month):
            return None
        self._refuse_if_stored()
        if not delay:
            return Moment(self._now)
        length = delay[1] or delay[2]
        return Moment(self._now + parse_duration(length), remark=unit_remark(length))

    def _split(self) -> tuple[str, timedelta | None, str]:
        """Return the words for the day, the time of day, and the words for the zone."""
        if re.fullmatch("[0-9]{8}(?:t.+)?|[0-9]{4}-?w.+|[0-9-]{10}[t ][0-9]{2}", self._words):
            # These are ISO 8601's rarer forms, such as 20270115T1700Z.
            try:
                whole = datetime.fromisoformat(self._words.upper())
            except ValueError:
                raise _NotATimeError from None
            has_clock = re.search("[t ]", self._words)
            self._words = whole.isoformat() if has_clock else whole.date().isoformat()
        words = re.sub(r"(?<=[0-9])t(?=[0-9])|,|\bat\b|\bon\b", " ", self._words.lower())
        if self._is_stored and "midnight" in words:
            # Nobody is told how a stored text was read.
            raise ValueError(f"{self._shown} could be either end of that day. Write 00:00 or 24:00")
        words = re.sub(r"\bmidnight\b", "24:00", re.sub(r"\bnoon\b", "12:00", words))
        words = " ".join(words.split())
        clock = re.search(_CLOCK, words)
        if not clock:
            day, _, last = words.rpartition(" ")
            has_zone = day and (last in _FIXED_ZONES or re.match("[a-z]+/", last))
            return (day, None, last) if has_zone else (words, None, "")
        day, rest = words[: clock.start()].strip(), words[clock.end() :].strip()
        if not day and rest:
            # The day may follow the time, as in `5pm friday`.
            first, _, others = rest.partition(" ")
            if first in _DAYS_AHEAD or _index_in(_WEEKDAYS, first):
                day, rest = first, others
        return day, self._time_of_day(clock), rest

    def _time_of_day(self, clock: re.Match[str]) -> timedelta:
        hour, minute = int(clock["hour"]), int(clock["minute"] or 0)
        second = float(clock["second"] or 0)
        is_valid = 1 <= hour <= 12 if clock["half"] else (hour, minute, second) <= (24, 0, 0)
        if not is_valid or minute > 59 or second >= 60:
            raise ValueError(f"{self._shown} is not a time, since no day has {quoted(clock[0])}")
        if clock["half"]:
            hour = hour % 12 + (12 if clock["half"] == "p" else 0)
        return timedelta(hours=hour, minutes=minute, seconds=second)

    def _named_zone(self, words: str) -> tzinfo:
        if not re.fullmatch(rf"{_OFFSET}|[a-z][a-z0-9_/+ -]*", words):
            raise _NotATimeError
        as_typed = self._text[-len(words) :]
        return parse_zone(as_typed if as_typed.lower() == words else words)

    def _days(self, words: str, today: date) -> list[date]:
        """Return the days that the words may mean, of which the first that is to come is meant."""
        first, _, rest = words.partition(" ")
        weekday = _index_in(_WEEKDAYS, first)
        if first in ("next", "this") and _index_in(_WEEKDAYS, rest):
            raise ValueError(
                f"{self._shown} could be in this week or the next. "
                f"Write {quoted(rest)} for the first to come, or give the date"
            )
        if not words or words in _DAYS_AHEAD or (weekday and not rest):
            self._refuse_if_stored()
            if weekday:
                ahead = (weekday - today.isoweekday()) % 7
                return [today + timedelta(days=ahead), today + timedelta(days=ahead + 7)]
            offsets = (_DAYS_AHEAD[words],) if words else (0, 1)
            return [today + timedelta(days=offset) for offset in offsets]
        day = self._date(rest if weekday else words, today)
        if weekday and weekday != day.isoweekday():
            actual = _WEEKDAYS[day.weekday()].title()
            raise ValueError(f"{self._shown} names the wrong weekday: {day} is a {actual}")
        return [day]

    def _date(self, words: str, today: date) -> date:
        match = next(filter(None, (re.fullmatch(form, words) for form in _DATES)), None)
        if not match:
            raise _NotATimeError
        parts = match.groupdict()
        if "first" in parts:
            month, day = sorted((int(parts["first"]), int(parts["second"])))
            if 0 < month < day <= 12:
                raise ValueError(
                    f"in {self._shown}, either number could be the month. Write "
                    f"{parts['year']}-{month:02}-{day:02} for {_MONTHS[month - 1].title()}, or "
                    f"{parts['year']}-{day:02}-{month:02} for {_MONTHS[day - 1].title()}"
                )
        else:
            name, day = parts["month"], int(parts["day"])
            month = int(name) if name.isdigit() else _index_in(_MONTHS, name)
            if not month and not name.isdigit():
                raise _NotATimeError
        if parts["year"]:
            year = int(parts["year"])
        else:
            self._refuse_if_stored()
            # A day that has just passed is more likely a slip than a plan for next year.
            months_ago = today.month - month
            year = today.year + (months_ago > 1) - (months_ago == -11)
        if year not in _YEARS:
            raise ValueError(f"{self._shown} is not between the years 1970 and 2999")
        try:
            return date(year, month, day)
        except ValueError:
            raise ValueError(f"{self._shown} is not a time, since there is no such day") from None

    def _only_instant(self, wall: datetime) -> float:
        """Return the Unix time of a clock's reading, unless clocks skip or repeat that reading."""
        before, after = wall.timestamp(), wall.replace(fold=1).timestamp()
        if before == after:
            return before
        instants = [datetime.fromtimestamp(at, UTC) for at in sorted((before, after))]
        first, second = (
            f"'{local:%Y-%m-%d %H:%M}{_offset_of(local).replace('-', ' UTC-')}'"
            for local in (instant.astimezone(wall.tzinfo) for instant in instants)
        )
        where = f"in {wall.tzinfo}" if wall.tzinfo else "in the local time zone"
        if before > after:
            raise ValueError(
                f"{self._shown} does not exist {where}, since the clocks go forward then for "
                f"daylight saving. Write {first} for before the change, or {second} for after it"
            )
        raise ValueError(
            f"{self._shown} occurs twice {where}, since the clocks go back then from daylight "
            f"saving. Write {first} for the first time, or {second} for the second"
        )

    def _by_short_name(self, wall: datetime, name: str) -> float:
        for at in (wall.timestamp(), wall.replace(fold=1).timestamp()):
            local = datetime.fromtimestamp(at, UTC).astimezone()
            if local.replace(tzinfo=None) == wall and local.tzname() == name.upper():
                return at
        actual = show_moment(self._only_instant(wall))
        raise ValueError(f"{self._shown} is not in {name.upper()}. Did you mean {actual}?")

    def _refuse_if_stored(self) -> None:
        if self._is_stored:
            raise ValueError(
                f"{self._shown} depends on when it is read. Write a whole date, like "
                "2027-01-15T17:00Z or '2027-01-15 17:00 Europe/Berlin'"
            )


def _index_in(names: tuple[str, ...], word: str) -> int:
    """Return the number, from 1, of the month or weekday that a word is short for, or else 0."""
    found = (i for i, name in enumerate(names, 1) if len(word) >= 3 and name.startswith(word))
    return next(found, 0)


def _offset_of(moment: datetime) -> str:
    offset = f"{moment:%z}"
    return f"{offset[:3]}:{offset[3:5]}"
