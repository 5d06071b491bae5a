"""Claims become the engine's requests, and the offers for them allow what Kubernetes would."""

import random
from collections import Counter

import pytest

from giveway._kube.objects import dra
from giveway._kube.objects.quantity import thousandths
from giveway._kube.translate.dra.offers import REQUESTS
from giveway._model.claims import AttributeRule
from giveway._model.resources import UNPARTITIONED, DeviceState, Node
from tests.drivers.kubernetes.harness.devices import (
    MIG_CLASS,
    choice,
    device,
    device_class,
    first_available,
    gpu,
    partitionable_gpu,
    request,
    resource_slice,
    shareable_gpu,
)
from tests.engine.claims import has_room
from tests.kube.translate.dra.fleet import ANY, NVIDIA, allocated, spec_of

ANY_DEVICE = request(of=ANY)
ROOT = "resource.kubernetes.io/pcieRoot"
BROKEN = {"key": "broken", "value": "yes", "effect": "NoSchedule"}


def taking(**amounts):
    return request(of=ANY, capacity={"requests": amounts})


def test_requests_alternatives_and_constraints(fleet):
    fleet.with_nvidia_classes().publish("a", [gpu("a", 0)])
    fleet.publish("a", [device("nic", {ROOT: "pci0000:00"})], driver="net")
    fleet.put(dra.DEVICE_CLASSES, device_class("nic", "device.driver == 'net'"))
    requests = [
        first_available(choice(2, name="two"), choice("All", name="all")),
        request(name="nic", of="nic"),
    ]
    constraints = [
        {"matchAttribute": ROOT},
        {"distinctAttribute": "gpu.nvidia.com/uuid", "requests": ["gpu/two"]},
        {"matchAttribute": "gpu.nvidia.com/brand", "requests": ["gpu"]},
    ]
    claims = fleet.claims(*requests, constraints=constraints)
    assert [[(each.name, each.count) for each in choices] for choices in claims.requests] == [
        [("c/gpu/two", 2), ("c/gpu/all", None)],
        [("c/nic", 1)],
    ]
    assert claims.rules == (
        AttributeRule(ROOT, ("c/gpu/two", "c/gpu/all", "c/nic")),
        AttributeRule("gpu.nvidia.com/uuid", ("c/gpu/two",), distinct=True),
        AttributeRule("gpu.nvidia.com/brand", ("c/gpu/two", "c/gpu/all")),
    )
    assert (claims.gpu_count, claims.may_do_without) == (2, False)
    assert claims == fleet.claims(*requests, constraints=constraints)

    [card], [nic] = (fleet.node().offers[choices[0].key] for choices in claims.requests)
    assert card.attributes[ROOT] == nic.attributes[ROOT]
    assert card.attributes["gpu.nvidia.com/brand"] == "string:Nvidia"
    assert card.location == nic.location
    assert has_room(fleet.node(), [card, nic])
    assert not has_room(fleet.node(), [nic, nic])


def test_values_of_different_types_differ_and_a_list_of_one_is_its_value(fleet):
    values = [1, "1", {"ints": [1]}, {"ints": [1, 2]}]
    fleet.publish("a", [device(f"d{n}", {"x": x}) for n, x in enumerate(values)], driver="net")
    offers = fleet.offered(ANY_DEVICE, constraints=[{"matchAttribute": "net/x"}])
    assert [each.attributes["net/x"] for each in offers.values()] == ["int:1", "string:1", "int:1"]


def test_a_pod_is_translated_again_only_when_what_it_could_get_changes(fleet):
    fleet.with_nvidia_classes()
    assert fleet.claims(4).gpu_count == 4
    assert fleet.claims(ANY_DEVICE).gpu_count == 0
    key = (REQUESTS, "", fleet.claims(ANY_DEVICE).requests[0][0].key)
    assert key in fleet.publish("a", [gpu("a", 0)])[1] & fleet.lister.keys_read
    assert fleet.claims(ANY_DEVICE).gpu_count == 1
    assert fleet.publish("b", [gpu("b", 0)]) == ({"b"}, set())

    fleet.offers.keep_only(lambda each: each == key)
    assert fleet.settle() == ({"a", "b"}, set())
    assert list(fleet.node().offers) == [key[2]]
    plain = Node("c", ())
    assert fleet.offers.with_devices(plain) is plain


