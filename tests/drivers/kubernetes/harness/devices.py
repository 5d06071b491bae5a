"""This module builds the objects of Dynamic Resource Allocation, as NVIDIA's driver has them."""

import uuid

GPU_DRIVER = "gpu.nvidia.com"
CHANNEL_DRIVER = "compute-domain.nvidia.com"
GPU_CLASS = "gpu.nvidia.com"
MIG_CLASS = "mig.nvidia.com"
CHANNEL_CLASS = "compute-domain-default-channel.nvidia.com"
H100 = "NVIDIA H100 80GB HBM3"
_MEMORY_SLICES = 8
# For each profile: its id, its memory, its multiprocessors, its memory slices, and their starts.
_PROFILES = {
    "1g.10gb": (19, "9984Mi", 16, 1, range(7)),
    "2g.20gb": (14, "20096Mi", 32, 2, (0, 2, 4)),
    "3g.40gb": (9, "40448Mi", 60, 4, (0, 4)),
}
_TYPES = {bool: "bool", int: "int", str: "string"}


def device(name, attributes=None, capacity=None, **fields):
    """An attribute or a capacity is a plain value, or a mapping as the API has it."""
    return {
        "name": name,
        "attributes": {
            key: value if isinstance(value, dict) else {_TYPES[type(value)]: value}
            for key, value in (attributes or {}).items()
        },
        "capacity": {
            key: value if isinstance(value, dict) else {"value": str(value)}
            for key, value in (capacity or {}).items()
        },
        **fields,
    }


def uuid_of(node, name):
    return f"GPU-{uuid.uuid5(uuid.NAMESPACE_DNS, f'{node}.{name}')}"


def _card_attributes(index, product):
    return {
        "productName": product,
        "brand": "Nvidia",
        "architecture": "Hopper",
        "cudaComputeCapability": {"version": "9.0.0"},
        "driverVersion": {"version": "580.105.8"},
        "resource.kubernetes.io/pciBusID": f"0000:{0x10 + index:02x}:00.0",
        "resource.kubernetes.io/pcieRoot": f"pci0000:{index // 2:02x}",
    }


def gpu(node, index, product=H100, memory="81559Mi", attributes=None, **fields):
    """Each pair of cards has a PCIe root of its own."""
    name = f"gpu-{index}"
    own = _card_attributes(index, product) | {"type": "gpu", "uuid": uuid_of(node, name)}
    return device(name, own | (attributes or {}), {"memory": memory}, **fields)


def shareable_gpu(node, index, memory="80Gi", **fields):
    """A card whose memory is a consumable capacity. A claim that asks for none takes all."""
    policy = {"default": memory, "validRange": {"min": "1Mi", "max": memory, "step": "1Mi"}}
    capacity = {"value": memory, "requestPolicy": policy}
    return gpu(node, index, memory=capacity, allowMultipleAllocations=True, **fields)


def mig_slice(node, index, profile, start, product=H100, **fields):
    number, memory, multiprocessors, _, _ = _PROFILES[profile]
    name = f"gpu-{index}-mig-{profile.replace('.', '')}-{number}-{start}"
    attributes = _card_attributes(index, product) | {
        "type": "mig",
        "profile": profile,
        "uuid": uuid_of(node, name).replace("GPU", "MIG"),
        "parentUUID": uuid_of(node, f"gpu-{index}"),
    }
    capacity = {"memory": memory, "multiprocessors": multiprocessors}
    return device(name, attributes, capacity, **fields)


def partitionable_gpu(node, index):
    """Return a card's set of counters, and the card with every placement of its slices."""
    name = f"gpu-{index}-counter-set"

    def counters(memory, multiprocessors, memory_slices):
        amounts = {"memory": memory, "multiprocessors": multiprocessors}
        amounts |= {f"memory-slice-{each}": 1 for each in memory_slices}
        return {key: {"value": str(amount)} for key, amount in amounts.items()}

    def consuming(amounts):
        return {"consumesCounters": [{"counterSet": name, "counters": amounts}]}

    whole = counters("81559Mi", 132, range(_MEMORY_SLICES))
    devices = [gpu(node, index, **consuming(whole))]
    for profile, (_, memory, multiprocessors, size, starts) in _PROFILES.items():
        for start in starts:
            part = counters(memory, multiprocessors, range(start, start + size))
            devices.append(mig_slice(node, index, profile, start, **consuming(part)))
    return {"name": name, "counters": whole}, devices


def channel(number=0):
    return device(f"channel-{number}", {"type": "channel", "id": number})


def resource_slice(name, driver, pool, slices=1, generation=1, **spec):
    pool = {"name": pool, "generation": generation, "resourceSliceCount": slices}
    return {"metadata": {"name": name}, "spec": {"driver": driver, "pool": pool, **spec}}


def selectors(*expressions):
    return [{"cel": {"expression": each}} for each in expressions]


def device_class(name, *expressions, **spec):
    return {"metadata": {"name": name}, "spec": {"selectors": selectors(*expressions), **spec}}


def nvidia_classes():
    """A server with the gate off drops `extendedResourceName`."""

    def of_type(driver, kind):
        return f"device.driver == '{driver}' && device.attributes['{driver}'].type == '{kind}'"

    first_channel = f"{of_type(CHANNEL_DRIVER, 'channel')} && "
    first_channel += f"device.attributes['{CHANNEL_DRIVER}'].id == 0"
    return [
        device_class(GPU_CLASS, of_type(GPU_DRIVER, "gpu"), extendedResourceName="nvidia.com/gpu"),
        device_class(MIG_CLASS, of_type(GPU_DRIVER, "mig")),
        device_class(CHANNEL_CLASS, first_channel),
    ]


def choice(count=1, of=GPU_CLASS, where=(), **fields):
    """What `exactly` holds, or with a `name` one of `firstAvailable`. The count may be "All"."""
    amount = {"allocationMode": "All"} if count == "All" else {"count": count}
    expressions = [where] if isinstance(where, str) else where
    return {"deviceClassName": of, "selectors": selectors(*expressions), **amount, **fields}


def request(count=1, name="gpu", **fields):
    return {"name": name, "exactly": choice(count, **fields)}


def first_available(*choices, name="gpu"):
    return {"name": name, "firstAvailable": list(choices)}


def claim_spec(*requests, **fields):
    """A number stands for a request for so many GPUs. The fields are `constraints` and `config`."""
    requests = [each if isinstance(each, dict) else request(each) for each in requests or [1]]
    return {"devices": {"requests": requests, **fields}}


def claiming(*templates, named=(), gpus=0, asks=None):
    """The fields of a pod that has claims from these templates, and these named claims."""
    entries = [{"resourceClaimTemplateName": each} for each in templates]
    entries += [{"resourceClaimName": each} for each in named]
    entries = [{"name": f"c{index}", **entry} for index, entry in enumerate(entries)]
    limits = ({"nvidia.com/gpu": str(gpus)} if gpus else {}) | (asks or {})
    resources = {"limits": limits, "claims": [{"name": each["name"]} for each in entries]}
    return {
        "resourceClaims": entries,
        "containers": [{"name": "main", "image": "none", "resources": resources}],
    }
