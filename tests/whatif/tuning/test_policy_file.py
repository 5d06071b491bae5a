"""These tests write changes into policies in the forms that people give them."""

import pytest

from giveway._policy.load import parse_policy
from giveway.whatif._tuning.changes import (
    Change,
    Edit,
    changes_of_settings,
    with_changes,
    with_old_rules_together,
)
from giveway.whatif._tuning.policy_file import PolicyFile
from tests.whatif.tuning.histories import OLD_RULES

FORMS = {
    "empty": "",
    "only a comment": "# keep me",
    "braces": "{}  # keep me\n",
    "empty sections": "teams:\n# keep me\npreemption:\n",
    "one line": '{"teams": {"a": {"guarantee": 1}}, "preemption": {"patience": "2h"}} # keep me',
    "spelling": "Teams:\n a:\n  Guarantee: 1 # keep me\nPreemption:\n minRuntime: '9m'\n",
    "from Windows": "\ufeff# keep me\r\npreemption:\r\n\u00a0\u00a0grace:\t1m\r\n",
    "markers": "# keep me\n---\npreemption: {patience: 2h, grace: 1:30:00}\n...\n",
    "alias": "teams:\n  a: &usual {guarantee: 1}  # keep me\n  b: *usual\n",
    "is an alias": "teams:\n  b: &usual\n    guarantee: 1  # keep me\n  a: *usual\n",
    "merged": "teams:\n  a: &usual {guarantee: 1}\n  b: {<<: *usual, limit: 9}  # keep me\n",
    "merges": "teams:\n  b: &usual {guarantee: 1}\n  a:\n    <<: *usual\n    limit: 9  # keep me\n",
    "anchored value": "preemption:\n  min_runtime: &short 2m  # keep me\n  grace: *short\n",
    "number": "teams:\n  007: {guarantee: 1}  # keep me\n  a:\n",
    "defaults": "team_defaults: {limit: 8, reclaim_idle: true}  # keep me\n",
    "dates": "reservations:  # keep me\n  x: {start: 2027-01-19T08:00:00+01:00, duration: 4h}\n",
}


def guarantees(*teams):
    edits = tuple(Edit(("teams", team, "guarantee"), 5, 1, 5) for team in teams)
    return Change("guarantees", "", "", edits)


@pytest.mark.parametrize("text", FORMS.values(), ids=FORMS)
def test_only_the_changed_keys_change_and_comments_stay(text):
    start = PolicyFile(text, "policy.yaml")
    settings = {change.setting: change for change in reversed([*changes_of_settings(start.policy)])}
    changes = [guarantees("a", "007", "no", "x: #y"), *settings.values()]

    for made in (changes, []):
        written = start.text_with(made, ["Why."])

        assert parse_policy(written) == with_changes(start.policy, made)
        assert written.startswith("# Why.\n")
        assert ("# keep me" in written) == bool(text)


def test_the_old_rules_are_replaced_in_the_file_and_each_new_one_is_explained():
    start = PolicyFile(OLD_RULES, "policy.yaml")
    together, *_ = with_old_rules_together(list(changes_of_settings(start.policy)))

    written = start.text_with([together], [])

    assert parse_policy(written) == parse_policy("kubernetes: {preempt_serving: false}")
    assert "fair_share: {over_time: true}" in written
    assert "victim_order: lower-tiers-first" in written
    for said in ("only if the lower ones are not enough", "would lose work", "are evened out"):
        assert said in together.effect


def test_a_name_in_a_comment_stays_in_the_comment():
    written = PolicyFile("{}", "policy").text_with([], ["a\nadmins: [x]\u2028admins: [y]"])

    assert parse_policy(written).admins == ()
