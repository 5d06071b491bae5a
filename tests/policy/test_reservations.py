"""The policy's reservations are read as written, and what is doubtful is refused or warned of."""

import itertools
import json
from datetime import UTC, datetime

import pytest

from giveway._model.resources import Device, Node
from giveway._policy.advice import fleet_warnings, policy_warnings
from giveway._policy.load import parse_policy
from giveway._policy.recurrence import occurrences
from giveway._policy.schema import CalendarEntry
from giveway._protocol.errors import UserError
from tests.support import assert_refused, giveway

LIMITED = """
tiers:
  critical: {protected: true}
  standard: {default_time_limit: 1d}
  experiment: {max_time_limit: 1d}
"""
QUIET = LIMITED + "team_defaults: {protected: 0}\n"
WHEN = "start: 2127-01-14T14:00Z, duration: 2h"


def entry_of(keys, remarks=None):
    return parse_policy(f"reservations: {{r: {{{keys}}}}}", remarks=remarks).reservations["r"]


def starts_in_utc(keys, count):
    periods = itertools.islice(occurrences(entry_of(f"{keys}, duration: 1h"), 0), count)
    return [f"{datetime.fromtimestamp(start, UTC):%m-%d %H:%M}" for start, _ in periods]


@pytest.mark.parametrize("quote", ["", "'"])
def test_timestamps_are_read_in_quotes_or_not(quote):
    text = """
reservations:
  class: {team: teaching, gpus: 4, start: "2027-01-12T14:00:00+01:00", duration: 2h, repeat: weekly}
  upgrade: {nodes: [n0, n1], start: "2027-01-19T08:00:00Z", duration: 4h}
"""
    lesson, upgrade = parse_policy(text.replace('"', quote)).reservations.values()

    assert (lesson.gpus, lesson.start, lesson.time_zone) == ({"*": 4000}, 1799758800, "+01:00")
    assert upgrade == CalendarEntry(
        nodes=("n0", "n1"), start=1800345600, duration=14400, time_zone="+00:00"
    )


@pytest.mark.parametrize("start", ["0", "3600.5", "1800000000", "'7200'"])
def test_a_number_is_seconds_on_a_traces_clock(start):
    entry = entry_of(f"start: {start}, duration: 1h")

    assert (entry.start, entry.on_trace_clock) == (float(start.strip("'")), True)


@pytest.mark.parametrize(
    ("keys", "starts"),
    [
        ("2027-03-23 14:00 Europe/Berlin, repeat: weekly", ["03-23 13:00", "03-30 12:00"]),
        ("2027-03-23T14:00+01:00, repeat: weekly", ["03-23 13:00", "03-30 13:00"]),
        (
            "2027-03-27 02:30 Europe/Berlin, repeat: daily",
            ["03-27 01:30", "03-28 01:30", "03-29 00:30"],
        ),
        (
            "2027-10-30 02:30 Europe/Berlin, repeat: daily",
            ["10-30 00:30", "10-31 00:30", "11-01 01:30"],
        ),
        ("2027-10-31 02:30+01:00, time_zone: Europe/Berlin, repeat: daily", ["10-31 01:30"]),
        # It is Friday in Tokyo while it is Thursday in UTC.
        (
            "2027-01-15 08:00:00, time_zone: asia/tokyo, repeat: weekdays",
            ["01-14 23:00", "01-17 23:00"],
        ),
    ],
)
def test_a_repeat_keeps_its_time_of_day(keys, starts):
    assert starts_in_utc(f"start: {keys}", len(starts)) == starts


def test_a_date_as_until_includes_its_day():
    keys = "start: 2027-01-12T23:30-08:00, repeat: daily, until: 2027-01-13"

    assert starts_in_utc(keys, 9) == ["01-13 07:30", "01-14 07:30"]


def test_a_start_at_another_offset_than_its_zones_is_remarked_on():
    remarks = []
    entry_of(f"{WHEN}, repeat: daily, time_zone: Asia/Tokyo", remarks)

    assert "23:00 Asia/Tokyo" in remarks[0]


