"""These tests check how a policy is read, refused and warned about."""

import gzip
import json
import re

import pytest

from giveway._policy.accounts import describe_missing, missing_members
from giveway._policy.admission import teams_of
from giveway._policy.advice import fleet_warnings, policy_warnings
from giveway._policy.load import load_policy, parse_policy
from giveway._policy.schema import Policy
from giveway._protocol.errors import UserError
from tests.support import ROOT, assert_refused, giveway


@pytest.mark.parametrize("text", ["", "# nothing yet", "teams:\npreemption:\n"])
def test_every_key_is_optional(text):
    assert parse_policy(text) == Policy()


def test_values_arrive_in_the_engines_units():
    policy = parse_policy(
        """
        teams:
          no: {guarantee: 1.5, limit: 32, protected: 16}
          2024: {guarantee: {H100: 8, A100: 2}, weight: 2}
        preemption: {grace: 1m30s, min_runtime: 45, patience: 2h}
        prices: {default: 2.50}
        """
    )

    assert list(policy.teams) == ["no", "2024"]
    assert (policy.guarantee("no"), policy.team("no").protected) == ({"*": 1500}, 16000)
    assert policy.guarantee("2024") == {"H100": 8000, "A100": 2000}
    rules = policy.preemption
    assert (rules.grace, rules.min_runtime, rules.patience) == (90, 45, 7200)


@pytest.mark.parametrize("form", ["{}\n---\n", "---\n---\n{}", "---\n{}\n...\n---\n# the end"])
def test_empty_documents_around_a_policy_are_skipped(form):
    assert parse_policy(form.format("teams: {a: {limit: 2}}")).team("a").limit == {"*": 2000}


@pytest.mark.parametrize("name", ["no", "on", "y", "007", "2024_1", "0x10", "12:30"])
def test_a_name_is_read_as_it_is_written(name):
    policy = parse_policy(f"teams:\n  {name}:\n  a: {{parent: {name} , users: [{name}]}}")

    assert list(policy.teams) == [name, "a"]
    assert (policy.team("a").parent, policy.team("a").users) == (name, (name,))


def test_a_tab_that_indents_no_key_is_a_space():
    policy = parse_policy("teams:\t\n\t\n\t# a team\n  a:\n    limit:\t4\t# GPUs\n")

    assert policy.team("a").limit == {"*": 4000}


def test_a_no_break_space_is_a_space():
    text = "teams:\n  a: {limit: 4}"

    assert parse_policy(text.replace(" ", "\N{NO-BREAK SPACE}")) == parse_policy(text)


def test_a_colon_before_a_comma_is_no_part_of_a_name():
    assert list(parse_policy("teams: {a:, b:}").teams) == ["a", "b"]


def test_a_merge_gives_the_keys_that_a_team_leaves_out():
    policy = parse_policy("teams:\n  a: &a {limit: 4, protected: 1}\n  b: {<<: *a, limit: 2}")

    assert (policy.team("b").limit, policy.team("b").protected) == ({"*": 2000}, 1000)


def test_built_in_tiers_are_adjusted_and_other_names_replace_them():
    adjusted = parse_policy("tiers: {experiment: {max_time_limit: 1d}}")
    replaced = parse_policy("tiers: {gold: {protected: true}, tin: }\ndefault_tier: tin")

    assert [tier.name for tier in adjusted.tiers] == ["critical", "standard", "experiment"]
    assert [(t.name, t.protected) for t in replaced.tiers] == [("gold", True), ("tin", False)]


def test_team_defaults_do_not_bind_a_parent():
    policy = parse_policy(
        "team_defaults: {protected: 0}\nteams: {org: , a: {parent: org, protected: 2}, b: }"
    )

    caps = [policy.team(name).protected for name in ("org", "a", "b", "stranger")]
    assert caps == [None, 2000, 0, 0]


def test_a_user_has_the_default_limits_that_they_leave_out():
    policy = parse_policy(
        "user_defaults: {limit: 2, memory_limit: 1G}\nusers: {ana: {limit: 8, cpu_limit: 0.5}}"
    )

    assert policy.user("ana").all_limits() == {"*": 8000, "cpus": 500, "memory": 1024}
    assert policy.user("ben").all_limits() == {"*": 2000, "memory": 1024}


def test_a_users_limit_on_an_unknown_model_is_warned_of_once():
    policy = parse_policy("user_defaults: {limit: {H10: 1}}\nusers: {ana: {job_limit: 1}}")

    [warning] = fleet_warnings(policy, {"*": 8000, "H100": 8000})

    assert warning.startswith("user_defaults: no GPU is of model 'H10'")


def test_admins_and_limited_users_that_the_machine_lacks_are_named():
    policy = parse_policy(
        """
        admins: [root, no-admin]
        admin_groups: [no-group]
        teams: {a: {admins: [no-lead], admin_groups: [root]}}
        users: {no-user: {limit: 1}}
        """
    )

    assert describe_missing(missing_members(policy)) == [
        "the policy names accounts that this machine lacks: user 'no-lead' (admins of team a), "
        "user 'no-admin' (admins), group 'no-group' (admins), user 'no-user' (users)."
    ]


