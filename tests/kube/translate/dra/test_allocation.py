"""The engine's choice is written as kube-scheduler would write it."""

import msgspec
import pytest

from giveway._kube.objects import dra
from giveway._kube.objects.core import Pod
from giveway._kube.translate.dra import extended
from giveway._kube.translate.not_schedulable import NotSchedulable
from tests.drivers.kubernetes.harness.devices import (
    GPU_DRIVER,
    choice,
    device_class,
    first_available,
    gpu,
    request,
    shareable_gpu,
)
from tests.kube.translate.dra.fleet import ANY, spec_of

GPU = "nvidia.com/gpu"


def opaque(word):
    return {"opaque": {"driver": GPU_DRIVER, "parameters": {"word": word, "more": [1, None]}}}


def test_results_carry_their_copies(fleet):
    conditions = {"bindingConditions": ["Ready"], "bindingFailureConditions": ["Failed"]}
    fleet.publish("a", [gpu("a", 0, **conditions), shareable_gpu("a", 1)])
    tolerations = [{"key": "k", "operator": "Exists", "tolerationSeconds": 0}]
    spec = spec_of(
        request(name="admin", of=ANY, adminAccess=True, tolerations=tolerations),
        request(name="part", of=ANY, capacity={"requests": {"memory": "1G"}}),
    )
    given = [("part", "gpu-1"), ("admin", "gpu-0")]
    allocation, again = (fleet.allocation(spec, given) for _ in range(2))
    share_ids = {each["devices"]["results"][1].pop("shareID") for each in (allocation, again)}
    assert len(share_ids) == 2

    place = {"driver": GPU_DRIVER, "pool": "a"}
    first = {"request": "admin", "device": "gpu-0", "adminAccess": True, "tolerations": tolerations}
    second = {"request": "part", "device": "gpu-1", "consumedCapacity": {"memory": "954Mi"}}
    by_name = {"key": "metadata.name", "operator": "In", "values": ["a"]}
    assert allocation == {
        "devices": {"results": [place | first | conditions, place | second]},
        "nodeSelector": {"nodeSelectorTerms": [{"matchFields": [by_name]}]},
    }


def test_configuration_is_copied_for_the_requests_that_were_chosen(fleet):
    fleet.publish("a", [gpu("a", 0), gpu("a", 1)])
    classes = [device_class(name, config=[opaque(name)]) for name in ("used", "unused")]
    fleet.put(dra.DEVICE_CLASSES, *classes)
    spec = spec_of(
        first_available(choice(of="unused", name="x"), choice(of="used", name="y")),
        request(name="other", of=ANY),
        config=[
            opaque("all"),
            opaque("not chosen") | {"requests": ["gpu/x"]},
            opaque("parent") | {"requests": ["gpu"]},
            opaque("each") | {"requests": ["gpu/y", "other"]},
        ],
    )
    allocation = fleet.allocation(spec, [("gpu/y", "gpu-0"), ("other", "gpu-1")])
    assert allocation["devices"]["config"] == [
        {"source": "FromClass", "requests": ["gpu/y"], **opaque("used")},
        {"source": "FromClaim", **opaque("all")},
        {"source": "FromClaim", "requests": ["gpu"], **opaque("parent")},
        {"source": "FromClaim", **opaque("each")},
    ]


@pytest.mark.parametrize(
    ("devices", "words"),
    [
        ([gpu("a", 1)], "is no longer on a"),
        ([gpu("a", 0, taints=[{"key": "k", "effect": "NoExecute"}])], "has been tainted"),
        ([gpu("a", 0)] * 2, "twice"),
    ],
)
def test_a_device_that_has_changed_since_it_was_chosen_is_not_written(fleet, devices, words):
    fleet.publish("a", devices)
    with pytest.raises(NotSchedulable, match=words):
        fleet.allocation(spec_of(request(of=ANY)), [("gpu", "gpu-0")])


def test_the_newest_class_serves_an_extended_resource(fleet):
    for name, year in [("old", 2020), ("new-b", 2021), ("new-a", 2021)]:
        manifest = device_class(name, extendedResourceName=GPU)
        manifest["metadata"]["creationTimestamp"] = f"{year}-01-01T00:00:00Z"
        fleet.put(dra.DEVICE_CLASSES, manifest)
    assert extended.class_of(GPU, fleet.lister).metadata.name == "new-a"
    assert extended.class_of(f"{extended.CLASS_PREFIX}old", fleet.lister).metadata.name == "old"
    assert extended.class_of("example.com/other", fleet.lister) is None


@pytest.mark.parametrize(
    ("init", "main", "expected"),
    [
        ({}, {"a": 2, "b": 0, "c": 1}, [(2, ["a"]), (1, ["c"])]),
        ({"fetch": 1}, {"a": 2}, [(2, ["a", "fetch"])]),
        ({"fetch": 3}, {"a": 2}, [(2, ["a", "fetch"]), (1, ["fetch"])]),
        ({"sidecar": 1, "fetch": 2}, {"a": 2}, [(1, ["sidecar"]), (2, ["a", "fetch"])]),
    ],
)
def test_the_claim_for_extended_resources_has_as_many_devices_as_the_pod_asks_for(
    fleet, init, main, expected
):
    def containers(amounts):
        return [
            {"name": name, "resources": {"limits": {GPU: amount}}}
            | ({"restartPolicy": "Always"} if name == "sidecar" else {})
            for name, amount in amounts.items()
        ]

    fleet.put(dra.DEVICE_CLASSES, device_class("cards", extendedResourceName=GPU))
    spec = {"initContainers": containers(init), "containers": containers(main)}
    pod = msgspec.convert({"spec": spec}, Pod)
    assert extended.extended_claim(pod, ["memory"], fleet.lister) is None
    claim = extended.extended_claim(pod, ["memory", GPU], fleet.lister)
    assert [
        (
            each.exactly.count,
            [row["containerName"] for row in claim.mappings if row["requestName"] == each.name],
        )
        for each in claim.spec.devices.requests
    ] == expected

    ids = [f"gpu-{number}" for number in range(sum(count for count, _ in expected))]
    assert [each.device for each in extended.with_gpus(claim, ids)] == ids


def test_a_nics_request_has_one_name_whether_or_not_the_gpus_are_claimed_too(fleet):
    nic = "rdma/nic"
    classes = [device_class(name[:4], extendedResourceName=name) for name in (GPU, nic)]
    fleet.put(dra.DEVICE_CLASSES, *classes)
    container = {"name": "main", "resources": {"limits": {GPU: 1, nic: 1}}}
    pod = msgspec.convert({"spec": {"containers": [container]}}, Pod)
    [alone] = extended.extended_claim(pod, [nic], fleet.lister).mappings
    assert alone in extended.extended_claim(pod, [GPU, nic], fleet.lister).mappings
