"""Work comes and goes while leaders are killed and the API server restarts."""

import random
import time
from collections import Counter

import pytest

from tests.drivers.kubernetes.harness.kubelets import holds_a_place
from tests.drivers.kubernetes.harness.manifests import gang, replicated
from tests.support import eventually

NODES = 12
TIERS = ["critical", "standard", "standard", "experiment", "experiment"]
LEASE = "--lease-seconds=3"


def half_bound_gangs(pods):
    labels = [pod["metadata"].get("labels", {}) for pod in pods if holds_a_place(pod)]
    bound = Counter(
        (each["giveway.dev/gang"], int(each["giveway.dev/gang-size"]))
        for each in labels
        if "giveway.dev/gang" in each
    )
    return [name for (name, size), count in bound.items() if count < size]


def leader_of(cluster):
    running = [each for each in cluster.schedulers if each.process.poll() is None]
    return eventually(
        lambda: next(
            (s for s in running if s.log.rfind("leading") > s.log.rfind("standing by")), None
        )
    )


@pytest.mark.slow
def test_no_node_is_over_committed_and_no_gang_left_half_bound(own_cluster):
    rounds = 150
    cluster = own_cluster.add_nodes(NODES)
    chance = random.Random(7)
    teams = {team: {"guarantee": 24, "protected": 16} for team in "abc"}
    cluster.set_policy(teams, preemption={"grace": 1}, kubernetes={"gang_timeout": 5})
    cluster.serve(LEASE)
    cluster.start(LEASE)
    cluster.expects_refusals = True  # An API server that is starting denies every right.
    live = []

    for number in range(rounds):
        name = f"w{number}"
        team = chance.choice("abc")
        tier = chance.choice(TIERS)
        gpus = chance.choice([1, 1, 2, 4, 8])
        size = chance.choice([1, 1, 2, 3, 4])
        labels = gang(name, size) if size > 1 else {}
        if chance.random() < 0.4:
            body = replicated(name, size, labels, gpus=gpus, tier=tier)
            cluster.create("deployments", body, team)
            live.append([f"/apis/apps/v1/namespaces/{cluster.namespace(team)}/deployments/{name}"])
        else:
            pods = [
                cluster.submit(f"{name}-{n}", gpus, tier, labels, team=team) for n in range(size)
            ]
            live.append([pod.path for pod in pods])
        if number % 30 == 15:
            leader_of(cluster).kill()
            cluster.start(LEASE)
        if number % 60 == 35:
            cluster.plane.end("kube-apiserver")
            cluster.plane.start_api_server()
        while len(live) > 22:
            for path in live.pop(chance.randrange(len(live))):
                cluster.api.delete(path, propagationPolicy="Background")
        time.sleep(0.2)

    cluster.submit("last", 1, "critical", team="d").runs()
    eventually(lambda: not half_bound_gangs(cluster.api.items("pods")), "every gang to be whole")
    seen = [pod for _, pod in cluster.kubelets.history]
    bound = {pod["metadata"]["uid"] for pod in seen if "nodeName" in pod["spec"]}
    noticed = {
        pod["metadata"]["uid"]
        for pod in seen
        if "giveway.dev/notice" in pod["metadata"].get("annotations", {})
    }
    print(f"{len(bound)} pods were bound, and {len(noticed)} were given notice")
    assert len(bound) > NODES * 4
    assert noticed
    assert not any("cannot give notice" in each.log for each in cluster.schedulers)
    assert sum("leading" in each.log for each in cluster.schedulers) >= rounds // 30
    assert not cluster.kubelets.over_commits
