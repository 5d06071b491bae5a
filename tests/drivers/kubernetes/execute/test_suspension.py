"""A workload that is stopped whole is suspended and resumed, so that it counts no failure."""

from functools import partial

import pytest

from tests.drivers.kubernetes.harness import manifests
from tests.drivers.kubernetes.harness.budgets import budget
from tests.drivers.kubernetes.harness.client import path_of
from tests.drivers.kubernetes.harness.operators import (
    JobSet,
    RayJob,
    path_to,
    pytorch_job,
    replicated_job,
    train_job,
)
from tests.support import eventually

MARK = "giveway.dev/suspended"


class StockJob:
    """This is a Job that the real controller runs, and that its first failed pod would end."""

    def __init__(self, cluster, name="stock", pods=1, spec=None, labels=None, gpus=8, **fields):
        self._cluster = cluster
        self._name = name
        labels = {"app": name} | (labels or {})
        body = manifests.job(name, pods, forgiving=False, gpus=gpus, labels=labels, **fields)
        body["spec"] |= {"backoffLimit": 0, "completionMode": "NonIndexed"} | (spec or {})
        cluster.create("jobs", body)
        self.path = path_of("jobs", cluster.namespace(), name)

    def read(self):
        return self._cluster.api.get(self.path)

    def patch(self, body):
        self._cluster.api.patch(self.path, body)

    def pods(self, count):
        return self._cluster.pods(count, app=self._name)

    def runs(self):
        return self.pods(1)[0].runs()

    @property
    def mark(self):
        return self.read()["metadata"].get("annotations", {}).get(MARK)

    @property
    def is_suspended(self):
        return self.read()["spec"]["suspend"]

    def completes_with_no_failure(self):
        eventually(lambda: self.read()["status"].get("completionTime"), "the Job to complete")
        assert not self.read()["status"].get("failed")
        assert not self.mark


def held_in_suspension(cluster, **fields):
    """Return a Job that Giveway has suspended, whose pod has yet to exit, and its preemptor."""
    job = StockJob(cluster, **fields)
    victim = job.runs()
    cluster.kubelets.lingering.add(victim.name)
    urgent = cluster.submit("urgent", 8, "critical")
    victim.is_terminating()
    assert job.is_suspended
    assert job.mark
    return job, victim, urgent


def test_stock_job_is_preempted_ten_times_and_completes(cluster):
    cluster.add_nodes(1).serve()
    job = StockJob(cluster)
    born = job.runs().record["submitted_at"]
    younger = cluster.submit("younger", 8).waits("Unschedulable")

    for round_ in range(10):
        victim = job.runs()
        urgent = cluster.submit(f"urgent-{round_}", 8, "critical").runs()
        victim.goes()
        job.pods(1)[0].waits("Unschedulable")
        urgent.delete()

    last = job.runs()
    assert [last.record[key] for key in ("submitted_at", "preemptions")] == [born, 10]
    assert younger.node is None
    victim.is_told("Preempted", "suspending Job")
    assert not victim.events("Advice")
    last.ends()
    job.completes_with_no_failure()


def test_suspension_follows_the_notice_caps_the_exit_and_outlives_a_crash(cluster):
    cluster.add_nodes(1).set_policy(preemption={"grace": 2}).serve()
    job, victim, urgent = held_in_suspension(cluster, terminationGracePeriodSeconds=10**6)
    assert urgent.id in victim.notice["message"]
    eventually(lambda: victim.read()["metadata"]["deletionGracePeriodSeconds"] == 2)

    cluster.schedulers[-1].kill()
    cluster.kubelets.let_go(victim.name)
    victim.goes()
    assert job.is_suspended
    cluster.restart()

    urgent.runs().delete()
    replacement = job.runs()
    assert replacement.record["preemptions"] == 1
    replacement.ends()
    job.completes_with_no_failure()


def resume_and_suspend(cluster, job):
    job.patch({"spec": {"suspend": False}})
    job.patch({"spec": {"suspend": True}})


