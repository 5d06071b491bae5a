"""Idle jobs are flagged, and where the policy says so, warned and reclaimed."""

import pytest

from giveway._model import decisions, events
from giveway._model.job import Relabelled
from giveway._model.progress import JobProgress
from tests.engine.placement.test_claims import claim, fleet

RECLAIM = {"tiers": {"standard": {"reclaim_idle": True}}}


@pytest.fixture
def notebook(cluster):
    return cluster.add_nodes(1, gpus=8).policy(**RECLAIM).run(checkpoint="never", since=0)


def flags(cluster):
    return [made for made in cluster.decisions if isinstance(made, decisions.MarkIdle)]


def test_a_notebook_that_works_and_then_idles_is_warned_then_reclaimed(cluster, notebook):
    cluster.measure("10m", {notebook: 80}).measure("119m", {notebook: 4})
    assert not flags(cluster)

    cluster.measure("1m", {notebook: 0})
    [warning] = flags(cluster)
    assert warning.reason.stop_at == cluster.now + 1800
    cluster.measure("29m", {notebook: 0})
    assert notebook.running

    cluster.measure("1m", {notebook: 0}).settle()
    assert (notebook.outcome, len(notebook.starts), len(flags(cluster))) == ("reclaimed", 1, 1)
    assert notebook.ended_at == notebook.notices[0].deadline


def test_by_default_an_idle_job_is_marked_once_and_kept(cluster):
    job = cluster.add_nodes(1, gpus=1).run(since=0)

    cluster.measure("9h", {job: 0}, every=600)

    assert job.running
    assert [flag.reason.stop_at for flag in flags(cluster)] == [None]


def test_a_job_that_the_policy_comes_to_reclaim_still_gets_its_whole_warning(cluster):
    job = cluster.add_nodes(1, gpus=1).run(since=0)
    cluster.measure("9h", {job: 0}, every=600).policy(**RECLAIM)

    cluster.measure("30m", {job: 0})

    assert (job.running, len(flags(cluster))) == (True, 2)
    assert not cluster.measure("1m", {job: 0}).jobs[job.id].running


def test_one_busy_moment_starts_the_count_again(cluster, notebook):
    cluster.measure("145m", {notebook: 0}).measure("1m", {notebook: 5})

    cluster.measure("145m", {notebook: 0})

    assert notebook.running


def test_telemetry_that_stops_reclaims_nothing_and_a_gap_starts_the_count_again(cluster, notebook):
    cluster.measure("149m", {notebook: 0}).advance("1d").send()
    assert (notebook.running, notebook.view.idle) == (True, None)

    cluster.measure("119m", {notebook: 0})

    assert (notebook.running, len(flags(cluster))) == (True, 1)


def test_old_measurements_that_come_late_are_judged_by_the_last_of_them(cluster, notebook):
    began = cluster.policy(idle={"warning": 0}).now
    cluster.advance("4h")

    cluster.send(events.Measured(notebook.id, began, began + 3 * 3600, 0))
    cluster.send(
        events.Measured(notebook.id, began + 3 * 3600, cluster.now - 60, 0),
        events.Measured(notebook.id, cluster.now - 60, cluster.now, 90),
    )

    assert (notebook.running, flags(cluster)) == (True, [])


@pytest.mark.parametrize(
    ("traits", "policy", "is_reclaimed"),
    [
        ({"serving": True}, RECLAIM, False),
        ({"serving": True}, RECLAIM | {"idle": {"reclaim_serving": True}}, True),
        ({"serving": True, "interactive": True}, RECLAIM, True),
        ({"tier": "critical"}, {"teams": {"a": {"reclaim_idle": True}}}, False),
        (
            {"tier": "critical"},
            {"team_defaults": {"reclaim_idle": True}, "idle": {"reclaim_protected": True}},
            True,
        ),
        ({"tier": "experiment"}, RECLAIM, False),
        ({"fails_others": True}, RECLAIM, False),
        ({"relabelled": Relabelled("standard", serving=True)}, RECLAIM, False),
        ({"relabelled": Relabelled("critical", serving=False)}, RECLAIM, False),
        ({"relabelled": Relabelled("experiment", serving=False)}, RECLAIM, True),
        ({}, RECLAIM | {"teams": {"a": {"reclaim_idle": False}}}, False),
        ({}, {"teams": {"lab": {"reclaim_idle": True}, "a": {"parent": "lab"}}}, True),
        (
            {},
            {
                "team_defaults": {"reclaim_idle": True},
                "teams": {"lab": {"reclaim_idle": False}, "a": {"parent": "lab"}},
            },
            False,
        ),
    ],
)
def test_who_is_reclaimed(cluster, traits, policy, is_reclaimed):
    job = cluster.add_nodes(1, gpus=1).policy(**policy).run(since=0, **traits)

    cluster.measure("3h", {job: 0}, every=600)

    assert len(flags(cluster)) == 1
    assert (job.outcome == "reclaimed") == is_reclaimed


def test_a_snooze_ends_in_a_new_warning_and_cannot_last_for_ever(cluster, notebook):
    cluster.policy(idle={"longest_snooze": "10h"}).measure("140m", {notebook: 0})

    cluster.send(events.Snoozed(notebook.id, cluster.now + 1e9))

    cluster.measure("570m", {notebook: 0}, every=600)
    assert (len(flags(cluster)), notebook.view.idle.stop_at) == (1, None)
    cluster.measure("30m", {notebook: 0}, every=600)
    assert (len(flags(cluster)), notebook.running) == (2, True)
    assert cluster.measure("20m", {notebook: 0}, every=600).jobs[notebook.id].outcome == "reclaimed"


