"""Victims get notice and are evicted, within their disruption budgets."""

import time

import pytest

from tests.drivers.kubernetes.harness.budgets import budget
from tests.drivers.kubernetes.harness.manifests import gang, job, replicated, required, term
from tests.support import eventually


def test_whole_gang_gets_notice_then_is_evicted_before_the_preemptor_is_bound(cluster):
    cluster.add_nodes(2).set_policy(preemption={"grace": 3}).serve()
    slow = {"terminationGracePeriodSeconds": 900}
    victims = [cluster.submit(f"v{n}", 8, labels=gang("v", 2), **slow) for n in range(2)]
    [victim.runs() for victim in victims]
    cluster.kubelets.lingering |= {"v0", "v1"}

    claimant = cluster.submit("urgent", 8, "critical", team="b")

    notices = [eventually(lambda v=victim: v.notice) for victim in victims]
    assert notices[0] == notices[1]
    assert claimant.id in notices[0]["message"]
    for victim in victims:
        victim.is_terminating()
        assert time.time() >= notices[0]["deadline"]
        assert victim.read()["metadata"]["deletionGracePeriodSeconds"] == 3
        assert victim.condition("DisruptionTarget")["reason"] == "EvictionByEvictionAPI"
    claimant.waits("WaitingForVictims")
    nominated = claimant.read()["status"]["nominatedNodeName"]
    for victim in victims:
        cluster.kubelets.let_go(victim.name)
    claimant.runs(on=nominated)
    victims[0].is_told("Preempted", "which is protected")


@pytest.mark.slow
@pytest.mark.parametrize(
    ("node", "low", "high"),
    [
        ({}, {"labels": {"x": "1"}}, {"affinity": required("podAntiAffinity", term(x="1"))}),
        ({}, {"affinity": required("podAntiAffinity", term(x="1"))}, {"labels": {"x": "1"}}),
        ({}, {"asks": {"memory": "300Gi"}}, {"asks": {"memory": "300Gi"}}),
        ({}, {"ports": [8080]}, {"ports": [8080]}),
        ({"has": {"pods": "2"}}, {}, {}),
        ({"has": {"a.b/nic": "1"}}, {"asks": {"a.b/nic": "1"}}, {"asks": {"a.b/nic": "1"}}),
    ],
    ids=["anti-affinity", "victims anti-affinity", "memory", "port", "pod limit", "device"],
)
def test_only_the_pod_in_the_way_goes_and_it_is_gone_first(cluster, node, low, high):
    cluster.add_nodes(1, **node).serve()
    bystander = cluster.submit("bystander", 1, "standard").runs()
    obstacle = cluster.submit("obstacle", 1, "experiment", **low).runs()
    cluster.kubelets.lingering.add("obstacle")

    claimant = cluster.submit("urgent", 1, "critical", **high)

    obstacle.is_terminating()
    claimant.waits("WaitingForVictims", obstacle.id)
    cluster.kubelets.let_go("obstacle")
    claimant.runs()
    assert bystander.is_untouched


def test_owner_gets_lent_gpus_back(cluster):
    cluster.add_nodes(1).set_policy({"a": {"guarantee": 8}}).serve()
    borrower = cluster.submit("borrower", 8, team="b").runs()

    cluster.submit("owner", 8).runs()

    borrower.goes().is_told("Preempted", "within its team's guarantee")


@pytest.mark.slow
def test_pod_that_may_never_preempt_waits(cluster):
    polite = {"metadata": {"name": "polite"}, "value": 5, "preemptionPolicy": "Never"}
    cluster.create("priorityclasses", polite, team=None)
    cluster.add_nodes(1).serve()
    low = cluster.submit("low", 8, "experiment").runs()

    high = cluster.submit("high", 8, "critical", priorityClassName="polite").waits("Unschedulable")

    assert low.is_untouched
    low.delete()
    high.runs()


@pytest.mark.slow
def test_serving_pod_with_no_tier_is_no_victim_while_the_policy_forbids_it(cluster):
    cluster.add_nodes(1).set_policy(kubernetes={"preempt_serving": False}).serve()
    cluster.create("deployments", replicated("api", gpus=8))
    [server] = cluster.pods(1, app="api")
    server.runs()

    urgent = cluster.submit("urgent", 8, "critical").waits("Unschedulable", "preempt_serving")
    assert server.is_untouched
    cluster.set_policy(kubernetes={"preempt_serving": True})

    urgent.runs()


def test_pod_cannot_shelter_itself_by_claiming_to_serve(cluster):
    cluster.add_nodes(1).serve()
    pretender = cluster.submit("pretender", 8, labels={"giveway.dev/serving": "true"}).runs()

    cluster.submit("urgent", 8, "critical").runs()

    pretender.goes()