def apply_on_the_server(cluster, job):
    body = {"apiVersion": "batch/v1", "kind": "Job", "spec": {"suspend": True}}
    path = f"{job.path}?fieldManager=kubectl"
    cluster.api.call("PATCH", path, body, "application/apply-patch+yaml")


def apply_as_kubectl_does(cluster, job):
    applied = {"kubectl.kubernetes.io/last-applied-configuration": '{"spec": {"suspend": true}}'}
    job.patch({"metadata": {"annotations": applied}})


def remove_the_mark(cluster, job):
    job.patch({"metadata": {"annotations": {MARK: None}}})


@pytest.mark.parametrize(
    "take_over",
    [
        apply_on_the_server,
        pytest.param(resume_and_suspend, marks=pytest.mark.slow),
        pytest.param(apply_as_kubectl_does, marks=pytest.mark.slow),
        pytest.param(remove_the_mark, marks=pytest.mark.slow),
    ],
)
def test_job_that_its_user_suspends_meanwhile_stays_suspended(cluster, take_over):
    cluster.add_nodes(1).serve()
    job, victim, urgent = held_in_suspension(cluster)
    copied = {"metadata": {"annotations": {MARK: job.mark}}}
    other = StockJob(cluster, "other", spec={"suspend": True})

    other.patch(copied)
    take_over(cluster, job)
    cluster.kubelets.let_go(victim.name)

    urgent.runs()
    eventually(lambda: not job.mark)
    cluster.schedulers[-1].says(f"other has a {MARK} that is not ours")
    cluster.settle()
    assert job.is_suspended
    assert other.is_suspended


@pytest.mark.slow
def test_gang_with_a_completed_index_runs_only_the_others_again(cluster):
    cluster.add_nodes(1).serve()
    indexed = {"completionMode": "Indexed"}
    job = StockJob(cluster, pods=3, spec=indexed, labels={"giveway.dev/gang": "true"}, gpus=2)
    done, *victims = [pod.runs() for pod in job.pods(3)]
    done.ends()
    eventually(lambda: job.read()["status"].get("succeeded"))

    urgent = cluster.submit("urgent", 8, "critical").runs()

    [victim.goes() for victim in victims]
    urgent.delete()
    for pod in [pod.runs() for pod in job.pods(2)]:
        assert pod.record["preemptions"] == 1
        pod.ends()
    job.completes_with_no_failure()


@pytest.mark.slow
def test_one_pod_of_a_larger_job_is_evicted_and_all_of_them_are_suspended(cluster):
    cluster.add_nodes(1).serve()
    forgiving = {"podFailurePolicy": manifests.FORGIVE_PREEMPTION}
    job = StockJob(cluster, pods=3, spec=forgiving, gpus=2)
    pods = [pod.runs() for pod in job.pods(3)]

    first = cluster.submit("first", 4, "critical").runs()

    [evicted] = [pod for pod in pods if not pod.is_untouched]
    evicted.is_told("Preempted", "Evicted")
    assert job.read()["metadata"]["generation"] == 1
    cluster.submit("second", 4, "critical").runs()
    for pod in pods:
        if pod is not evicted:
            pod.is_told("Preempted", "suspending Job")
    assert first.is_untouched


@pytest.mark.slow
def test_waiting_pods_of_a_suspended_job_keep_their_age(cluster):
    cluster.add_nodes(1).serve()
    job = StockJob(cluster, pods=2)
    [victim] = eventually(lambda: [pod for pod in job.pods(2) if pod.node])
    victim.runs()
    younger = cluster.submit("younger", 8).waits("Unschedulable")

    urgent = cluster.submit("urgent", 8, "critical").runs()

    victim.goes()
    [pod.waits("Unschedulable") for pod in job.pods(2)]
    urgent.delete()
    [first] = eventually(lambda: [pod for pod in job.pods(2) if pod.node])
    first.runs().ends()
    second = job.runs()
    assert younger.node is None
    second.ends()
    job.completes_with_no_failure()