@pytest.mark.parametrize(
    ("keys", "words"),
    [
        ("duration: 1h", "needs a start"),
        ("start: 0", "needs a duration"),
        ("start: 2027-01-12 14:00:00, duration: 1h", "r.start: .* Add a key such as time_zone"),
        ("start: 2027-02-30T14:00:00Z, duration: 1h", "no such day"),
        ("start: 2027-03-28 02:30, time_zone: Europe/Berlin, duration: 1h", "does not exist"),
        ("start: 14:00, time_zone: UTC, duration: 1h", "whole date"),
        ("start: -5, duration: 1h", "from 0 to"),
        ("start: .nan, duration: 1h", "from 0 to"),
        ("start: [1], duration: 1h", "this is a date"),
        (f"{WHEN}, time_zone: CET", "full name"),
        (f"{WHEN}, time_zone: '+01:00'", "An offset belongs in start"),
        (f"{WHEN}, team: a", "Give gpus, nodes or cards"),
        (f"{WHEN}, team: , gpus: 2", "r.team: this is empty"),
        (f"{WHEN}, nodes: []", "r.nodes: this is empty"),
        (f"{WHEN}, gpus: 0", "whole number"),
        (f"{WHEN}, gpus: 1.5", "whole number"),
        (f"{WHEN}, gpus: 2, cards: [0]", "Keep one"),
        (f"{WHEN}, lend: false", "lends nothing"),
        (f"{WHEN}, until: 2128-01-01", "ends a repeat"),
        (f"{WHEN}, repeat: daily, until: 2127-01-13", "before start"),
        (f"{WHEN}, repeat: daily, until: 500", "both as dates"),
        (f"{WHEN}, repeat: monthly", "daily or weekdays or weekly"),
        ("start: 0, duration: 25h, repeat: weekdays", "longer than a day"),
    ],
)
def test_a_wrong_entry_is_refused_with_the_fix(keys, words):
    with pytest.raises(UserError, match=f"line 1: reservations.*{words}"):
        entry_of(keys)


def test_a_name_with_a_space_is_kept_for_drains():
    with pytest.raises(UserError, match="Write drain-3"):
        parse_policy(f"reservations: {{drain 3: {{{WHEN}}}}}")


@pytest.mark.parametrize(
    ("rest", "keys", "words"),
    [
        (QUIET, "team: a, gpus: 8, repeat: daily, time_zone: UTC", None),
        (QUIET, "repeat: daily", "will drift"),
        (QUIET + "teams: {teaching: }", "team: teachng, gpus: 1", "Did you mean 'teaching'"),
        (
            QUIET + "teams: {a: {parent: b}, b: {limit: 2}}",
            "team: a, gpus: 4",
            "team b lets it use only 2",
        ),
        (QUIET + "teams: {a: {limit: {H100: 1}}}", "team: a, gpus: {H100: 2}", "use only 1"),
        (
            QUIET + "teams: {a: , b: {guarantee: 6, lending_limit: 1}}",
            "team: a, nodes: [n0]",
            "leave it only 3",
        ),
        (QUIET + "teams: {a: {guarantee: 6, lending_limit: 1}}", "team: a, gpus: 8", None),
        ("team_defaults: {protected: 0}", "cards: [0]", "tier 'standard' or 'experiment'"),
        ("team_defaults: {protected: 0}", "repeat: weekly, time_zone: UTC", "r all week. Set"),
        (
            LIMITED + "team_defaults: {protected: 2}",
            "cards: [0]",
            "tiers.critical.default_time_limit",
        ),
        ("team_defaults: {protected: 2}", "lead_time: 1d", None),
        (QUIET + "teams: {a: {protected: 2}}", "team: a, gpus: 1", None),
        (QUIET, "nodes: [n0, n00]", "no node 'n00'. Did you mean 'n0'"),
        (QUIET, "cards: [8]", "numbered from 0 to 7"),
        (QUIET, "gpus: {A100: 1}", "no GPU is of model 'A100'"),
    ],
)
def test_a_likely_mistake_is_warned_of(rest, keys, words):
    policy = parse_policy(f"{rest}\nreservations: {{r: {{{WHEN}, {keys}}}}}")
    nodes = [Node("n0", (Device("H100"),) * 8)]

    warnings = policy_warnings(policy) + fleet_warnings(policy, {"*": 8000, "H100": 8000}, nodes)

    assert [words in warning for warning in warnings] == ([True] if words else [])


