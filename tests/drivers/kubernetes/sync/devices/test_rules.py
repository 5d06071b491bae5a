"""Gangs, consolidation, reservations and shadow mode work with claims as with a plugin's GPUs."""

import pytest

from tests.drivers.kubernetes.harness import devices
from tests.drivers.kubernetes.harness.dates import from_now, iso
from tests.drivers.kubernetes.harness.manifests import HOSTNAME, gang, job, replicated
from tests.drivers.kubernetes.harness.operators import LeaderWorkerSet
from tests.drivers.kubernetes.sync.devices.test_holdings import OTHER, cards, uses

SAVER = {"annotations": {"giveway.dev/checkpoint": "on-notice"}, "tier": "standard"}


@pytest.mark.slow
def test_gang_gets_all_of_its_claims_or_none_and_is_preempted_whole(dra):
    cluster = dra.add_nodes(2, gpus=2, channel=True).cluster
    cluster.serve()
    blocker = dra.submit("blocker", 1).runs()
    channel = devices.request(name="channel", of=devices.CHANNEL_CLASS)
    pods = [dra.submit(f"m{n}", 2, channel, labels=gang("g", 2)) for n in range(2)]

    for pod in pods:
        assert cards(dra, pod.waits("Unschedulable", "needs 4 GPUs")) == []
    blocker.delete()
    for pod in pods:
        assert cards(dra, pod.runs()) == ["channel-0", "gpu-0", "gpu-1"]

    dra.submit("urgent", 1, tier="critical", team="b").runs()
    for pod in pods:
        pod.goes()


@pytest.mark.slow
def test_suspended_job_comes_back_with_new_claims_and_its_history(dra):
    cluster = dra.add_nodes(2, gpus=1).cluster
    cluster.serve()
    fields = devices.claiming(dra.template(1))
    body = job("train", 2, tier="experiment", labels={"app": "train"}, **fields)
    body["metadata"]["labels"] = {"giveway.dev/gang": "true"}
    cluster.create("jobs", body)
    first = [pod.runs() for pod in cluster.pods(2, app="train")]

    urgent = dra.submit("urgent", 1, tier="critical", team="b").runs()
    for pod in first:
        pod.goes()
    urgent.delete()

    for pod in cluster.pods(2, app="train"):
        record = pod.runs().record
        assert (record["preemptions"], record["devices"]) == (1, dra.devices_of(pod))


@pytest.mark.slow
def test_devices_are_kept_for_workers_that_are_made_after_their_leader(dra):
    cluster = dra.add_nodes(1, gpus=4).cluster
    cluster.serve()
    fields = devices.claiming(dra.template(1))
    served = LeaderWorkerSet(cluster, "llm", size=3, startup="LeaderReady", **fields)

    served.make("leader", group=0)[0].runs()
    [second] = served.make("leader", group=1)
    second.waits("Unschedulable", "needs 3 GPUs, only 1 is free")

    for worker in served.make("worker", group=0):
        worker.runs()
    assert second.node is None


@pytest.mark.slow
@pytest.mark.parametrize("is_named", [False, True])
def test_consolidation_moves_only_pods_whose_claims_are_their_own(dra, is_named):
    cluster = dra.add_nodes(1, gpus=2).cluster
    cluster.serve()
    for name in ("one", "two"):
        own = devices.claiming(dra.template(1))
        fields = devices.claiming(named=[dra.claim(name)]) if is_named else own
        cluster.create("deployments", replicated(name, **SAVER, **fields))
        cluster.pods(1, app=name)[0].runs()
        if name == "one":
            filler = dra.submit("filler", 1, nodeSelector={HOSTNAME: "n0"}).runs()
            dra.add_nodes(1, gpus=2)
    before = [cluster.pods(1, app=name)[0] for name in ("one", "two")]
    filler.delete().goes()

    large = dra.submit("large", 2)

    if is_named:
        large.waits("Unschedulable")
        assert all(pod.is_untouched for pod in before)
    else:
        large.runs()
        [node] = {cluster.pods(1, app=name)[0].runs().node for name in ("one", "two")}
        assert node != large.node


@pytest.mark.slow
def test_reservation_clears_claims_for_its_team(dra):
    cluster = dra.add_nodes(1, gpus=2).cluster
    cluster.serve()
    shared = {"named": [dra.claim("shared", 2)], "tier": "experiment"}
    borrowers = [dra.submit(f"borrower-{n}", **shared).runs() for n in range(2)]
    entry = {"team": "b", "start": iso(from_now(1)), "duration": "1h", "gpus": 2, "lend": False}

    cluster.set_policy({"b": {}}, reservations={"class": entry})

    for pod in borrowers:
        pod.goes().is_told("Cleared", "reservation class")
    dra.submit("late", 1).waits("HeldByPolicy", "reservation class")
    dra.submit("lesson", 2, team="b").runs()
    uses(cluster, "b", 2)


@pytest.mark.slow
def test_shadow_mode_judges_claims_and_writes_to_none(dra, kube_scheduler):
    cluster = dra.add_nodes(2, gpus=2).cluster.set_policy({"c": {"limit": 1}})
    sweep = dra.submit("sweep", 2, tier="experiment", **OTHER).runs()
    shadow = cluster.serve("--shadow")

    greedy = dra.submit("greedy", 2, team="c", **OTHER).runs()
    shadow.says(f"bound {greedy.id}, which Giveway would have kept waiting: needs 2")
    urgent = dra.submit("urgent", 2, tier="critical", team="b", **OTHER)
    shadow.says(f"would stop {sweep.id}: giving way to job {urgent.id}")
    assert cards(dra, urgent) == []

    greedy.delete()
    urgent.runs().delete().goes()
    last = dra.submit("last", 2, team="b", **OTHER).runs()
    shadow.says(f"would start {last.id} on {last.node}")
    shadow.stop()
    assert sweep.is_untouched
    assert "It would have kept 1 pod waiting" in shadow.log
