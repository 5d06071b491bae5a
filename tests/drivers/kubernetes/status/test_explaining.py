"""Conditions, Events, `status` and `why` tell users why their pods wait."""

import json

import pytest

from tests.drivers.kubernetes.harness.client import path_of
from tests.drivers.kubernetes.harness.control_plane import HOME
from tests.drivers.kubernetes.harness.manifests import gang
from tests.support import assert_refused, eventually, giveway

OTHER = {"schedulerName": "default-scheduler"}


def test_only_pods_that_more_nodes_would_start_are_unschedulable(cluster):
    cluster.add_nodes(1).set_policy({"a": {"limit": 2}})
    cluster.submit("full", 8, nodeName="n0", team="b", **OTHER)
    pods = [cluster.submit(f"p{n}") for n in range(4)]

    cluster.serve()

    reasons = [eventually(pod.condition)["reason"] for pod in pods]
    assert sorted(reasons) == ["HeldByPolicy"] * 2 + ["Unschedulable"] * 2
    cluster.add_nodes(1)
    for pod, reason in zip(pods, reasons, strict=True):
        pod.runs() if reason == "Unschedulable" else pod.waits("HeldByPolicy")


@pytest.mark.slow
def test_conditions_and_events_are_written_on_change_only(cluster, proxy):
    cluster.add_nodes(1).serve(kubeconfig=proxy.kubeconfig)
    cluster.submit("resident", 4).runs()
    big = cluster.submit("big", 8).waits("Unschedulable")
    big.is_told("FailedScheduling")

    for number in range(3):
        cluster.submit(f"passing-{number}", 1, "critical").runs().delete().goes()
        cluster.settle()
    cluster.schedulers[-1].stop()
    cluster.serve(kubeconfig=proxy.kubeconfig)
    cluster.settle()

    assert len(proxy.writes("/pods/big")) == 1
    assert len(big.events()) == 1
    assert [
        path.split("?")[0].rpartition("/")[2] for _, path in proxy.writes("/pods/resident")
    ] == ["binding"]


BAD_KEYS = {
    "tier": ("critcal", "Did you mean 'critical'?"),
    "team": ("rich", "is not granted team 'rich'"),
    "checkpoint": ("often", "Write on-notice, never"),
    "grace": ("-5", "is not a duration"),
    "time-limit": ("9" * 5000, "too long"),
    "interactive": ("maybe", "neither true nor false"),
    "user": ("\x1b[2J", "not printable"),
    "gang": ("g", "giveway.dev/gang-size is missing"),
    "gang-size": ("1e9", "Give the number of pods"),
}


def test_bad_key_holds_that_pod_alone_with_an_event(cluster):
    cluster.add_nodes(1).set_policy({"rich": {"guarantee": 8}}).serve()

    bad = {
        key: cluster.submit(f"bad-{key}", annotations={f"giveway.dev/{key}": value})
        for key, (value, _) in BAD_KEYS.items()
    }

    cluster.submit(
        "good", annotations={"giveway.dev/record": "{", "giveway.dev/notice": "x"}
    ).runs()
    for key, (_, saying) in BAD_KEYS.items():
        bad[key].waits("InvalidRequest", saying).is_told("FailedScheduling", saying)
    bad["tier"].patch(annotations={"giveway.dev/tier": "experiment"})
    bad["tier"].runs()


@pytest.mark.slow
def test_misspelt_key_and_another_teams_queue_are_pointed_out(cluster):
    cluster.add_nodes(1).set_policy({"a": {}, "rich": {"guarantee": 8}}).serve()

    labels = {"giveway.dev/teir": "critical", "runai/queue": "rich", "giveway.dev/grace": "30"}
    pod = cluster.submit("p", labels=labels).runs()

    pod.is_told("Advice", "giveway.dev/grace: '30' has no unit")
    pod.is_told("Advice", "Did you mean 'tier'?")
    pod.is_told("Advice", "the pod's queue is ignored")
    assert pod.record["traits"]["team"] == "a"


