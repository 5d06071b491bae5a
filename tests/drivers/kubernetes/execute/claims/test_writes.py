"""A pod's claims are written in order before its bind, and given back if it is not bound."""

import re
import urllib.request

import pytest

from tests.drivers.kubernetes.execute.claims.obstacles import Obstacles
from tests.drivers.kubernetes.harness.allocations import FINALIZER, holders_of, results_of
from tests.drivers.kubernetes.harness.manifests import gang
from tests.support import eventually, free_port

OTHER = {"schedulerName": "default-scheduler"}
TAKE = ["finalizer", "status", "bind"]
GIVE_BACK = ["status", "finalizer"]


def is_untaken(claim):
    return not claim["status"] and "finalizers" not in claim["metadata"]


def after(action, fault=None):
    def act():
        action()
        return fault

    return act


@pytest.fixture
def obstacles(proxy):
    return Obstacles(proxy)


def test_three_writes_bind_a_pod_and_faults_on_the_way_change_nothing(dra, proxy, obstacles):
    dra.add_nodes(1).cluster.serve(kubeconfig=proxy.kubeconfig)
    ours = {"metadata": {"finalizers": ["example.com/mine"]}}
    for write in TAKE:
        obstacles.before["unanswered", write] = lambda: "lose the answer"
        obstacles.before["unsent", write] = lambda: 504
    obstacles.before["edited", "finalizer"] = after(lambda: dra.api.patch(dra.path("edited"), ours))

    plain = dra.submit("plain", 2)
    pods = [dra.submit(name) for name in ("unanswered", "unsent")]
    pods.append(dra.submit("edited", named=[dra.claim("edited")]))

    [claim] = dra.claims_of(plain.runs())
    assert obstacles.passed["plain"] == TAKE
    assert [path for method, path in proxy.requests if method == "GET" and "/plain" in path] == []
    assert claim["metadata"]["finalizers"] == [FINALIZER]
    assert claim["status"]["reservedFor"] == [
        {"resource": "pods", "name": "plain", "uid": plain.uid}
    ]
    assert len(results_of(claim)) == 2
    for pod in pods:
        assert [holders_of(each) for each in dra.claims_of(pod.runs())] == [[pod.uid]]
        assert not dra.allocations.was_freed(dra.claims_of(pod)[0]["metadata"]["name"])
    assert dra.read("edited")["metadata"]["finalizers"] == ["example.com/mine", FINALIZER]


@pytest.mark.slow
def test_a_claim_whose_configuration_was_sent_with_spaces_is_taken_and_given_back(dra, proxy):
    dra.add_nodes(1).cluster.serve(kubeconfig=proxy.kubeconfig)
    # The tests' client puts a space after each colon, as Python's usual one does.
    opaque = {"driver": "gpu.nvidia.com", "parameters": {"sharing": {"strategy": "MPS"}}}
    name = dra.claim("tuned", config=[{"opaque": opaque}])
    proxy.fault = lambda _, path: 422 if path.startswith(f"{dra.path(name)}/status") else None
    dra.cluster.expects_refusals = True

    pod = dra.submit("p", named=[name]).waits("BindRefused")
    eventually(lambda: is_untaken(dra.read(name)))
    assert any(claim["metadata"].get("finalizers") for _, claim in dra.allocations.history)
    proxy.fault = lambda *_: None

    [claim] = dra.claims_of(pod.runs())
    assert claim["metadata"]["finalizers"] == [FINALIZER]
    assert claim["status"]["allocation"]["devices"]["config"][0]["opaque"] == opaque


@pytest.mark.slow
@pytest.mark.usefixtures("kube_scheduler")
def test_a_pod_joins_a_claim_into_which_kube_scheduler_has_copied_such_configuration(dra):
    dra.add_nodes(1).cluster.serve()
    opaque = {"driver": "gpu.nvidia.com", "parameters": {"sharing": {"strategy": "MPS"}}}
    name = dra.claim("tuned", config=[{"opaque": opaque}])
    theirs = dra.submit("theirs", named=[name], **OTHER).runs()

    ours = dra.submit("ours", named=[name]).runs()

    assert dra.read(name)["status"]["reservedFor"] == [
        {"resource": "pods", "name": pod.name, "uid": pod.uid} for pod in (theirs, ours)
    ]


