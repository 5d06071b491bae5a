"""This module gives one test its DRA nodes, classes and claims, and checks the allocations."""

import contextlib
import hashlib
import json

from tests.drivers.kubernetes.harness import devices
from tests.drivers.kubernetes.harness.allocations import (
    FINALIZER,
    Allocations,
    claim_names_of,
    id_of,
    results_of,
)
from tests.drivers.kubernetes.harness.client import Refused, path_of
from tests.drivers.kubernetes.harness.kubelets import GPU
from tests.support import eventually

_ALPHA = (
    "DRAPartitionableDevices",
    "DRAConsumableCapacity",
    "DRADeviceTaints",
    "DRAExtendedResource",
    "DRADeviceBindingConditions",
    "MutatingAdmissionPolicy",
)
ALPHA_GATES = {
    "gates": dict.fromkeys(_ALPHA, True),
    "api_flags": [
        "--runtime-config=resource.k8s.io/v1alpha3=true,admissionregistration.k8s.io/v1beta1=true"
    ],
}
"""With these, a ControlPlane has all of DRA that is alpha in 1.34, and mutating policies."""


class Dra:
    """This adds devices to a Cluster. It starts with NVIDIA's classes."""

    def __init__(self, cluster):
        self.cluster = cluster
        self.api = cluster.api
        self.allocations = Allocations(self.api)
        self.expects_double_allocation = False
        self._templates = set()
        for each in devices.nvidia_classes():
            self.add_class(each)

    def add_class(self, body):
        return self.cluster.create("deviceclasses", body, team=None)

    def add_nodes(self, count, gpus=8, card=devices.gpu, channel=False, plugin_gpus=0, **fields):
        """Add nodes n0, n1 and so on, whose GPUs are `card(node, index)`, in one pool each."""
        for _ in range(count):
            name = f"n{len(self.cluster.kubelets.capacity)}"
            self.cluster.add_nodes(1, plugin_gpus, **fields)
            if not plugin_gpus:
                self.cluster.kubelets.capacity[name] = float("inf")  # The claims are checked.
                status = {"capacity": {GPU: None}, "allocatable": {GPU: None}}
                self.api.patch(path_of("nodes", name=name) + "/status", {"status": status})
            if gpus:
                self.publish(name, [card(name, index) for index in range(gpus)])
            if channel:
                self.publish(name, [devices.channel()], driver=devices.CHANNEL_DRIVER)
        return self

    def add_partitionable_node(self, gpus=1, **fields):
        """Add a node whose cards list every placement of their slices. It needs the alpha gates."""
        name = f"n{len(self.cluster.kubelets.capacity)}"
        self.add_nodes(1, 0, **fields)
        cards = [devices.partitionable_gpu(name, index) for index in range(gpus)]
        for index, (counters, parts) in enumerate(cards):
            # In 1.34 a device's counters have to be in its own slice.
            self.publish(name, parts, part=index, slices=gpus, sharedCounters=[counters])
        return self

    def publish(self, node, offered, driver=devices.GPU_DRIVER, part=0, pool=None, **fields):
        """Make a ResourceSlice. With no node, give a `pool`, and `allNodes` or `nodeSelector`."""
        pool = pool or node
        fields |= {"nodeName": node} if node else {}
        name = f"{pool}-{driver}-{part}"
        body = devices.resource_slice(name, driver, pool, devices=offered, **fields)
        created = self.cluster.create("resourceslices", body, team=None)
        self.allocations.note_slice(created["spec"])
        return created

    def claim(self, name, *requests, team="a", **fields):
        """Make a named claim, and return its name."""
        body = {"metadata": {"name": name}, "spec": devices.claim_spec(*requests, **fields)}
        self.api.create("resourceclaims", body, self.cluster.namespace(team))
        return name

    def template(self, *requests, team="a", **fields):
        """Return the name of a template for such claims, which is made if need be."""
        spec = devices.claim_spec(*requests, **fields)
        name = f"t-{hashlib.sha256(json.dumps(spec).encode()).hexdigest()[:8]}"
        if (team, name) not in self._templates:
            self._templates.add((team, name))
            body = {"metadata": {"name": name}, "spec": {"spec": spec}}
            self.cluster.create("resourceclaimtemplates", body, team)
        return name

    def submit(self, name, *requests, team="a", named=(), **fields):
        """Make a pod with one claim of its own for these requests, or with `named` claims."""
        templates = [self.template(*requests, team=team)] if requests or not named else []
        claiming = devices.claiming(*templates, named=named)
        return self.cluster.submit(name, 0, team=team, **claiming | fields)

    def path(self, name, team="a"):
        return path_of("resourceclaims", self.cluster.namespace(team), name)

    def read(self, name, team="a"):
        return self.api.get(self.path(name, team))

    def claims_of(self, pod):
        paths = (path_of("resourceclaims", pod.namespace, n) for n in claim_names_of(pod.read()))
        return list(filter(None, map(self.api.get, paths)))

    def devices_of(self, pod):
        """The ids of the devices that a pod's claims have, as in `gpu.nvidia.com/n0/gpu-3`."""
        return [id_of(result) for claim in self.claims_of(pod) for result in results_of(claim)]

    def allocate(self, name, node, *names, team="a", pods=(), driver=devices.GPU_DRIVER):
        """Allocate a claim as another scheduler would, reserve it for `pods`, and bind them."""
        path = self.path(name, team)
        claim = self.api.patch(path, {"metadata": {"finalizers": [FINALIZER]}})
        request = claim["spec"]["devices"]["requests"][0]["name"]
        results = [{"request": request, "driver": driver, "pool": node, "device": n} for n in names]
        on_node = {"matchFields": [{"key": "metadata.name", "operator": "In", "values": [node]}]}
        status = {
            "allocation": {
                "devices": {"results": results},
                "nodeSelector": {"nodeSelectorTerms": [on_node]},
            },
            "reservedFor": [{"resource": "pods", "name": p.name, "uid": p.uid} for p in pods],
        }
        self.api.patch(f"{path}/status", {"status": status})
        for pod in pods:
            binding = {"metadata": {"name": pod.name}, "target": {"name": node}}
            self.api.call("POST", f"{pod.path}/binding", binding)

    def check(self):
        """No device has been given twice, and no pod has been bound without its devices."""
        eventually(self.allocations.is_current, "the watch of claims")
        assert self.expects_double_allocation or self.allocations.given_twice() == []
        assert self.allocations.bound_without_devices(self.cluster.kubelets.history) == []

    def leaks_nothing(self):
        """Wait until devices are held only for pods that have nodes."""
        leaks = self.allocations.leaks
        eventually(lambda: not leaks(), lambda: f"these claims to be freed: {leaks()}")

    def clear_away(self):
        """Remove every claim, since one that is allocated would hold a later test's devices."""
        self.allocations.stop()
        for claim in self.api.items("resourceclaims"):
            meta = claim["metadata"]
            path = path_of("resourceclaims", meta["namespace"], meta["name"])
            with contextlib.suppress(Refused):
                self.api.patch(path, {"metadata": {"finalizers": None}})
            self.api.delete(path)