def test_a_reservation_without_preemption_is_warned_of():
    text = f"preemption: {{enabled: false}}\nreservations: {{r: {{{WHEN}, team: a, gpus: 1}}}}"

    assert "no job is stopped for a team's" in str(policy_warnings(parse_policy(text)))


@pytest.fixture
def check(tmp_path, monkeypatch):
    monkeypatch.setenv("GIVEWAY_HOME", str(tmp_path / "home"))
    path = tmp_path / "policy.yaml"
    path.write_text(f"""{QUIET}reservations:
  class: {{team: a, gpus: 4, {WHEN}, repeat: weekly, time_zone: UTC, reason: lab}}
  demo: {{team: b, gpus: 3, start: 2127-03-04 16:00 Europe/Berlin, duration: 1h}}
  old: {{cards: [0, 1], start: 2020-01-01T00:00Z, duration: 1h}}
""")
    return lambda *words: giveway("check", path, *words)


def test_check_lists_the_next_periods_and_counts_against_this_machine(check, monkeypatch):
    monkeypatch.setenv("GIVEWAY_VIRTUAL_GPUS", "8")

    assert check().stdout.splitlines()[1:] == [
        "  class: 4 GPUs for team a (lab), weekly. "
        "The next is at Tue 2127-01-14 14:00 UTC, for 2h.",
        "  demo: 3 GPUs for team b. It begins at Tue 2127-03-04 16:00 Europe/Berlin, for 1h.",
        "  old: GPUs 0, 1 for maintenance. It is over.",
        "Reservations were checked against this machine's 8 virtual GPUs. "
        "For another fleet, give --nodes or --gpus.",
        "Warning: reservations.old is wholly in the past. Correct its date, or remove it.",
    ]
    monkeypatch.setenv("GIVEWAY_VIRTUAL_GPUS", "6")
    assert_refused(check(), "'class' and 'demo' clash", "this machine's 6 virtual GPUs")


@pytest.mark.parametrize("fleet", [("--gpus", 6), ("--nodes", "3x2")])
def test_check_refuses_a_clash_on_the_fleet_that_it_is_given(check, fleet):
    assert_refused(
        check(*fleet), "first at Tue 2127-03-04 15:00 UTC", "7 GPUs, and the fleet has 6"
    )


def test_check_says_when_it_has_nothing_to_count_against(check, monkeypatch):
    monkeypatch.delenv("GIVEWAY_VIRTUAL_GPUS", raising=False)
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "")

    answer = json.loads(check("--json").stdout)

    assert "were not checked. Give --nodes or --gpus." in answer["warnings"][-1]
    assert [each["starts_at"] is None for each in answer["reservations"]] == [False, False, True]


@pytest.mark.parametrize("fleet", [("--gpus", 8), ("--nodes", "1x8"), ()])
def test_check_names_every_card_that_is_lacking_and_a_start_with_no_time(
    tmp_path, monkeypatch, fleet
):
    monkeypatch.setenv("GIVEWAY_HOME", str(tmp_path / "home"))
    monkeypatch.setenv("GIVEWAY_VIRTUAL_GPUS", "8")
    path = tmp_path / "policy.yaml"
    entry = "cards: [6, 7, 8, 9], start: 2127-01-12, time_zone: UTC, duration: 1h"
    path.write_text(f"{QUIET}reservations: {{r: {{{entry}}}}}")

    said = giveway("check", path, *fleet).stdout

    assert "there is no GPU 8 or 9" in said
    assert "no time of day, so it begins at midnight, Sun 2127-01-12 00:00 UTC" in said
