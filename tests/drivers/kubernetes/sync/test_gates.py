"""Work waits outside the queue for other Jobs, a time, a release or its turn in a sweep."""

import json
import time

import pytest

from giveway._kube.translate.steering import date_text
from tests.drivers.kubernetes.harness.client import path_of
from tests.drivers.kubernetes.harness.control_plane import HOME
from tests.drivers.kubernetes.harness.steered_job import SteeredJob, sweep
from tests.support import eventually


def remembered(cluster):
    state = cluster.api.get(path_of("configmaps", HOME, "giveway-state"))
    return json.loads(state.get("data", {}).get("ends.json", "{}"))


def test_pipeline_outlasts_a_ttl_a_failure_and_a_crash(cluster):
    cluster.add_nodes(1).serve()
    evaluate = SteeredJob(cluster, "evaluate", after="prepare, train")
    evaluate.pod.waits("DependencyMissing", "no such Job or sweep")
    prepare = SteeredJob(cluster, "prepare", spec={"ttlSecondsAfterFinished": 0})
    prepare.pod.runs()
    first, second = sweep(cluster, "train", 2, after="prepare", at_once="1")
    report = SteeredJob(cluster, "report", after="evaluate")
    tidy = SteeredJob(cluster, "tidy", after_any="train.1-2")
    waiting = first.pod.waits("WaitingForJobs", "waits for job prepare to succeed")
    eventually(lambda: cluster.job(waiting.id).get("reason", {}).get("kind") == "dependency")

    prepare.pod.ends()
    first.pod.runs()
    second.pod.waits("WaitingForTurn", "1 at once")
    eventually(
        lambda: prepare.read() is None and f"{waiting.namespace}/prepare" in remembered(cluster)
    )
    cluster.restart()
    cluster.settle()
    assert second.pod.node is None

    first.pod.ends("Failed")
    second.pod.runs()
    assert evaluate.ending is None
    second.pod.ends()
    tidy.pod.runs()
    assert evaluate.has_ended("dependency-failed").ending["reason"]["job"] == "train"
    report.has_ended("dependency-failed")

    first.delete()
    again = SteeredJob(cluster, "train-1", sweep="train", task="1")
    report.pod.waits("WaitingForJobs", "evaluate")
    again.pod.runs().ends()
    evaluate.pod.runs()


@pytest.mark.slow
def test_released_job_is_a_newcomer_also_to_the_next_leader(cluster):
    cluster.add_nodes(1).serve()
    running = cluster.submit("running", 8).runs()
    held = SteeredJob(cluster, "held", 8, hold="ada")
    held.pod.waits("OnHold", "ada").is_told("Waiting", "on hold")
    later = SteeredJob(cluster, "later", 0, begin="2099-01-01T09:00Z")
    later.pod.waits("WaitingToBegin", "2099-01-01")
    later.set(begin=date_text(time.time() + 2)).pod.runs()
    younger = cluster.submit("younger", 8).waits("Unschedulable")
    time.sleep(1)  # A new leader knows a pod's age only to the second.

    held.set(hold=None).pod.waits("Unschedulable")
    eventually(lambda: "giveway.dev/queued" in held.pod.annotations)
    time.sleep(1)
    youngest = cluster.submit("youngest", 8).waits("Unschedulable")
    cluster.restart()

    running.delete()
    younger.runs().delete()
    held.pod.runs()
    assert youngest.node is None


@pytest.mark.slow
def test_preempted_task_keeps_its_turn_across_a_crash(cluster):
    cluster.add_nodes(1).serve()
    first = SteeredJob(cluster, "wide", 8, sweep="s", task="1", at_once="1")
    victim = first.pod.runs()
    second = SteeredJob(cluster, "no-gpus", 0, sweep="s", task="2", at_once="1")
    second.pod.waits("WaitingForTurn")

    cluster.kubelets.lingering.add(victim.name)
    urgent = cluster.submit("urgent", 8, "critical")
    victim.is_terminating()
    cluster.restart()
    cluster.settle()
    cluster.kubelets.let_go(victim.name)
    urgent.runs()
    first.pod.waits("Unschedulable")
    assert second.pod.node is None

    first.set(hold="true")
    second.pod.runs()


@pytest.mark.slow
def test_only_two_tasks_are_in_the_queue_and_they_go_in_order(cluster):
    cluster.add_nodes(1)
    tasks = sweep(cluster, "s", 11, gpus=8)
    pods = [task.pod for task in tasks]
    cluster.serve()
    pods[0].runs()
    for pod in pods[1:3]:
        pod.waits("Unschedulable")
    for pod in pods[3:]:
        pod.waits("WaitingForTurn")
    other = cluster.submit("other", 8).waits("Unschedulable")

    for pod in pods[:3]:
        pod.runs().ends()
    other.runs().delete()
    pods[3].runs()


@pytest.mark.slow
def test_each_task_is_told_of_its_own_deadline(cluster):
    cluster.add_nodes(1).serve()
    for task in sweep(cluster, "s", 2, time_limit="1h", deadline="2020-01-01T09:00Z"):
        task.pod.is_told("DeadlineMissed")


@pytest.mark.slow
def test_circles_bad_values_and_deleted_jobs(cluster):
    cluster.add_nodes(1).serve()
    egg = SteeredJob(cluster, "egg", after="hen")
    egg.pod.waits("DependencyMissing")
    hen = SteeredJob(cluster, "hen", after_any="egg")
    hen.pod.waits("InvalidRequest", "cannot start before it has ended")
    egg.set(after="other/hen").pod.waits("InvalidRequest", "only within its own")
    hen.pod.waits("WaitingForJobs", "job egg to end")
    chick = SteeredJob(cluster, "chick", after="egg")
    chick.pod.waits("WaitingForJobs")

    egg.delete()
    chick.has_ended("dependency-failed")
    hen.pod.runs()

    cluster.submit("bare", annotations={"giveway.dev/after": "egg"}).waits("DependencyFailed")
    cluster.submit("lone", annotations={"giveway.dev/at-once": "2"}).waits("InvalidRequest", "both")


@pytest.mark.slow
def test_gang_waits_whole_and_once_started_waits_no_more(cluster):
    cluster.add_nodes(1).serve()
    before = SteeredJob(cluster, "before")
    gang = SteeredJob(cluster, "gang", 4, pods=2, gang="true", after="before")
    for pod in gang.pods(2):
        pod.waits("WaitingForJobs")
    before.pod.runs().ends()
    victims = [pod.runs() for pod in gang.pods(2)]

    before.delete()
    SteeredJob(cluster, "before", 0).pod.runs().ends("Failed")
    cluster.submit("urgent", 8, "critical").runs().delete()
    for pod in victims:
        pod.goes()
    assert [pod.runs().record["preemptions"] for pod in gang.pods(2)] == [1, 1]