@pytest.mark.parametrize(
    ("toleration", "is_offered"),
    [
        ({"key": "broken", "value": "yes"}, True),
        ({"key": "broken", "operator": "Exists", "effect": "NoSchedule"}, True),
        ({"operator": "Exists"}, True),
        ({"key": "broken", "value": "no"}, False),
        ({"key": "other", "operator": "Exists"}, False),
        ({"key": "broken", "operator": "Exists", "effect": "NoExecute"}, False),
    ],
)
def test_a_tainted_gpu_is_drained_unless_a_request_tolerates_it(fleet, toleration, is_offered):
    harmless = [{"key": "note", "effect": "None"}, {"key": "new", "effect": "Unknown"}]
    fleet.publish("a", [gpu("a", 0, taints=[BROKEN]), gpu("a", 1, taints=harmless)])
    assert ("gpu-0" in fleet.offered(request(of=ANY, tolerations=[toleration]))) == is_offered
    assert (fleet.node().devices[0].state is DeviceState.OPEN) == is_offered
    assert bool(fleet.offered(request("All", of=ANY, tolerations=[toleration]))) == is_offered
    assert list(fleet.offered(ANY_DEVICE)) == ["gpu-1"]


def test_a_rule_taints_the_devices_that_it_selects(fleet):
    for node in "ab":
        fleet.publish(node, [gpu(node, 0), gpu(node, 1)])

    def rule(**spec):
        return {"metadata": {"name": "rule"}, "spec": {"taint": BROKEN, **spec}}

    def offered():
        return [list(fleet.offered(ANY_DEVICE, node)) for node in "ab"]

    one = rule(deviceSelector={"pool": "a", "device": "gpu-0"})
    assert fleet.put(dra.TAINT_RULES, one)[0] == {"a"}
    assert offered() == [["gpu-1"], ["gpu-0", "gpu-1"]]
    fleet.put(dra.TAINT_RULES, rule(deviceSelector={}))
    assert offered() == [[], []]
    fleet.put(dra.TAINT_RULES, rule())
    assert offered() == [["gpu-0", "gpu-1"]] * 2


def test_admin_access_takes_nothing_and_has_a_device_once_in_a_claim(fleet):
    fleet.publish("a", [gpu("a", 0)])
    watching = request("All", of=ANY, adminAccess=True)
    offer = fleet.offered(watching)["gpu-0"]
    assert (offer.gpu, offer.share, offer.consumes) == ("", 0, ())
    assert fleet.claims(watching).gpu_count == 0
    [rule] = fleet.claims(watching, request(name="own", of=ANY)).rules
    assert (rule.choices, rule.distinct) == (("c/gpu", "c/own"), True)
    # These two may have one device between them, if it allows several allocations.
    rules = fleet.claims(watching, request(name="one", of=ANY), request(name="two", of=ANY)).rules
    assert [rule.choices for rule in rules] == [("c/gpu", "c/one"), ("c/gpu", "c/two")]


@pytest.mark.parametrize(
    ("policy", "asked", "taken", "share"),
    [
        (None, "20Gi", "20Gi", 250),
        (None, None, "80Gi", 1000),
        (None, "81Gi", None, None),
        ({"default": "8Gi"}, None, "8Gi", 100),
        ({"default": "0", "validRange": {"min": "0"}}, None, "0", 1000),
        ({"default": "0", "validRange": {"min": "0"}}, "0", "0", 1000),
        ({"default": "0", "validRange": {"min": "0"}}, "8Gi", "8Gi", 100),
        ({"validRange": {"min": "10Gi", "step": "4Gi"}}, "1Gi", "10Gi", 125),
        ({"validRange": {"min": "10Gi", "step": "4Gi"}}, "15Gi", "18Gi", 225),
        ({"validRange": {"min": "10Gi", "step": "4Gi", "max": "17Gi"}}, "15Gi", None, None),
        ({"validValues": ["10Gi", "27Gi"]}, "11Gi", "27Gi", 337),
        ({"validValues": ["10Gi", "27Gi"]}, "28Gi", None, None),
    ],
)
def test_a_capacity_is_rounded_up_and_its_share_down(fleet, policy, asked, taken, share):
    memory = {"value": "80Gi", "requestPolicy": policy}
    fleet.publish("a", [gpu("a", 0, memory=memory, allowMultipleAllocations=True)])
    wanted = taking(memory=asked) if asked else ANY_DEVICE
    offer = fleet.offered(wanted).get("gpu-0")
    assert (offer and offer.share) == share
    if offer:
        claim = allocated(fleet.allocation(spec_of(wanted), [("gpu", "gpu-0")]))
        assert thousandths(claim.results[0].consumed_capacity["memory"]) == thousandths(taken)
        [held] = fleet.inventory.claimed(claim, "c")
        assert (held.gpu, held.share, held.consumes) == (offer.gpu, offer.share, offer.consumes)


