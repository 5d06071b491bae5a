"""Every allocated claim counts against a team, and keeps its devices until it is cleared."""

import contextlib
import signal

import pytest

from tests.drivers.kubernetes.harness import devices
from tests.drivers.kubernetes.harness.client import path_of
from tests.support import eventually

OTHER = {"schedulerName": "default-scheduler"}


def uses(cluster, team, gpus):
    eventually(
        lambda: cluster.team(team).get("used") == gpus,
        lambda: f"team {team} to use {gpus} GPUs, not {cluster.team(team)}",
    )


def cards(dra, pod):
    return sorted(each.rpartition("/")[2] for each in dra.devices_of(pod))


@contextlib.contextmanager
def no_claim_is_cleared(cluster):
    controllers = cluster.plane.process_of("kube-controller-manager")
    controllers.send_signal(signal.SIGSTOP)
    try:
        yield
    finally:
        controllers.send_signal(signal.SIGCONT)


def test_claims_count_whoever_allocated_them_and_a_restart_knows_each_card(dra):
    cluster = dra.add_nodes(1).cluster.set_policy({"a": {"limit": 5}})
    theirs = dra.submit("theirs", named=[dra.claim("theirs", 2)], **OTHER)
    dra.allocate("theirs", "n0", "gpu-0", "gpu-3", pods=[theirs])
    dra.allocate(dra.claim("podless"), "n0", "gpu-5")
    cluster.serve()

    ours = dra.submit("ours", 2).runs()
    over = dra.submit("over", 1).waits("HeldByPolicy", "limit")

    assert ours.record["devices"] == sorted(dra.devices_of(ours))
    assert set(cards(dra, ours)).isdisjoint({"gpu-0", "gpu-3", "gpu-5"})
    uses(cluster, "a", 5)

    cluster.restart()
    rest = dra.submit("rest", 3, team="b").runs()
    taken = ["gpu-0", "gpu-3", "gpu-5", *cards(dra, ours), *cards(dra, rest)]
    assert sorted(taken) == [f"gpu-{number}" for number in range(8)]
    assert over.node is None

    dra.api.delete(dra.path("podless"))
    assert cards(dra, over.runs()) == ["gpu-5"]


@pytest.mark.slow
def test_a_limit_on_slices_counts_those_of_any_claim_even_while_they_are_not_listed(dra):
    cluster = dra.add_nodes(2, 0).cluster.set_policy({"a": {"mig_limit": {"1g.10gb": 2}}})
    for node, count in (("n0", 1), ("n1", 2)):
        dra.publish(node, [devices.mig_slice(node, 0, "1g.10gb", at) for at in range(count)])
    one = devices.request(of=devices.MIG_CLASS)
    theirs = dra.submit("theirs", named=[dra.claim("theirs", one)], **OTHER)
    dra.allocate("theirs", "n0", devices.mig_slice("n0", 0, "1g.10gb", 0)["name"], pods=[theirs])
    cluster.serve()
    dra.submit("ours", one).runs()
    full = "uses 2 of its limit of 2 MIG 1g.10gb slices"
    over = dra.submit("over", one).waits("HeldByPolicy", full)

    dra.api.delete(path_of("resourceslices", name="n0-gpu.nvidia.com-0"))
    cluster.restart()

    dra.submit("later", one).waits("HeldByPolicy", full)
    theirs.ends()
    over.runs()


def test_preemptor_takes_the_one_card_that_suits_it_once_its_claim_is_cleared(dra):
    def card(node, index):
        return devices.gpu(node, index, attributes={"fast": index == 1})

    def asking(fast):
        return devices.request(where=f"device.attributes['gpu.nvidia.com'].fast == {fast}")

    cluster = dra.add_nodes(1, gpus=2, card=card).cluster
    cluster.serve()
    bystander = dra.submit("bystander", asking("false"), tier="experiment").runs()
    victim = dra.submit("victim", asking("true"), tier="standard").runs()
    [claim] = dra.claims_of(victim)
    cluster.kubelets.lingering.add("victim")
    urgent = dra.submit("urgent", asking("true"), tier="critical", team="b")
    victim.is_terminating()
    cluster.namespace("markers")

    with no_claim_is_cleared(cluster):
        cluster.kubelets.let_go("victim")
        victim.goes()
        cluster.settle()
        urgent.waits("WaitingForVictims")
        assert dra.read(claim["metadata"]["name"])["status"]["allocation"]
        cluster.restart()
        cluster.settle()
        assert urgent.node is None

    assert cards(dra, urgent.runs()) == ["gpu-1"]
    assert bystander.is_untouched


