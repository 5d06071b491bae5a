"""These tests audit files that were saved from real clusters."""

import json
import re

import pytest

from tests.audit.claims import claim, naming
from tests.audit.dumps import audit, found_in
from tests.prometheus import UTIL
from tests.support import ROOT

SAMPLES = ROOT.parent / "shared/samples"
has_samples = pytest.mark.skipif(not SAMPLES.exists(), reason="needs ../shared/samples")


@has_samples
@pytest.mark.parametrize(
    ("pattern", "gpus", "held", "idle"),
    [("plain-*", 8, 1, 1), ("prometheus-*", 16, 1, 1), ("mig-*", 0.142, 0.142, 0)],
)
def test_real_dcgm_samples(dump, pattern, gpus, held, idle):
    report = audit(*SAMPLES.glob(f"dcgm/{pattern}"))

    assert (report["fleet"]["gpus"], report["held"]["gpus"], report["wasted"]["gpus"]) == (
        gpus,
        held,
        idle,
    )


def facts_in(name):
    """The labels or the amounts of a sample, whichever way it writes them."""
    text = (SAMPLES / "k8s" / name).read_text()
    pairs = re.findall(r"^ *([\w./-]+)(?:=|: +)(\S+)$", text, re.MULTILINE)
    return json.loads(text) if name.endswith(".json") else dict(pairs)


@has_samples
@pytest.mark.parametrize(
    ("labels", "has", "gpus"),
    [
        ("node-labels-h100-whole.json", {"nvidia.com/gpu": "1"}, 1),
        ("node-labels-t4-timesliced.json", "node-capacity-t4-timesliced.json", 1),
        ("node-labels-a100-mig-mixed.txt", {"nvidia.com/mig-2g.10gb": "3"}, 6 / 7),
        ("node-labels-h100-mig-mixed.json", "describe-node-mig-mixed.txt", 8),
        ("node-labels-h100-whole.json", "describe-node-allocatable-p4de.txt", 8),
    ],
)
def test_real_node_samples(dump, labels, has, gpus):
    amounts = has if isinstance(has, dict) else facts_in(has)
    # These labels and amounts may be from different nodes.
    stated = facts_in(labels) | {"nvidia.com/gpu.count": str(round(gpus))}
    dump.node("n", 0, stated, has={k: v for k, v in amounts.items() if k[0].islower()})

    assert dump.audit()["fleet"]["gpus"] == pytest.approx(gpus, rel=0.006)


@has_samples
def test_real_resource_slices(dump):
    dump.pod("claims", 0, "gpu-node-1", **naming("two"))
    claim(dump, "two", "gpu-node-1", "gpu-0", "gpu-1")
    slices = (SAMPLES / "k8s/resourceslices-2x8xh100.yaml").read_text()
    dump.values = {f'{UTIL}{{UUID="{each}"}}': 0 for each in re.findall(r"GPU-[\w-]+", slices)}

    report = dump.audit(SAMPLES / "k8s/resourceslices-2x8xh100.yaml", dump.scrape())

    assert (report["fleet"]["gpus"], found_in(report)) == (16, {"a/claims": ("idle", 2)})