@pytest.mark.parametrize("how", ["snoozed", "used"])
def test_a_notice_is_withdrawn_for_a_job_that_is_wanted_after_all(cluster, notebook, how):
    cluster.measure("150m", {notebook: 0})
    assert notebook.notices

    if how == "used":
        cluster.measure("1m", {notebook: 50})
    else:
        cluster.send(events.Snoozed(notebook.id, cluster.now + 3600))

    assert cluster.settle().jobs[notebook.id].running


def test_a_broken_exporter_costs_no_more_than_the_hours_cap_even_across_a_restart(cluster):
    cluster.add_nodes(1, gpus=8).policy(**RECLAIM, idle={"most_per_hour": 3})
    zeros = {cluster.run(since=0): 0 for _ in range(8)}

    cluster.measure("209m", zeros)

    assert sum(bool(job.notices) for job in zeros) == 3
    assert len(cluster.engine.persistent_state(cluster.now).reclaims) == 3
    assert sum(bool(job.notices) for job in cluster.measure("1m", zeros).jobs.values()) == 6


def test_only_as_many_are_reclaimed_as_waiting_jobs_could_use(cluster):
    cluster.add_nodes(1, gpus=3, model="H100").add_nodes(1, gpus=1, model="L4")
    cluster.policy(**RECLAIM, idle={"only_when_waiting": True}).team("b", limit=0)
    zeros = {cluster.run(models=["H100"], checkpoint="never", since=0): 0 for _ in range(3)}
    cluster.run(models=["L4"], since=0)
    cluster.submit(models=["L4"], tier="experiment")
    cluster.submit("b")
    cluster.measure("5h", zeros, every=600)
    assert all(job.running for job in zeros)

    waiter = cluster.submit(models=["H100"], tier="experiment")
    cluster.measure("30m", zeros)

    assert (waiter.running, sum(job.running for job in zeros)) == (True, 2)


def test_idle_time_outlasts_a_new_description_of_the_same_run(cluster, notebook):
    cluster.measure("119m", {notebook: 0})

    cluster.send(
        events.Adopted(
            notebook.job, notebook.placement, notebook.starts[0], JobProgress(attempts=1)
        )
    )

    assert len(flags(cluster.measure("1m", {notebook: 0}))) == 1


def test_a_job_under_a_disruption_budget_does_not_use_up_the_cap(cluster):
    cluster.add_nodes(1, gpus=3).policy(**RECLAIM, idle={"most_per_hour": 1})
    cluster.send(events.DisruptionBudgetChanged("b", 0))
    covered, first, second = (
        cluster.run(since=0, disruption_budgets=b) for b in ((("b", 1),), (), ())
    )

    cluster.measure("160m", {covered: 0, first: 0, second: 0})

    assert [bool(job.notices) for job in (covered, first, second)] == [False, True, False]
    assert "once disruption budget b allows" in covered.view.idle.describe(cluster.now)
    assert "once the cap of 1 an hour allows" in second.view.idle.describe(cluster.now)


def test_a_mark_does_not_carry_over_to_the_next_run(cluster):
    job = cluster.add_nodes(1, gpus=1).run(since=0)
    cluster.measure("9h", {job: 0}, every=600)
    assert cluster.engine.is_marked_idle(job.id)

    urgent = cluster.submit(tier="critical")
    cluster.advance("10m").finish(urgent)

    assert job.running
    assert not cluster.engine.is_marked_idle(job.id)


@pytest.mark.parametrize(
    ("its_use", "tier", "is_reclaimed"),
    [(0, "standard", True), (90, "standard", False), (0, "critical", False)],
)
def test_jobs_that_share_a_claim_are_reclaimed_together_or_not_at_all(
    cluster, its_use, tier, is_reclaimed
):
    fleet(cluster, "A")
    cluster.policy(**RECLAIM)
    holder = claim(cluster, "1 gpu", checkpoint="never")
    sharer = cluster.run(gpus=0, tier=tier, checkpoint="never", stops_with=(holder.id,))

    cluster.measure("3h", {holder: 0, sharer: its_use}).settle()

    assert (holder.running, sharer.running) == (not is_reclaimed, not is_reclaimed)


@pytest.mark.parametrize(
    ("wanted", "reclaims"),
    [
        ({}, 2),
        ({"models": ("L4",)}, 0),
        ({"nodes": frozenset(["elsewhere"])}, 0),
        ({"team": "another"}, 0),
        ({"user": "another"}, 0),
    ],
)
def test_another_schedulers_queue_says_how_many_gpus_are_wanted(cluster, wanted, reclaims):
    cluster.add_nodes(1, gpus=3).policy(**RECLAIM, idle={"only_when_waiting": True})
    zeros = {cluster.run(checkpoint="never", since=0): 0 for _ in range(3)}
    nodes = frozenset(binding.node for job in zeros for binding in job.placement)
    cluster.send(events.DemandChanged((events.Demand(2000, **{"nodes": nodes} | wanted),)))

    cluster.measure("150m", zeros)

    assert sum(bool(job.notices) for job in zeros) == reclaims
