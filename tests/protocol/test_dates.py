"""These tests read moments as people type them, on a machine in Berlin."""

import time
from datetime import UTC, datetime

import pytest

from giveway._protocol.dates import (
    NoZoneError,
    parse_begin,
    parse_moment,
    parse_zone,
    show_moment,
    show_period,
)

# This is a Wednesday, at 13:00 in Berlin.
NOW = datetime(2027, 1, 13, 12, tzinfo=UTC).timestamp()


@pytest.fixture(autouse=True)
def in_berlin():
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("TZ", "Europe/Berlin")
        time.tzset()
        yield
    time.tzset()


def in_utc(text, **options):
    at = parse_moment(text, now=NOW, **options).at
    return f"{datetime.fromtimestamp(at, UTC):%Y-%m-%d %H:%M}"


@pytest.mark.parametrize(
    "text",
    [
        *("2027-01-15 17:00", "2027-01-15T17:00:00", "2027/1/15 5pm", "15.01.2027 17:00"),
        *("1/15/2027 5:00 PM", "friday 17:00", "Fri at 5 p.m.", "5pm Friday", "15 Jan 17:00"),
        *("January 15th, 2027 17:00", "15-Jan-2027 17:00", "Fri 2027-01-15 17:00 CET"),
        *("2027-01-15t16:00z", "2027-01-15 16:00 UTC", "2027-01-15 18:00+02:00", "+2d4h"),
        *("2027-01-15 11:00 -0500", "2027-01-15 21:30 UTC+5:30", "2027-01-15 4:00 AoE"),
        *("2027-01-15 11:00 America/New_York", "2027-01-15 11:00 america/new york"),
        *("20270115T1600Z", "2027-01-15 17", " 2027-01-15\N{NO-BREAK SPACE}17:00\n", "in 52 hours"),
        *("2027-01-15T16:00:00.000Z", "2027-01-15 11:00 UTC\N{MINUS SIGN}05:00"),
    ],
)
def test_one_moment_in_many_forms(text):
    assert in_utc(text) == "2027-01-15 16:00"


@pytest.mark.parametrize(
    ("text", "expected"),
    [
        ("now", "2027-01-13 12:00"),
        ("22:00", "2027-01-13 21:00"),
        ("noon", "2027-01-14 11:00"),
        ("midnight", "2027-01-13 23:00"),
        ("friday midnight", "2027-01-15 23:00"),
        ("Midnight Friday", "2027-01-15 23:00"),
        ("yesterday 8:00", "2027-01-12 07:00"),
        ("tomorrow 8:00 Pacific/Kiritimati", "2027-01-13 18:00"),
        ("12am", "2027-01-13 23:00"),
        ("today 8am", "2027-01-13 07:00"),
        ("tomorrow", "2027-01-13 23:00"),
        ("wednesday 14:00", "2027-01-13 13:00"),
        ("wednesday 9:00", "2027-01-20 08:00"),
        ("9:00 Asia/Tokyo", "2027-01-14 00:00"),
        ("15 march", "2027-03-14 23:00"),
        ("30 dec", "2026-12-29 23:00"),
        ("2027-07-01", "2027-06-30 22:00"),
        ("2027-07-01 UTC", "2027-07-01 00:00"),
        ("2027-01-15 24:00", "2027-01-15 23:00"),
        ("2027-10-31 02:30 CEST", "2027-10-31 00:30"),
        ("2027-10-31 02:30 CET", "2027-10-31 01:30"),
    ],
)
def test_what_is_left_open_is_filled_in(text, expected):
    assert in_utc(text) == expected


