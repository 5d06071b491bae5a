"""Gangs keep to their topology, pods are moved, and elastic workers come and go."""

import json

import pytest

from tests.drivers.kubernetes.harness import manifests
from tests.drivers.kubernetes.harness.client import path_of
from tests.drivers.kubernetes.harness.control_plane import HOME
from tests.support import eventually

RACK = "example.com/rack"
IN_A_RACK = {"giveway.dev/topology-required": "rack"}
ON_NOTICE = {"giveway.dev/checkpoint": "on-notice"}
FREE_MOVES = {"save_time": 0, "restart_time": 0}


def submit_gang(cluster, name, size, count=None, gpus=4, keys=None, **fields):
    labels = manifests.gang(name, size) | (keys or {})
    return [
        cluster.submit(f"{name}{n}", gpus, labels=labels, **fields) for n in range(count or size)
    ]


def test_a_gang_keeps_to_one_rack_and_so_does_a_pod_that_replaces_one(cluster):
    for rack in "pqpqq":
        cluster.add_nodes(1, 4, labels={RACK: rack})
    cluster.set_policy(kubernetes={"topology": {"rack": RACK}}).serve()

    submit_gang(cluster, "huge", 4, keys=IN_A_RACK)[0].waits("Unschedulable", "the largest has 12")
    pods = [pod.runs() for pod in submit_gang(cluster, "pair", 2, keys=IN_A_RACK)]
    assert {pod.node for pod in pods} == {"n0", "n2"}

    cluster.change_node(pods[1].node, unschedulable=True)
    pods[1].delete().goes()
    labels = manifests.gang("pair", 2) | IN_A_RACK
    cluster.submit("replacement", 4, labels=labels).waits("Unschedulable")


@pytest.mark.slow
def test_cliques_and_kueues_topology_keys_need_no_policy(cluster):
    for clique in "abab":
        cluster.add_nodes(1, 4, labels={"nvidia.com/gpu.clique": f"x.{clique}", RACK: clique})
    cluster.serve()

    ours = submit_gang(cluster, "ours", 2, keys={"giveway.dev/topology-preferred": "clique"})
    assert {pod.runs().node for pod in ours} == {"n0", "n2"}
    kueue = {"kueue.x-k8s.io/podset-required-topology": RACK}
    submit_gang(cluster, "theirs", 3, annotations=kueue)[0].waits("Unschedulable", f"one {RACK}")


@pytest.mark.slow
def test_a_jobs_pod_is_moved_and_its_place_is_kept_until_it_is_replaced(cluster):
    cluster.add_nodes(1, 4).set_policy(preemption=FREE_MOVES).serve()
    cluster.create("jobs", manifests.job("mover", gpus=2, labels=ON_NOTICE | {"app": "mover"}))
    [mover] = cluster.pods(1, app="mover")
    mover.runs(on="n0")
    cluster.add_nodes(1, 4)
    cluster.submit("fixed", 2, nodeSelector={manifests.HOSTNAME: "n1"}).runs()

    cluster.submit("large", 4).runs(on="n0")
    newcomer = cluster.submit("newcomer", 2)

    mover.goes()
    cluster.pods(1, app="mover")[0].runs(on="n1")
    newcomer.waits("Unschedulable")


@pytest.mark.slow
def test_workers_above_the_minimum_give_way_to_any_pod_and_return(cluster):
    cluster.add_nodes(1, 3).set_policy(preemption=FREE_MOVES).serve()
    pods = [pod.runs() for pod in submit_gang(cluster, "m", 2, 3, gpus=1, tier="critical")]

    low = cluster.submit("low", 1, "experiment").runs()

    pods[2].goes()
    assert all(pod.is_untouched for pod in pods[:2])
    labels = manifests.gang("m", 2)
    again = cluster.submit("again", 1, "critical", labels=labels)
    again.waits("Unschedulable", "extra worker of an elastic job")
    low.delete()
    again.runs()


@pytest.mark.slow
def test_a_pod_that_follows_one_that_succeeded_is_no_elastic_worker(cluster):
    cluster.add_nodes(1, 2).serve()
    first, _ = (pod.runs() for pod in submit_gang(cluster, "m", 2, gpus=1))
    first.ends()
    later = cluster.submit("later", labels=manifests.gang("m", 2)).runs()

    cluster.submit("low", 1, "experiment").waits("Unschedulable")

    assert later.is_untouched


@pytest.mark.slow
def test_why_gives_a_pods_place_and_estimated_start(cluster):
    cluster.add_nodes(1, 4).serve()
    running = cluster.submit("running", 4, labels={"giveway.dev/time-limit": "2h"}).runs()
    gang = submit_gang(cluster, "g", 2, gpus=2)
    gang[1].waits("Unschedulable")
    last = cluster.submit("last", 1)

    def outlook(pod):
        return json.loads(cluster.giveway("why", pod.id, "--json")).get("outlook")

    assert eventually(lambda: outlook(last)) == {"place": 2, "waiting": 2, "start_at": None}
    assert outlook(gang[1])["start_at"] == round(running.record["started_at"] + 7200)
    assert "It is 1st of 2 in line. Estimated start: in about" in cluster.giveway("why", gang[0].id)


@pytest.mark.slow
def test_why_gives_a_rough_start_far_down_the_queue(cluster):
    limited = {"labels": {"giveway.dev/time-limit": "2h"}}
    cluster.add_nodes(1, 4).serve()
    running = cluster.submit("running", 4, **limited).runs()
    *_, last = (cluster.submit(f"p{n:03}", 4, **limited) for n in range(120))

    def why():
        return cluster.giveway("why", last.id)

    eventually(lambda: "of 120 in line" in why(), why)
    assert "It is 120th of 120 in line. Estimated start: very roughly in" in why(), why()
    outlook = json.loads(cluster.giveway("why", last.id, "--json"))["outlook"]
    assert outlook["start_at"] == pytest.approx(running.record["started_at"] + 120 * 7200, abs=1)


@pytest.mark.slow
def test_what_one_pod_of_a_gang_asks_holds_for_all_and_for_its_workers(cluster):
    for model, gpus in (("L4", 4), ("H100", 2)):
        cluster.add_nodes(1, gpus, labels={"nvidia.com/gpu.product": model})
    cluster.serve()

    def member(gang, name, model=None):
        keys = {"giveway.dev/gpu-model": model} if model else {}
        return cluster.submit(name, labels=manifests.gang(gang, 2) | keys)

    for pod in (member("g", "plain"), member("g", "choosy", "H100")):
        pod.runs(on="n1")
    member("g", "worker").waits("Unschedulable", "extra worker of an elastic job")
    member("odd", "old", "L4")
    member("odd", "new", "H100").waits("InvalidRequest", "differ in gpu-model")
    typo = {"giveway.dev/topology-preferred": "rakc"}
    cluster.submit("typo", labels=typo).waits("InvalidRequest", "clique, rack, block")


@pytest.mark.slow
def test_the_pause_after_a_shrink_outlasts_a_restart(cluster):
    cluster.add_nodes(1, 2).set_policy(preemption={"min_runtime": "1h"}).serve()
    _, worker = (pod.runs() for pod in submit_gang(cluster, "m", 1, 2, gpus=1))
    cluster.submit("other").runs().delete().goes()
    worker.goes()
    state = path_of("configmaps", HOME, "giveway-state")
    eventually(
        lambda: '"shrinks":{"' in cluster.api.get(state).get("data", {}).get("memory.json", "")
    )

    cluster.restart()

    cluster.submit("again", labels=manifests.gang("m", 1)).waits("Unschedulable", "just shrunk")
