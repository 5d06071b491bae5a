"""Selectors mean what they do in Kubernetes, and a bad one harms only its own request."""

import subprocess
import sys

import pytest

from giveway._kube.objects import dra
from giveway._kube.translate.dra.cel.evaluator import Evaluator
from giveway._kube.translate.dra.offers import REQUESTS
from giveway._kube.translate.not_schedulable import NotSchedulable
from tests.drivers.kubernetes.harness.devices import (
    channel,
    choice,
    first_available,
    gpu,
    request,
    resource_slice,
)
from tests.kube.translate.dra.fleet import ANY, NVIDIA, Fleet, spec_of

MEMORY = "device.capacity['gpu.nvidia.com'].memory"
TRUE = [
    "device.driver == 'gpu.nvidia.com' && !device.allowMultipleAllocations",
    f"{NVIDIA}.productName.lowerAscii().matches('^.*h100.*$')",
    f"{NVIDIA}['brand'] in ['Nvidia'] && {NVIDIA}.productName.split(' ')[1] == 'H100'",
    "device.attributes['resource.kubernetes.io'].pcieRoot.startsWith('pci')",
    f"cel.bind(g, {NVIDIA}, g.type == 'gpu' && g.index < 1.5 && g.healthy)",
    f"{NVIDIA}.?absent.orValue('x') == 'x' && !has({NVIDIA}.absent) && has({NVIDIA}.uuid)",
    f"{NVIDIA}.size() == 11 && {NVIDIA}.exists(name, name == 'uuid')",
    f"{NVIDIA}.absent == 1 || true",
    # A domain that the device lacks is empty, and is not among its domains.
    "!has(device.attributes['other.io'].x) && device.capacity['other.io'].size() == 0",
    "!('other.io' in device.attributes && device.attributes['other.io'].x == 1)",
    "!device.attributes.exists(d, d == 'other.io') && !has(device.attributes['other.io'].x)",
    "cel.bind(name, 'other' + '.io', device.attributes[name].size() == 0)",
    "cel.bind(other, device.attributes['other.io'], other.?x.orValue(1) == 1)",
    "!('x' in device.attributes['other.io']) && 'gpu.nvidia.com' in device.capacity",
    f"{MEMORY}.compareTo(quantity('40Gi')) >= 0 && {MEMORY}.isLessThan(quantity('80Gi'))",
    f"{MEMORY} == quantity('85520809984') && {MEMORY}.asInteger() == 81559 * 1024 * 1024",
    "quantity('1k') == quantity('1e3') && quantity('500m').add(1) == quantity('1.5')",
    "quantity('1Ki').sub(quantity('1k')).asInteger() == 24 && sign(quantity('-1')) == -1",
    "!quantity('1.5').isInteger() && quantity('1.5').asApproximateFloat() == 1.5",
    "quantity('7Ei').isGreaterThan(quantity('6Ei')) && isQuantity('1.3G') && !isQuantity('1GB')",
    f"{NVIDIA}.driverVersion.isGreaterThan(semver('580.99.0'))",
    f"{NVIDIA}.cudaComputeCapability == semver('v09', true)",
    f"{NVIDIA}.driverVersion.minor() == 105",
    "semver('1.0.0-rc.2').isLessThan(semver('1.0.0-rc.10'))",
    "semver('1.0.0-rc.1').compareTo(semver('1.0.0')) == -1 && semver('1.2.3').patch() == 3",
    "semver('1.0.0-1').isLessThan(semver('1.0.0-a')) && semver('1.0.0+a') == semver('1.0.0+b')",
    "!isSemver('1.0') && isSemver('1.0', true) && !isSemver('01.0.0') && !isSemver('1-a', true)",
    f"{NVIDIA}.links.includes(2) && !{NVIDIA}.links.includes(true) && {NVIDIA}.index.includes(1)",
    f"{NVIDIA}.links.sum() == 3 && {NVIDIA}.links.max() == 2 && {NVIDIA}.links.isSorted()",
    "sets.contains([1, 2], [2]) && sets.intersects([1], [1, 3]) && !sets.equivalent([1], [1, 2])",
    f"{NVIDIA}.productName.find('[0-9]+') == '100' && 'a1b22'.findAll('[0-9]+') == ['1', '22']",
]
DOUBLING = "".join(f"cel.bind(s{n + 1}, {'+'.join([f's{n}'] * 12)}, " for n in range(9))
SLOW = "lists.range(9000).all(n, !'{}'.matches('^(a?){{' + string(n % 900) + '}}b'))"
RUNAWAY = {
    "loops too many times": "lists.range(200).all(a, lists.range(200).all(b, true))",
    "takes too much memory": f"cel.bind(s0, [device.driver], {DOUBLING}s9.size() > 0{')' * 10}",
    "takes too long": SLOW.format("a" * 900),
}


def where(*expressions, count=1):
    return request(count, of=ANY, where=expressions)


@pytest.fixture(scope="module")
def one_card():
    fleet = Fleet()
    more = {"index": 1, "healthy": True, "links": {"ints": [1, 2]}, "numaNode": 0}
    fleet.publish("a", [gpu("a", 0, attributes=more)])
    yield fleet
    fleet.offers.close()


@pytest.mark.parametrize("expression", TRUE)
def test_what_a_selector_can_say(one_card, expression):
    assert list(one_card.offered(where(expression))) == ["gpu-0"]
    assert not one_card.offered(where(f"!({expression})"))