@pytest.mark.slow
def test_next_leader_withdraws_a_notice_whose_preemptor_went_meanwhile(cluster):
    scheduler = cluster.add_nodes(1).set_policy(preemption={"grace": "10m"}).serve()
    victim = cluster.submit("victim", 8).runs()
    mistake = cluster.submit("mistake", 8, "critical")
    eventually(lambda: victim.notice)
    scheduler.stop()

    mistake.delete().goes()
    cluster.serve()

    eventually(lambda: victim.is_untouched)


@pytest.mark.slow
def test_pod_that_a_budget_keeps_past_its_time_limit_counts_as_running_again(cluster):
    cluster.add_nodes(1).serve()
    limited = {"giveway.dev/time-limit": "4s"}
    pod = cluster.submit("covered", 8, labels={"app": "x"}, annotations=limited).runs()
    allow = budget(cluster, allowed=0, app="x")

    pod.is_told("NoticeWithdrawn", "disruption budget")

    urgent = cluster.submit("urgent", 8, "critical").waits("Unschedulable", "disruption budget")
    allow(1)
    urgent.runs()


@pytest.mark.slow
def test_pod_that_is_already_leaving_is_waited_for(cluster):
    cluster.add_nodes(2).serve()
    staying, leaving = (cluster.submit(name, 8, "experiment").runs() for name in ("stay", "leave"))
    cluster.kubelets.lingering.add("leave")
    leaving.delete()

    urgent = cluster.submit("urgent", 8, "critical").waits("WaitingForVictims", leaving.id)
    cluster.kubelets.let_go("leave")

    urgent.runs()
    assert staying.is_untouched


def test_notice_is_withdrawn_when_its_preemptor_is_deleted(cluster):
    cluster.add_nodes(1).set_policy(preemption={"grace": "10m"}).serve()
    victim = cluster.submit("victim", 8).runs()
    mistake = cluster.submit("mistake", 8, "critical")
    eventually(lambda: victim.notice)

    mistake.delete()

    eventually(lambda: victim.is_untouched)
    victim.is_told("NoticeWithdrawn")


def test_time_limit_ends_a_pod(cluster):
    cluster.add_nodes(1).serve()

    pod = cluster.submit("brief", annotations={"giveway.dev/time-limit": "1s"})

    pod.goes().is_told("Stopped", "time limit of 1s")


@pytest.mark.slow
def test_replacement_of_a_pod_that_ran_out_of_time_joins_the_back_of_the_queue(cluster):
    cluster.add_nodes(1).serve()
    limited = {"giveway.dev/time-limit": "3s"}
    cluster.create("deployments", replicated("hog", gpus=8, annotations=limited))
    first = cluster.pods(1, app="hog")[0].runs()

    waiting = cluster.submit("waiting", 8)

    first.goes()
    waiting.runs()


def test_budget_is_honoured_for_the_gang_as_a_whole(cluster):
    cluster.add_nodes(1).serve()
    members = [cluster.submit(f"m{n}", 4, labels=gang("g", 2) | {"app": "g"}) for n in range(2)]
    [member.runs() for member in members]
    allow = budget(cluster, allowed=1, app="g")
    cluster.settle()

    urgent = cluster.submit("urgent", 4, "critical", team="b")

    urgent.waits("Unschedulable", f"disruption budget {cluster.namespace()}/budget")
    assert all(member.is_untouched for member in members)
    allow(2)
    urgent.runs()
    [member.goes() for member in members]


@pytest.mark.slow
def test_costlier_victim_goes_where_a_budget_covers_the_cheaper(cluster):
    cluster.add_nodes(1).serve()
    covered = cluster.submit("covered", 4, "experiment", labels={"app": "x"}).runs()
    costlier = cluster.submit("costlier", 4, "standard").runs()
    budget(cluster, allowed=0, app="x")
    cluster.settle()

    cluster.submit("urgent", 4, "critical").runs()

    costlier.goes()
    assert covered.is_untouched


@pytest.mark.slow
def test_budget_that_tightens_in_the_grace_stops_no_part_of_the_gang(cluster):
    cluster.add_nodes(1).set_policy(preemption={"grace": 6}).serve()
    members = [cluster.submit(f"m{n}", 4, labels=gang("g", 2) | {"app": "g"}) for n in range(2)]
    [member.runs() for member in members]
    allow = budget(cluster, allowed=2, app="g")
    urgent = cluster.submit("urgent", 4, "critical", team="b")
    eventually(lambda: members[0].notice)

    allow(1)

    members[0].is_told("NoticeWithdrawn", "disruption budget")
    eventually(lambda: all(member.is_untouched for member in members))
    urgent.waits("Unschedulable", "disruption budget")


@pytest.mark.slow
def test_protected_preemptor_may_override_a_budget_on_record(own_cluster):
    cluster = own_cluster.add_nodes(1).set_policy(tiers={"critical": {"overrides_budgets": True}})
    cluster.plane.install_chart(policy=cluster.policy_file.read_text())
    cluster.serve()
    covered = cluster.submit("covered", 8, labels={"app": "x"}).runs()
    budget(cluster, allowed=0, app="x")
    cluster.kubelets.lingering.add("covered")
    cluster.settle()

    urgent = cluster.submit("urgent", 8, "critical")

    covered.is_told("Preempted", "overriding disruption budget")
    assert covered.condition("DisruptionTarget")["reason"] == "PreemptionByScheduler"
    cluster.kubelets.let_go("covered")
    urgent.runs()


