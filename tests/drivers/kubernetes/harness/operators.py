"""These stand in for the operators of custom workloads, which the tests cannot install.

Each makes the children that its operator would, with the labels that Giveway reads, and follows a
suspension as its operator does. Jobs and StatefulSets are then run by the real controllers.
"""

from tests.drivers.kubernetes.harness import manifests
from tests.drivers.kubernetes.harness.client import path_of

JOBSET = "jobset.sigs.k8s.io"
LWS = "leaderworkerset.sigs.k8s.io"


def path_to(created):
    meta = created["metadata"]
    resource = f"{created['apiVersion']}/{created['kind'].lower()}s"
    return path_of(resource, meta["namespace"], meta["name"])


def has_finished(found):
    return any(
        each["type"] in ("Complete", "Succeeded", "Failed") and each["status"] == "True"
        for each in found.get("status", {}).get("conditions", ())
    )


def replicated_job(name, pods=1, replicas=1, depends_on=None, **fields):
    job = {"name": name, "replicas": replicas, "template": manifests.job(name, pods, **fields)}
    after = [{"name": other, "status": status} for other, status in (depends_on or {}).items()]
    return job | ({"dependsOn": after} if after else {})


class JobSet:
    """This is a JobSet, whose Jobs and pods are made when the test says so."""

    def __init__(self, cluster, name, *jobs, in_order=False, owner=None, **metadata):
        metadata["ownerReferences"] = manifests.owned_by(owner)
        self._cluster = cluster
        self._name = name
        self._jobs = {job["name"]: job for job in jobs}
        order = {"startupPolicyOrder": "InOrder" if in_order else "AnyOrder"}
        spec = {"replicatedJobs": list(jobs), "startupPolicy": order}
        self._object = cluster.custom(
            "jobset.x-k8s.io/v1alpha2/jobsets", "JobSet", name, spec, **metadata
        )
        self._outermost = owner or self._object
        self._made = []

    def follow_suspension(self):
        """Suspend or resume the Jobs as the JobSet says, or its TrainJob. Return which."""
        api = self._cluster.api
        is_suspended = api.get(path_to(self._outermost))["spec"].get("suspend", False)
        # Writing it back to where it was read could undo what Giveway has done meanwhile.
        if self._outermost is not self._object:
            api.patch(path_to(self._object), {"spec": {"suspend": is_suspended}})
        for job in (api.get(path_to(made)) for made in self._made):
            if not has_finished(job) and job["spec"]["suspend"] != is_suspended:
                if not is_suspended:
                    api.patch(f"{path_to(job)}/status", {"status": {"startTime": None}})
                api.patch(path_to(job), {"spec": {"suspend": is_suspended}})
        return is_suspended

    def make(self, part):
        job = self._jobs[part]
        labels = {
            f"{JOBSET}/jobset-name": self._name,
            f"{JOBSET}/replicatedjob-name": part,
            f"{JOBSET}/restart-attempt": "0",
        }
        job["template"]["spec"]["template"]["metadata"]["labels"] |= labels
        for index in range(job["replicas"]):
            meta = {
                "name": f"{self._name}-{part}-{index}",
                "labels": labels,
                "ownerReferences": manifests.owned_by(self._object),
            }
            body = {"metadata": meta, "spec": job["template"]["spec"]}
            self._made.append(self._cluster.create("jobs", body))
        return self._cluster.pods(
            job["replicas"] * job["template"]["spec"]["parallelism"], **labels
        )


def train_job(cluster, name, *jobs, **labels):
    owner = cluster.custom(
        "trainer.kubeflow.org/v1alpha1/trainjobs", "TrainJob", name, {}, labels=labels
    )
    return JobSet(cluster, name, *jobs, owner=owner)


class LeaderWorkerSet:
    """This is a LeaderWorkerSet, whose pods are made when the test says so."""

    def __init__(self, cluster, name, size, startup="LeaderCreated", topology=None, **fields):
        self._cluster = cluster
        self._name = name
        self._size = size
        self._fields = fields
        group = {"size": size, "workerTemplate": manifests.template(**fields)}
        spec = {"startupPolicy": startup, "leaderWorkerTemplate": group}
        resource = "leaderworkerset.x-k8s.io/v1/leaderworkersets"
        annotations = {f"{LWS}/{key}": level for key, level in (topology or {}).items()}
        self._annotations = annotations | {f"{LWS}/size": str(size)}
        self._object = cluster.custom(
            resource, "LeaderWorkerSet", name, spec, annotations=annotations
        )

    def make(self, role, group=0, **fields):
        name = f"{self._name}-{group}-{role}"
        count = 1 if role == "leader" else self._size - 1
        labels = {
            f"{LWS}/name": self._name,
            f"{LWS}/group-index": str(group),
            f"{LWS}/group-key": f"{self._name}-{group}",
            f"{LWS}/worker-index": "0" if role == "leader" else "1",
        }
        fields = self._fields | fields | {"labels": labels | self._fields.get("labels", {})}
        fields["annotations"] = self._annotations | fields.get("annotations", {})
        body = manifests.replicated(name, count, owner=self._object, **fields)
        body["spec"]["podManagementPolicy"] = "Parallel"
        self._cluster.create("statefulsets", body)
        return self._cluster.pods(count, app=name)


