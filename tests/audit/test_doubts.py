"""An audit counts cards as they are, and says what it could not see in place of an all-clear."""

import json
import time

import pytest

from giveway import whatif
from giveway._audit.wording import headline
from giveway._web.pages import audit_page
from tests.audit.dumps import A_MONTH, ago, audit, found_in
from tests.prometheus import MEMORY, UTIL, series

GPU = "nvidia.com/gpu"
REGISTER = "hami.io/node-nvidia-register"
AS_JSON = json.dumps(
    [{"id": name, "count": 10, "devmem": 24000, "type": "NVIDIA-L4"} for name in ("GPU-x", "GPU-y")]
)
WITH_COMMAS = "GPU-x,10,24000,100,NVIDIA-L4,0,true:GPU-y,10,24000,100,NVIDIA-L4,0,true:"


def doubts_of(report):
    return {doubt["kind"]: doubt["figures"] for doubt in report["doubts"]}


def annotate_last(dump, annotations):
    dump.items[-1]["metadata"]["annotations"] = annotations


@pytest.mark.parametrize(
    ("offered", "labels", "annotations"),
    [
        (20, {}, {REGISTER: AS_JSON}),
        (20, {}, {REGISTER: WITH_COMMAS}),
        (20, {f"{GPU}.count": "2", f"{GPU}.replicas": "1"}, {REGISTER: "[cut sho"}),
        (6, {"karpenter.k8s.aws/instance-gpu-count": "2"}, {}),
        (96, {f"{GPU}.count": "2", f"{GPU}.replicas": "48"}, {}),
    ],
)
def test_a_node_has_no_more_gpus_than_cards(dump, file, offered, labels, annotations):
    annotate_last(dump.node("a-1", offered, labels), annotations)

    fleet = dump.audit()["fleet"]
    replay = whatif.simulate(file("submit,duration,gpus\n0,1,1"), nodes=dump.save())

    assert (fleet["gpus"], fleet["monthly_cost"], replay["fleet"]["gpus"]) == (2, 2 * A_MONTH, 2)


def test_under_hami_a_pod_holds_its_part_of_a_cards_memory(dump):
    annotate_last(dump.node("a-1", 20, {}), {REGISTER: AS_JSON})
    for name, given in (("all", "GPU-x,NVIDIA,24000,0:;"), ("part", ";GPU-y,NVIDIA,6000,30:;")):
        annotate_last(dump.pod(name, 1, "a-1"), {"hami.io/vgpu-devices-allocated": given})
    dump.pod("last", 0, "a-1", age=239)

    assert dump.audit()["held"]["gpus"] == 1.25
    assert whatif.simulate(dump.save())["history"]["gpu_hours"] == pytest.approx(1.25, abs=0.01)


def test_replicas_that_outlast_their_plugin_are_not_taken_for_cards(dump):
    dump.node("a-1", 0, {f"{GPU}.count": "2", f"{GPU}.replicas": "4"})
    for number in range(8):
        dump.pod(f"p{number}", 1, "a-1")

    assert dump.audit()["fleet"]["gpus"] == 2


@pytest.mark.parametrize(
    "labels",
    [{f"{GPU}.product": "L4-SHARED"}, {"cloud.google.com/gke-gpu-sharing-strategy": "mps"}],
)
def test_replicas_of_an_unknown_number_of_cards_get_no_price(dump, labels):
    report = dump.node("a-1", 8, labels).pod("idle", 1, "a-1", [0]).audit()

    assert "cards-unknown" in doubts_of(report)
    assert report["fleet"]["monthly_cost"] is None


def test_whole_gpus_that_telemetry_shows_to_be_one_card_get_no_price(dump):
    dump.node("a-1").pod("first", 1, "a-1", [0]).pod("second", 1, "a-1")
    dump.values[series(UTIL, "a-1", 0, "a/second")] = 0

    report = dump.audit()

    assert doubts_of(report) == {"cards-unknown": ["cost", "saving"]}
    assert report["wasted"]["monthly_cost"] is None


def test_signals_that_contradict_each_other_give_no_all_clear(dump):
    dump.node("a-1").pod("job", 1, "a-1", [0])
    dump.values[series("DCGM_FI_PROF_GR_ENGINE_ACTIVE", "a-1", 0, "a/job")] = 0.9

    assert doubts_of(dump.audit()) == {"unmeasured": ["waste", "use"]}


def test_cards_that_cannot_be_counted_get_no_price(dump):
    report = dump.node("a-1", 40).pod("idle", 1, "a-1", [0]).audit()

    assert doubts_of(report) == {"cards-unknown": ["cost", "saving"]}
    assert {each["monthly_cost"] for each in (report["fleet"], *report["findings"])} == {None}
    assert "$" not in headline(report) + audit_page(report)


def test_a_gpu_that_is_in_use_is_held_though_no_series_names_its_pod(dump):
    for card, (busy, memory) in enumerate([(0, 30_000), (97, 70_000), (0, 400)]):
        dump.values |= {series(UTIL, "n", card): busy, series(MEMORY, "n", card): memory}

    report = audit(dump.scrape())

    assert (report["held"]["gpus"], list(found_in(report).values())) == (2, [("idle", 1)])
    assert doubts_of(report) == {"unlisted": ["held", "waste"]}
    assert headline(report).startswith("At least 1 of 3 GPUs")


@pytest.mark.parametrize(
    ("add", "doubts"),
    [
        (lambda dump: dump, {"unlisted": ["held", "waste"]}),
        (lambda dump: dump.pod("unmeasured", 8, "a-1"), {"unmeasured": ["waste", "use"]}),
        (lambda dump: dump.pod("away", 8, "b-1"), {"unlisted": ["held", "waste"]}),
        (
            lambda dump: dump.node("b-1", 0, {f"{GPU}.count": "4"}).pod("cpu", 0, "a-1"),
            {"unlisted": ["held", "waste"]},
        ),
    ],
    ids=["no pods", "no telemetry", "a node is missing", "cards are not offered"],
)
def test_what_could_not_be_seen_gets_no_all_clear(dump, add, doubts):
    report = add(dump.node("a-1")).audit()

    assert doubts_of(report) == doubts
    assert headline(report) == "Whether any of 8 GPUs is wasted cannot be told."
    assert "Wasted, a month" not in audit_page(report)


def test_a_copy_of_a_saved_cluster_does_not_lengthen_its_waits(dump):
    dump.node("a-1").items[-1]["status"]["conditions"] = [
        {"type": "Ready", "status": "True", "lastHeartbeatTime": ago(100)}
    ]
    saved = dump.pod("old", 8, "a-1", age=101).save()

    assert audit(saved)["at"] == pytest.approx(time.time() - 100 * 3600, abs=900)


def test_a_price_for_a_model_that_is_not_there_is_pointed_out(dump):
    assert "'H200', so its price" in str(dump.node("a-1").audit("--price=H200=5")["notes"])