@pytest.mark.slow
def test_victim_that_cannot_be_evicted_runs_on_and_another_goes(cluster, webhook):
    webhook.refuses = lambda name, what, dry_run: (name, what) == ("cheap", "eviction")
    cluster.add_nodes(1).serve()
    cheap = cluster.submit("cheap", 4, "experiment").runs()
    dear = cluster.submit("dear", 4, "standard").runs()

    cluster.submit("urgent", 4, "critical").runs()

    dear.goes()
    cheap.is_told("EvictionRefused", "not today")
    assert cheap.is_untouched


@pytest.mark.slow
def test_replacement_keeps_the_victims_age_and_history_across_a_restart(cluster):
    cluster.add_nodes(1).serve()
    cluster.create("jobs", job("old", gpus=8, labels={"app": "old"}))
    [victim] = cluster.pods(1, app="old")
    born = victim.runs().record["submitted_at"]
    younger = cluster.submit("younger", 8).waits("Unschedulable")
    urgent = cluster.submit("urgent", 8, "critical").runs()

    cluster.restart()
    [replacement] = cluster.pods(1, app="old")
    replacement.waits("Unschedulable")
    urgent.delete()

    record = replacement.runs().record
    assert (record["submitted_at"], record["preemptions"], record["attempt"]) == (born, 1, 2)
    assert younger.node is None


@pytest.mark.slow
def test_tier_and_team_are_fixed_at_binding(cluster):
    cluster.add_nodes(1).set_policy(
        {"a": {}, "rich": {"namespaces": ["a"], "guarantee": 8}}
    ).serve()
    pod = cluster.submit("climber", 8, "experiment").runs()
    sealed = pod.annotations["giveway.dev/record"]
    forged = sealed.replace('"experiment"', '"critical"').replace('"team":"a"', '"team":"rich"')
    higher = {"giveway.dev/tier": "critical", "giveway.dev/team": "rich"}

    pod.patch(labels=higher, annotations={"giveway.dev/record": forged})
    eventually(lambda: pod.annotations["giveway.dev/record"] == sealed)
    cluster.restart()

    cluster.submit("ordinary", 8, team="b").runs()
    pod.goes()


def test_record_forged_while_no_scheduler_runs_gains_nothing(cluster):
    scheduler = cluster.add_nodes(1).serve()
    pod = cluster.submit("climber", 8).runs()
    scheduler.stop()
    forged = pod.annotations["giveway.dev/record"].replace('"standard"', '"critical"')

    pod.patch(labels={"giveway.dev/tier": "critical"}, annotations={"giveway.dev/record": forged})
    cluster.serve()

    cluster.submit("ordinary", 8, team="b").runs()
    pod.goes()


@pytest.mark.slow
def test_a_pod_is_told_when_the_policy_spares_its_victims(cluster):
    cluster.add_nodes(1).set_policy(preemption={"enabled": False}).serve()
    low = cluster.submit("low", 8, "experiment").runs()

    cluster.submit("urgent", 8, "critical").waits("Unschedulable", "preemption is turned off")

    assert not low.notice


@pytest.mark.slow
@pytest.mark.parametrize("when", ["before it is bound", "while it runs"])
def test_pod_with_no_room_for_a_notice_is_preempted_even_so(cluster, when):
    def filling(annotations):
        used = sum(len(key) + len(value) for key, value in annotations.items())
        return {"x": "x" * (256 * 1024 - used - 1)}

    cluster.add_nodes(1).set_policy(preemption={"grace": 1}).serve()
    if when == "before it is bound":
        cluster.kubelets.lingering.add("full")
        full = cluster.submit("full", 8, annotations=filling({}))
        eventually(lambda: full.node)
    else:
        full = cluster.submit("full", 8).runs()
        full.patch(annotations=filling(full.annotations))

    urgent = cluster.submit("urgent", 8, "critical")

    full.is_told("NoticeFailed", "annotations")
    full.is_told("Preempted")
    cluster.kubelets.let_go("full")
    urgent.runs()


@pytest.mark.slow
def test_deleted_pod_keeps_its_long_grace_only_until_its_gpus_are_waited_for(cluster):
    cluster.add_nodes(1).set_policy(preemption={"max_grace": 600}).serve()
    slow = cluster.submit("slow", 8, terminationGracePeriodSeconds=10**7).runs()
    cluster.kubelets.lingering.add("slow")
    slow.delete()
    cluster.settle()
    assert slow.read()["metadata"]["deletionGracePeriodSeconds"] == 10**7

    cluster.submit("urgent", 8, "critical")

    eventually(lambda: slow.read()["metadata"]["deletionGracePeriodSeconds"] == 600)
