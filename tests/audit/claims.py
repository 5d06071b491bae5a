"""These helpers add DRA's nodes and claims to a saved cluster."""

from tests.audit.dumps import ago
from tests.drivers.kubernetes.harness import devices
from tests.prometheus import ENGINE, UTIL, series

V1 = "resource.k8s.io/v1"


def dra_node(dump, name, listed, labels=None, **spec):
    dump.node(name, 0, labels or {})
    body = devices.resource_slice(name, devices.GPU_DRIVER, name, nodeName=name, **spec)
    body["spec"]["devices"] = listed
    dump.add("ResourceSlice", body, V1)


def claim(dump, name, node=None, *names, pods=(), requests=(), team="a", **result):
    """The claim is allocated if it has a node. `result` is added to each of its results."""
    meta = {"name": name, "namespace": team, "creationTimestamp": ago(240)}
    body = {"metadata": meta, "spec": devices.claim_spec(*requests)}
    if node:
        each = {"request": "gpu", "driver": devices.GPU_DRIVER, "pool": node, **result}
        body["status"] = {
            "allocation": {"devices": {"results": [each | {"device": n} for n in names]}},
            "reservedFor": [{"resource": "pods", "name": pod} for pod in pods],
        }
    dump.add("ResourceClaim", body, V1)


def naming(*claims):
    return {"resourceClaims": [{"name": each, "resourceClaimName": each} for each in claims]}


def holder(dump, name, node, *names, result=None, **pod):
    """A pod that has a claim of the same name."""
    dump.pod(name, 0, node, **naming(name), **pod)
    claim(dump, name, node, *names, pods=[name], **result or {})


def card_series(node, index, pod=None):
    return series(UTIL, node, index, pod, UUID=devices.uuid_of(node, f"gpu-{index}"))


def slice_series(node, index, instance, profile):
    card = devices.uuid_of(node, f"gpu-{index}")
    return series(ENGINE, node, index, UUID=card, GPU_I_ID=instance, GPU_I_PROFILE=profile)
