"""The GPUs in slices are counted once each, under the names that a device plugin gives them."""

import msgspec
import pytest
from ruamel.yaml import YAML

from giveway._kube.objects import dra
from giveway._kube.translate.cards import cards_in
from giveway._kube.translate.dra.inventory import Inventory, nodes_allowed
from giveway._model.constraints import NODE_NAME, selects
from giveway._model.resources import Device, DeviceState
from tests.audit.readers.test_real_samples import SAMPLES, has_samples
from tests.drivers.kubernetes.harness.devices import (
    CHANNEL_CLASS,
    GPU_DRIVER,
    device,
    gpu,
    mig_slice,
    partitionable_gpu,
    request,
    resource_slice,
    shareable_gpu,
    uuid_of,
)
from tests.kube.translate.dra.fleet import ANY, NVIDIA, allocated, spec_of

H100 = "NVIDIA-H100-80GB-HBM3"
ANY_DEVICE = request(of=ANY)


def sizes(node):
    return {each.id.rpartition("/")[2]: each.slice.size for each in node.devices}


def holding(fleet, name, **fields):
    result = {"request": "gpu", "driver": GPU_DRIVER, "pool": "a", "device": name, **fields}
    [held] = fleet.inventory.claimed(allocated({"devices": {"results": [result]}}), "c")
    return held


@has_samples
def test_the_slices_of_a_real_cluster(fleet):
    text = (SAMPLES / "k8s/resourceslices-2x8xh100.yaml").read_text()
    fleet.with_nvidia_classes().put(dra.SLICES, *YAML(typ="safe").load(text)["items"])
    assert sorted(fleet.inventory.nodes()) == ["gpu-node-1", "gpu-node-2"]
    node = fleet.node("gpu-node-2")
    assert [(each.model, each.memory) for each in node.devices] == [(H100, 81559)] * 8
    assert len(set(fleet.inventory.uuids("gpu-node-2").values())) == 8

    recent = request(where=f"{NVIDIA}.cudaDriverVersion.major() >= 13")
    assert len({each.location for each in fleet.offered(recent, "gpu-node-2").values()}) == 8
    assert list(fleet.offered(request(of=CHANNEL_CLASS), "gpu-node-2")) == ["channel-0"]
    assert fleet.claims(request(of=CHANNEL_CLASS)).gpu_count == 0


def test_each_card_counts_once_however_it_is_listed(fleet):
    counters, placements = partitionable_gpu("a", 1)
    only_cut, [_, *partitions] = partitionable_gpu("a", 2)
    for_a_machine = device("gpu-vfio-0", {"type": "vfio", "uuid": uuid_of("a", "gpu-0")})
    static = [mig_slice("a", 3, "3g.40gb", 0), mig_slice("a", 3, "1g.10gb", 4)]
    devices = [for_a_machine, gpu("a", 0), *placements[::-1], *partitions, *static]
    fleet.publish("a", [*devices, shareable_gpu("a", 4)], [counters, only_cut])

    node = fleet.node()
    cards = dict.fromkeys(["gpu-0", "gpu-1", "gpu-2", "gpu-4"], 1000)
    assert sizes(node) == {**cards, "gpu-3-mig-3g40gb-9-0": 428, "gpu-3-mig-1g10gb-19-4": 142}
    assert {each.model for each in node.devices} == {H100}
    for name, card, share in [
        ("gpu-vfio-0", "gpu-0", 1000),
        ("gpu-1-mig-2g20gb-14-2", "gpu-1", 285),
        ("gpu-2-mig-1g10gb-19-6", "gpu-2", 142),
    ]:
        held = holding(fleet, name)
        assert (held.gpu, held.share) == (f"{GPU_DRIVER}/a/{card}", share)


def test_a_nodes_label_names_the_model_if_it_has_only_one(fleet):
    label = {"cloud.google.com/gke-accelerator": "nvidia-h100-80gb"}
    fleet.publish("a", [gpu("a", 0)])
    assert [each.model for each in fleet.node(**label).devices] == ["nvidia-h100-80gb"]
    fleet.publish("a", [gpu("a", 0), gpu("a", 1, product="Tesla T4 (rev. 2)")])
    assert [each.model for each in fleet.node(**label).devices] == [H100, "Tesla-T4-rev.-2"]


def test_amd_cards_and_their_partitions(fleet):
    product = {"productName": "AMD_Instinct_MI300X_OAM"}
    part = product | {"type": "amdgpu-partition", "parentPciAddr": "0000:05:00.0"}
    whole = device("gpu-0-128", product | {"type": "amdgpu"}, {"memory": "192Gi"})
    parts = [device(f"gpu-{n}-{128 + n}", part, {"memory": "24Gi"}) for n in range(1, 9)]
    fleet.publish("a", [whole, *parts], driver="gpu.amd.com")
    devices = fleet.node().devices
    assert [(each.slice.size, each.memory >> 10) for each in devices] == [
        (1000, 192),
        *[(125, 24)] * 8,
    ]
    assert {each.model for each in devices} == {"AMD_Instinct_MI300X_OAM"}
    assert cards_in(devices) == 2


