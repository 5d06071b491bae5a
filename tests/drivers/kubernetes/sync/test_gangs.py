"""A gang starts whole, is refilled when it loses a pod, and stops if it stays broken."""

import pytest

from tests.drivers.kubernetes.harness.client import path_of
from tests.drivers.kubernetes.harness.manifests import gang, job, replicated
from tests.support import eventually

BRIEF = {"gang_timeout": 2}


def submit_gang(cluster, size, gpus=1, count=None, **fields):
    labels = gang("g", size)
    return [cluster.submit(f"m{n}", gpus, labels=labels, **fields) for n in range(count or size)]


def test_gang_starts_only_when_all_of_it_exists_and_fits(cluster):
    cluster.add_nodes(2, gpus=4).serve()
    blocker = cluster.submit("blocker", 4).runs()
    [first] = submit_gang(cluster, 2, gpus=4, count=1)
    first.waits("WaitingForGang", "all 2 of its pods")

    second = cluster.submit("m1", 4, labels=gang("g", 2))
    for member in (first, second):
        member.waits("Unschedulable", "needs 8 GPUs, only 4 are free")
    blocker.delete()

    assert {first.runs().node, second.runs().node} == {"n0", "n1"}


@pytest.mark.slow
def test_gangs_with_a_picky_pod_or_unequal_pods_start_where_they_just_fit(cluster):
    cluster.add_nodes(1, labels={"disk": "big"}).add_nodes(1).serve()
    worker = cluster.submit("a-worker", 8, "experiment", labels=gang("picky", 2))
    master = cluster.submit(
        "b-master", 8, "experiment", labels=gang("picky", 2), nodeSelector={"disk": "big"}
    )
    assert (master.runs().node, worker.runs().node) == ("n0", "n1")

    sizes = [4, 3, 3, 2, 2, 2]
    pods = [
        cluster.submit(f"p{n}", gpus, "critical", labels=gang("unequal", 6))
        for n, gpus in enumerate(sizes)
    ]

    on_n0 = [gpus for pod, gpus in zip(pods, sizes, strict=True) if pod.runs().node == "n0"]
    assert on_n0 in ([4, 2, 2], [3, 3, 2])


def test_two_gangs_do_not_take_half_each(cluster):
    cluster.add_nodes(1, gpus=3)
    pods = [cluster.submit(f"{g}{n}", labels=gang(g, 2)) for n in range(2) for g in "xy"]

    cluster.serve().says("starts")
    cluster.settle()

    assert {pod.name for pod in pods if pod.node} in ({"x0", "x1"}, {"y0", "y1"})


@pytest.mark.slow
def test_plain_job_is_no_gang_unless_it_says_so(cluster):
    cluster.add_nodes(1, gpus=3).serve()
    whole = job("whole", pods=4, labels={"app": "whole"})
    whole["metadata"]["labels"] = {"giveway.dev/gang": "true"}

    cluster.create("jobs", whole)
    cluster.create("jobs", job("plain", pods=4, labels={"app": "plain"}))

    eventually(lambda: sum(bool(pod.node) for pod in cluster.pods(4, app="plain")) == 3)
    for pod in cluster.pods(4, app="whole"):
        pod.waits("Unschedulable", "needs 4 GPUs")


KUEUE = "kueue.x-k8s.io"
OTHERS_KEYS = {
    "kueue": (
        None,
        {f"{KUEUE}/pod-group-name": "g", f"{KUEUE}/queue-name": "rich"},
        {f"{KUEUE}/pod-group-total-count": "2"},
    ),
    "volcano": ("scheduling.volcano.sh/v1beta1", {}, {"scheduling.k8s.io/group-name": "g"}),
    "kai": ("scheduling.run.ai/v2alpha2", {"kai.scheduler/queue": "rich"}, {"pod-group-name": "g"}),
    "coscheduling": (
        "scheduling.x-k8s.io/v1alpha1",
        {"scheduling.x-k8s.io/pod-group": "g", "runai/queue": "rich"},
        {},
    ),
}