@pytest.mark.parametrize(
    ("expression", "reason", "words"),
    [
        (f"{NVIDIA}.prodcutName == 'x'", "InvalidRequest", 'gpu-0: Key not found in map : "prod'),
        (f"{NVIDIA}.brand", "InvalidRequest", "neither true nor false"),
        (f"{MEMORY}.isLessThan(quantity('1GB'))", "InvalidRequest", "'1GB' is not a quantity"),
        (f"{NVIDIA}.driverVersion == semver('580')", "InvalidRequest", "not a semantic version"),
        (f"{NVIDIA}.driverVersion.isLessThan(quantity('1'))", "InvalidRequest", "a version is"),
        ("isURL('x')", "Unsupported", "undeclared reference to 'isURL'"),
        *((expression, "InvalidRequest", words) for words, expression in RUNAWAY.items()),
    ],
    ids=lambda text: text[:30],
)
def test_a_bad_selector_is_refused_with_its_cause_and_others_go_on(
    one_card, expression, reason, words
):
    refusal = one_card.refusal(where(expression))
    assert refusal.startswith(f"{reason}: the request c/gpu has a selector")
    assert words in refusal
    assert one_card.offered(where(f"{len(expression)} > 0"))


def test_a_class_shields_a_request_and_one_odd_device_does_not_hold_it(fleet):
    fleet.with_nvidia_classes()
    fleet.publish("a", [gpu("a", 0, attributes={"rack": 1}), gpu("a", 1)])
    fleet.publish("b", [gpu("b", 0, attributes={"rack": 1})])
    fleet.publish("b", [channel()], driver="compute-domain.nvidia.com")
    in_rack = f"{NVIDIA}.rack == 1"
    assert list(fleet.offered(request(where=in_rack))) == ["gpu-0"]
    assert not fleet.offered(request("All", where=in_rack), "a")
    assert list(fleet.offered(request("All", where=in_rack), "b")) == ["gpu-0"]

    wrong, right = choice(name="wrong", where=f"{NVIDIA}.absent"), choice(name="right")
    assert "c/gpu/wrong has a selector" in fleet.refusal(first_available(wrong, right))
    assert fleet.refusal(first_available(right, wrong)) is None


def test_a_selector_is_evaluated_once_for_each_value_that_it_reads(fleet, monkeypatch):
    evaluated = []
    begin = Evaluator.begin
    monkeypatch.setattr(
        Evaluator, "begin", lambda self, each: (evaluated.extend(each.devices), begin(self, each))
    )
    for node in "abc":
        fleet.publish(node, [gpu(node, index) for index in range(8)])
    by_product = where(f"{NVIDIA}.productName.contains('H100')")
    assert len(fleet.offered(by_product, "c")) == 8
    assert len(evaluated) == 1

    fleet.settle()
    assert fleet.publish("d", [gpu("d", 0), gpu("d", 1, product="NVIDIA L4")]) == ({"d"}, set())
    assert list(fleet.offered(by_product, "d")) == ["gpu-0"]
    assert len(evaluated) == 2


def test_a_selector_that_is_slow_over_many_devices_is_not_waited_for(fleet):
    slices = [
        resource_slice(f"n{n}", "gpu.nvidia.com", f"n{n}", nodeName=f"n{n}", devices=devices)
        for n in range(100)
        for devices in [[gpu(f"n{n}", index) for index in range(8)]]
    ]
    fleet.put(dra.SLICES, *slices)
    slow = where(f"lists.range(9000).all(n, !{NVIDIA}.uuid.matches('^x' + string(n)))")
    with pytest.raises(NotSchedulable, match="being evaluated"):
        fleet.offers.claims_of([("c", spec_of(slow))], fleet.lister)
    [key] = [each for each in fleet.lister.keys_read if each[0] is REQUESTS]
    assert fleet.offers.is_busy

    assert key in fleet.settle()[1]
    assert "takes too long" in fleet.refusal(slow)


def test_a_child_that_is_killed_is_replaced(fleet):
    fleet.publish("a", [gpu("a", 0)])
    assert fleet.offered(where("1 == 1"))
    fleet.offers._selectors._evaluator._child.kill()
    assert fleet.offered(where("2 == 2"))


def test_a_selector_is_tried_again_if_no_child_could_be_started(fleet, monkeypatch):
    with monkeypatch.context() as patched:
        patched.setattr(sys, "executable", "/absent")
        fleet.with_nvidia_classes(extended=True).publish("a", [gpu("a", 0)])
        assert "could not be evaluated" in fleet.refusal(1)

    fleet.offers.retry_selectors()

    nodes, keys = fleet.settle()
    assert nodes == {"a"}
    assert keys & fleet.lister.keys_read
    assert list(fleet.offered(request())) == ["gpu-0"]


def test_without_the_library_gpus_are_counted_and_a_selector_names_the_extra(fleet, monkeypatch):
    monkeypatch.setitem(sys.modules, "cel_expr_python", None)
    fleet.with_nvidia_classes().publish("a", [gpu("a", 0)])
    assert len(fleet.node().devices) == 1
    assert fleet.refusal(1).endswith("pip install 'giveway[dra]'")


def test_the_scheduler_itself_never_imports_the_library():
    code = (
        "import sys, giveway._kube.translate.dra.offers, giveway._drivers.kubernetes.server;"
        "sys.exit('cel_expr_python' in sys.modules)"
    )
    subprocess.run([sys.executable, "-c", code], check=True)