@pytest.mark.slow
def test_budget_that_tightens_in_the_grace_keeps_a_job_from_being_suspended(cluster):
    cluster.add_nodes(1).set_policy(preemption={"grace": 4}).serve()
    job = StockJob(cluster)
    victim = job.runs()
    allow = budget(cluster, allowed=1, app="stock")
    urgent = cluster.submit("urgent", 8, "critical")
    eventually(lambda: victim.notice)

    allow(0)

    victim.is_told("EvictionRefused", "disruption budget")
    assert job.read()["metadata"]["generation"] == 1
    allow(1)
    urgent.runs()
    victim.is_told("Preempted", "suspending Job")


@pytest.mark.slow
def test_job_that_two_budgets_select_is_left_and_its_preemptor_is_told_why(cluster):
    cluster.add_nodes(1).serve()
    kept = StockJob(cluster).runs()
    for name in ("first", "second"):
        budget(cluster, 1, name, app="stock")
    cluster.settle()

    cluster.submit("urgent", 8, "critical").waits("Unschedulable", "under two disruption budgets")

    assert kept.is_untouched


@pytest.mark.slow
def test_webhook_that_refuses_evictions_keeps_a_job_from_being_suspended(cluster, webhook):
    webhook.refuses = lambda name, what, dry_run: what == "eviction"
    cluster.add_nodes(1).serve()
    job = StockJob(cluster)
    victim = job.runs()

    cluster.submit("urgent", 8, "critical")

    victim.is_told("NoticeWithdrawn", "not today")
    assert job.read()["metadata"]["generation"] == 1


def test_time_limit_still_ends_a_job(cluster):
    cluster.add_nodes(1).serve()

    job = StockJob(cluster, annotations={"giveway.dev/time-limit": "1s"})

    assert eventually(lambda: job.read()["status"].get("failed")) == 1
    assert job.read()["metadata"]["generation"] == 1


@pytest.mark.slow
def test_pod_is_evicted_and_told_why_if_the_rights_are_missing_or_kueue_is_in_charge(
    cluster, proxy
):
    cluster.expects_refusals = True
    proxy.fault = lambda method, path: 403 if "/jobs/denied" in path else None
    cluster.add_nodes(1).serve(kubeconfig=proxy.kubeconfig)
    queued = StockJob(cluster, "queued", spec={"suspend": True})
    cluster.api.patch(f"{queued.path}?fieldManager=kueue", {"spec": {"suspend": False}})
    victim = queued.runs()

    urgent = cluster.submit("first", 8, "critical").runs()

    victim.is_told("EvictedInstead", "Kueue manages it")
    urgent.delete().goes()
    victim = StockJob(cluster, "denied").runs()
    cluster.submit("second", 8, "critical").runs()
    victim.is_told("EvictedInstead", "cannot use resource")
    cluster.warns("may not suspend jobs.batch")


@pytest.mark.slow
def test_suspension_whose_answer_is_lost_is_still_resumed(cluster, proxy):
    faults = iter(["lose the answer"])
    proxy.fault = lambda method, path: (
        next(faults, None) if method == "PATCH" and "/jobs/" in path else None
    )
    cluster.add_nodes(1).serve(kubeconfig=proxy.kubeconfig)
    job = StockJob(cluster)
    victim = job.runs()

    cluster.submit("urgent", 8, "critical").runs().delete()

    victim.goes()
    job.runs().ends()
    job.completes_with_no_failure()
    assert next(faults, None) is None


@pytest.mark.slow
def test_pod_that_its_suspended_owner_leaves_running_is_evicted(cluster):
    cluster.add_nodes(1).serve()
    job = StockJob(cluster, spec={"managedBy": "example.com/nobody"})
    body = manifests.pod("left", 8, owner=job.read())
    body["metadata"]["finalizers"] = ["batch.kubernetes.io/job-tracking"]
    body["metadata"]["labels"]["app"] = "stock"
    cluster.api.create("pods", body, cluster.namespace())
    victim = job.runs()

    cluster.submit("urgent", 8, "critical").runs()

    victim.goes().is_told("EvictedInstead", "has not deleted it in time")
    eventually(lambda: not job.is_suspended and not job.mark)