class PodOperator:
    """This keeps named pods in existence, as Kubeflow's and KubeRay's operators do."""

    def __init__(self, cluster, owner, pods):
        self._cluster = cluster
        self.owner = owner
        self._pods = pods

    def follow_suspension(self):
        """Delete the pods if the owner is suspended by its run policy. Return whether it is."""
        found = self._cluster.api.get(path_to(self.owner))
        if _is_suspended_by_run_policy(found) and not has_finished(found):
            self.delete_pods()
        return _is_suspended_by_run_policy(found)

    def delete_pods(self):
        for name in self._pods:
            self._cluster.api.delete(path_of("pods", self._cluster.namespace(), name))

    def make(self):
        cluster = self._cluster
        found = cluster.api.get(path_to(self.owner))
        if _is_suspended_by_run_policy(found) or has_finished(found):
            return False
        for name, fields in self._pods.items():
            if not cluster.api.get(path_of("pods", cluster.namespace(), name)):
                cluster.submit(name, owner=self.owner, **fields)
        return True


def _is_suspended_by_run_policy(found):
    return found["spec"].get("runPolicy", {}).get("suspend", False)


def pytorch_job(cluster, name, workers, labels=None, elastic=None, **fields):
    replicas = {"Master": {"replicas": 1}, "Worker": {"replicas": workers}}
    spec = {"pytorchReplicaSpecs": replicas} | ({"elasticPolicy": elastic} if elastic else {})
    owner = cluster.custom("kubeflow.org/v1/pytorchjobs", "PyTorchJob", name, spec)

    def of(role):
        own = {"job-name": name, "replica-type": role}
        own |= {"job-role": role} if role == "master" else {}
        own = {f"training.kubeflow.org/{key}": value for key, value in own.items()}
        return {"labels": own | (labels or {})}

    pods = {
        f"{name}-{role}-{index}": fields | of(role)
        for role, count in (("master", 1), ("worker", workers))
        for index in range(count)
    }
    return PodOperator(cluster, owner, pods)


def ray_cluster(cluster, name, workers, least=None, labels=None, owner=None, **fields):
    group = {"groupName": "gpu", "replicas": workers, "minReplicas": least or 0}
    spec = {"workerGroupSpecs": [group], "enableInTreeAutoscaling": least is not None}
    owner = cluster.custom(
        "ray.io/v1/rayclusters", "RayCluster", name, spec, ownerReferences=manifests.owned_by(owner)
    )

    def of(kind, group):
        own = {"ray.io/cluster": name, "ray.io/node-type": kind, "ray.io/group": group}
        return {"labels": own | (labels or {})}

    pods = {f"{name}-head": fields | of("head", "headgroup") | {"gpus": 0}}
    pods |= {f"{name}-worker-{n}": fields | of("worker", "gpu") for n in range(workers)}
    return PodOperator(cluster, owner, pods)


class RayJob:
    """This is a RayJob, with one worker. Each of its runs has a new RayCluster."""

    def __init__(self, cluster, name, **spec):
        self._cluster = cluster
        self._object = cluster.custom("ray.io/v1/rayjobs", "RayJob", name, spec)
        self._runs = []

    def read(self):
        return self._cluster.api.get(path_to(self._object))

    def run(self, **fields):
        name = f"{self._object['metadata']['name']}-{len(self._runs)}"
        ray = ray_cluster(self._cluster, name, 1, owner=self._object, **fields)
        self._runs.append(ray)
        ray.make()
        self.becomes("Running")
        return self._cluster.pods(2, **{"ray.io/cluster": name})

    def becomes(self, state):
        self._cluster.api.patch(path_to(self._object), {"status": {"jobDeploymentStatus": state}})

    def follow_suspension(self):
        """Delete the RayCluster if the RayJob is suspended. Return whether it is."""
        found = self.read()
        spec = found["spec"]
        assert _is_valid_ray_job(spec), "KubeRay would fail this RayJob for good"
        if spec.get("suspend") and found["status"]["jobDeploymentStatus"] == "Running":
            ray = self._runs[-1]
            self._cluster.api.delete(path_to(ray.owner))
            ray.delete_pods()  # The garbage collector takes 30 s to learn of a new kind.
            self.becomes("Suspended")
        return spec.get("suspend", False)


def _is_valid_ray_job(spec):
    if not spec.get("shutdownAfterJobFinishes"):
        return not spec.get("suspend")
    strategy = spec.get("deletionStrategy", {})
    policies = [strategy.get(outcome, {}).get("policy") for outcome in ("onSuccess", "onFailure")]
    return "deletionRules" not in strategy and "DeleteNone" not in policies