@pytest.mark.parametrize("scheduler", OTHERS_KEYS)
def test_other_schedulers_gang_and_queue_keys_work_as_they_are(cluster, scheduler):
    version, labels, annotations = OTHERS_KEYS[scheduler]
    cluster.add_nodes(1).set_policy({"a": {}, "rich": {"namespaces": ["a"]}}).serve()
    if version:
        # A pod has Giveway look for its kind at once. If that fails, the next look takes a minute.
        cluster.define(f"{version}/podgroups", "PodGroup")
    first = cluster.submit("m0", labels=labels, annotations=annotations)
    if version:
        first.waits("WaitingForOwner")
        spec = {"minMember": 2} | ({"queue": "rich"} if scheduler == "volcano" else {})
        cluster.custom(f"{version}/podgroups", "PodGroup", "g", spec)
    first.waits("WaitingForGang")

    second = cluster.submit("m1", labels=labels, annotations=annotations)

    assert first.runs().record["gang"] == second.runs().record["gang"]
    assert first.record["traits"]["team"] == "rich"


@pytest.mark.slow
def test_pods_beyond_the_minimum_come_and_go_singly_but_not_without_the_rest(cluster):
    cluster.add_nodes(1, gpus=4).serve()
    pods = [pod.runs() for pod in submit_gang(cluster, 2, count=4, tier="experiment")]

    cluster.submit("small", 1, "critical").runs()
    [lost] = [pod for pod in pods if not pod.read()]
    assert lost.name in ("m2", "m3")
    cluster.submit("large", 2, "critical").runs()

    for pod in pods:
        pod.goes()


@pytest.mark.slow
@pytest.mark.parametrize("collected", [False, True])
def test_gang_is_left_to_finish_once_a_pod_has_succeeded(cluster, collected):
    cluster.add_nodes(1).set_policy(kubernetes={"gang_timeout": 0.2}).serve()
    done, slow = (pod.runs() for pod in submit_gang(cluster, 2))

    done.ends()
    if collected:
        eventually(lambda: slow.record.get("needs") == {"": 0})
        done.delete().goes()
    cluster.restart()

    for _ in range(4):
        cluster.settle()
    assert slow.is_untouched


@pytest.mark.slow
def test_gangs_name_cannot_be_taken_for_another_jobs(cluster):
    cluster.add_nodes(1).serve()
    lost, survivor = (pod.runs() for pod in submit_gang(cluster, 2))
    cluster.change_node("n0", unschedulable=True)
    cluster.settle()
    lost.delete().goes()

    namesake = cluster.submit("namesake", annotations=gang("g:rest", 1)).waits("Unschedulable")
    cluster.change_node("n0", unschedulable=False)

    namesake.runs()
    cluster.submit("again", labels=gang("g", 2)).runs()
    assert survivor.is_untouched


def roll(cluster, plural, **labels):
    template = {"metadata": {"labels": {"new": "yes", **labels}}}
    cluster.api.patch(path_of(plural, cluster.namespace(), "g"), {"spec": {"template": template}})


@pytest.mark.slow
def test_deployment_that_is_a_gang_can_roll(cluster):
    cluster.add_nodes(1).serve()
    cluster.create("deployments", replicated("g", 4, {"giveway.dev/gang-size": "4"}))
    old = [pod.runs() for pod in cluster.pods(4, app="g")]

    roll(cluster, "deployments")

    [pod.runs() for pod in cluster.pods(4, new="yes")]
    assert not any(pod.goes().events("Stopped") for pod in old)


@pytest.mark.slow
def test_gang_takes_its_new_tier_as_its_pods_are_replaced(cluster):
    cluster.add_nodes(1, gpus=2).serve()
    body = replicated("g", 2, gang("g", 2), tier="experiment")
    body["spec"]["podManagementPolicy"] = "Parallel"
    cluster.create("statefulsets", body)
    [pod.runs() for pod in cluster.pods(2, app="g")]

    roll(cluster, "statefulsets", **{"giveway.dev/tier": "critical"})

    new = [pod.runs() for pod in cluster.pods(2, new="yes")]
    cluster.submit("ordinary", team="b").waits("Unschedulable")
    eventually(lambda: all(pod.record.get("protected") for pod in new))


def test_stateful_set_that_makes_its_pods_in_order_is_told_the_fix(cluster):
    cluster.add_nodes(1).serve()

    cluster.create("statefulsets", replicated("g", 2, gang("g", 2)))

    cluster.pods(1, app="g")[0].waits("WaitingForGang", "podManagementPolicy: Parallel")


