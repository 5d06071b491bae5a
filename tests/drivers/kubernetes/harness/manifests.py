"""This module builds the objects that tests create."""

from tests.drivers.kubernetes.harness.kubelets import GPU

HOSTNAME = "kubernetes.io/hostname"
ZONE = "topology.kubernetes.io/zone"
FORGIVE_PREEMPTION = {
    "rules": [{"action": "Ignore", "onPodConditions": [{"type": "DisruptionTarget"}]}]
}


def node(name, gpus=8, labels=None, has=None, **spec):
    amounts = {"cpu": "64", "memory": "512Gi", "pods": "110", GPU: str(gpus)} | (has or {})
    return {
        "metadata": {"name": name, "labels": {HOSTNAME: name} | (labels or {})},
        "spec": spec,
        "status": {
            "capacity": amounts,
            "allocatable": amounts,
            "conditions": [{"type": "Ready", "status": "True"}],
        },
    }


def container(name="main", gpus=0, asks=None, **fields):
    amounts = ({GPU: str(gpus)} if gpus else {}) | (asks or {})
    return {"name": name, "image": "none", "resources": {"limits": amounts}, **fields}


def template(gpus=1, tier=None, labels=None, annotations=None, asks=None, ports=(), **spec):
    labels = ({"giveway.dev/tier": tier} if tier else {}) | (labels or {})
    main = container(
        gpus=gpus, asks=asks, ports=[{"containerPort": p, "hostPort": p} for p in ports]
    )
    return {
        "metadata": {"labels": labels, "annotations": annotations or {}},
        "spec": {"schedulerName": "giveway", "containers": [main], **spec},
    }


def pod(name, *args, owner=None, **fields):
    body = template(*args, **fields)
    body["metadata"] |= {"name": name, "ownerReferences": owned_by(owner)}
    return body


def owned_by(owner):
    if owner is None:
        return []
    identity = {key: owner["metadata"][key] for key in ("name", "uid")}
    return [
        {"apiVersion": owner["apiVersion"], "kind": owner["kind"], "controller": True, **identity}
    ]


def gang(name, size):
    return {"giveway.dev/gang": name, "giveway.dev/gang-size": str(size)}


def job(name, pods=1, forgiving=True, owner=None, **fields):
    spec = {
        "parallelism": pods,
        "completions": pods,
        "completionMode": "Indexed",
        "backoffLimit": 1,
        "template": template(restartPolicy="Never", **fields),
    }
    policy = {"podFailurePolicy": FORGIVE_PREEMPTION} if forgiving else {}
    return {"metadata": {"name": name, "ownerReferences": owned_by(owner)}, "spec": spec | policy}


def replicated(name, replicas=1, labels=None, owner=None, **fields):
    """A Deployment or a StatefulSet."""
    spec = {
        "replicas": replicas,
        "selector": {"matchLabels": {"app": name}},
        "template": template(labels={"app": name} | (labels or {}), **fields),
    }
    return {"metadata": {"name": name, "ownerReferences": owned_by(owner)}, "spec": spec}


def term(key=HOSTNAME, **labels):
    return {"topologyKey": key, "labelSelector": {"matchLabels": labels}}


def required(kind, *terms):
    return {kind: {"requiredDuringSchedulingIgnoredDuringExecution": list(terms)}}


def mounting(claim_name):
    return {"volumes": [{"name": "data", "persistentVolumeClaim": {"claimName": claim_name}}]}


def claim(name, kind="", mode="ReadWriteOnce"):
    size = {"requests": {"storage": "1Gi"}}
    spec = {"accessModes": [mode], "storageClassName": kind, "resources": size}
    return {"metadata": {"name": name}, "spec": spec}


def volume(name, kind="", reach=None, kept_for=None, mode="ReadWriteOnce"):
    spec = {
        "accessModes": [mode],
        "storageClassName": kind,
        "capacity": {"storage": "1Gi"},
        "csi": {"driver": "test.giveway.dev", "volumeHandle": name},
    }
    if reach:
        checks = [{"key": key, "operator": "In", "values": [value]} for key, value in reach.items()]
        spec["nodeAffinity"] = {"required": {"nodeSelectorTerms": [{"matchExpressions": checks}]}}
    if kept_for:
        spec["claimRef"] = dict(zip(("namespace", "name"), kept_for, strict=True))
    return {"metadata": {"name": name}, "spec": spec}


def definition(resource, kind):
    """A custom kind that takes any fields. `resource` is as in `ray.io/v1/rayclusters`."""
    group, version, plural = resource.split("/")
    schema = {"openAPIV3Schema": {"type": "object", "x-kubernetes-preserve-unknown-fields": True}}
    approval = {"api-approved.kubernetes.io": "unapproved, for tests"}
    return {
        "metadata": {"name": f"{plural}.{group}", "annotations": approval},
        "spec": {
            "group": group,
            "scope": "Namespaced",
            "names": {"plural": plural, "kind": kind},
            "versions": [{"name": version, "served": True, "storage": True, "schema": schema}],
        },
    }