def test_tier_comes_from_the_label_else_the_priority_class(cluster):
    for name, value in (("batch", 7), ("high", 5000)):
        cluster.create("priorityclasses", {"metadata": {"name": name}, "value": value}, team=None)
    tiers = {
        "critical": {"min_priority": 2000, "teams": ["a"]},
        "experiment": {"priority_classes": ["batch"]},
    }
    cluster.add_nodes(1).set_policy({"a": {}}, tiers=tiers).serve()

    pods = [
        cluster.submit("shipped", priorityClassName="giveway-experiment"),
        cluster.submit("by-name", priorityClassName="batch"),
        cluster.submit("by-value", priorityClassName="high"),
        cluster.submit("by-label", 1, "standard", priorityClassName="high"),
        cluster.submit("not-allowed", priorityClassName="high", team="b"),
    ]

    found = [pod.runs().record["traits"]["tier"] for pod in pods]
    assert found == ["experiment", "experiment", "critical", "standard", "standard"]


def test_status_and_why_work_against_the_cluster(cluster):
    cluster.add_nodes(1).set_policy({"a": {}}).serve()
    members = [cluster.submit(f"m{n}", 4, labels=gang("g", 2)).id for n in range(2)]
    waiting = cluster.submit("next", 2, "experiment").waits("Unschedulable")
    waiting.is_told("FailedScheduling")
    eventually(
        lambda: (
            (cluster.status() or {}).get("job_counts")
            == {"running": 1, "stopping": 0, "waiting": 1}
        )
    )
    gang_id = f"{cluster.namespace()}/gang/g"

    rows = [line.split() for line in cluster.giveway("status").splitlines()]
    report = json.loads(cluster.giveway("why", waiting.id, "--json"))

    assert rows[0][:7] == ["8", "GPUs", "on", "1", "node,", "0", "free."]
    assert [gang_id, "2", "a", "standard", "8", "running"] in [row[:6] for row in rows]
    assert (report["state"], report["decisions"][0]["action"]) == ("waiting", "FailedScheduling")
    assert "needs 2 GPUs, and all are busy" in cluster.giveway("why", waiting.id)
    assert "is running. It is on node n0" in cluster.giveway("why", members[0])
    assert "on borrowed capacity" in cluster.giveway("why", gang_id)
    cluster.schedulers[0].stop()
    assert "no scheduler is leading" in cluster.giveway("status")
    assert_refused(giveway("why", "nothing", "--kubeconfig", cluster.plane.kubeconfig), "no pod")


def test_tenant_may_read_the_status_but_not_the_state(cluster):
    cluster.add_nodes(1).serve()
    token = cluster.plane.token_of("default", cluster.namespace())
    eventually(cluster.status)

    done = giveway(
        "status", "--kubeconfig", cluster.plane.write_kubeconfig("tenant", {"token": token})
    )

    assert "8 GPUs on 1 node" in done.stdout
    for path in (
        path_of("configmaps", HOME, "giveway-state"),
        path_of("secrets", HOME, "giveway-seal"),
    ):
        with pytest.raises(Exception, match="403"):
            cluster.plane.client(token).get(path)


@pytest.mark.slow
def test_why_and_the_condition_do_not_wait_for_a_back_off_to_end(cluster):
    def says(text):
        eventually(lambda: text in why(), why)

    def why():
        return cluster.giveway("why", waiting.id)

    cluster.add_nodes(1, gpus=4).set_policy({"b": {"limit": 3}}, preemption={"enabled": False})
    cluster.serve()
    cluster.submit("large", 2).runs()
    small = cluster.submit("small", 1).runs()
    own = cluster.submit("own", 1, team="b").runs()
    waiting = cluster.submit("waiting", 3, team="b").waits("HeldByPolicy", "uses 1 of its limit")

    own.delete()
    waiting.waits("Unschedulable", "with only 1 free")
    small.delete()

    says("with only 2 free; preemption is turned off in the policy, so it waits for jobs to end.")
    assert "with only 1 free" in waiting.condition()["message"]