def test_users_are_mapped_to_teams_by_name_or_group():
    policy = parse_policy("teams: {a: {users: [u1]}, b: {groups: [ml]}}")

    assert teams_of(policy, "u1", ["ml"]) == ["a", "b"]
    assert teams_of(policy, "u2", []) == ["u2"]
    assert teams_of(policy, "a", []) == ["user:a"]


@pytest.mark.parametrize(
    ("text", "line", "phrase"),
    [
        ("team: {}", 1, "Did you mean 'teams'?"),
        ("teams:\n  a:\n    garantee: 1", 3, "teams.a: unknown key 'garantee'"),
        ("teams:\n  a: {guarantee:1}", 2, "Put a space after the colon"),
        ("teams:\n  a: {}\n  a: {}", 3, "Keep one of them"),
        ("teams:\n\ta: {}", 2, "spaces, not tabs"),
        ("teams: [a, b]", 1, "found a list"),
        ("idle: {below: 0.05}", 1, "Write it like 5%"),
        ("idle: {most_per_hour: -1}", 1, "0 or more"),
        ("teams: {a: {budget: 500}}", 1, "{gpu_hours: N} or {money: N}"),
        ("teams: {a: {budget: {money: 0}}}", 1, "must be above 0"),
        ("currency: dollars", 1, "a symbol such as $, or a code"),
        ("teams: {a: {guarantee: -1}}", 1, "a number from 0"),
        ("teams: {a: {guarantee: .nan}}", 1, "a number from 0"),
        ("teams: {a: {guarantee: true}}", 1, "a number from 0"),
        ("teams: {a: {guarantee: 8, limit: 4}}", 1, "below the guarantee"),
        ("teams: {a: {cpu_limit: 0}}", 1, "Leave it out for no limit"),
        ("teams: {a: {memory_limit: lots}}", 1, "Write it like 512M or 2G"),
        ("teams: {a: {limit: {cpus: 8}}}", 1, "Use cpu_limit"),
        ("teams: {a: {job_limit: 8}}", 1, "unknown key 'job_limit'"),
        ("users: [ana, ben]", 1, "found a list"),
        ("users:\n  ana: {job_limit: 1.5}", 2, "users.ana.job_limit: expected a whole number"),
        ("teams: {a: {weight: 0}}", 1, "above 0"),
        ("teams: {a: {users: u1}}", 1, "as in [one, two]"),
        ("teams: {org: , a: {parent: ogr}}", 1, "Did you mean 'org'?"),
        ("teams: {a: {parent: b}, b: {parent: a}}", 1, "a -> b -> a is a cycle"),
        ("preemption: {grace: soon}", 1, "like 90s, 30m"),
        ("default_tier: standrad", 1, "Did you mean 'standard'?"),
        ("tiers:\n  critical:\n  standrad:", 3, "Did you mean 'standard'?"),
        ("tiers:\n  gold:\n  experimnet:", 3, "Did you mean 'experiment'?"),
        ("teams: {a: }\n---\nteams: {b: }", 3, "a second document starts here"),
        ("teams:\n  1: {}\n  '1': {limit: 2}", 3, "the key '1' is there twice"),
        ("teams:\n  a: &a {limit: 1}\n  b: {<<: *a, weight: 1, weight: 2}", 3, "Keep one"),
        ("tiers: {experimnet: {}}", 1, "Correct a misspelt name"),
        ("tiers: {standard: , top: {protected: yes}}", 1, "highest to the lowest"),
        ("tiers: {standard: {default_time_limit: 2h, max_time_limit: 1h}}", 1, "Lower it"),
    ],
)
def test_error_names_the_line_and_the_fix(text, line, phrase):
    with pytest.raises(UserError, match=f"^p.yaml, line {line}: .*{re.escape(phrase)}"):
        parse_policy(text, "p.yaml")


@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16", "cp1252"])
def test_file_saved_on_windows_reads_the_same(tmp_path, encoding):
    path = tmp_path / "policy.yaml"
    path.write_bytes("teams:\r\n  équipe: {guarantee: 2}\r\n".encode(encoding))

    assert load_policy(path).guarantee("équipe") == {"*": 2000}


def test_other_spellings_and_a_gzipped_file_read_the_same(file, tmp_path):
    text = "Prices:\n  default: 2,50\nPREEMPTION: {maxOvertake: 1-00:00:00, min-runtime: 5 min}"
    clean = parse_policy("prices: {default: 2.5}\npreemption: {max_overtake: 1d}")

    file(gzip.compress(text.encode("utf-16")), "policy")

    assert load_policy(tmp_path / "policy") == clean
    with pytest.raises(UserError, match=r"a comma splits a number here.* thousands as in 10000"):
        parse_policy("prices: {default: 2,50}")


