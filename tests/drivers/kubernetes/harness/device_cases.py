"""This module generates nodes' devices, and pods' claims on them, for a differential test.

Each selector comes with its meaning in Python, by which an allocation is judged. kube-scheduler's
allocations are judged too, so a wrong meaning shows.
"""

from tests.drivers.kubernetes.harness import devices
from tests.drivers.kubernetes.harness.devices import CHANNEL_DRIVER, GPU_DRIVER, H100

NODES = 3
NIC_DRIVER = "nic.example.com"
FABRIC_DRIVER = "fabric.example.com"
_A100 = "NVIDIA A100-SXM4-40GB"
_ROOT = "resource.kubernetes.io/pcieRoot"
_GPU = f"device.attributes['{GPU_DRIVER}']"
_NIC = f"device.attributes['{NIC_DRIVER}']"
_MEMORY = f"device.capacity['{GPU_DRIVER}'].memory"
_GIB = 1 << 30

_GPU_SELECTORS = {
    f"{_GPU}.productName == '{H100}'": lambda d: d["productName"] == H100,
    f"{_GPU}.productName.lowerAscii().contains('a100')": lambda d: d["productName"] == _A100,
    f"{_GPU}.productName.matches('^NVIDIA [AH]100.*40GB$')": lambda d: d["productName"] == _A100,
    f"{_MEMORY}.compareTo(quantity('40Gi')) >= 0": lambda d: d["memory"] >= 40 * _GIB,
    f"{_MEMORY}.isLessThan(quantity('21G'))": lambda d: d["memory"] < 21e9,
    f"{_MEMORY}.add(quantity('0.5Gi')).isGreaterThan(quantity('1e10'))": lambda d: True,
    f"{_GPU}.driverVersion.isGreaterThan(semver('580.9.0'))": (
        lambda d: d["driverVersion"] == "580.105.8"
    ),
    f"{_GPU}.driverVersion.major() < 580": lambda d: d["driverVersion"] == "99.1.0",
    f"cel.bind(g, {_GPU}, g.type == 'gpu' || g.profile in ['1g.10gb', '3g.40gb'])": (
        lambda d: d["type"] == "gpu" or d["profile"] != "2g.20gb"
    ),
    f"{_GPU}.?profile.orValue('') != '1g.10gb'": lambda d: d.get("profile") != "1g.10gb",
    f"!has({_NIC}.port)": lambda d: True,
    "device.attributes['resource.kubernetes.io'].pcieRoot.endsWith('00')": (
        lambda d: d[_ROOT].endswith("00")
    ),
    # This one errs on a whole card.
    f"{_GPU}.profile.startsWith('1g')": lambda d: d.get("profile", "").startswith("1g"),
}
_NIC_SELECTORS = {
    f"{_NIC}.rdma": lambda d: d["rdma"],
    f"{_NIC}.port % 2 == 0": lambda d: d["port"] % 2 == 0,
    f"[1, 2].exists(port, port == {_NIC}.port)": lambda d: d["port"] in (1, 2),
}
_CLASSES = {"any-gpu": GPU_DRIVER, "nic": NIC_DRIVER, "fabric": FABRIC_DRIVER}
_OF_GPUS = ("any-gpu", devices.GPU_CLASS, devices.MIG_CLASS)
_GPU_CLASS, _MIG_CLASS, _CHANNEL_CLASS = (
    each["spec"]["selectors"][0]["cel"]["expression"] for each in devices.nvidia_classes()
)
MEANINGS = {
    **_GPU_SELECTORS,
    **_NIC_SELECTORS,
    **{f"device.driver == '{n}'": lambda d, n=n: d["driver"] == n for n in _CLASSES.values()},
    _GPU_CLASS: lambda d: d["driver"] == GPU_DRIVER and d["type"] == "gpu",
    _MIG_CLASS: lambda d: d["driver"] == GPU_DRIVER and d["type"] == "mig",
    _CHANNEL_CLASS: lambda d: d["driver"] == CHANNEL_DRIVER and d["id"] == 0,
}
"""Each takes a device's driver, attributes and capacities, by name."""