def test_the_slices_of_an_older_version_are_counted():
    card = gpu("a", 0)
    old = {"driver": GPU_DRIVER, "nodeName": "a", "devices": [{"name": "gpu-0", "basic": card}]}
    inventory = Inventory([msgspec.convert({"spec": old}, dra.ResourceSlice)])
    assert [each.model for each in inventory.gpus("a", {})] == [H100]


def test_a_pool_that_is_being_updated_keeps_its_gpus_and_offers_none(fleet):
    def part(index, generation):
        spec = {"nodeName": "a", "devices": [gpu("a", index)]}
        return resource_slice(f"s{index}", GPU_DRIVER, "a", 2, generation, **spec)

    fleet.put(dra.SLICES, part(0, 1), part(1, 1), part(2, 0))
    assert list(fleet.offered(ANY_DEVICE)) == list(sizes(fleet.node())) == ["gpu-0", "gpu-1"]
    fleet.put(dra.SLICES, part(2, 0), gone=True)

    assert fleet.put(dra.SLICES, part(0, 2)) == ({"a"}, set())
    assert not fleet.offered(ANY_DEVICE)
    assert list(sizes(fleet.node())) == ["gpu-0", "gpu-1"]
    fleet.put(dra.SLICES, part(1, 2))
    assert len(fleet.offered(ANY_DEVICE)) == 2


@pytest.mark.parametrize(
    ("devices", "counters", "problem"),
    [
        ([gpu("a", 0), gpu("a", 0)], [], "lists the device gpu-0 twice"),
        (partitionable_gpu("a", 0)[1], [], "lacks the counter set gpu-0-counter-set"),
        (partitionable_gpu("a", 0)[1], [{"name": "gpu-0-counter-set"}], "lacks the counter memory"),
        ([gpu("a", 0)], [{"name": "twin"}] * 2, "lists the counter set twin twice"),
    ],
)
def test_an_invalid_pool_offers_nothing_and_says_why(fleet, devices, counters, problem):
    fleet.publish("a", devices, counters)
    fleet.publish("a", [device("nic")], driver="net")
    assert list(fleet.offered(ANY_DEVICE)) == ["nic"]
    assert not fleet.offered(request("All", of=ANY))
    assert problem in fleet.offers.problems(msgspec.structs.replace(fleet.node(), devices=()))[0]


def test_a_node_with_a_device_plugin_too_does_not_give_its_cards_twice(fleet):
    fleet.publish("a", [gpu("a", 0)])
    fleet.publish("a", [device("nic")], driver="net")
    [[choice]] = fleet.claims(ANY_DEVICE).requests
    both = fleet.node(devices=(Device(H100),))
    assert [each.state for each in both.devices] == [DeviceState.OPEN, DeviceState.DRAINED]
    assert [each.device for each in both.offers[choice.key]] == ["net/a/nic"]

    changed_over = fleet.node(devices=(Device(H100, DeviceState.FAILED),))
    assert [each.state for each in changed_over.devices] == [DeviceState.OPEN]


def test_what_claims_of_other_schedulers_hold(fleet):
    fleet.publish("a", [gpu("a", 0), shareable_gpu("a", 1)])
    assert holding(fleet, "gpu-0").share == 1000
    assert holding(fleet, "gpu-0", adminAccess=True).gpu == ""
    assert holding(fleet, "gpu-1", shareID="x", consumedCapacity={"memory": "20Gi"}).share == 250
    assert holding(fleet, "gpu-1").share == 1000
    # No slice lists these.
    assert holding(fleet, "gpu-7").share == 1000
    assert holding(fleet, "gpu-7-mig-3g40gb-9-0").share == 428


def test_a_claim_is_charged_the_same_while_its_driver_lists_nothing(fleet):
    counters, placements = partitionable_gpu("a", 0)
    fleet.publish("a", [*placements, shareable_gpu("a", 1)], [counters])
    quarter = request(name="part", of=ANY, capacity={"requests": {"memory": "20Gi"}})
    given = [("gpu", "gpu-0-mig-2g20gb-14-2"), ("part", "gpu-1")]
    claim = allocated(fleet.allocation(spec_of(ANY_DEVICE, quarter), given))
    before = fleet.inventory.claimed(claim, "c")

    fleet.publish("a", [])

    assert [(each.gpu, each.share) for each in fleet.inventory.claimed(claim, "c", before)] == [
        (f"{GPU_DRIVER}/a/gpu-0", 285),
        (f"{GPU_DRIVER}/a/gpu-1", 250),
    ]


def test_an_allocated_claim_ties_its_pods_to_a_node(fleet):
    fleet.publish("a", [gpu("a", 0)])
    claim = allocated(fleet.allocation(spec_of(ANY_DEVICE), [("gpu", "gpu-0")]))
    assert fleet.inventory.node_of(claim) == Inventory().node_of(claim) == "a"
    assert [selects(nodes_allowed(claim), {NODE_NAME: name}) for name in "ab"] == [True, False]
    assert nodes_allowed(allocated({})) is None
