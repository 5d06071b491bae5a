"""A team gets the GPUs that the policy reserves for it, and borrowers leave in time."""

import time

import pytest

from tests.drivers.kubernetes.harness.budgets import budget
from tests.drivers.kubernetes.harness.dates import from_now, iso
from tests.drivers.kubernetes.harness.manifests import gang, replicated
from tests.support import eventually

SAVER = {
    "tier": "experiment",
    "annotations": {"giveway.dev/checkpoint": "on-notice"},
    "terminationGracePeriodSeconds": 200,
}
KEPT = "karpenter.sh/do-not-disrupt"


def reserve(cluster, start, preemption=None, **fields):
    entry = {"team": "b", "start": iso(start), "duration": "1h", **fields}
    return cluster.set_policy({"b": {}}, preemption, reservations={"class": entry})


def test_borrower_gets_notice_in_time_to_exit_and_comes_back(cluster):
    cluster.add_nodes(1).serve()
    cluster.create("deployments", replicated("train", gpus=8, **SAVER))
    [borrower] = cluster.pods(1, app="train")
    borrower.runs()
    cluster.kubelets.lingering.add(borrower.name)
    # It needs its notice now only because it may take 200 s to exit.
    start = from_now(200)

    reserve(cluster, start, {"grace": 1}, gpus=4, lend=False, reason="lab")

    notice = eventually(lambda: borrower.notice)
    assert "reservation class of team b (lab)" in notice["message"]
    borrower.is_terminating()
    assert borrower.read()["metadata"]["deletionGracePeriodSeconds"] == 200
    cluster.kubelets.let_go(borrower.name)
    borrower.goes().is_told("Cleared", "reservation class")
    [replacement] = cluster.pods(1, app="train")
    ends = time.strftime("until %a %Y-%m-%d %H:%M UTC", time.gmtime(start + 3600))
    replacement.waits("HeldByPolicy", ends)
    lesson = cluster.submit("lesson", 4, "experiment", team="b").runs()
    eventually(lambda: KEPT in cluster.node("n0")["metadata"].get("annotations", {}))

    cluster.set_policy({"b": {}})
    lesson.delete()

    record = replacement.runs().record
    assert (record["attempt"], record.get("preemptions", 0)) == (2, 0)
    assert len(borrower.events("Notice")) == 1
    eventually(lambda: KEPT not in cluster.node("n0")["metadata"].get("annotations", {}))


def test_waiting_pod_of_the_team_is_bound_when_the_time_comes(cluster):
    cluster.add_nodes(1).serve()
    quick = SAVER | {"tier": "standard", "terminationGracePeriodSeconds": 1}
    borrower = cluster.submit("borrower", 8, **quick).runs()
    lesson = cluster.submit("lesson", 8, "experiment", team="b").waits("Unschedulable")
    start = from_now(5)

    reserve(cluster, start, gpus=8, lend=False)

    borrower.goes().is_told("Cleared")
    # Notice is due a second before its time to exit, and the GPUs are not taken any sooner.
    assert lesson.runs().record["started_at"] >= start - 2.1


@pytest.mark.slow
def test_count_on_part_of_a_node_holds_through_binds_and_a_restart(cluster):
    reserve(cluster.add_nodes(1), from_now(-60), gpus=4, lend=False).serve()
    own = cluster.submit("own", 2, team="b").runs()
    others = [cluster.submit(f"m{n}", 1, labels=gang("g", 3)) for n in range(3)]
    others.append(cluster.submit("fourth", 1))
    [pod.runs() for pod in others]
    fifth = cluster.submit("fifth", 1).waits("HeldByPolicy", "reservation class")

    cluster.restart()

    cluster.submit("rest", 2, team="b").runs()
    own.delete().goes()
    eventually(lambda: [(e["gpus"], e["unused"]) for e in cluster.calendar()] == [(4, 2)])
    cluster.settle()
    assert fifth.node is None
    assert all(pod.is_untouched for pod in others)
    others[-1].delete()
    fifth.runs()


