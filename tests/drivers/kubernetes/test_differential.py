"""Giveway and the real kube-scheduler must agree on whether a pod fits a node."""

import copy
import os
import random
from collections import Counter
from functools import partial

import pytest

from tests.drivers.kubernetes.harness.cases import NODES, Generator, pin
from tests.drivers.kubernetes.harness.client import path_of
from tests.drivers.kubernetes.harness.manifests import ZONE, claim, volume
from tests.support import eventually

FIRST_SEED = int(os.environ.get("GIVEWAY_TEST_SEED", 0))
WORLDS = int(os.environ.get("GIVEWAY_TEST_WORLDS", 1))
CASES_IN_EACH = 50
TEAMS = "ab"


def build_world(cluster, chance):
    namespaces = [cluster.namespace(team, side=team) for team in TEAMS]
    claims = {"zonal": {"reach": {ZONE: "x"}}, "sole": {"mode": "ReadWriteOncePod"}}
    for name, fields in claims.items():
        disk = volume(f"{namespaces[0]}-{name}", kept_for=(namespaces[0], name), **fields)
        cluster.create("persistentvolumes", disk, team=None)
        cluster.create("persistentvolumeclaims", claim(name, mode=disk["spec"]["accessModes"][0]))
    heavy = {"metadata": {"name": "heavy"}, "handler": "vm", "overhead": {"podFixed": {"cpu": "2"}}}
    cluster.create("node.k8s.io/v1/runtimeclasses", heavy, team=None)
    generator = Generator(chance, namespaces, list(claims))
    for index in range(NODES):
        cluster.add_nodes(1, **generator.node(index))
        cluster.kubelets.capacity[f"n{index}"] = float("inf")  # Residents are put anywhere.
    made = partial(cluster.api.items, "persistentvolumeclaims", namespaces[0])
    eventually(lambda: all(each["status"]["phase"] == "Bound" for each in made()))
    eventually(lambda: cluster.api.get(path_of("node.k8s.io/v1/runtimeclasses", name="heavy")))
    for number in range(chance.randint(4, 9)):
        fields, space = generator.pod(resident=True)
        node = f"n{chance.randrange(NODES)}"
        cluster.submit(
            f"resident-{number}", team=TEAMS[space], schedulerName="other", nodeName=node, **fields
        )
    return generator


def verdict(cluster, scheduler, name, fields, team):
    """None if the pod was bound, or else why not."""
    pod = cluster.submit(name, team=team, schedulerName=scheduler, **fields)
    condition = eventually(pod.condition)
    cluster.api.delete(pod.path, gracePeriodSeconds=0)
    return None if condition["status"] == "True" else condition["message"]


@pytest.mark.slow
@pytest.mark.usefixtures("kube_scheduler")
@pytest.mark.parametrize("world", range(FIRST_SEED, FIRST_SEED + WORLDS))
def test_filters_agree_with_kube_scheduler(cluster, world):
    chance = random.Random(world)
    generator = build_world(cluster, chance)
    cluster.serve()
    fits = Counter()

    for case in range(CASES_IN_EACH):
        fields, space = generator.pod()
        index = chance.randrange(NODES)
        fields["containers"][0]["resources"]["limits"][pin(index)] = "1"
        # kube-scheduler's cache can lag its queue, so only a difference that repeats is one.
        for attempt in range(3):
            theirs, ours = (
                verdict(
                    cluster, who, f"{who}-{case}-{attempt}", copy.deepcopy(fields), TEAMS[space]
                )
                for who in ("default-scheduler", "giveway")
            )
            if (theirs is None) == (ours is None):
                break
        else:
            pytest.fail(f"on n{index}, kube-scheduler: {theirs}\nGiveway: {ours}\n{fields}")
        fits[ours is None] += 1

    print(f"{fits[True]} fit, and {fits[False]} did not")
    assert fits[True]
    assert fits[False]