def test_a_card_in_a_number_of_shares(fleet):
    card = shareable_gpu("a", 0)
    card["capacity"]["memory"]["requestPolicy"] = {"default": "0", "validRange": {"min": "0"}}
    card["capacity"]["shares"] = {"value": "3", "requestPolicy": {"default": "1"}}
    fleet.publish("a", [card])
    plain, large = (fleet.offered(each)["gpu-0"] for each in (ANY_DEVICE, taking(memory="48Gi")))
    assert (plain.share, large.share) == (333, 600)
    assert has_room(fleet.node(), [large, plain])
    assert has_room(fleet.node(), [plain] * 3)
    assert not has_room(fleet.node(), [plain] * 4)
    assert not has_room(fleet.node(), [large] * 2)


def test_on_an_exclusive_device_a_capacity_is_only_the_least_that_it_must_have(fleet):
    fleet.publish("a", [gpu("a", 0, memory="16Gi"), gpu("a", 1)])
    assert {n: o.share for n, o in fleet.offered(taking(memory="20Gi")).items()} == {"gpu-1": 1000}
    assert not fleet.offered(taking(bandwidth="1"))


@pytest.mark.parametrize("is_shared", [False, True])
def test_partitions_fit_together_exactly_when_their_counters_do(fleet, is_shared):
    counters, devices = partitionable_gpu("a", 0)
    if is_shared:
        devices[0] = shareable_gpu("a", 0, consumesCounters=devices[0]["consumesCounters"])
    fleet.publish("a", devices, [counters])
    offers = fleet.offered(taking(memory="9Gi"))
    node = fleet.node()
    drawn = {each["name"]: each["consumesCounters"][0]["counters"] for each in devices}

    def is_valid(names):
        used = Counter()
        for name in set(names):
            used.update({key: thousandths(each["value"]) for key, each in drawn[name].items()})
        return all(
            used[key] <= thousandths(each["value"]) for key, each in counters["counters"].items()
        ) and all(names.count(n) <= (8 if is_shared and n == "gpu-0" else 1) for n in names)

    chance = random.Random(0)
    cases = [chance.choices(list(drawn), k=chance.randint(1, 5)) for _ in range(500)]
    cases += [["gpu-0"] * 8, ["gpu-0"] * 9, [name for name in drawn if "1g" in name]]
    assert 50 < sum(map(is_valid, cases)) < 450
    for names in cases:
        assert has_room(node, [offers[name] for name in names]) == is_valid(names), names


def test_the_placement_that_rules_out_the_fewest_others_comes_first(fleet):
    counters, devices = partitionable_gpu("a", 0)
    fleet.with_nvidia_classes().publish("a", devices, [counters])
    for profile, best in [("1g.10gb", "6"), ("3g.40gb", "4")]:
        offers = fleet.offered(request(of=MIG_CLASS, where=f"{NVIDIA}.profile == '{profile}'"))
        assert next(iter(offers)).endswith(best)