@pytest.mark.slow
def test_pods_that_will_not_be_evicted_are_reported_ahead(cluster):
    cluster.add_nodes(1).serve()
    foreign = {"schedulerName": "default-scheduler", "nodeName": "n0"}
    staying = [
        cluster.submit("protected", 1, "critical").runs(),
        cluster.submit("foreign", 1, **foreign).runs(),
        cluster.submit("covered", 1, labels={"app": "x"}).runs(),
    ]
    agent = cluster.submit("agent", 0, **foreign).runs()
    careless = cluster.submit("careless", 1).runs()
    allow = budget(cluster, allowed=0, app="x")

    reserve(cluster, from_now(3600), nodes=["n0"])

    for pod in staying:
        pod.is_told("InTheWay", "reservation class of team b")
    careless.is_told("WillBeCleared")
    cluster.warns(staying[0].id)
    assert set(cluster.calendar()[0]["in_the_way"]) == {pod.id for pod in staying}

    reserve(cluster, from_now(0), nodes=["n0"])

    careless.goes()
    cluster.settle()
    assert all(pod.is_untouched for pod in (*staying, agent))
    allow(1)
    staying[2].goes()


@pytest.mark.slow
def test_budget_that_tightens_in_the_grace_is_honoured_with_no_more_notices(cluster):
    scheduler = cluster.add_nodes(1).serve()
    covered = cluster.submit("covered", 8, labels={"app": "x"}, **SAVER).runs()
    allow = budget(cluster, allowed=1, app="x")
    reserve(cluster, from_now(0), {"grace": 4}, gpus=8, lend=False)
    eventually(lambda: covered.notice)

    allow(0)

    covered.is_told("NoticeWithdrawn", "disruption budget")
    covered.is_told("InTheWay")
    assert covered.is_untouched
    assert len(covered.events("Notice")) == 1, scheduler.log
    allow(1)
    covered.goes()


@pytest.mark.slow
def test_unused_gpus_are_lent_only_to_pods_that_will_give_them_back(cluster):
    reserve(cluster.add_nodes(1), from_now(-60), gpus=8).serve()
    loose = {"spec": {"minAvailable": 0, "selector": {"matchLabels": {"app": "covered"}}}}
    cluster.create("poddisruptionbudgets", loose | {"metadata": {"name": "budget"}})
    cluster.settle()
    # A budget may come to forbid an eviction, and a service with no tier is never evicted.
    for name, tier in (("covered", "standard"), ("service", None)):
        cluster.create("deployments", replicated(name, **SAVER | {"tier": tier}))
        cluster.pods(1, app=name)[0].waits("HeldByPolicy", "reservation class")
    cluster.create("deployments", replicated("train", gpus=8, **SAVER | {"tier": "standard"}))
    borrower = cluster.pods(1, app="train")[0].runs()

    cluster.submit("lesson", 8, "experiment", team="b").runs()

    borrower.goes().is_told("Preempted", "whose team has reserved these GPUs")


@pytest.mark.parametrize("gpus", [4, pytest.param(400, marks=pytest.mark.slow)])
def test_new_leader_evicts_nothing_for_maintenance_that_has_left_the_file(cluster, gpus):
    counted = {"team": "b", "gpus": 4, "start": iso(from_now(86400)), "duration": "1h"}
    start = from_now(-1)
    work = {"nodes": ["n0"], "start": iso(start), "duration": "1h"}
    cluster.add_nodes(1).set_policy({"b": {}}, reservations={"class": counted})
    leader = cluster.serve()
    pod = cluster.submit("train", 1, labels={"app": "x"}).runs()
    allow = budget(cluster, allowed=0, app="x")
    cluster.settle()
    cluster.set_policy({"b": {}}, reservations={"class": counted, "work": work})
    pod.is_told("InTheWay")
    leader.stop()
    allow(1)

    cluster.set_policy({"b": {}}, reservations={"class": counted | {"gpus": gpus}})
    successor = cluster.serve()

    cluster.settle()
    assert pod.is_untouched
    assert "to stop" not in successor.log
    assert "being stopped" not in successor.log
    assert ("was refused" in successor.log) == (gpus == 400)


@pytest.mark.slow
def test_new_leader_withdraws_notice_for_maintenance_that_has_left_the_file(cluster):
    leader = cluster.add_nodes(1).serve()
    pod = cluster.submit("train", 1).runs()
    work = {"start": iso(from_now(-1)), "duration": "1h"}
    cluster.set_policy(None, {"grace": 60}, reservations={"work": work})
    eventually(lambda: pod.notice)
    leader.stop()

    cluster.set_policy(None, {"grace": 60})
    cluster.serve()

    pod.is_told("NoticeWithdrawn")
    eventually(lambda: not pod.notice)