@pytest.mark.parametrize(
    ("text", "options", "words"),
    [
        ("2027-03-28 02:30", {}, "not exist.*'2027-03-28 01:30.01:00'.*'2027-03-28 03:30.02:00'"),
        ("2027-10-31 02:30", {}, "twice.*'2027-10-31 02:30.02:00'.*'2027-10-31 02:30.01:00'"),
        ("2027-03-14 2:30 America/New_York", {}, "does not exist in America/New_York"),
        ("03/04/2027 17:00", {}, "2027-03-04 for March, or 2027-04-03 for April"),
        ("2027-02-30", {}, "no such day"),
        ("25:00", {}, "no day has '25:00'"),
        ("thu 2027-01-15 17:00", {}, "is a Friday"),
        ("next friday 17:00", {}, "this week or the next"),
        ("2027-07-15 17:00 CET", {}, "Did you mean Thu 2027-07-15 17:00 CEST"),
        ("17:00 EST", {}, "not a time zone's full name"),
        ("17:00 Berlin", {}, "Did you mean 'Europe/Berlin'"),
        ("17:00 Europe/Berln", {}, "Did you mean 'Europe/Berlin'"),
        ("9999-01-01", {}, "between the years"),
        ("friday", {"needs_time": True}, "start or the end.*'friday 23:59'"),
        ("2027-01-15", {"needs_time": True}, "'2027-01-15 23:59'"),
        ("today 8am", {"refuse_past": True}, "past: Wed 2027-01-13 08:00 CET was 5h ago"),
        ("yesterday 8:00", {"refuse_past": True}, "past: Tue 2027-01-12 08:00 CET"),
        ("2027-01-15 midnight UTC", {"is_stored": True}, "Write 00:00 or 24:00"),
        ("+2h", {"is_stored": True}, "depends on when it is read"),
        ("friday 17:00Z", {"is_stored": True}, "depends on when it is read"),
        ("15 jan 17:00Z", {"is_stored": True}, "depends on when it is read"),
        *((text, {}, "is not a time. Write") for text in ("", ",", "soon", "17", "1" * 999)),
    ],
)
def test_a_doubtful_moment_is_refused_with_the_cause(text, options, words):
    with pytest.raises(ValueError, match=words):
        in_utc(text, **options)


def test_a_stored_moment_is_never_read_in_the_local_zone():
    with pytest.raises(NoZoneError, match="'2027-01-15 17:00 Europe/Berlin'"):
        in_utc("2027-01-15 17:00", is_stored=True)

    tokyo = parse_zone("Asia/Tokyo")
    assert in_utc("2027-01-15 17:00", is_stored=True, zone=tokyo) == "2027-01-15 08:00"


def test_the_user_is_told_how_an_open_text_was_read():
    remark = parse_moment("friday 5pm", now=NOW).remark

    assert remark == "'friday 5pm' is read as Fri 2027-01-15 17:00 CET."
    assert parse_moment("2027-01-15 17:00Z").remark is None


@pytest.mark.parametrize(
    ("zone", "shown"),
    [(None, "13:00 CET"), ("Asia/Tokyo", "21:00 Asia/Tokyo"), ("-03:30", "08:30 UTC-03:30")],
)
def test_a_shown_moment_can_be_typed_back(zone, shown):
    text = show_moment(NOW, zone and parse_zone(zone))

    assert text == f"Wed 2027-01-13 {shown}"
    assert parse_moment(text).at == NOW


def test_tomorrow_is_the_users_own_in_any_zone():
    # It is Wednesday morning in Berlin, and still Tuesday anywhere on Earth.
    moment = parse_moment("tomorrow 23:59 AoE", now=NOW - 4 * 3600)

    assert moment.remark.endswith("is read as Thu 2027-01-14 23:59 UTC-12:00.")


@pytest.mark.parametrize(
    ("start", "end", "clocks"),
    [(6, 46, ["13:00:06", "13:00:46"]), (0, 60, ["13:00", "13:01"]), (6, 3606, ["13:00", "14:00"])],
)
def test_a_short_period_is_shown_with_its_seconds(start, end, clocks):
    assert [each.split()[2] for each in show_period(NOW + start, NOW + end)] == clocks


@pytest.mark.parametrize("span", ["08:00-12:00", "8:00 - 12:00", "8am-12", "08:00-12:00 UTC"])
@pytest.mark.parametrize("is_stored", [False, True])
def test_a_span_is_not_taken_for_an_offset(span, is_stored):
    with pytest.raises(ValueError, match="could be a span of time"):
        in_utc(f"2027-01-15 {span}", is_stored=is_stored)


@pytest.mark.parametrize("rest", ["T11:00-05:00", " 11:00:00-05:00", " 11:00 UTC-05:00"])
def test_an_offset_that_can_be_no_span_is_read(rest):
    assert in_utc(f"2027-01-15{rest}") == "2027-01-15 16:00"


def test_begin_takes_the_offsets_that_it_always_has():
    assert parse_begin("2027-01-15 11:00-05:00") == parse_begin("2027-01-15T16:00Z")


@pytest.mark.parametrize("text", ["2027-01-15", "2027-11-07 01:30 America/New_York"])
def test_what_an_error_suggests_is_accepted(text):
    options = {"is_stored": True, "needs_time": True}
    with pytest.raises(ValueError, match=r"Add a time|occurs twice") as refusal:
        parse_moment(text, **options)

    suggested = str(refusal.value).split("'")[-2]

    assert in_utc(suggested, **options)[:10] == text[:10]
