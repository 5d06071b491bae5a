"""Teams and reservations that are declared outside the file are judged one by one."""

import json
import random

import pytest

from giveway._model.resources import ALL_MODELS, WHOLE, Device, Node
from giveway._policy.declared.combining import Declaration, combine
from giveway._policy.declared.effective import effective_text
from giveway._policy.load import parse_policy
from giveway._policy.schema import MAX_RESERVATIONS

NOW = 1_800_000_000
FLEET = [Node("n0", (Device(),) * 8)]


def combined(text="", teams=(), reservations=(), nodes=FLEET):
    """Whatever is declared, the result is a policy that a file could state."""
    teams, reservations = ([Declaration(*each) for each in all_] for all_ in (teams, reservations))
    made = combine(parse_policy(text), text, teams, reservations, nodes, NOW)
    assert parse_policy(effective_text(made)) == made.policy
    return made


def settled(name, **spec):
    return name, spec, spec


def booking(gpus, **more):
    return {"team": "a", "gpus": gpus, "start": "2077-01-01T08:00:00Z", "duration": "1h"} | more


def test_a_declared_team_means_what_it_would_in_the_file():
    text = "tiers: {z: {}, a: {}}\ndefault_tier: a\nteam_defaults: {protected: 0}\n"
    text += "Teams:\n  org: {limit: 0x10}\n  007: {users: [010]}\n"

    made = combined(text, [("a", {"parent": "org", "lendingLimit": 1, "guarantee": 4})])

    assert made.policy == parse_policy(text + "  a: {parent: org, lending_limit: 1, guarantee: 4}")
    assert made.refusals() == []


@pytest.mark.parametrize(
    ("spec", "cause"),
    [
        ({"garantee": 8}, "spec: unknown key 'garantee'. Did you mean 'guarantee'?"),
        ({"guarantee": "lots"}, "spec.guarantee: expected a number"),
        ({"guarantee": 8, "limit": 2}, "spec.limit: the limit of 2 is below"),
        ({"parent": "orgs"}, "spec.parent: there is no team 'orgs'. Did you mean 'org'?"),
        ({"parent": "child"}, "is a cycle"),
        ({"namespaces": ["x"], "queues": ["x/q"]}, "'x/q' is a queue of team a too"),
        ({"parent": "org", "guarantee": 1}, "with it, teams.org.lending_limit: this names a model"),
        ({"users": ["someone"] * 20_000}, "larger than 100,000 bytes"),
    ],
)
def test_a_wrong_change_is_refused_alone_and_the_last_spec_stays(spec, cause):
    text = "teams: {org: {lending_limit: {H100: 1}}, old: {parent: org, guarantee: {H100: 2}}}"
    others = [settled("child", parent="a"), settled("b", namespaces=["x"], queues=["x/q"])]

    made = combined(text, [("a", spec, {"guarantee": 4}), *others, ("new", {"guarantee": 1})])

    [refusal] = made.refusals()
    assert refusal.startswith("Team 'a' is refused")
    assert cause in refusal
    assert refusal.endswith("What was last accepted stays in force.")
    assert made.policy.guarantee("a") == {ALL_MODELS: 4 * WHOLE}
    assert made.teams["a"].accepted == {"guarantee": 4}
    assert made.policy.teams["child"].parent == "a"
    assert "new" in made.policy.teams


def test_a_wrong_new_team_is_left_out_with_its_new_children():
    made = combined("", [("child", {"parent": "org"}), ("org", {"limit": "x"}), ("b", {})])

    assert list(made.policy.teams) == ["b"]
    assert [each.outcome for each in made.teams.values()] == ["Conflict", "Invalid", "Accepted"]


@pytest.mark.parametrize(
    ("text", "spec", "exception"),
    [
        ("", {"Parent": "gone"}, "with no parent"),
        ("team_defaults: {limit: 2}", {}, "with its guarantee as its limit"),
        ("", {"lending_limit": {"H100": 1}}, "with no lending_limit"),
        ("teams: {b: {namespaces: [a], queues: [a/q]}}", {"queues": ["a/q"]}, "with no queues"),
    ],
)
def test_a_team_keeps_its_guarantee_when_the_rest_changes_under_it(text, spec, exception):
    made = combined(text, [settled("a", guarantee=4, **spec)])

    assert made.policy.guarantee("a") == {ALL_MODELS: 4 * WHOLE}
    assert made.teams["a"].message.endswith(f"stays in force, but {exception}.")
    assert made.teams["a"].accepted == {"guarantee": 4, **spec}


