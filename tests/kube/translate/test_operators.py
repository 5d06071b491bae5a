"""Each operator's objects are read as that operator itself reads them."""

import msgspec
import pytest

from giveway._kube.client.informer import InformerCache, Lister
from giveway._kube.objects.batch import COMPLETION_INDEX, JOBS
from giveway._kube.objects.core import Pod
from giveway._kube.objects.ray_jobs import RAYJOBS
from giveway._kube.stored.suspension_mark import why_not_to_suspend
from giveway._kube.translate.attributes import attributes_of
from giveway._kube.translate.suspension import owner_of, with_owner
from giveway._kube.translate.workloads import find, kubeflow
from giveway._kube.translate.workloads.jobset import JOBSETS, TRAINJOBS
from giveway._kube.translate.workloads.leaderworkerset import LEADERWORKERSETS
from giveway._kube.translate.workloads.raycluster import RAYCLUSTERS
from giveway._policy.schema import Policy, Team
from tests.drivers.kubernetes.harness.manifests import container, owned_by
from tests.drivers.kubernetes.harness.operators import JOBSET, LWS

OURS = {"spec": {"schedulerName": "giveway"}}
THEIRS = {"spec": {}}
THEIRS_WITH_A_GPU = {"spec": {"containers": [container(gpus=1)]}}
RAY_WORKER = {"ray.io/node-type": "worker", "ray.io/group": "gpu"}
WORKER = {"training.kubeflow.org/replica-type": "worker"}


class Objects:
    """These are the owners that a pod's workload is found among."""

    def __init__(self):
        self.lister = Lister(cache := InformerCache(None, (*find.KINDS, RAYJOBS)))
        self._cache = cache

    def add(self, kind, spelt, name, spec, owner=None, status=None, **metadata):
        metadata |= {"name": name, "namespace": "a", "uid": f"{spelt}-{name}"}
        body = {
            "apiVersion": f"{kind.group}/{kind.versions[0]}",
            "kind": spelt,
            "metadata": metadata | {"ownerReferences": owned_by(owner)},
            "spec": spec,
            "status": status or {},
        }
        self._cache.store(kind, msgspec.convert(body, kind.type), gone=False)
        return body

    def workload(self, owner, labels):
        pod = pod_of(owner, labels)
        found = find.workload_of(pod, self.lister)
        return with_owner(found, pod, owner_of(pod, self.lister), self.lister)

    def jobset(self, *parts, owner=None, **metadata):
        return self.add(JOBSETS, "JobSet", "s", {"replicatedJobs": parts}, owner, **metadata)

    def job_of(self, jobset, index, status=None, attempt="1"):
        """Add a Job of the part `w`, and return the workload of its pod."""
        labels = {"jobset-name": "s", "replicatedjob-name": "w", "restart-attempt": attempt}
        labels = {f"{JOBSET}/{key}": value for key, value in labels.items()}
        job = self.add(JOBS, "Job", f"s-w-{index}", {}, jobset, status, labels=labels)
        return self.workload(job, labels)

    def ray(self, owner=None, head=OURS, **metadata):
        group = {"groupName": "gpu", "replicas": 2, "template": OURS}
        spec = {"headGroupSpec": {"template": head}, "workerGroupSpecs": [group]}
        return self.add(RAYCLUSTERS, "RayCluster", "r", spec, owner, **metadata)

    def kubeflow(self, kind, policy="", **spec):
        workers = {"replicas": 2, "restartPolicy": policy, "template": OURS}
        spec["tfReplicaSpecs"] = {"Worker": workers}
        return self.workload(self.add(kubeflow.KINDS[kind], kind, "k", spec), WORKER)


@pytest.fixture
def objects():
    return Objects()


def pod_of(owner, labels):
    metadata = {"name": "p", "namespace": "a", "labels": labels, "ownerReferences": owned_by(owner)}
    metadata["annotations"] = {COMPLETION_INDEX: "1"}
    return msgspec.convert({"metadata": metadata, **OURS}, Pod)


def part(name, pods, replicas=1, template=OURS):
    spec = {"parallelism": pods, "completions": pods, "template": template}
    return {"name": name, "replicas": replicas, "template": {"spec": spec}}


def counts(workload):
    return {name: role.count for name, role in workload.gang.roles.items()}


def test_pods_that_go_to_another_scheduler_are_left_out_of_the_gang(objects):
    jobset = objects.jobset(part("driver", 1, template=THEIRS), part("w", 2))
    group = {"size": 3, "leaderTemplate": THEIRS, "workerTemplate": OURS}
    objects.add(LEADERWORKERSETS, "LeaderWorkerSet", "l", {"leaderWorkerTemplate": group})
    in_group = {f"{LWS}/name": "l", f"{LWS}/group-index": "0", f"{LWS}/worker-index": "1"}

    found = {
        "driver": objects.job_of(jobset, 0),
        "head": objects.workload(objects.ray(head=THEIRS), RAY_WORKER),
        "leader": objects.workload(None, in_group),
    }

    for role, workload in found.items():
        assert workload.gang.size == 2
        assert workload.warnings[0].startswith(f"the {role} pods have another schedulerName")


