"""Scheduling survives changes of leader, a failing API server and damaged state."""

import itertools
import signal
import threading

import pytest

from giveway._kube.client.api import MAX_IN_FLIGHT
from tests.drivers.kubernetes.harness.client import path_of
from tests.drivers.kubernetes.harness.control_plane import HOME
from tests.drivers.kubernetes.harness.manifests import gang
from tests.support import eventually

BRIEF_LEASE = "--lease-seconds=3"
EXPIRED = {"type": "ERROR", "object": {"code": 410, "message": "too old resource version"}}


@pytest.mark.slow
def test_preemptor_is_bound_only_once_a_terminating_pod_is_gone_across_a_restart(cluster):
    cluster.add_nodes(1, gpus=1).serve()
    first = cluster.submit("a").runs()
    cluster.kubelets.lingering.add("a")
    first.delete()

    cluster.restart()
    second = cluster.submit("b").waits("WaitingForVictims", first.id)

    cluster.kubelets.let_go("a")
    second.runs()


def test_preemption_under_way_is_finished_by_the_next_leader(cluster):
    cluster.add_nodes(2).set_policy(preemption={"grace": 5}).serve()
    low = [cluster.submit(f"low-{n}", 8).runs() for n in range(2)]
    urgent = cluster.submit("urgent", 8, "critical")
    [victim] = eventually(lambda: [pod for pod in low if pod.notice])

    cluster.restart()

    urgent.runs()
    victim.goes()
    assert [pod for pod in low if pod is not victim and pod.is_untouched]


@pytest.mark.slow
def test_new_leader_lists_before_it_binds(cluster, proxy):
    leader = cluster.add_nodes(1, gpus=1).serve(BRIEF_LEASE)
    proxy.on_event = lambda event: None
    standby = cluster.start(BRIEF_LEASE, kubeconfig=proxy.kubeconfig).says("standing by")
    first = cluster.submit("a").runs()
    assert "leading" not in standby.log

    leader.kill()
    second = cluster.submit("b")

    second.waits("Unschedulable")
    assert first.is_untouched


@pytest.mark.slow
def test_leader_that_was_frozen_writes_nothing_when_it_wakes(cluster, proxy):
    frozen = cluster.add_nodes(1, gpus=2).serve(BRIEF_LEASE, kubeconfig=proxy.kubeconfig)
    eventually(cluster.status)
    frozen.process.send_signal(signal.SIGSTOP)
    pods = [cluster.submit(f"p{n}", tier="experiment") for n in range(2)]
    successor = cluster.serve(BRIEF_LEASE)
    [pod.runs() for pod in pods]
    proxy.requests.clear()

    frozen.process.send_signal(signal.SIGCONT)

    frozen.says("another replica has taken the lease")
    assert proxy.writes() == []
    successor.stop()
    cluster.submit("later", 2, "critical").runs()


@pytest.mark.slow
def test_missed_deletion_is_caught_by_the_next_list(cluster, proxy):
    cluster.add_nodes(1).serve(kubeconfig=proxy.kubeconfig)
    first = cluster.submit("a", 8).runs()
    cluster.settle()
    proxy.on_event = lambda e: None if e["object"]["metadata"].get("name") == "a" else e
    first.delete().goes()
    second = cluster.submit("b", 8).waits("Unschedulable")

    once = iter([EXPIRED])
    proxy.on_event = lambda event: next(once, event)
    second.patch(labels={"touched": "yes"})

    second.runs()


@pytest.mark.slow
def test_bookmark_is_not_taken_for_a_pod(cluster, proxy):
    scheduler = cluster.add_nodes(1).serve(kubeconfig=proxy.kubeconfig)

    def as_bookmark(event):
        meta = event["object"]["metadata"]
        empty = {
            "metadata": {"resourceVersion": meta["resourceVersion"]},
            "spec": {"containers": None},
        }
        return {"type": "BOOKMARK", "object": empty} if meta.get("name") == "hidden" else event

    proxy.on_event = as_bookmark
    cluster.submit("hidden")

    cluster.submit("seen").runs()
    assert "cannot read" not in scheduler.log


@pytest.mark.slow
def test_throttling_and_errors_of_the_server_only_delay_things(cluster, proxy):
    cluster.add_nodes(1).serve(kubeconfig=proxy.kubeconfig)
    faults = itertools.cycle([429, None, 429, 429, 503, None, 504, 401, None])
    proxy.fault = lambda method, path: None if "leases" in path else next(faults)

    members = [cluster.submit(f"m{n}", 2, labels=gang("g", 4)) for n in range(4)]
    [pod.runs() for pod in members]
    urgent = cluster.submit("urgent", 8, "critical").runs()

    [pod.goes() for pod in members]
    urgent.is_told("Scheduled")


@pytest.mark.slow
def test_notice_survives_the_denials_of_a_restarting_server(cluster, proxy):
    cluster.add_nodes(1).set_policy(preemption={"grace": "10m"}).serve(kubeconfig=proxy.kubeconfig)
    victim = cluster.submit("victim", 8).runs()
    faults = iter([403, "hang up", *[403] * 10])
    proxy.fault = lambda method, path: next(faults, None) if "/pods/victim" in path else None

    cluster.submit("urgent", 8, "critical")

    assert "urgent" in eventually(lambda: victim.notice)["message"]


