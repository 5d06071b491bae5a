"""These tests check what a search sees of a history, what it measures, and what it may change."""

import pytest

from giveway._model.use import Stretch
from giveway._policy.load import parse_policy
from giveway._sources.records import MeasuredUse
from giveway.whatif._tuning.changes import changes_of_settings
from giveway.whatif._tuning.figures import score_of
from giveway.whatif._tuning.guarantees import changes_of_guarantees
from giveway.whatif._tuning.parts import cut_in_two, variant_of
from tests.whatif.tuning.histories import csv_of, scenario_of


def times(part, job):
    return [(each.record.submit, each.record.duration) for each in part.jobs if each.job.id == job]


def test_the_first_part_has_only_what_had_happened_by_the_cut(file):
    rows = [f"j{n},{n * 100},{n * 100},10,1" for n in range(58)]
    rows += ["running,0,1000,5000,1", "waiting,0,4000,50,1"]
    history = file("\n".join(["job,submit,start,duration,gpus", *rows]))

    first, rest, cut_at = cut_in_two(scenario_of(history), "history")

    assert cut_at == 3400
    assert (times(first, "running"), times(rest, "running")) == ([(0, 2400)], [(3400, 2600)])
    assert (times(first, "waiting"), times(rest, "waiting")) == ([], [(3400, 50)])
    assert (len(first.jobs), len(rest.jobs)) == (35, 26)


def test_measured_use_is_cut_with_its_job(file):
    rows = (f"lab,standard,{n * 100},{5000 if n == 0 else 10},1,never" for n in range(60))
    scenario = scenario_of(file(csv_of(*rows)))
    scenario.jobs[0].record.use = MeasuredUse.of([Stretch(0, 4000, 90), Stretch(4000, 5000, 0)])

    first, rest, _ = cut_in_two(scenario, "history")

    assert first.jobs[0].record.use.stretches == ((0, 3600, 90),)
    assert rest.jobs[0].record.use.stretches == ((0, 400, 90), (400, 1400, 0))


def test_a_variant_keeps_a_users_burst_and_each_jobs_limit_and_time_to_its_deadline(file):
    rows = [f"j{n},u{n % 2},{n * 1000},1000,1,1000,{n * 1000 + 5000}" for n in range(100)]
    part = scenario_of(
        file("\n".join(["job,user,submit,duration,gpus,time_limit,deadline", *rows]))
    )

    variant = variant_of(part, 1)

    shifts = {(t.job.user, t.job.submitted_at - int(t.job.id[1:]) * 1000) for t in variant.jobs}
    durations = {traced.record.duration for traced in variant.jobs}
    assert len(shifts) == len({shift for _, shift in shifts}) == 2
    assert 900 <= min(durations) < max(durations) == 1000
    assert {traced.job.deadline - traced.job.submitted_at for traced in variant.jobs} == {5000}
    assert variant == variant_of(part, 1) != variant_of(part, 2)


def test_the_figures_of_a_story_that_can_be_worked_out_by_hand(file):
    history = csv_of(
        "guest,experiment,0,1000,6,never",
        "owner,critical,0,200,2,never",  # Until it ends, the next job is not within the guarantee.
        "owner,standard,100,100,4,never",
    )
    policy = "{preemption: {enabled: false}, teams: {owner: {guarantee: 4}}}"
    scenario = scenario_of(file(history), policy)
    promising_nothing = scenario_of(file(history), "preemption: {enabled: false}")

    figures = score_of(promising_nothing, scenario.policy, lambda: None).figures

    assert (figures.mean_delay_s, figures.upper_tiers_mean_s) == (300, 900)
    assert (figures.mean_by_gpus_s, figures.protected_longest_s) == (900 * 4 / 12, 0)
    assert figures.guarantee_wait_mean_s == 800 / 2


@pytest.mark.parametrize(
    ("teams", "expected"),
    [
        ("{}", {"a": 1, "b": 12}),
        ("{a: {guarantee: 8}, b: {guarantee: 8}}", {"a": 4, "b": 12}),
        ("{a: {guarantee: 8}, b: {guarantee: 6, limit: 9}}", {"a": 7, "b": 9}),
        ("{a: {guarantee: 8}, b: {guarantee: 2}, absent: {guarantee: 6}}", {"a": 1, "b": 9}),
        ("{p: {}, a: {parent: p, guarantee: 3}, b: {parent: p, guarantee: 3}}", {"a": 1, "b": 5}),
        ("{p: {}, a: {parent: p, guarantee: 8}, b: {guarantee: 8}}", None),
        ("{a: {guarantee: 8, lending_limit: 2}, b: {guarantee: 8}}", None),
        ("{a: {guarantee: 8}, b: {guarantee: 0}}", None),
        ("{a: {guarantee: {H100: 8}}, b: {guarantee: 4}}", None),
    ],
)
def test_guarantees_move_only_where_they_may(file, teams, expected):
    history = file(csv_of("a,standard,0,1000,1,never", *["b,standard,0,1000,4,never"] * 3))

    changes = changes_of_guarantees(scenario_of(history, f"teams: {teams}", "2x8:H100"), 1000)

    proposed = [{edit.path[1]: edit.after for edit in change.edits} for change in changes]
    assert proposed == ([expected] if expected else [])


def test_the_guarantees_of_owners_are_all_written_if_one_changes(file):
    history = file(csv_of("a,standard,0,1000,1,never", *["b,standard,0,1000,4,never"] * 3))
    nodes = file("node,gpus,owner\nx,8,a\ny,8,b\nz,8,c", "nodes")

    [change] = changes_of_guarantees(scenario_of(history, nodes=nodes), 1000)

    assert {edit.path[1]: edit.after for edit in change.edits} == {"a": 4, "b": 12, "c": 8}


def test_with_preemption_off_no_key_is_tried_that_needs_it():
    changes = changes_of_settings(parse_policy("preemption: {enabled: false}"))

    tried = {change.setting for change in changes}
    assert tried == {"max_overtake", "half_life", "overdue", "guarantee_order", "over_time"}
