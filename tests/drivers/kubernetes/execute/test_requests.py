"""Keys on a Job cancel, requeue and update it, and say what happens at its time limit."""

import time

import pytest

from giveway._kube.translate.steering import requeue_text
from tests.drivers.kubernetes.harness.budgets import budget
from tests.drivers.kubernetes.harness.client import path_of
from tests.drivers.kubernetes.harness.dates import from_now, iso
from tests.drivers.kubernetes.harness.manifests import FORGIVE_PREEMPTION
from tests.drivers.kubernetes.harness.operators import JobSet, replicated_job
from tests.drivers.kubernetes.harness.steered_job import SteeredJob
from tests.support import eventually

TIERS = {
    "critical": {"protected": True},
    "staff": {"teams": ["b"]},
    "standard": {},
    "short": {"max_time_limit": "1h"},
}


def test_job_is_updated_requeued_cancelled_resumed_and_timed_out(cluster):
    cluster.add_nodes(1).set_policy({"a": {}, "b": {}}, {"grace": 1}, tiers=TIERS).serve()
    job = SteeredJob(cluster, "job", 8, template={"tier": "short"}, checkpoint="on-notice")
    first = job.pod.runs()

    job.set(new_time_limit="2h")
    first.is_told("UpdateRefused", "new-time-limit: a time limit of 2h is more than tier 'short'")
    job.set(new_tier="staff")
    first.is_told("UpdateRefused", "may not use tier 'staff'")
    assert first.record["traits"]["tier"] == "short"
    job.set(new_tier="critical", new_deadline="2099-01-01T09:00Z")
    eventually(lambda: first.record.get("protected"), "the pod to be protected")
    first.is_told("Updated", "tier is critical, its time limit 2h, and its deadline")

    job.set(requeue=requeue_text("ada", time.time()))
    first.goes().is_told("Notice", "requeued by ada")
    second = job.pod.runs()
    assert [second.record["attempt"], second.record["traits"]["tier"]] == [2, "critical"]
    assert second.record["submitted_at"] > second.record["started_at"] - 1
    assert "preemptions" not in second.record

    cluster.schedulers[-1].kill()
    job.set(cancel="ada")
    cluster.restart()
    job.has_ended("cancelled")
    second.is_told("Notice", "cancelled by ada")
    assert not second.events("DeadlineAtRisk")

    job.set(cancel=None, ended=None, at_limit="end", new_time_limit="1s", new_deadline="none")
    job.has_ended("time-limit")
    job.set(ended=None, new_time_limit="1h")
    last = job.pod.runs()
    assert last.record["attempt"] == 4
    last.ends()
    eventually(lambda: job.read()["status"].get("completionTime"), "the Job to complete")


@pytest.mark.slow
def test_job_runs_in_turns_at_its_time_limit(cluster):
    cluster.add_nodes(1).serve()
    job = SteeredJob(cluster, "job", 8, time_limit="1h", at_limit="requeue")
    first = job.pod.runs()
    younger = cluster.submit("younger", 8).waits("Unschedulable")
    job.set(new_time_limit="1s")
    younger.runs()
    first.goes()
    job.set(new_time_limit=None).pod.waits("Unschedulable")
    cluster.restart()
    younger.delete()
    assert job.pod.runs().record["time_outs"] == 1
    assert not job.read()["status"].get("failed")


@pytest.mark.slow
def test_longer_time_limit_withdraws_the_notice(cluster):
    cluster.add_nodes(1).set_policy(preemption={"grace": 100}).serve()
    job = SteeredJob(cluster, "job", time_limit="1s", at_limit="end")
    pod = job.pod.runs()
    eventually(lambda: pod.notice)
    job.set(new_time_limit="1h")
    pod.is_told("NoticeWithdrawn")
    eventually(lambda: pod.is_untouched)


@pytest.mark.slow
def test_cancel_stops_every_pod_with_no_failure_whatever_its_budget_or_other_keys(cluster):
    cluster.add_nodes(1).set_policy(preemption={"grace": 100}).serve()
    job = SteeredJob(cluster, "job", 4, pods=3)
    pods = job.pods(3)
    eventually(lambda: sum(pod.condition("Ready").get("status") == "True" for pod in pods) == 2)
    budget(cluster, 0, app="job")
    after = SteeredJob(cluster, "after", after="job")
    waiting = SteeredJob(cluster, "waiting", 8)
    waiting.pod.waits("Unschedulable")
    waiting.set(new_tier="best").pod.waits("InvalidRequest", "new-tier").is_told("UpdateRefused")
    waiting.set(new_tier="experiment").pod.waits("Unschedulable").is_told("Updated", "experiment")
    paused = SteeredJob(cluster, "paused", spec={"suspend": True})

    waiting.set(cancel="true").has_ended("cancelled")
    paused.set(cancel="true").has_ended("cancelled")
    job.set(cancel="ada", begin="soon").has_ended("cancelled")
    after.has_ended("dependency-failed")

    cluster.restart()
    paused.set(cancel=None)
    waiting.set(cancel=None).pod.runs()
    eventually(lambda: paused.ending is None)
    assert paused.read()["spec"]["suspend"]
    assert job.read()["spec"]["suspend"]