def test_check_warns_of_an_open_cap_and_of_promises_beyond_the_fleet(tmp_path):
    path = tmp_path / "policy.yaml"
    path.write_text("teams: {fraud: {guarantee: 16}}")

    cap, fleet = json.loads(giveway("check", path, "--gpus", 8, "--json").stdout)["warnings"]

    assert "no cap for fraud" in cap
    assert "guarantees add up to 16 GPUs" in fleet


def test_misspelt_tier_beside_the_default_one_is_warned_of():
    [warning] = policy_warnings(parse_policy("tiers: {standard: , experimnt: }"))

    assert "drops critical and experiment. Did you mean 'experiment'?" in warning


def test_check_refuses_what_is_not_a_policy(tmp_path):
    assert_refused(giveway("check", tmp_path / "absent.yaml"), "absent.yaml: No such file")
    assert_refused(giveway("check", tmp_path), "Is a directory")
    assert_refused(giveway("check", ROOT / "examples/nodes.csv"), "expected keys and values")


@pytest.mark.parametrize("path", ["deploy/systemd/policy.yaml", "examples/policy.yaml"])
def test_shipped_policies_close_the_cap(path):
    assert policy_warnings(load_policy(ROOT / path)) == []


def test_policies_in_the_manual_are_valid():
    blocks = re.findall(r"```yaml\n(.*?)```", (ROOT / "docs/policy.md").read_text(), re.DOTALL)

    assert blocks
    assert all(parse_policy(block) != Policy() for block in blocks)


def test_an_unknown_choice_of_victims_is_refused_with_the_choices():
    with pytest.raises(UserError, match=r"preemption\.victims.*any or saving-or-lower-tier"):
        parse_policy("preemption: {victims: saving}")


@pytest.mark.parametrize(
    ("preemption", "limit", "warning"),
    [
        ("enabled: false", "max_time_limit: 1d", None),
        ("victims: Saving_Or_Lower_Tier", "default_time_limit: 1d", None),
        ("enabled: false", "teams: []", None),
        ("enabled: false", "", "Set tiers.standard.default_time_limit"),
        ("victims: saving-or-lower-tier", "", "Set tiers.standard.default_time_limit"),
        ("enabled: false, patience: 5m", "max_time_limit: 1d", "patience has no effect"),
        (
            "enabled: false, victims: saving-or-lower-tier",
            "max_time_limit: 1d",
            "victims has no effect",
        ),
    ],
)
def test_sparing_jobs_is_warned_of_where_it_is_pointless_or_endless(preemption, limit, warning):
    policy = parse_policy(
        f"""
        preemption: {{{preemption}}}
        tiers: {{standard: {{{limit}}}, experiment: {{max_time_limit: 1d}}}}
        team_defaults: {{protected: 0}}
        """
    )

    assert [warning in each for each in policy_warnings(policy)] == ([True] if warning else [])


@pytest.mark.parametrize(
    ("teams", "warning"),
    [
        ("a: {guarantee: {H100: 4}}, b: {guarantee: 4}", None),
        ("a: {guarantee: {H100: 8}, lending_limit: 0}, b: {guarantee: 4}", None),
        ("a: {guarantee: {H100: 8}}, b: {guarantee: 4}", "can keep some of the 8 H100 GPUs"),
        ("a: {guarantee: 12, limit: {H100: 4}}", None),
        ("a: {guarantee: 12, limit: {H100: 2}}", "hold only 10 GPUs"),
        ("p: {limit: {H100: 2}}, a: {parent: p, guarantee: 12}", "hold only 10 GPUs"),
        ("p: {limit: 2}, a: {parent: p, guarantee: {H100: 4}}", "more than its limit of 2"),
        ("p: {guarantee: {L4: 8}}, a: {parent: p, guarantee: {H100: 4}}", "4 H100 GPUs, more than"),
        ("p: {guarantee: 12}, a: {parent: p, guarantee: {H100: 9}}", "add up to 9 H100 GPUs"),
    ],
)
def test_amounts_by_model_are_checked_against_those_in_all(teams, warning):
    policy = parse_policy(f"teams: {{{teams}}}\ntiers: {{critical: {{teams: []}}}}")

    warnings = policy_warnings(policy)
    warnings += fleet_warnings(policy, {"*": 16000, "H100": 8000, "L4": 8000})

    assert [warning in each for each in warnings] == ([True] if warning else [])


@pytest.mark.parametrize(
    ("teams", "said"),
    [
        ("a: {mig_limit: 4}", "for each profile"),
        ("a: {mig_limit: {big: 4}}", "not a MIG profile"),
        ("a: {mig_limit: {1g.5gb: 1, mig-1g.5gb: 2}}", "named twice"),
        ("a: {queues: [main]}", "NAMESPACE/NAME"),
        ("a: {queues: [b/main]}", "one of the team's namespaces"),
        ("a: {queues: [a/q]}, b: {namespaces: [a], queues: [a/q]}", "of team a too"),
    ],
)
def test_wrong_slices_and_queues_are_refused(teams, said):
    with pytest.raises(UserError, match=said):
        parse_policy(f"teams: {{{teams}}}")
