"""Kubeflow's jobs are gangs. Their pods are made here with the labels that their operators give."""

import pytest

from tests.drivers.kubernetes.harness import manifests

REPLICA_TYPE = "training.kubeflow.org/replica-type"
JOB_ROLE = "training.kubeflow.org/job-role"
KINDS = {
    "TFJob": ("tfReplicaSpecs", "PS"),
    "JAXJob": ("jaxReplicaSpecs", "Worker"),
    "XGBoostJob": ("xgbReplicaSpecs", "Master"),
    "PaddleJob": ("paddleReplicaSpecs", "Master"),
}


def replicas(count, **fields):
    return {"replicas": count, "template": manifests.template(**fields)}


def mpi_job(cluster, launcher, **spec):
    spec["mpiReplicaSpecs"] = {"Launcher": launcher, "Worker": replicas(2, gpus=4)}
    return cluster.custom("kubeflow.org/v2beta1/mpijobs", "MPIJob", "mpi", spec)


def worker(cluster, owner, index):
    return cluster.submit(f"worker-{index}", 4, owner=owner, labels={JOB_ROLE: "worker"})


def launch(cluster, owner):
    labels = {JOB_ROLE: "launcher"}
    cluster.create("jobs", manifests.job("mpi-launcher", gpus=0, owner=owner, labels=labels))
    return cluster.pods(1, **labels)[0]


def test_each_of_the_training_operators_kinds_starts_whole(cluster):
    owners = {}
    for kind, (field, first) in KINDS.items():
        specs = {first: replicas(1), "Worker": replicas(2 if first == "Worker" else 1)}
        resource = f"kubeflow.org/v1/{kind.lower()}s"
        owners[kind] = cluster.custom(resource, kind, "train", {field: specs})
    cluster.add_nodes(1).serve()

    for kind, (_, first) in KINDS.items():
        name = kind.lower()
        one = cluster.submit(f"{name}-0", owner=owners[kind], labels={REPLICA_TYPE: first.lower()})
        one.waits("WaitingForGang", "all 2 of its pods")
        two = cluster.submit(f"{name}-1", owner=owners[kind], labels={REPLICA_TYPE: "worker"})

        gangs = {pod.runs().record["gang"] for pod in (one, two)}
        assert gangs == {f"{cluster.namespace()}/{name}/train"}


@pytest.mark.slow
def test_mpi_job_starts_with_the_launcher_that_its_job_makes(cluster):
    owner = mpi_job(cluster, replicas(1, gpus=0))
    cluster.add_nodes(1).serve()
    workers = [worker(cluster, owner, index) for index in range(2)]
    workers[1].waits("WaitingForGang", "all 3 of its pods")

    pods = [launch(cluster, owner), *workers]

    assert {pod.runs().record["gang"] for pod in pods} == {f"{cluster.namespace()}/mpijob/mpi"}


@pytest.mark.slow
@pytest.mark.parametrize("is_ours", [True, False])
def test_mpi_workers_do_not_wait_for_a_launcher_that_comes_later_or_never(cluster, is_ours):
    if is_ours:
        owner = mpi_job(cluster, replicas(1, gpus=0), launcherCreationPolicy="WaitForWorkersReady")
    else:
        owner = mpi_job(cluster, replicas(1, gpus=0, schedulerName="default-scheduler"))
    cluster.add_nodes(1).serve()

    first = worker(cluster, owner, 0).waits("WaitingForGang")
    worker(cluster, owner, 1).runs()

    if is_ours:
        assert launch(cluster, owner).runs().record["gang"] == first.runs().record["gang"]
    else:
        first.runs().is_told("Advice", "the launcher pods have another schedulerName")


@pytest.mark.slow
def test_gang_does_not_wait_for_pods_that_were_bound_before_it_was_known(cluster):
    """So it is after an upgrade from a release that did not know their kind."""
    cluster.add_nodes(1).serve()
    early = cluster.submit("early").runs()
    early.patch(labels=manifests.gang("g", 3))

    first = cluster.submit("first", labels=manifests.gang("g", 3))
    first.waits("WaitingForGang", "all 2 of its pods")
    cluster.submit("second", labels=manifests.gang("g", 3)).runs()

    assert early.is_untouched
