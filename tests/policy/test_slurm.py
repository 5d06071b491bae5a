"""These tests check what a policy's tiers and teams are on Slurm."""

from giveway._policy import slurm
from giveway._policy.load import parse_policy

POLICY = parse_policy("""
tiers:
  critical: {teams: [fraud, research, ads]}
  experiment: {priority_classes: [Scavenger]}
team_defaults: {protected: 0}
teams:
  fraud: {protected: 4}
  research: {}
  Vision: {parent: research, protected: 2}
  ads: {}
  other: {protected: 8}
""")
CRITICAL, STANDARD, EXPERIMENT = POLICY.tiers


def test_a_job_s_qos_and_account_give_its_tier_and_team():
    assert slurm.tier_of_qos(POLICY, "critical", "scavenger") == "critical"
    assert slurm.tier_of_qos(POLICY, "normal", "scavenger") == "experiment"
    assert slurm.tier_of_qos(POLICY, "normal") is None
    assert slurm.team_of_account(POLICY, slurm.slurm_name("Vision")) == "Vision"
    assert slurm.team_of_account(POLICY, "physics") == "physics"


def test_a_tier_outranks_and_preempts_the_unprotected_ones_below_it():
    assert [slurm.qos_priority(POLICY, tier) for tier in POLICY.tiers] == [3000, 2000, 1000]
    assert slurm.preempted_by(POLICY, CRITICAL) == [STANDARD, EXPERIMENT]
    assert slurm.preempted_by(POLICY, EXPERIMENT) == []
    two = parse_policy("tiers: {standard: {protected: true}}")
    assert slurm.preempted_by(two, two.tiers[0]) == [two.tiers[2]]
    assert slurm.preempted_by(parse_policy("preemption: {enabled: false}"), STANDARD) == []


def test_a_protected_job_never_waits_for_min_runtime():
    assert slurm.exempt_time(POLICY) == 0
    assert slurm.exempt_time(parse_policy("tiers: {critical: {protected: false}}")) == 300


def test_a_protected_qos_has_the_largest_cap_of_the_teams_that_may_use_it():
    allowed = [team for team in POLICY.teams if slurm.may_use_qos(POLICY, team, CRITICAL)]
    assert allowed == ["fraud", "research", "Vision"]
    assert slurm.protected_cap(POLICY, CRITICAL) == 4000
    assert slurm.protected_cap(POLICY, STANDARD) is None
    uncapped = parse_policy("teams: {a: {protected: 1}, b: {}}")
    assert slurm.protected_cap(uncapped, uncapped.tiers[0]) is None


def test_weights_by_model_make_one_share():
    teams = parse_policy("teams: {a: {weight: {H100: 3, L4: 2}}, b: {}}").teams
    assert [slurm.share_weight(team) for team in teams.values()] == [2.5, 1]