def test_templates_do_not_narrow_the_gang_of_a_namespace_that_is_opted_in(objects):
    jobset = objects.jobset(part("driver", 1, template=THEIRS), part("w", 2, template=THEIRS))

    found = objects.job_of(jobset, 0)

    assert (found.gang.size, found.warnings) == (3, ())


def after(other, replicated):
    return replicated | {"dependsOn": [{"name": other, "status": "Complete"}]}


@pytest.mark.parametrize(
    ("parts", "labels", "suspends"),
    [
        ([part("init", 1), after("init", part("w", 2)), after("w", part("test", 1))], {}, True),
        ([part("init", 1), part("server", 1), after("init", part("w", 2))], {}, False),
        ([part("init", 1), part("w", 2), after("init", part("test", 1))], {}, False),
        ([part("driver", 1, template=THEIRS), part("w", 2)], {}, True),
        ([part("driver", 1, template=THEIRS_WITH_A_GPU), part("w", 2)], {}, False),
        ([part("w", 2)], {"giveway.dev/gang-size": "2"}, True),
        ([part("w", 2, replicas=2)], {"giveway.dev/gang-size": "2"}, False),
    ],
)
def test_gang_counts_on_a_suspension_only_if_its_jobset_runs_nothing_else(
    objects, parts, labels, suspends
):
    assert objects.job_of(objects.jobset(*parts, labels=labels), 0).suspends == suspends


def test_jobset_needs_no_pod_that_has_succeeded_since_its_last_restart(objects):
    jobset = objects.jobset(part("w", 3, replicas=4))
    objects.job_of(jobset, 0, {"succeeded": 3}, attempt="0")
    objects.job_of(jobset, 1, {"succeeded": 3})

    assert counts(objects.job_of(jobset, 2, {"succeeded": 1})) == {"w": 3 + 0 + 2 + 3}


def test_exclusive_jobset_needs_no_leader_that_has_succeeded(objects):
    exclusive = {"alpha.jobset.sigs.k8s.io/exclusive-topology": "rack"}
    jobset = objects.jobset(part("w", 3, replicas=2), annotations=exclusive)
    objects.job_of(jobset, 0, {"succeeded": 2, "completedIndexes": "0,2"})

    found = objects.job_of(jobset, 1, {"succeeded": 1, "completedIndexes": "1"})

    assert counts(found) == {"w": 1, "w/followers": 2}


def test_deadlines_that_run_in_the_queue_are_warned_of(objects):
    train_job = objects.add(TRAINJOBS, "TrainJob", "s", {"activeDeadlineSeconds": 60})
    ray_job = objects.add(RAYJOBS, "RayJob", "j", {"preRunningDeadlineSeconds": 60})

    found = {
        "TrainJob": objects.job_of(objects.jobset(part("w", 2), owner=train_job), 0),
        "TFJob": objects.kubeflow("TFJob", runPolicy={"activeDeadlineSeconds": 60}),
        "RayJob": objects.workload(objects.ray(ray_job), RAY_WORKER),
    }

    for kind, workload in found.items():
        [warning] = workload.warnings
        assert f"DeadlineSeconds counts the time in the queue, so this {kind} may fail" in warning


@pytest.mark.parametrize(
    ("kind", "policy", "spec", "saying"),
    [
        ("PyTorchJob", "", {}, None),
        ("PyTorchJob", "ExitCode", {}, "Use OnFailure"),
        ("PyTorchJob", "", {"runPolicy": {"backoffLimit": 0}}, "with backoffLimit 0"),
        ("TFJob", "", {}, "Use OnFailure"),
        ("TFJob", "", {"enableDynamicWorker": True}, None),
        ("XGBoostJob", "OnFailure", {}, "whatever its restartPolicy"),
        ("MPIJob", "OnFailure", {}, "whatever its restartPolicy"),
    ],
)
def test_advice_on_an_eviction_is_what_helps_that_kind(objects, kind, policy, spec, saying):
    warning = objects.kubeflow(kind, policy, **spec).eviction_warning

    assert saying in warning if saying else warning is None


@pytest.mark.parametrize(("failed", "returns"), [(0, True), (1, False)])
def test_ray_job_that_is_evicted_returns_only_with_a_retry_left(objects, failed, returns):
    spec = {"backoffLimit": 1, "deletionStrategy": {"deletionRules": [{}]}}
    job = objects.add(RAYJOBS, "RayJob", "j", spec, status={"failed": failed})

    assert objects.workload(objects.ray(job), RAY_WORKER).returns == returns


def test_ray_job_that_finishes_at_the_last_moment_is_not_suspended(objects):
    job = objects.add(RAYJOBS, "RayJob", "j", {})
    owner = owner_of(pod_of(objects.ray(job), RAY_WORKER), objects.lister)
    assert why_not_to_suspend(owner, job) is None

    job["status"] = {"jobDeploymentStatus": "Complete"}

    assert why_not_to_suspend(owner, job) == "it has finished"


def test_ray_cluster_names_its_volcano_queue_by_kuberays_label(objects):
    ray = objects.ray(labels={"volcano.sh/queue-name": "second"})
    teams = {name: Team(namespaces=("a",)) for name in ("first", "second")}

    found = objects.workload(ray, RAY_WORKER)

    assert (
        attributes_of(pod_of(ray, RAY_WORKER), found, Policy(teams=teams), [], {}).team == "second"
    )