@pytest.mark.slow
def test_work_that_would_not_come_back_is_warned_and_chosen_last(cluster):
    cluster.add_nodes(1).serve()
    sturdy = StockJob(cluster, "sturdy", spec={"activeDeadlineSeconds": 3600}, gpus=4).runs()
    frail = [pod.runs() for pod in StockJob(cluster, "frail", pods=2, gpus=2).pods(2)]

    cluster.submit("urgent", 2, "critical").runs()

    sturdy.goes().is_told("Advice", "activeDeadlineSeconds counts the time in the queue")
    for pod in frail:
        assert pod.is_untouched
        pod.is_told("Advice", "would fail this Job for good")


@pytest.mark.slow
def test_train_job_is_suspended_and_not_its_jobset_or_its_jobs(cluster):
    nodes = replicated_job("node", 2, replicas=2, forgiving=False, gpus=2, labels={"app": "t"})
    trainer = train_job(cluster, "t", nodes)
    victims = trainer.make("node")
    cluster.add_nodes(1).serve()
    [victim.runs() for victim in victims]

    urgent = cluster.submit("urgent", 8, "critical")

    eventually(trainer.follow_suspension)
    urgent.runs().delete()
    eventually(lambda: not trainer.follow_suspension())
    assert {pod.runs().record["preemptions"] for pod in cluster.pods(4, app="t")} == {1}
    victims[0].is_told("Preempted", "suspending TrainJob")
    jobs = cluster.api.items("jobs", cluster.namespace())
    assert [job["status"].get("failed", 0) for job in jobs] == [0, 0]


@pytest.mark.slow
def test_mpi_job_is_suspended_though_another_scheduler_runs_its_launcher(cluster):
    theirs = {"gpus": 0, "schedulerName": "default-scheduler", "nodeName": "n0"}
    specs = {
        "Launcher": {"template": manifests.template(**theirs)},
        "Worker": {"replicas": 1, "template": manifests.template()},
    }
    owner = cluster.custom(
        "kubeflow.org/v2beta1/mpijobs", "MPIJob", "m", {"mpiReplicaSpecs": specs}
    )
    cluster.add_nodes(1).serve()
    launcher = StockJob(cluster, "launcher", owner=owner, **theirs)
    launcher.runs()
    role = {"training.kubeflow.org/job-role": "worker"}
    worker = cluster.submit("worker", 8, owner=owner, labels=role).runs()

    def run_policy():
        return cluster.api.get(path_to(owner))["spec"].get("runPolicy")

    urgent = cluster.submit("urgent", 8, "critical")

    eventually(lambda: run_policy() == {"suspend": True})
    worker.delete().goes()
    urgent.runs()
    assert run_policy() == {"suspend": True}
    launcher.patch({"spec": {"suspend": True}})
    eventually(lambda: run_policy() == {"suspend": False})


KUBEFLOW = {
    "PyTorchJob": ("v1", "pytorchReplicaSpecs"),
    "TFJob": ("v1", "tfReplicaSpecs"),
    "JAXJob": ("v1", "jaxReplicaSpecs"),
    "XGBoostJob": ("v1", "xgbReplicaSpecs"),
    "PaddleJob": ("v1", "paddleReplicaSpecs"),
    "MPIJob": ("v2beta1", "mpiReplicaSpecs"),
}