_TOLERATIONS = [
    {"operator": "Exists"},
    {"key": "example.com/hot", "operator": "Exists"},
    {"key": "example.com/hot", "operator": "Equal", "value": "very", "effect": "NoSchedule"},
    {"key": "example.com/worn", "operator": "Exists", "effect": "NoExecute"},
]
# None is NoExecute. kube-scheduler 1.34 copies no toleration into a result, so its pods would go.
_TAINTS = [
    {"key": "example.com/hot", "value": "very", "effect": "NoSchedule"},
    {"key": "example.com/hot", "value": "a-bit", "effect": "NoSchedule"},
    {"key": "example.com/worn", "effect": "NoSchedule"},
]
# kube-scheduler tries every order of the devices before it refuses a pod, so pods stay small.
_MOST_DEVICES = 5
# With consumable capacity on, kube-scheduler 1.34.3 crashes on a slice shorter than a count.
_MOST_IN_A_REQUEST = 3


def _opaque(text):
    return {"opaque": {"driver": GPU_DRIVER, "parameters": {"note": text}}}


class DeviceCases:
    """This draws a world and its claims. Only with `alpha` does it use what is alpha in 1.34."""

    def __init__(self, chance, alpha):
        self._chance = chance
        self._alpha = alpha

    def _maybe(self, odds):
        return self._chance.random() < odds

    def build(self, dra):
        for name, driver in _CLASSES.items():
            selector = f"device.driver == '{driver}'"
            dra.add_class(devices.device_class(name, selector, config=[_opaque(name)]))
        for number in range(NODES):
            node = f"n{number}"
            dra.add_nodes(1, 0, channel=self._maybe(0.6))
            self._publish_gpus(dra, node)
            nics = [self._nic(port) for port in range(_MOST_IN_A_REQUEST)]
            dra.publish(node, nics, NIC_DRIVER, slices=2 if self._maybe(0.1) else 1)
        link = devices.device("link-0")
        dra.publish(None, [link], FABRIC_DRIVER, pool="fabric", allNodes=True)
        if self._alpha:
            chosen = {"driver": GPU_DRIVER, "pool": "n0", "device": "gpu-1"}
            rule = {"deviceSelector": chosen, "taint": self._chance.choice(_TAINTS)}
            body = {"metadata": {"name": "rule"}, "spec": rule}
            dra.cluster.create("resource.k8s.io/v1alpha3/devicetaintrules", body, team=None)

    def _publish_gpus(self, dra, node):
        """A node has at most one card that is cut on demand."""
        kinds = ["whole", "whole", "other", "cut"] + ["shared", "shared"] * self._alpha
        chosen = self._chance.choices(kinds, k=self._chance.randint(_MOST_IN_A_REQUEST, 4))
        cards = [self._card(node, index, kind) for index, kind in enumerate(chosen)]
        if not self._alpha:
            for index, offered in enumerate(cards):
                dra.publish(node, offered, part=index, slices=len(cards))
            return
        fields = {}
        if self._maybe(0.6):
            counters, cards[-1] = devices.partitionable_gpu(node, len(cards) - 1)
            fields["sharedCounters"] = [counters]
        dra.publish(node, [self._maybe_tainted(each) for card in cards for each in card], **fields)

    def _card(self, node, index, kind):
        if kind == "cut":
            layout = [("1g.10gb", 0), ("1g.10gb", 1), ("2g.20gb", 2), ("3g.40gb", 4)]
            return [devices.mig_slice(node, index, *each) for each in layout]
        if kind == "shared":
            memory = self._chance.choice(["80Gi", "48Gi"])
            return [devices.shareable_gpu(node, index, memory)]
        if kind == "other":
            older = {"driverVersion": {"version": "99.1.0"}}
            return [devices.gpu(node, index, _A100, "40Gi", older)]
        return [devices.gpu(node, index)]

    def _nic(self, port):
        attributes = {"port": port, "rdma": self._maybe(0.6), _ROOT: f"pci0000:{port:02x}"}
        if not (self._alpha and self._maybe(0.5)):
            return self._maybe_tainted(devices.device(f"nic-{port}", attributes, {"speed": "100G"}))
        policy = {"default": "10G", "validValues": ["10G", "25G", "50G"]}
        if self._maybe(0.5):
            policy = {"default": "20G", "validRange": {"min": "5G", "max": "65G", "step": "15G"}}
        speed = {"value": "100G", "requestPolicy": policy}
        return devices.device(
            f"nic-{port}", attributes, {"speed": speed}, allowMultipleAllocations=True
        )

    def _maybe_tainted(self, device):
        is_tainted = self._alpha and self._maybe(0.12)
        return device | {"taints": [self._chance.choice(_TAINTS)]} if is_tainted else device

    def pod(self):
        """Return the specs of a pod's claims, and how many GPUs it asks for as a resource."""
        if self._alpha and self._maybe(0.08):
            nic = devices.claim_spec(devices.request(name="nic", of="nic"))
            return [nic] * self._maybe(0.5), self._chance.randint(1, 2)
        while True:
            specs = [self._claim() for _ in range(self._chance.choice([1, 1, 1, 2]))]
            requests = [each for spec in specs for each in spec["devices"]["requests"]]
            ways = [each.get("firstAvailable") or [each["exactly"]] for each in requests]
            if sum(max(way.get("count", 2) for way in some) for some in ways) <= _MOST_DEVICES:
                return specs, 0

    def _claim(self):
        chance = self._chance
        requests = [self._request(f"r{number}") for number in range(chance.choice([1, 1, 2, 2, 3]))]
        names = [each["name"] for each in requests]
        names += [f"{r['name']}/{w['name']}" for r in requests for w in r.get("firstAvailable", ())]

        def some_requests():
            return chance.sample(names, chance.randint(0, min(2, len(names))))

        constraints, config = [], []
        while self._maybe(0.3):
            kind = chance.choice(["matchAttribute", "distinctAttribute"][: 1 + self._alpha])
            of_gpus = [f"{GPU_DRIVER}/{name}" for name in ("parentUUID", "type", "driverVersion")]
            attribute = chance.choice([_ROOT, _ROOT, _ROOT, *of_gpus, f"{NIC_DRIVER}/rdma"])
            constraints.append({kind: attribute, "requests": some_requests()})
        while self._maybe(0.3):
            config.append(_opaque(f"own-{len(config)}") | {"requests": some_requests()})
        return devices.claim_spec(*requests, constraints=constraints, config=config)

    def _request(self, name):
        if self._maybe(0.25):
            ways = [self._way() | {"name": f"w{n}"} for n in range(self._chance.randint(2, 3))]
            return devices.first_available(*ways, name=name)
        admin = {"adminAccess": True} if self._maybe(0.08) else {}
        return {"name": name, "exactly": self._way() | admin}

    def _way(self):
        chance = self._chance
        classes = [*_OF_GPUS, "nic", devices.CHANNEL_CLASS, "fabric"]
        [of] = chance.choices(classes, [12, 12, 8, 10, 2, 1])
        selectors = _GPU_SELECTORS if of in _OF_GPUS else _NIC_SELECTORS if of == "nic" else {}
        where = chance.sample(list(selectors), chance.choice([0, 0, 1, 1, 2]) if selectors else 0)
        fields = {}
        if self._alpha and self._maybe(0.3):
            fields["tolerations"] = chance.sample(_TOLERATIONS, chance.randint(1, 2))
        if self._alpha and selectors and self._maybe(0.35):
            amounts = {"speed": chance.choice(["1G", "25G", "36G", "60G", "70G"])}
            if of in _OF_GPUS:
                amounts = {"memory": chance.choice(["1G", "10Gi", "24Gi", "40Gi", "50Gi"])}
            fields["capacity"] = {"requests": amounts}
        count = chance.choice([1, 1, 1, 1, 1, 2, 2, _MOST_IN_A_REQUEST, "All"]) if selectors else 1
        return devices.choice(count, of, where, **fields)
