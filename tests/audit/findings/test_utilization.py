"""These tests check when telemetry shows a job to be idle, busy or unknown."""

import pytest

from tests.audit.dumps import H100, TIME_SLICED, found_in
from tests.prometheus import ENGINE, UTIL, series

MIG = {"nvidia.com/gpu.product": "NVIDIA-A100-SXM4-40GB-MIG-1g.5gb"}
BLANK = 9223372036854775794


def test_any_one_busy_signal_vetoes_idleness_with_a_warning(dump):
    dump.node("a-1").pod("stuck", 1, "a-1", [99]).pod("decodes", 1, "a-1", [0])
    dump.values[series(ENGINE, "a-1", 0, "a/stuck")] = 0
    dump.values[series("DCGM_FI_DEV_DEC_UTIL", "a-1", 1, "a/decodes")] = 60

    report = dump.audit()

    assert report["findings"] == []
    assert any("stays at 0 while the other is high" in note for note in report["notes"])


@pytest.mark.parametrize(
    ("values", "idle", "unknown"),
    [
        ({ENGINE: 0.99}, 0, 0),
        ({ENGINE: 0.99, UTIL: BLANK}, 0, 0),
        ({ENGINE: 0.01, UTIL: BLANK}, 0.142, 0),
        ({UTIL: BLANK, "DCGM_FI_PROF_DRAM_ACTIVE": 0}, 0, 0.142),
        ({ENGINE: "NaN"}, 0, 0.142),
        ({ENGINE: BLANK, UTIL: 0}, 0, 0.142),
    ],
)
def test_a_mig_slice_is_judged_by_its_engine_and_a_blank_is_unknown(dump, values, idle, unknown):
    dump.node("a-1", 7, MIG).pod("sliced", 1, "a-1")
    own = {"GPU_I_ID": 13, "GPU_I_PROFILE": "1g.5gb"}
    dump.values = {series(name, "a-1", 0, "a/sliced", **own): n for name, n in values.items()}
    dump.values[series(ENGINE, "a-1", 0)] = 0.5

    report = dump.audit()

    assert (report["wasted"]["gpus"], report["use_unknown"]["gpus"]) == (idle, unknown)


@pytest.mark.parametrize(("other_card", "idle"), [(80, 0), (None, 0), (0, 0.5)])
def test_a_sharing_pod_is_idle_only_if_every_card_that_it_might_be_on_is(dump, other_card, idle):
    dump.node("a-1", 8, TIME_SLICED).pod("one", 1, "a-1").pod("two", 1, "a-1")
    dump.values[series(UTIL, "a-1", 1, "a/one")] = 0
    if other_card is not None:
        dump.values[series(UTIL, "a-1", 0, "a/two")] = 0
        dump.values[series(UTIL, "a-1", 0)] = other_card

    report = dump.audit()

    assert (report["wasted"]["gpus"], report["fleet"]["gpus"]) == (idle, 2)


@pytest.mark.parametrize(
    ("labels", "is_believed"),
    [
        ({"pod": "exporter-x", "exported_namespace": "a", "exported_pod": "p"}, True),
        ({"namespace": "", "pod": "", "pod_namespace": "a", "pod_name": "p"}, True),
        ({"Hostname": "", "hostname": "a-1.example.com"}, True),
        ({"Hostname": ""}, True),
        ({"Hostname": "exporter-x"}, True),
        ({"Hostname": "a-2"}, False),
        ({"Hostname": "another-clusters-node"}, False),
        ({"pod": "exporter-x"}, False),
    ],
)
def test_a_series_counts_for_a_pod_only_if_it_can_be_that_pods(dump, labels, is_believed):
    dump.node("a-1", labels=H100).node("a-2").pod("p", 1, "a-1").pod("exporter-x", 0, "a-1")
    dump.values[series(UTIL, "a-1", 0, "a/p", **labels)] = 0

    assert found_in(dump.audit()) == ({"a/p": ("idle", 1)} if is_believed else {})