@pytest.mark.slow
def test_each_of_kubeflows_kinds_is_suspended_by_its_run_policy(cluster):
    owners = {}
    for kind, (version, field) in KUBEFLOW.items():
        spec = {field: {"Worker": {"replicas": 1, "restartPolicy": "Never"}}}
        resource = f"kubeflow.org/{version}/{kind.lower()}s"
        owners[kind.lower()] = cluster.custom(resource, kind, "train", spec)
    cluster.add_nodes(1, gpus=len(owners)).serve()
    worker = {"training.kubeflow.org/replica-type": "worker"}

    def workers():
        return [cluster.submit(name, owner=each, labels=worker) for name, each in owners.items()]

    def states():
        found = [cluster.api.get(path_to(owner)) for owner in owners.values()]
        return {each["spec"].get("runPolicy", {}).get("suspend") for each in found}

    victims = [pod.runs() for pod in workers()]
    urgent = cluster.submit("urgent", len(owners), "critical")

    eventually(lambda: states() == {True})
    [victim.delete() for victim in victims]
    eventually(lambda: states() == {False})
    urgent.runs().delete()
    assert {pod.runs().record["preemptions"] for pod in workers()} == {1}
    assert not victims[0].events("Advice")


@pytest.mark.slow
def test_ray_job_keeps_its_history_and_its_settings_though_its_cluster_is_new(cluster):
    job = RayJob(cluster, "tune")
    victims = job.run(gpus=8)
    cluster.add_nodes(1).serve()
    born = min(victim.runs().record["submitted_at"] for victim in victims)
    urgent = cluster.submit("urgent", 8, "critical")

    eventually(job.follow_suspension)

    eventually(lambda: not job.follow_suspension())
    assert not job.read()["spec"]["shutdownAfterJobFinishes"]
    urgent.runs().delete()
    record = job.run(gpus=8)[0].runs().record
    assert (record["submitted_at"], record["preemptions"]) == (born, 1)


@pytest.mark.slow
def test_owner_that_a_suspension_would_harm_or_not_stop_is_left_as_it_is(cluster):
    keeping = {"onSuccess": {"policy": "DeleteCluster"}, "onFailure": {"policy": "DeleteNone"}}
    kept = RayJob(cluster, "kept", deletionStrategy=keeping)
    ruled = RayJob(cluster, "ruled", deletionStrategy={"deletionRules": [{"policy": "DeleteSelf"}]})
    done = RayJob(cluster, "done")
    victims = [job.run(gpus=2)[1] for job in (kept, ruled, done)]
    torch = pytorch_job(cluster, "torch", workers=1, labels={"app": "torch"})
    torch.make()
    cluster.add_nodes(1).serve()
    victims.append(cluster.pods(2, app="torch")[1])
    [victim.runs() for victim in victims]
    done.becomes("Complete")
    succeeded = {"conditions": [{"type": "Succeeded", "status": "True"}]}
    cluster.api.patch(path_to(torch.owner), {"status": succeeded})
    cluster.settle()

    cluster.submit("urgent", 8, "critical").runs()

    reasons = ("DeleteNone", "deletionRules", "it has finished", "it has finished")
    for victim, reason in zip(victims, reasons, strict=True):
        victim.is_told("EvictedInstead", reason)
    for victim in victims[:2]:
        victim.is_told("Advice", "would fail it for good")
    assert not any("suspend" in job.read()["spec"] for job in (kept, ruled, done))
    assert "runPolicy" not in cluster.api.get(path_to(torch.owner))["spec"]


@pytest.mark.slow
def test_resumed_jobset_does_not_wait_for_pods_that_have_succeeded_and_are_gone(cluster):
    parts = replicated_job("first", gpus=2), replicated_job("rest", 3, gpus=2, labels={"app": "r"})
    jobset = JobSet(cluster, "s", *parts)
    pods = jobset.make("first") + jobset.make("rest")
    cluster.add_nodes(1).serve()
    [pod.runs() for pod in pods]
    [pod.ends() for pod in pods[:2]]
    jobs = partial(cluster.api.items, "jobs", cluster.namespace())
    eventually(lambda: all(job["status"].get("succeeded") for job in jobs()))
    [pod.delete().goes() for pod in pods[:2]]

    urgent = cluster.submit("urgent", 8, "critical")

    eventually(jobset.follow_suspension)
    urgent.runs().delete()
    eventually(lambda: not jobset.follow_suspension())
    assert {pod.runs().record["preemptions"] for pod in cluster.pods(2, app="r")} == {1}