@pytest.mark.slow
def test_bare_pod_is_cancelled_but_not_requeued(cluster):
    cluster.add_nodes(1).serve()
    pod = cluster.submit("bare").runs()
    pod.patch(annotations={"giveway.dev/requeue": "1"})
    pod.is_told("Advice", "no controller")
    assert pod.is_untouched
    pod.patch(annotations={"giveway.dev/cancel": "ada"})
    pod.goes().is_told("Cancelled", "ada")


@pytest.mark.slow
def test_a_budget_holds_up_the_cancel_of_a_pod_that_has_to_be_evicted(cluster):
    cluster.add_nodes(1).serve()
    pod = cluster.submit("bare", labels={"app": "bare"}).runs()
    allow = budget(cluster, 0, app="bare")

    pod.patch(annotations={"giveway.dev/cancel": "ada"})

    pod.is_told("EvictionRefused", "disruption budget")
    assert not pod.condition("DisruptionTarget")
    allow(1)
    pod.goes()


@pytest.mark.slow
def test_protection_that_was_given_up_is_not_had_again_past_the_cap(cluster):
    cluster.add_nodes(2).set_policy({"a": {"protected": 8}}).serve()
    job = SteeredJob(cluster, "job", 8, tier="critical")
    pod = job.pod.runs()
    assert pod.record["protected"]
    job.set(new_tier="standard")
    eventually(lambda: pod.record["traits"]["tier"] == "standard")
    assert cluster.submit("other", 8, "critical").runs().record["protected"]

    job.set(new_tier=None)
    eventually(lambda: pod.record["traits"]["tier"] == "critical")
    cluster.settle()
    assert not pod.record.get("protected")


@pytest.mark.slow
def test_time_limit_is_not_raised_into_a_reservation_even_with_no_leader(cluster):
    lesson = {"team": "b", "start": iso(from_now(7200)), "duration": "1h", "gpus": 8}
    cluster.add_nodes(1).set_policy({"b": {}}, reservations={"class": lesson}).serve()
    job = SteeredJob(cluster, "job", 8, tier="critical", time_limit="30m")
    pod = job.pod.runs()

    cluster.schedulers[-1].kill()
    job.set(new_time_limit="3h")
    cluster.restart()

    pod.is_told("UpdateRefused", "in the way of reservation class")
    assert pod.record["traits"]["time_limit"] == 1800


@pytest.mark.slow
def test_job_with_no_room_for_its_ending_is_stopped_at_its_limit_all_the_same(cluster):
    cluster.add_nodes(1)
    job = SteeredJob(cluster, "job", time_limit="1s", at_limit="end")
    pod = job.pod
    used = sum(len(key + text) for key, text in job.read()["metadata"]["annotations"].items())
    cluster.api.patch(job.path, {"metadata": {"annotations": {"x": "x" * (2**18 - used - 10)}}})
    cluster.serve()
    pod.goes().is_told("EvictedInstead")


@pytest.mark.slow
def test_jobset_is_cancelled_and_resumed_whole(cluster):
    part = replicated_job("node", 2, replicas=2, forgiving=False, gpus=2, labels={"app": "s"})
    jobset = JobSet(cluster, "s", part)
    pods = jobset.make("node")
    cluster.add_nodes(1).serve()
    [pod.runs() for pod in pods]
    path = path_of("jobset.x-k8s.io/v1alpha2/jobsets", cluster.namespace(), "s")

    cluster.api.patch(path, {"metadata": {"annotations": {"giveway.dev/cancel": "ada"}}})
    eventually(jobset.follow_suspension)
    eventually(lambda: "giveway.dev/ended" in cluster.api.get(path)["metadata"]["annotations"])
    [pod.goes() for pod in pods]
    cluster.settle()
    assert jobset.follow_suspension()

    cluster.api.patch(path, {"metadata": {"annotations": {"giveway.dev/cancel": None}}})
    eventually(lambda: not jobset.follow_suspension())
    assert {pod.runs().record["attempt"] for pod in cluster.pods(4, app="s")} == {2}


@pytest.mark.slow
def test_drained_pod_keeps_its_place(cluster):
    cluster.add_nodes(2).serve()
    job = SteeredJob(cluster, "job", 8, spec={"podFailurePolicy": FORGIVE_PREEMPTION})
    drained = job.pod.runs()
    born = drained.record["submitted_at"]
    cluster.change_node(drained.node, unschedulable=True)
    cluster.settle()

    eviction = {"apiVersion": "policy/v1", "kind": "Eviction", "metadata": {"name": drained.name}}
    cluster.api.call("POST", f"{drained.path}/eviction", eviction)
    drained.goes()

    record = job.pod.runs().record
    assert (record["submitted_at"], record["attempt"]) == (born, 2)
