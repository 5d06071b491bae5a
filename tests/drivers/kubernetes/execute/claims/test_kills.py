"""The scheduler is killed between any two writes of a bind, and no device is lost or given twice.

The fixture's own check, over every version of every claim, runs at the end of each test.
"""

import itertools
import random
import signal

import pytest

from tests.drivers.kubernetes.execute.claims.obstacles import Obstacles
from tests.drivers.kubernetes.harness.allocations import results_of
from tests.drivers.kubernetes.harness.manifests import gang
from tests.drivers.kubernetes.harness.proxy import Proxy
from tests.support import eventually

BRIEF_LEASE = "--lease-seconds=3"


def outlasts_a_kill(dra, pods):
    """Kill the leader of pods that fill the only node, and have a rival ask for all of it."""
    dra.cluster.schedulers[-1].kill()
    assert not any(pod.node for pod in pods)
    rival = dra.submit("rival", "All", tier="critical")
    eventually(lambda: dra.claims_of(rival))

    dra.cluster.restart()

    rival.runs()
    dra.leaks_nothing()
    assert not any(pod.node for pod in pods)
    rival.delete()
    for pod in pods:
        assert len(dra.devices_of(pod.runs())) == 1
    dra.leaks_nothing()


def test_a_kill_with_a_pod_at_each_point_and_a_gang_half_allocated(dra, proxy):
    obstacles = Obstacles(proxy)
    obstacles.allowed = {"p0": 0, "p1": 1, "p2": 2, "named": 2, "m0": 2, "m1": 1}
    dra.add_nodes(1, gpus=6).cluster.serve(kubeconfig=proxy.kubeconfig)
    pods = [dra.submit(f"p{number}") for number in range(3)]
    pods.append(dra.submit("named", named=[dra.claim("named")]))
    pods += [dra.submit(f"m{number}", labels=gang("g", 2)) for number in range(2)]

    obstacles.have_stopped("p0", "p1", "p2", "named", "m1")
    eventually(lambda: len(dra.allocations.leaks()) == 3)

    outlasts_a_kill(dra, pods)


@pytest.mark.slow
@pytest.mark.parametrize("writes", [(0, 0), (0, 1), (0, 2), (1, 1), (1, 2), (2, 2)])
def test_a_kill_at_each_point_of_a_gang(dra, proxy, writes):
    obstacles = Obstacles(proxy)
    obstacles.allowed = dict(zip(("m0", "m1"), writes, strict=True))
    dra.add_nodes(1, gpus=2).cluster.serve(kubeconfig=proxy.kubeconfig)
    members = [dra.submit(name, labels=gang("g", 2)) for name in obstacles.allowed]

    obstacles.have_stopped("m0", *(["m1"] if writes[1] < 2 else []))
    eventually(lambda: len(dra.allocations.leaks()) == writes.count(2))

    outlasts_a_kill(dra, members)


@pytest.mark.slow
def test_a_gang_that_is_half_bound_at_the_kill_is_made_whole(dra, proxy):
    obstacles = Obstacles(proxy)
    obstacles.allowed = {"m1": 2}
    cluster = dra.add_nodes(1, gpus=2).cluster
    cluster.serve(kubeconfig=proxy.kubeconfig)
    members = [dra.submit(f"m{number}", labels=gang("g", 2)) for number in range(2)]
    obstacles.have_stopped("m1")
    had = dra.devices_of(members[0].runs())
    other = dra.submit("other").waits("Unschedulable")

    cluster.restart()

    members[1].runs()
    assert dra.devices_of(members[0]) == had
    assert not other.node
    dra.leaks_nothing()


@pytest.mark.slow
@pytest.mark.parametrize("writes", [3, 4])
def test_a_kill_at_each_point_of_giving_back(dra, proxy, writes):
    obstacles = Obstacles(proxy)
    obstacles.allowed = {"p": writes}
    obstacles.before["p", "bind"] = lambda: 422
    dra.add_nodes(1, gpus=1).cluster.serve(kubeconfig=proxy.kubeconfig)
    pod = dra.submit("p")

    obstacles.have_stopped("p")

    outlasts_a_kill(dra, [pod])


