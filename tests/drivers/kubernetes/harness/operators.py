"""These stand in for the operators of custom workloads, which the tests cannot install.

Each makes the children that its operator would, with the same labels. Jobs and StatefulSets are
then run by the real controllers.
"""

from tests.drivers.kubernetes.harness import manifests
from tests.drivers.kubernetes.harness.client import path_of

JOBSET = "jobset.sigs.k8s.io"
LWS = "leaderworkerset.sigs.k8s.io"


def path_to(created):
    meta = created["metadata"]
    resource = f"{created['apiVersion']}/{created['kind'].lower()}s"
    return path_of(resource, meta["namespace"], meta["name"])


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
        for job in self._made:
            api.patch(path_to(job), {"spec": {"suspend": is_suspended}})
        return is_suspended

    def make(self, part):
        job = self._jobs[part]
        labels = {f"{JOBSET}/jobset-name": self._name, f"{JOBSET}/replicatedjob-name": part}
        job["template"]["spec"]["template"]["metadata"]["labels"] |= labels
        for index in range(job["replicas"]):
            meta = {
                "name": f"{self._name}-{part}-{index}",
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

    def __init__(self, cluster, name, size, startup="LeaderCreated", exclusive=None, **fields):
        self._cluster = cluster
        self._name = name
        self._size = size
        self._fields = fields
        group = {"size": size, "workerTemplate": manifests.template(**fields)}
        spec = {"startupPolicy": startup, "leaderWorkerTemplate": group}
        resource = "leaderworkerset.x-k8s.io/v1/leaderworkersets"
        annotations = {f"{LWS}/exclusive-topology": exclusive} if exclusive else {}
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
        cluster = self._cluster
        spec = cluster.api.get(path_to(self.owner))["spec"]
        is_suspended = spec.get("runPolicy", {}).get("suspend", False)
        for name in self._pods if is_suspended else ():
            cluster.api.delete(path_of("pods", cluster.namespace(), name))
        return is_suspended

    def make(self):
        cluster = self._cluster
        for name, fields in self._pods.items():
            if not cluster.api.get(path_of("pods", cluster.namespace(), name)):
                cluster.submit(name, owner=self.owner, **fields)
        return True


def pytorch_job(cluster, name, workers, labels=None, elastic=None, **fields):
    replicas = {"Master": {"replicas": 1}, "Worker": {"replicas": workers}}
    spec = {"pytorchReplicaSpecs": replicas} | ({"elasticPolicy": elastic} if elastic else {})
    owner = cluster.custom("kubeflow.org/v1/pytorchjobs", "PyTorchJob", name, spec)
    pods = {
        f"{name}-{role}-{index}": fields
        | {"labels": {"training.kubeflow.org/replica-type": role} | (labels or {})}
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
        return {"labels": {"ray.io/node-type": kind, "ray.io/group": group} | (labels or {})}

    pods = {f"{name}-head": fields | of("head", "headgroup") | {"gpus": 0}}
    pods |= {f"{name}-worker-{n}": fields | of("worker", "gpu") for n in range(workers)}
    return PodOperator(cluster, owner, pods)
