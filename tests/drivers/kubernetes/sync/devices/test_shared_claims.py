"""Pods that name one claim get one node, are charged once, and are preempted together."""

import pytest

from tests.drivers.kubernetes.harness import devices
from tests.drivers.kubernetes.harness.manifests import gang, replicated
from tests.drivers.kubernetes.sync.devices.test_holdings import OTHER, cards, uses
from tests.support import eventually


@pytest.mark.slow
def test_sharers_are_charged_once_and_stop_together_at_the_highest_of_their_tiers(dra):
    cluster = dra.add_nodes(2, gpus=2).cluster.set_policy({"a": {"limit": 2}}, {"grace": 1})
    shared = {"named": [dra.claim("shared", 2)]}
    low = [dra.submit(f"low-{n}", tier="experiment", **shared) for n in range(2)]
    cluster.serve()
    [node] = {pod.runs().node for pod in low}
    higher = dra.submit("higher", tier="standard", **shared).runs(on=node)
    uses(cluster, "a", 2)
    there = {"nodeSelector": {"kubernetes.io/hostname": node}, "team": "b"}

    equal = dra.submit("equal", 2, tier="standard", **there).waits("Unschedulable")
    assert all(pod.is_untouched for pod in (*low, higher))
    equal.delete()
    urgent = dra.submit("urgent", 2, tier="critical", **there).runs()

    for pod in (*low, higher):
        pod.goes().is_told("Notice", f"giving way to job {urgent.id}")
        assert pod.events("NoticeWithdrawn") == []


@pytest.mark.slow
def test_charge_passes_on_until_the_last_pod_has_gone(dra):
    teams = {"a": {}, "guests": {"namespaces": ["a"]}}
    cluster = dra.add_nodes(1, gpus=1).cluster.set_policy(teams)
    cluster.serve()
    shared = {"named": [dra.claim("shared")]}
    first = dra.submit("first", **shared).runs()
    second = dra.submit("second", **shared).runs()
    guest = dra.submit("guest", labels={"giveway.dev/team": "guests"}, **shared)
    guest.waits("WaitingForClaim", "count against team a, and the pod is of team guests")

    first.delete().goes()
    eventually(lambda: cluster.job(second.id).get("gpus") == 1)
    uses(cluster, "a", 1)
    second.delete()

    guest.runs()
    uses(cluster, "guests", 1)


@pytest.mark.slow
def test_claim_that_another_schedulers_pod_shares_is_never_preempted(dra):
    cluster = dra.add_nodes(1, gpus=1).cluster
    theirs = dra.submit("theirs", named=[dra.claim("shared")], **OTHER)
    dra.allocate("shared", "n0", "gpu-0", pods=[theirs])
    cluster.serve()
    ours = dra.submit("ours", named=["shared"], tier="experiment").runs()

    urgent = dra.submit("urgent", 1, tier="critical", team="b").waits("Unschedulable")
    assert ours.is_untouched
    theirs.delete()

    urgent.runs()
    ours.goes()


@pytest.mark.slow
def test_replacements_do_not_keep_a_preempted_claim_alive(dra):
    cluster = dra.add_nodes(1, gpus=1).cluster
    cluster.serve()
    fields = devices.claiming(named=[dra.claim("shared")])
    cluster.create("deployments", replicated("web", 2, tier="experiment", **fields))
    old = [pod.runs() for pod in cluster.pods(2, app="web")]
    cluster.kubelets.lingering.add(old[0].name)

    urgent = dra.submit("urgent", 1, tier="critical", team="b")
    old[0].is_terminating()
    old[1].goes()
    for pod in cluster.pods(2, app="web"):
        pod.waits("WaitingForClaim", "is being freed")
    cluster.kubelets.let_go(old[0].name)

    urgent.runs().delete()
    for pod in cluster.pods(2, app="web"):
        assert cards(dra, pod.runs()) == ["gpu-0"]


@pytest.mark.slow
def test_pod_may_preempt_the_holder_of_the_claim_that_it_names(dra):
    cluster = dra.add_nodes(1, gpus=1, has={"cpu": "1"}).cluster.set_policy({}, {"grace": 1})
    cluster.serve()
    fields = devices.claiming(named=[dra.claim("shared")], asks={"cpu": "1"})
    low = cluster.submit("low", tier="experiment", **fields).runs()

    cluster.submit("urgent", tier="critical", **fields).runs()

    assert low.goes().events("NoticeWithdrawn") == []


@pytest.mark.slow
def test_gang_that_shares_a_claim_goes_where_all_of_it_fits(dra):
    dra.add_nodes(2, gpus=1, has={"cpu": "2"}).add_nodes(1, gpus=4, has={"cpu": "3"})
    cluster = dra.cluster.set_policy({"a": {"limit": 1}})
    cluster.serve()
    fields = devices.claiming(named=[dra.claim("shared")], asks={"cpu": "1"})

    pods = [cluster.submit(f"m{n}", labels=gang("g", 3), **fields) for n in range(3)]

    assert {pod.runs().node for pod in pods} == {"n2"}
    uses(cluster, "a", 1)


@pytest.mark.slow
def test_joining_a_claim_does_not_protect_gpus_beyond_the_cap(dra):
    cluster = dra.add_nodes(1, gpus=2).cluster.set_policy({"a": {"protected": 1}})
    cluster.serve()
    shared = {"named": [dra.claim("shared", 2)]}
    low = dra.submit("low", tier="experiment", **shared).runs()
    joiner = dra.submit("joiner", tier="critical", **shared).runs()

    eventually(lambda: cluster.job(joiner.id).get("over_cap"))

    assert (cluster.job(joiner.id)["gpus"], cluster.job(low.id)["gpus"]) == (2, 0)
    assert not joiner.record.get("protected")


@pytest.mark.slow
def test_pods_that_share_only_a_channel_are_preempted_one_by_one(dra):
    cluster = dra.add_nodes(1, gpus=2, channel=True).cluster
    cluster.serve()
    channel = [dra.claim("channel", devices.request(of=devices.CHANNEL_CLASS))]
    low = dra.submit("low", 1, named=channel, tier="experiment").runs()
    spared = dra.submit("spared", 1, named=channel, tier="standard").runs()

    dra.submit("urgent", 1, tier="critical", team="b").runs()

    low.goes()
    assert spared.is_untouched