@pytest.mark.slow
@pytest.mark.parametrize("writes", [1, 2])
def test_a_claim_whose_pod_goes_while_no_one_leads_is_freed_and_can_be_deleted(dra, proxy, writes):
    obstacles = Obstacles(proxy)
    obstacles.allowed = {"p": writes}
    scheduler = dra.add_nodes(1, gpus=1).cluster.serve(kubeconfig=proxy.kubeconfig)
    pod = dra.submit("p", named=[dra.claim("p")])
    obstacles.have_stopped("p")
    scheduler.kill()

    pod.delete()

    dra.leaks_nothing()
    dra.api.delete(dra.path("p"))
    eventually(lambda: dra.read("p") is None)


@pytest.mark.slow
@pytest.mark.parametrize("writes", [0, 1, "before its status", 2, 3, 4, 5])
def test_a_kill_at_each_point_of_a_claim_for_extended_resources(alpha_dra, writes):
    """The writes: create, allocate, the pod's status, a bind that is refused, and three to undo."""
    dra = alpha_dra
    with Proxy(dra.cluster.plane) as proxy:
        obstacles = Obstacles(proxy)
        obstacles.allowed = {"made": writes}
        obstacles.before["made", "bind"] = lambda: 422
        if writes == "before its status":
            proxy.fault = lambda method, path: "hang up" if "/pods/made/status" in path else None
        dra.add_nodes(1, gpus=1).cluster.serve(kubeconfig=proxy.kubeconfig)
        pod = dra.cluster.submit("made", 1)
        if writes == "before its status":
            eventually(lambda: dra.allocations.leaks() and proxy.writes("/pods/made/status"))
        else:
            obstacles.have_stopped("made")

        outlasts_a_kill(dra, [pod])

    eventually(lambda: len(dra.api.items("resourceclaims")) == 1, "the other claims to go")


@pytest.mark.slow
def test_a_leader_that_loses_its_lease_in_mid_bind_writes_no_more(dra, proxy):
    obstacles = Obstacles(proxy)
    obstacles.allowed = {"p1": 1, "p2": 2}
    cluster = dra.add_nodes(1, gpus=2).cluster
    frozen = cluster.serve(BRIEF_LEASE, kubeconfig=proxy.kubeconfig)
    pods = [dra.submit(name) for name in obstacles.allowed]
    obstacles.have_stopped("p1", "p2")
    frozen.process.send_signal(signal.SIGSTOP)
    rival = dra.submit("rival", 2, tier="critical")
    eventually(lambda: dra.claims_of(rival))
    cluster.serve(BRIEF_LEASE)
    rival.runs()
    obstacles.allowed = {}
    proxy.requests.clear()

    frozen.process.send_signal(signal.SIGCONT)

    frozen.says("another replica has taken the lease")
    assert proxy.writes() == []
    dra.leaks_nothing()
    rival.delete()
    for pod in pods:
        pod.runs()


@pytest.mark.slow
@pytest.mark.parametrize("seed", range(2))
def test_kills_at_random_in_a_burst(dra, seed):
    """Here writes are in flight at the kill, so each new leader has to wait out the lease."""
    chance = random.Random(seed)
    cluster = dra.add_nodes(20).cluster
    pods = [dra.submit(f"p{n}", 2) for n in range(40)]
    for number, member in itertools.product(range(20), range(4)):
        pods.append(dra.submit(f"g{number}m{member}", labels=gang(f"g{number}", 4)))
    eventually(lambda: len(dra.api.items("resourceclaims")) == len(pods))
    history = dra.allocations.history

    def has_written(count):
        return len(history) >= count or all(
            "nodeName" in p["spec"] for p in cluster.kubelets.pods.values()
        )

    half_done = 0
    for _ in range(4):
        count = len(history) + chance.randint(1, 90)
        scheduler = cluster.start(BRIEF_LEASE)
        eventually(lambda count=count: has_written(count))
        scheduler.kill()
        half_done += len(dra.allocations.leaks())
    cluster.serve(BRIEF_LEASE)

    for pod in pods:
        pod.runs()
    dra.leaks_nothing()
    assert half_done
    assert sum(len(results_of(claim)) for claim in dra.api.items("resourceclaims")) == 160