def test_a_gang_gets_all_its_claims_or_none(dra, proxy, obstacles):
    dra.add_nodes(1, gpus=3).cluster.serve(kubeconfig=proxy.kubeconfig)
    names = [dra.claim(f"m{number}") for number in range(3)]
    through = proxy.fault

    def refuse_the_last(method, path):
        if "/resourceclaims/m2/status" in path:
            eventually(lambda: all(results_of(dra.read(name)) for name in names[:2]))
            return 422
        return through(method, path)

    proxy.fault = refuse_the_last
    members = [dra.submit(name, named=[name], labels=gang("g", 3)) for name in names]

    members[2].waits("BindRefused", "refused to allocate claim m2")
    assert obstacles.passed["m0"][:4] == [*TAKE[:2], *GIVE_BACK]
    eventually(lambda: all(is_untaken(dra.read(name)) for name in names))
    assert not any(pod.node for pod in members)
    proxy.fault = through
    assert len({dra.devices_of(pod.runs())[0] for pod in members}) == 3


@pytest.mark.slow
def test_a_pod_that_goes_in_mid_bind_keeps_its_gpu_until_its_claim_is_free(dra, proxy, obstacles):
    cluster = dra.add_nodes(1, gpus=1).cluster
    cluster.serve(kubeconfig=proxy.kubeconfig)
    has_come, go_on = obstacles.hold("first", "status")
    first = dra.submit("first", named=[dra.claim("first")])
    eventually(has_come.is_set)

    first.delete().goes()
    second = dra.submit("second", named=[dra.claim("second")])
    cluster.settle()
    assert obstacles.passed["second"] == []
    go_on.set()

    second.runs()
    eventually(lambda: is_untaken(dra.read("first")))
    assert "bind" not in obstacles.passed["first"]


@pytest.mark.slow
def test_a_device_that_two_schedulers_have_allocated_is_reported(dra):
    address = f"127.0.0.1:{free_port()}"
    cluster = dra.add_nodes(1, gpus=1).cluster
    cluster.serve(f"--metrics={address}")
    dra.expects_double_allocation = True

    def metric():
        with urllib.request.urlopen(f"http://{address}/metrics") as text:
            return re.findall(r"^giveway_devices_allocated_twice (.*)", text.read().decode(), re.M)

    ours = dra.submit("ours", named=[dra.claim("ours")]).runs()
    eventually(lambda: metric() == ["0.0"])
    theirs = dra.submit("theirs", team="b", named=[dra.claim("theirs", team="b")], **OTHER)
    dra.allocate("theirs", "n0", "gpu-0", team="b", pods=[theirs])

    [message] = ours.is_told("DeviceAllocatedTwice", "gpu.nvidia.com/n0/gpu-0")
    assert "theirs" not in message
    theirs.is_told("DeviceAllocatedTwice")
    both = f"to the claims {ours.id} and {theirs.id}"
    eventually(lambda: any(both in each for each in cluster.node_events("n0")))
    cluster.warns(both)
    assert metric() == ["1.0"]
    assert ours.is_untouched

    theirs.delete()
    eventually(lambda: metric() == ["0.0"])
    dra.submit("third").waits("Unschedulable")


@pytest.mark.slow
@pytest.mark.parametrize("write", TAKE[:2])
def test_a_claim_deleted_in_mid_bind_frees_its_gpu(dra, proxy, obstacles, write):
    dra.add_nodes(1, gpus=1).cluster.serve(kubeconfig=proxy.kubeconfig)
    obstacles.before["first", write] = after(lambda: dra.api.delete(dra.path("first")))

    first = dra.submit("first", named=[dra.claim("first")])

    first.waits("WaitingForClaim", "first")
    eventually(lambda: obstacles.passed["first"] and dra.read("first") is None)
    dra.submit("second").runs().delete().goes()
    dra.claim("first")
    first.runs()


