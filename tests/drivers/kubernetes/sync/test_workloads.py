"""JobSets, LeaderWorkerSets, PyTorchJobs and RayClusters are scheduled as gangs."""

import pytest

from tests.drivers.kubernetes.harness.client import path_of
from tests.drivers.kubernetes.harness.manifests import job, replicated
from tests.drivers.kubernetes.harness.operators import (
    JobSet,
    LeaderWorkerSet,
    pytorch_job,
    ray_cluster,
    replicated_job,
    train_job,
)
from tests.support import eventually


def test_jobset_starts_whole(cluster):
    cluster.add_nodes(1).serve()
    jobset = JobSet(
        cluster, "s", replicated_job("driver"), replicated_job("workers", 2, replicas=2)
    )

    [driver] = jobset.make("driver")
    driver.waits("WaitingForGang", "all 5 of its pods")
    workers = jobset.make("workers")

    assert {pod.runs().record["gang"] for pod in (driver, *workers)} == {
        f"{cluster.namespace()}/jobset/s"
    }


@pytest.mark.slow
def test_jobsets_that_start_in_order_do_not_deadlock(cluster):
    cluster.add_nodes(1, gpus=4).set_policy(kubernetes={"gang_timeout": 0.5}).serve()
    first, second = (
        JobSet(cluster, name, replicated_job("driver"), replicated_job("workers", 3), in_order=True)
        for name in "st"
    )

    driver = first.make("driver")[0].runs()
    other = second.make("driver")[0].waits("Unschedulable", "needs 4 GPUs, and all are busy")
    cluster.restart()
    for _ in range(3):
        cluster.settle()
    workers = [pod.runs() for pod in first.make("workers")]

    assert driver.is_untouched
    assert other.node is None
    for pod in (driver, *workers):
        pod.ends()
    other.runs()


@pytest.mark.slow
def test_train_jobs_initializer_runs_alone_and_then_its_nodes_together(cluster):
    cluster.add_nodes(1).set_policy({"a": {}, "rich": {"namespaces": ["a"]}}).serve()
    jobs = (
        replicated_job("dataset", gpus=0),
        replicated_job("node", 2, gpus=4, depends_on={"dataset": "Complete"}),
    )
    trainer = train_job(cluster, "t", *jobs, **{"kueue.x-k8s.io/queue-name": "rich"})
    blocker = cluster.submit("blocker", 4).runs()

    trainer.make("dataset")[0].runs().ends()
    nodes = [pod.waits("Unschedulable", "needs 8 GPUs") for pod in trainer.make("node")]
    blocker.delete()

    assert {pod.runs().record["traits"]["team"] for pod in nodes} == {"rich"}


@pytest.mark.slow
def test_leaders_that_start_alone_do_not_deadlock(cluster):
    cluster.add_nodes(1, gpus=4).serve()
    served = LeaderWorkerSet(cluster, "llm", size=3, startup="LeaderReady")

    served.make("leader", group=0)[0].runs()
    second = served.make("leader", group=1)[0].waits(
        "Unschedulable", "needs 3 GPUs, only 1 is free"
    )

    for worker in served.make("worker", group=0):
        worker.runs()
    assert second.node is None


@pytest.mark.slow
def test_elastic_pytorch_job_and_autoscaling_ray_cluster_start_at_their_minimum(cluster):
    cluster.add_nodes(1, gpus=3, labels={"for": "torch"}).add_nodes(
        1, gpus=2, labels={"for": "ray"}
    )
    cluster.serve()
    torch = {"labels": {"app": "torch"}, "nodeSelector": {"for": "torch"}}
    ray = {"labels": {"app": "ray"}, "nodeSelector": {"for": "ray"}}

    pytorch_job(cluster, "torch", workers=4, elastic={"minReplicas": 2}, **torch).make()
    ray_cluster(cluster, "ray", workers=4, least=2, **ray).make()

    for app in ("torch", "ray"):
        eventually(lambda app=app: sum(bool(pod.node) for pod in cluster.pods(5, app=app)) == 3)
    assert cluster.api.get(path_of("pods", cluster.namespace(), "ray-head"))["spec"]["nodeName"]


@pytest.mark.slow
def test_owner_of_a_shape_that_cannot_be_read_holds_its_own_pods_alone(cluster):
    cluster.add_nodes(1).serve()
    spec = {"workerGroupSpecs": "several"}
    owner = cluster.custom("ray.io/v1/rayclusters", "RayCluster", "odd", spec)

    cluster.submit("head", owner=owner).waits("WaitingForOwner", "cannot be read")

    cluster.submit("other").runs()


@pytest.mark.slow
def test_each_restartable_kind_survives_three_preemptions(cluster):
    sizes = {"job": 1, "deployment": 1, "statefulset": 1, "jobset": 2, "trainjob": 1}
    sizes |= {"lws": 2, "pytorchjob": 2, "ray": 2}
    for kind in sizes:
        cluster.add_nodes(1, gpus=2, labels={"for": kind})
    cluster.serve()

    def of(kind):
        return {"tier": "experiment", "labels": {"kind": kind}, "nodeSelector": {"for": kind}}

    cluster.create("jobs", job("job", **of("job")))
    cluster.create("deployments", replicated("deployment", **of("deployment")))
    cluster.create("statefulsets", replicated("statefulset", **of("statefulset")))
    jobset = JobSet(cluster, "set", replicated_job("w", replicas=2, **of("jobset")))
    trainer = train_job(cluster, "train", replicated_job("node", **of("trainjob")))
    jobset.make("w"), trainer.make("node")
    served = LeaderWorkerSet(cluster, "lws", size=2, **of("lws"))
    served.make("leader"), served.make("worker")
    operators = [
        pytorch_job(cluster, "torch", workers=1, **of("pytorchjob")),
        ray_cluster(cluster, "ray", workers=1, **of("ray")),
    ]

    def running():
        [operator.make() for operator in operators]
        return [pod.runs() for kind, size in sizes.items() for pod in cluster.pods(size, kind=kind)]

    ages = [pod.record["submitted_at"] for pod in running()]
    for round_ in range(3):
        victims = running()
        urgent = [
            cluster.submit(f"urgent-{kind}-{round_}", 2, "critical", nodeSelector={"for": kind})
            for kind in sizes
        ]
        suspendable = (jobset, trainer, operators[0])
        [eventually(each.follow_suspension) for each in suspendable]
        [pod.runs() for pod in urgent]
        [pod.goes() for pod in victims]
        [eventually(lambda e=each: not e.follow_suspension()) for each in suspendable]
        [pod.delete() for pod in urgent]

    survivors = running()
    assert [pod.record["submitted_at"] for pod in survivors] == ages
    assert {pod.record["preemptions"] for pod in survivors} == {3}
    survivors[0].ends()
    path = path_of("jobs", cluster.namespace(), "job")
    assert eventually(lambda: cluster.api.get(path)["status"].get("completionTime"))