@pytest.mark.slow
def test_pod_keeps_its_card_when_its_claim_is_removed_by_force(dra):
    cluster = dra.add_nodes(1, gpus=2).cluster
    cluster.serve()
    first = dra.submit("first", named=[dra.claim("forced")]).runs()
    [held] = cards(dra, first)

    dra.api.patch(dra.path("forced"), {"metadata": {"finalizers": None}})
    dra.api.delete(dra.path("forced"))
    cluster.restart()

    assert cards(dra, dra.submit("second", 1).runs()) != [held]
    dra.submit("third", 1).waits("Unschedulable")


@pytest.mark.slow
def test_pod_keeps_its_cards_when_another_claim_takes_the_name_of_its_own(dra):
    cluster = dra.add_nodes(1, gpus=3).cluster.set_policy({"a": {}})
    cluster.serve()
    first = dra.submit("first", named=[dra.claim("forced", 2)]).runs()
    held = cards(dra, first)
    dra.api.patch(dra.path("forced"), {"metadata": {"finalizers": None}})
    dra.api.delete(dra.path("forced"))

    second = dra.submit("second", named=[dra.claim("forced", 1)]).runs()

    assert cards(dra, second)[0] not in held
    dra.submit("third", 1, team="b").waits("Unschedulable")
    uses(cluster, "a", 3)


@pytest.mark.slow
def test_a_leader_that_starts_while_a_driver_lists_nothing_counts_its_claims(dra):
    cluster = dra.add_nodes(2, gpus=2).cluster.set_policy({"a": {"guarantee": 2, "limit": 2}})
    cluster.serve()
    running = dra.submit("running", 2).runs()
    node = running.node
    dra.api.delete(path_of("resourceslices", name=f"{node}-gpu.nvidia.com-0"))

    cluster.restart()

    later = dra.submit("later", 1).waits("HeldByPolicy", "uses 2 of its limit of 2")
    cluster.warns(f"on node {node}, claims hold 2 GPUs that no ResourceSlice lists")
    assert running.is_untouched
    running.ends()
    assert later.runs().node != node
    eventually(lambda: not any("claims hold" in each for each in cluster.status()["problems"]))


@pytest.mark.slow
def test_slices_and_nodes_may_go_and_come_back_under_their_claims(dra):
    cluster = dra.add_nodes(1, gpus=3).cluster.set_policy({"a": {}})
    dra.allocate(dra.claim("podless"), "n0", "gpu-0")
    cluster.serve()
    running = dra.submit("running", 1).runs()
    [free] = {"gpu-1", "gpu-2"} - set(cards(dra, running))

    dra.api.delete(path_of("resourceslices", name="n0-gpu.nvidia.com-0"))
    cluster.settle()
    later = dra.submit("later", 1).waits("Unschedulable")
    uses(cluster, "a", 2)
    dra.publish("n0", [devices.gpu("n0", index) for index in (2, 1, 0)])

    assert cards(dra, later.runs()) == [free]
    assert running.is_untouched
    dra.api.delete(path_of("nodes", name="n0"))
    uses(cluster, "a", 0)


@pytest.mark.slow
def test_foreign_pod_with_gpus_of_a_plugin_and_a_channel_counts_once(dra):
    cluster = dra.add_nodes(1, gpus=0, plugin_gpus=4, channel=True).cluster
    cluster.set_policy({"a": {}}).serve()
    channel = devices.request(of=devices.CHANNEL_CLASS)
    fields = devices.claiming(named=[dra.claim("theirs", channel)], gpus=2)
    theirs = cluster.submit("theirs", **fields, **OTHER)
    dra.allocate("theirs", "n0", "channel-0", pods=[theirs], driver=devices.CHANNEL_DRIVER)
    uses(cluster, "a", 2)

    ours = cluster.submit("ours", **devices.claiming(dra.template(channel), gpus=2))
    ours.waits("Unschedulable")
    theirs.delete()

    assert cards(dra, ours.runs()) == ["channel-0"]
    uses(cluster, "a", 2)