@pytest.mark.slow
@pytest.mark.parametrize("write", TAKE[:2])
def test_a_claim_allocated_by_another_in_mid_bind_is_joined_there(dra, proxy, obstacles, write):
    dra.add_nodes(2, gpus=1).cluster.serve(kubeconfig=proxy.kubeconfig)
    dra.cluster.change_node("n1", unschedulable=True)
    theirs = dra.submit("theirs", named=[dra.claim("ours")], **OTHER)

    def allocate():
        dra.allocate("ours", "n1", "gpu-0", pods=[theirs])
        dra.cluster.change_node("n1", unschedulable=False)

    dra.cluster.settle()
    obstacles.before["ours", write] = allocate

    ours = dra.submit("ours", named=["ours"]).runs(on="n1")

    assert holders_of(dra.read("ours")) == [theirs.uid, ours.uid]
    dra.submit("next").runs(on="n0")


@pytest.mark.slow
def test_a_pod_that_is_not_bound_yet_gives_up_a_device_that_another_took(dra, proxy, obstacles):
    cluster = dra.add_nodes(1, gpus=2).cluster
    cluster.serve(kubeconfig=proxy.kubeconfig)
    dra.expects_double_allocation = True
    theirs = dra.submit("theirs", named=[dra.claim("theirs")], **OTHER)
    has_come, go_on = obstacles.hold("ours", "status")
    ours = dra.submit("ours")
    eventually(has_come.is_set)

    dra.allocate("theirs", "n0", "gpu-0", pods=[theirs])
    cluster.settle()
    go_on.set()

    assert dra.devices_of(ours.runs()) == ["gpu.nvidia.com/n0/gpu-1"]
    assert obstacles.passed["ours"] == [*TAKE[:2], *GIVE_BACK, *TAKE]


@pytest.mark.slow
def test_a_pod_preempted_in_mid_bind_gives_its_claim_back_and_waits(dra, proxy, obstacles):
    cluster = dra.add_nodes(1, gpus=1).cluster
    scheduler = cluster.serve(kubeconfig=proxy.kubeconfig)
    has_come, go_on = obstacles.hold("low", "status")
    low = dra.submit("low", tier="experiment")
    eventually(has_come.is_set)

    urgent = dra.submit("urgent", tier="critical")
    scheduler.says("to stop")
    go_on.set()

    urgent.runs()
    low.waits("Unschedulable")
    assert obstacles.passed["low"] == [*TAKE[:2], *GIVE_BACK]
    urgent.delete()
    low.runs()


@pytest.mark.slow
def test_a_refused_bind_leaves_a_shared_claim_to_its_other_pods(dra, proxy, obstacles):
    dra.add_nodes(1, gpus=1).cluster.serve(kubeconfig=proxy.kubeconfig)
    first = dra.submit("first", named=[dra.claim("shared")]).runs()
    allocation = dra.read("shared")["status"]["allocation"]
    obstacles.before["second", "bind"] = lambda: 422

    second = dra.submit("second", named=["shared"]).runs()

    versions = [each["status"] for _, each in dra.allocations.history if each.get("status")]
    assert all(each["allocation"] == allocation for each in versions)
    assert obstacles.passed["shared"] == ["finalizer", *["status"] * 4]
    assert holders_of(dra.read("shared")) == [first.uid, second.uid]


@pytest.mark.slow
def test_a_gang_that_shares_a_claim_writes_to_it_twice(dra, proxy, obstacles):
    dra.add_nodes(2, gpus=1).cluster.serve(kubeconfig=proxy.kubeconfig)
    shared = dra.claim("shared")

    members = [dra.submit(f"m{n}", named=[shared], labels=gang("g", 4)) for n in range(4)]

    assert len({pod.runs().node for pod in members}) == 1
    assert obstacles.passed["shared"] == TAKE[:2]


@pytest.mark.slow
def test_a_claim_that_cannot_be_given_back_holds_its_gpu_until_it_can(dra, proxy):
    dra.add_nodes(1, gpus=1).cluster.serve(kubeconfig=proxy.kubeconfig)

    def refuse(method, path):
        has_tried = proxy.writes("/pods/first/binding")
        is_first = "/resourceclaims/first/status" in path or "/pods/first/binding" in path
        return 422 if has_tried and is_first else None

    proxy.fault = refuse
    first = dra.submit("first", named=[dra.claim("first")])
    first.is_told("ClaimStuck", "Claim first is kept for it, and cannot be freed")
    second = dra.submit("second", tier="critical")
    dra.cluster.settle()
    assert not second.node

    proxy.fault = lambda method, path: None

    second.runs()
    dra.leaks_nothing()