def test_the_file_keeps_its_names_and_a_team_that_leaves_it_loses_nothing():
    text = "teams: {a: {guarantee: 6, users: [007]}}\n"
    text += f"reservations: {json.dumps({'r': booking(1)})}"

    made = combined(text, [("a", {"garantee": 2})], [("r", booking(2))])
    moved = combined("", [("a", {"garantee": 2}, made.teams["a"].accepted)])

    assert made.policy == parse_policy(text)
    assert (made.teams["a"].outcome, made.reservations["r"].outcome) == ("Invalid", "InPolicyFile")
    assert moved.policy.teams == made.policy.teams


def test_of_reservations_that_clash_the_one_in_force_stays():
    text = f"reservations: {json.dumps({'file': booking(2)})}"
    declared = [
        ("first", booking(2)),
        ("second", booking(2)),
        ("grown", booking(5), booking(1)),
        settled("kept", **booking(2)),
        ("no-team", booking(1, team=None)),
        ("replay", booking(1, start=60)),
    ]

    made = combined(text, reservations=declared)

    in_force = {name: entry.gpus[ALL_MODELS] for name, entry in made.policy.reservations.items()}
    assert in_force.keys() == {"file", "grown", "first", "kept"}
    assert in_force["grown"] == WHOLE
    assert "clash" in made.reservations["second"].message
    assert "spec.team: this is empty" in made.reservations["no-team"].message
    assert "only a replay" in made.reservations["replay"].message


def test_a_smaller_fleet_ends_no_reservation():
    reworded = ("r", booking(16, reason="a class"), booking(16))

    assert combined(reservations=[reworded, settled("s", **booking(16))]).refusals() == []


def test_past_the_limit_it_is_a_new_one_that_is_left_out():
    spec = {"nodes": ["n0"], "start": "2077-01-01T08:00:00Z", "duration": "1h"}
    old = [settled(f"r{number}", **spec) for number in range(MAX_RESERVATIONS)]

    [refusal] = combined(reservations=[("new", spec), *old]).refusals()

    assert refusal.startswith("Reservation 'new' is refused: there are 200")


def test_no_sequence_of_changes_takes_an_accepted_guarantee_away():
    chance = random.Random(1)
    choices = {
        "guarantee": [1, 4, {"H100": 2}, "x"],
        "limit": [2, 8],
        "lending_limit": [1, {"H100": 1}],
        "parent": [*"abcde", "org"],
        "namespaces": [["x"]],
        "queues": [["x/q"]],
    }
    texts = ["", "team_defaults: {limit: 1}", "teams: {a: {guarantee: 2}, org: {}}"]
    texts += ["teams: {org: {lending_limit: {H100: 1}}, f: {parent: org, guarantee: {H100: 2}}}"]
    teams, text = {}, ""
    for _ in range(150):
        for name in chance.sample("abcde", 2):
            keys = chance.sample(list(choices), chance.randrange(4))
            spec = {key: chance.choice(choices[key]) for key in keys}
            teams[name] = (name, spec, teams.get(name, [None])[-1])
        teams.pop(chance.choice("abcdefghijklmno"), None)
        text = chance.choice([text, text, *texts])

        made = combined(text, teams.values())

        for name, verdict in made.teams.items():
            if verdict.accepted is not None and name not in parse_policy(text).teams:
                assert verdict.in_force.get("guarantee") == verdict.accepted.get("guarantee")
                assert name in made.policy.teams
            teams[name] = (name, teams[name][1], verdict.accepted)


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({}, "It is in force."),
        ({"team": "visoin"}, "It is in force. But reservations.r: 'visoin' is not under teams"),
        ({"start": "2020-01-01T08:00:00Z"}, "It is in force. But reservations.r is wholly in the"),
        ({"start": "tomorrow"}, "Europe/Berlin'. It is not in force."),
    ],
)
def test_a_reservations_verdict_tells_of_a_likely_slip(change, message):
    made = combined("teams: {vision: {}}", [], [("r", booking(1, team="vision") | change)])

    assert message in made.reservations["r"].message
    assert ("But" in made.reservations["r"].message) == ("But" in message)