@pytest.mark.slow
def test_writes_that_etcd_fails_are_made_again(cluster, proxy):
    cluster.add_nodes(1).set_policy(preemption={"grace": "10m"})
    scheduler = cluster.serve(kubeconfig=proxy.kubeconfig)
    failed = set()

    def fail_each_write_once(method, path):
        target = path.partition("?")[0]
        if method == "GET" or "/pods/" not in target or target in failed:
            return None
        failed.add(target)
        return 500

    proxy.fault = fail_each_write_once
    victim = cluster.submit("victim", 8).runs()
    cluster.submit("waiting", 8).waits("Unschedulable")
    cluster.submit("urgent", 8, "critical")

    assert "urgent" in eventually(lambda: victim.notice)["message"]
    assert "refused" not in scheduler.log


@pytest.mark.slow
def test_throttled_watch_goes_on_without_a_new_list(cluster, proxy):
    cluster.add_nodes(1).serve(kubeconfig=proxy.kubeconfig)
    first = cluster.submit("a").runs()
    proxy.requests.clear()
    throttled = iter([429])
    proxy.fault = lambda method, path: next(throttled, None) if "/pods?" in path else None
    once = iter([{"type": "ERROR", "object": {"code": 429, "message": "too many requests"}}])
    proxy.on_event = lambda event: next(once, event) if event["object"]["kind"] == "Pod" else event

    first.patch(labels={"touched": "yes"})
    cluster.submit("b").runs()

    reads = [path for method, path in proxy.requests if method == "GET" and "/pods?" in path]
    assert ["watch=1" in path for path in reads] == [True, True]


@pytest.mark.slow
def test_gpus_stay_reserved_for_a_bind_that_etcd_may_yet_commit(cluster, proxy):
    cluster.add_nodes(1, gpus=1).serve(kubeconfig=proxy.kubeconfig)
    proxy.fault = lambda method, path: 500 if "/pods/a/binding" in path else None
    first = cluster.submit("a")
    eventually(lambda: proxy.writes("/pods/a/binding"))

    cluster.submit("b").waits("Unschedulable")

    proxy.fault = lambda method, path: None
    first.runs()


def test_bind_whose_answer_is_lost_is_not_taken_for_failed(cluster, proxy):
    cluster.add_nodes(1, gpus=1).serve(kubeconfig=proxy.kubeconfig)
    proxy.fault = lambda method, path: "lose the answer" if "/binding" in path else None
    proxy.on_event = lambda e: None if e["object"].get("spec", {}).get("nodeName") else e

    first = cluster.submit("a").runs()

    cluster.submit("b").waits("Unschedulable")
    assert first.record["traits"]["tier"] == "standard"


def test_policy_reloads_and_a_bad_one_never_takes_the_scheduler_down(cluster):
    scheduler = cluster.add_nodes(1).set_policy({"a": {"limit": 1}}).serve()
    pod = cluster.submit("pair", 2).waits("HeldByPolicy")
    cluster.set_policy({"a": {"limit": 2}})
    pod.runs()

    cluster.policy_file.write_text("teams: {a: {limt: 8}}")
    eventually(lambda: any("Did you mean 'limit'?" in p for p in cluster.status()["problems"]))
    cluster.policy_file.write_text("")
    eventually(lambda: any("is empty" in p for p in cluster.status()["problems"]))
    scheduler.stop()
    cluster.serve()

    cluster.submit("third").waits("HeldByPolicy", "limit of 2")


@pytest.mark.slow
def test_a_new_leader_checks_changed_reservations_against_its_nodes(cluster):
    def reserve(gpus):
        entry = {"team": "a", "gpus": gpus, "start": "2127-01-14T14:00Z", "duration": "1h"}
        cluster.set_policy({"a": {}}, reservations={"class": entry})

    # The first leader has no nodes yet, and so nothing to refuse.
    reserve(8)
    scheduler = cluster.serve()
    cluster.add_nodes(1).submit("first").runs()
    scheduler.stop()

    reserve(9)
    scheduler = cluster.serve().says("stays. ").says("asks for 9 GPUs, and the fleet has 8")
    cluster.submit("second").runs()
    cluster.add_nodes(1)

    scheduler.says("applied the changed policy")


def test_damaged_state_costs_only_the_history(cluster):
    cluster.api.patch(
        path_of("configmaps", HOME, "giveway-state"), {"data": {"histories.json": "["}}
    )

    cluster.add_nodes(1).serve().says("cannot be read")

    cluster.submit("p").runs()


@pytest.mark.slow
def test_binds_that_hang_hold_up_neither_a_protected_pod_nor_the_status(cluster, proxy):
    count = MAX_IN_FLIGHT + 4
    cluster.add_nodes(1, gpus=count + 1).serve(kubeconfig=proxy.kubeconfig)
    answer = threading.Event()

    def hang(method, path):
        if "/low-" in path and "/binding" in path:
            answer.wait()

    proxy.fault = hang
    try:
        low = [cluster.submit(f"low-{n}", tier="experiment") for n in range(count)]
        cluster.submit("urgent", tier="critical").runs()
        cluster.submit("large", count + 2).waits("Unschedulable")
        eventually(lambda: (cluster.status() or {}).get("job_counts", {}).get("waiting") == 1)
    finally:
        answer.set()

    for pod in low:
        pod.runs()


@pytest.mark.slow
def test_change_that_arrives_together_with_the_bind_is_read(cluster, proxy):
    cluster.add_nodes(1).serve(kubeconfig=proxy.kubeconfig)

    def with_a_bad_snooze(event):
        pod = event["object"]
        if not pod.get("spec", {}).get("nodeName"):
            return event
        pod["metadata"]["annotations"]["giveway.dev/snooze-until"] = "whenever"
        # Any later change would have the pod read again anyway.
        return event if pod["status"]["phase"] == "Pending" else None

    proxy.on_event = with_a_bad_snooze

    cluster.submit("a").is_told("Advice", "snooze-until")