@pytest.mark.slow
def test_earlier_run_of_the_same_name_does_not_shrink_a_gang(cluster):
    cluster.add_nodes(1).serve()
    for pod in submit_gang(cluster, 2):
        pod.runs().ends()

    cluster.submit("again", labels=gang("g", 2)).waits("WaitingForGang")


@pytest.mark.slow
def test_missing_member_goes_first_when_its_node_comes_back(cluster):
    cluster.add_nodes(2, gpus=1).serve()
    cluster.create("deployments", replicated("g", 2, gang("g", 2), tier="standard"))
    drained, survivor = (pod.runs() for pod in cluster.pods(2, app="g"))
    node = drained.node
    other = cluster.submit("f", team="b").waits("Unschedulable")
    cluster.change_node(node, unschedulable=True)
    cluster.settle()
    drained.delete().goes()
    [missing] = [pod for pod in cluster.pods(2, app="g") if pod.uid != survivor.uid]
    missing.waits("Unschedulable")

    cluster.change_node(node, unschedulable=False)

    missing.runs(on=node)
    assert missing.record["submitted_at"] == survivor.record["submitted_at"]
    assert other.node is None


@pytest.mark.slow
def test_place_is_held_for_a_member_that_its_job_has_yet_to_replace(cluster):
    cluster.add_nodes(1, gpus=2).set_policy(kubernetes=BRIEF).serve()
    cluster.create("jobs", job("g", pods=2, labels={"app": "g", "giveway.dev/gang": "true"}))
    crashed, survivor = (pod.runs() for pod in cluster.pods(2, app="g"))
    other = cluster.submit("f", team="b").waits("Unschedulable")

    crashed.ends("Failed")

    for pod in cluster.pods(2, app="g"):
        pod.runs()
    assert survivor.is_untouched
    assert other.node is None


@pytest.mark.slow
def test_survivor_is_released_when_its_gang_stays_broken(cluster):
    cluster.add_nodes(2, gpus=1).set_policy(kubernetes=BRIEF).serve()
    lost, survivor = (pod.runs() for pod in submit_gang(cluster, 2, tier="critical"))
    waiting = cluster.submit("f", 1, team="b")

    cluster.change_node(lost.node, unschedulable=True)
    cluster.settle()
    lost.delete()

    survivor.goes().is_told("Stopped", "the rest of its gang")
    survivor.is_told("GangBroken", "unless the pod is replaced within 2s")
    waiting.runs()


@pytest.mark.slow
def test_pod_whose_bind_is_refused_backs_off_and_the_next_starts(cluster, webhook):
    webhook.refuses = lambda name, what, dry_run: name == "j1"
    cluster.add_nodes(1, gpus=1)
    first = cluster.submit("j1")
    second = cluster.submit("j2")
    cluster.serve()

    second.runs()

    first.is_told("FailedScheduling", "not today")
    webhook.refuses = lambda *_: False
    second.delete()
    first.runs()


@pytest.mark.slow
def test_no_member_is_bound_if_one_fails_the_dry_run(cluster, webhook):
    webhook.refuses = lambda name, what, dry_run: name == "m1"
    cluster.add_nodes(1).serve()

    first, refused = submit_gang(cluster, 2)

    refused.waits("BindRefused", "not today")
    first.waits("WaitingForGang", "m1 cannot be scheduled")
    assert all(dry_run for *_, dry_run in webhook.asked)


@pytest.mark.slow
def test_member_that_fails_after_the_dry_run_is_retried(cluster, webhook):
    real_bind = ("m1", "binding", False)
    webhook.refuses = lambda *asked: asked == real_bind and webhook.asked.count(real_bind) < 3
    cluster.add_nodes(1, gpus=2).serve()

    first, troubled = submit_gang(cluster, 2)
    first.runs()
    latecomer = cluster.submit("latecomer", team="b")

    troubled.runs()
    assert first.is_untouched
    assert latecomer.node is None


@pytest.mark.slow
def test_rest_are_evicted_if_a_member_can_never_be_bound(cluster, webhook):
    webhook.refuses = lambda *asked: asked == ("m1", "binding", False)
    cluster.add_nodes(1).set_policy(kubernetes=BRIEF).serve()

    first, troubled = submit_gang(cluster, 2)

    first.goes().is_told("Stopped", "the rest of its gang")
    assert webhook.asked.count(("m1", "binding", False)) > 1
    assert troubled.node is None