def test_a_class_serves_an_extended_resource_with_the_cards_that_it_would_give(fleet):
    def amount():
        return dict(fleet.node().extended).get("nvidia.com/gpu")

    fleet.with_nvidia_classes().publish("a", [gpu("a", 0), gpu("a", 1, taints=[BROKEN])])
    assert amount() is None
    fleet.with_nvidia_classes(extended=True)
    fleet.offers.keep_only(lambda key: False)
    assert amount() == 2
    assert [each.state for each in fleet.node().devices] == [DeviceState.OPEN, DeviceState.DRAINED]

    fleet.publish("a", [gpu("a", 0), gpu("a", 1, attributes={"type": "vfio"})])
    assert amount() == 1
    assert [each.slice == UNPARTITIONED for each in fleet.node().devices] == [True, False]

    counters = {"name": "power", "counters": {"watts": {"value": "700"}}}
    draws = {"consumesCounters": [{"counterSet": "power", "counters": {"watts": {"value": "400"}}}]}
    fleet.publish("a", [gpu("a", 0, **draws), gpu("a", 1, **draws)], [counters])
    assert amount() is None
    assert "not as nvidia.com/gpu" in fleet.offers.problems(Node("a", ()))[0]


def test_devices_that_several_nodes_can_reach_are_refused_by_name(fleet):
    by_name = {"key": "metadata.name", "operator": "In", "values": ["a"]}
    only_a = {"nodeSelectorTerms": [{"matchFields": [by_name]}]}
    anywhere = device("disk", allNodes=True)
    fleet.put(dra.SLICES, resource_slice("s", "net", "rack/1", devices=[anywhere]))
    assert fleet.refusal(ANY_DEVICE) == (
        "Unsupported: the request c/gpu matches the device net/rack/1/disk, which can be reached "
        "from several nodes. That is not supported."
    )
    local = [device("named", nodeName="a"), device("selected", nodeSelector=only_a)]
    fleet.put(dra.SLICES, resource_slice("s", "net", "rack/1", devices=[anywhere, *local]))
    assert list(fleet.offered(ANY_DEVICE)) == ["named", "selected"]
    assert fleet.inventory.device("net/rack/1/named")
    assert "net/rack/1/disk" in fleet.refusal(request("All", of=ANY))


def test_devices_that_take_more_than_their_own_node_has_are_refused_by_name(fleet):
    link = {"name": "link", "counters": {"lanes": {"value": "1"}}}
    draws = [{"counterSet": "link", "counters": link["counters"]}]
    ends = [device(node, nodeName=node, consumesCounters=draws) for node in "ab"]
    fleet.put(dra.SLICES, resource_slice("s", "net", "p", devices=ends, sharedCounters=[link]))
    assert "shares a counter with devices of other nodes" in fleet.refusal(ANY_DEVICE)
    cpus = [device("cpus", nodeName="a", nodeAllocatableResources={"cpu": {}})]
    fleet.put(dra.SLICES, resource_slice("s", "net", "p", devices=cpus))
    assert "takes some of its node's own CPUs" in fleet.refusal(ANY_DEVICE)


NINE_WAYS = [choice(of=ANY, name=f"n{number}") for number in range(9)]


@pytest.mark.parametrize(
    ("requests", "fields", "refusal"),
    [
        ([request(of="absent")], {}, "WaitingForClaim: the DeviceClass 'absent' does not exist"),
        ([request(of=ANY, allocationMode="Some")], {}, "has the allocationMode 'Some'"),
        ([request(of=ANY, selectors=[{"rego": {}}])], {}, "has a selector that is not in CEL"),
        ([{"name": "gpu"}], {}, "is neither exactly nor firstAvailable"),
        ([ANY_DEVICE], {"constraints": [{}]}, "neither matchAttribute nor distinctAttribute"),
        ([request(30, of=ANY), request(3, "more", of=ANY)], {}, "asks for 33 devices"),
        ([first_available(*NINE_WAYS, name=name) for name in "ab"], {}, "in more than 64 ways"),
    ],
)
def test_what_cannot_be_allocated_is_refused_by_name(fleet, requests, fields, refusal):
    assert refusal in fleet.refusal(*requests, **fields)


def test_no_more_is_offered_than_a_claim_can_hold(fleet):
    fleet.publish("a", [device(f"d{number}") for number in range(33)], driver="net")
    assert not fleet.offered(request("All", of=ANY))
    claims = fleet.claims(first_available(choice(33, ANY, name="x"), choice(2, ANY, name="y")))
    assert [each.name for each in claims.requests[0]] == ["c/gpu/y"]
