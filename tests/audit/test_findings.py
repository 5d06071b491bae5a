"""What an audit finds in a saved cluster."""

import pytest

from tests.audit.dumps import A_MONTH, H100, ago, found_in, quota, wasteful
from tests.drivers.kubernetes.harness.manifests import gang, job
from tests.prometheus import ENGINE, UTIL, series
from tests.support import giveway

TIME_SLICED = {"nvidia.com/gpu.product": "Tesla-T4-SHARED", "nvidia.com/gpu.replicas": "4"}
MIG = {"nvidia.com/gpu.product": "NVIDIA-A100-SXM4-40GB-MIG-1g.5gb"}
BLANK = 9223372036854775794


def test_each_kind_of_waste_is_found_with_the_right_sum(dump):
    planted = wasteful(dump)

    report = dump.audit()

    assert found_in(report) == planted
    wasted = sum(gpus for kind, gpus in planted.values() if kind != "inverted")
    assert report["wasted"]["monthly_cost"] == pytest.approx(wasted * A_MONTH)
    assert report["misdirected"]["monthly_cost"] == 4 * A_MONTH
    assert (report["fleet"]["gpus"], report["held"]["gpus"], report["use_unknown"]["gpus"]) == (
        52,
        36,
        4,
    )
    assert all(kind["findings"] for kind in report["kinds"])
    assert {each["basis"] for each in report["findings"]} == {"snapshot"}
    assert (report["assumed_price"], report["wasted_by_history"]["gpus"]) == (None, 0)
    assert "1g.10gb" in next(
        each["mend"] for each in report["findings"] if each["kind"] == "sliceable"
    )


def test_nothing_is_found_in_a_clean_cluster(dump):
    dump.node("a-1").node("a-2").node("spare-1", taints=[{"key": "launch", "effect": "NoSchedule"}])
    dump.pod("trains", 8, "a-1", [90] * 8, tier="critical").pod("tunes", 4, "a-2", [70] * 4)
    dump.pod("done", 4, "a-2", status={"phase": "Succeeded"})
    dump.pod("about-to-start", 2, "?a").pod("in-line", 8, "?a", tier="experiment")
    dump.pod("fits-no-node", 9, tier="critical").pod(
        "gated", 8, schedulingGates=[{"name": "later"}]
    )
    dump.add("ResourceQuota", quota("b", 8, 0))

    assert dump.audit()["findings"] == []
    assert (
        "No waste was found among 24 GPUs." in giveway("audit", dump.save(), dump.scrape()).stdout
    )


def test_with_no_telemetry_use_is_unknown_and_a_price_is_marked_as_assumed(dump):
    wasteful(dump)

    said = " ".join(giveway("audit", dump.save()).stdout.split())

    assert "jupyter-forgotten" not in said
    for words in (
        "36 of the 36 GPUs held is unknown",
        "at an assumed price",
        "$1,825*",
        "* The price",
    ):
        assert words in said


def test_no_gpu_is_counted_twice(dump):
    dump.node("a-1").node("b-1").node("b-2").pod("idle", 6, "a-1", [0] * 6, tier="experiment")
    dump.pod("busy", 2, "a-1", [90] * 2, tier="experiment").pod("urgent", 8, "?a", tier="critical")
    dump.pod("one", 4, "b-1", [90] * 4).pod("other", 4, "b-2", [90] * 4)
    dump.pod("first", 8, "?b", age=9).pod("second", 8, "?b", age=8)

    assert found_in(dump.audit()) == {
        "a/idle": ("idle", 6),
        "a/urgent": ("inverted", 2),
        "a/first": ("fragmented", 8),
    }


def test_gpus_that_lack_cpus_beside_them_are_stranded(dump):
    dump.node("a-1").pod("hog", 0, "a-1", asks={"cpu": "63"}).pod("waits", 2, asks={"cpu": "8"})

    [found] = dump.audit()["findings"]

    assert (found["kind"], found["gpus"], "too little cpu" in found["evidence"]) == (
        "fragmented",
        2,
        True,
    )


@pytest.mark.parametrize(
    ("labels", "is_found"),
    [
        ({"jobset.sigs.k8s.io/jobset-name": "j"}, True),
        ({"scheduling.x-k8s.io/pod-group": "j"}, True),
        (gang("elastic", 1), False),
    ],
)
def test_a_gang_is_known_by_its_pods_alone(dump, labels, is_found):
    dump.node("a-1", 1).pod("w0", 1, "a-1", labels=labels).pod("w1", 1, labels=labels)
    for pod in dump.items[1:] if "jobset" in str(labels) else ():
        owner = {
            "apiVersion": "batch/v1",
            "kind": "Job",
            "name": "j-0",
            "uid": "1",
            "controller": True,
        }
        pod["metadata"]["ownerReferences"] = [owner]

    assert [each["kind"] for each in dump.audit()["findings"]] == ["half-placed"] * is_found


def test_a_queue_of_kueues_waits_while_another_is_idle(dump):
    dump.node("a-1").pod("held", 6, schedulingGates=[{"name": "kueue.x-k8s.io/admission"}])
    flavors = [
        [{"resources": [{"name": "nvidia.com/gpu", key: n}]}]
        for key, n in (("nominalQuota", 5), ("total", "1"))
    ]
    body = {
        "spec": {"resourceGroups": [{"flavors": flavors[0]}]},
        "status": {"flavorsUsage": flavors[1]},
    }
    dump.add("ClusterQueue", body | {"metadata": {"name": "maps"}}, "kueue.x-k8s.io/v1beta1")

    assert found_in(dump.audit()) == {"a/held": ("idle-quota", 4)}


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


def test_a_gang_with_one_rank_at_zero_is_not_idle(dump):
    dump.node("a-1").pod("r0", 1, "a-1", [0], labels=gang("g", 2))
    dump.pod("r1", 1, "a-1", [90], labels=gang("g", 2))

    assert found_in(dump.audit()) == {"a/gang/g": ("unused-cards", 1)}


def test_a_card_without_mig_is_offered_a_time_slice(dump):
    dump.node("a-1", 2, {"nvidia.com/gpu.product": "Tesla-T4", "nvidia.com/gpu.memory": "15360"})
    dump.pod("light", 1, "a-1", [10], memory=2000).pod("large", 1, "a-1", [10], memory=9000)

    assert found_in(dump.audit()) == {"a/light": ("sliceable", 0.75)}


@pytest.mark.parametrize(("busy", "age"), [([98], 9), ([], 0.001)])
def test_a_gang_that_works_or_has_just_come_is_not_half_placed(dump, busy, age):
    dump.node("a-1", 1).pod("w0", 1, "a-1", busy, age=age, labels=gang("g", 2))
    dump.pod("w1", 1, age=age, labels=gang("g", 2))

    assert dump.audit()["findings"] == []


def test_nothing_is_fragmented_where_packing_could_not_help(dump):
    dump.node("a-1").node("a-2", 4).node("a-3", 4)
    dump.pod("w0", 8, "?a", labels=gang("g", 2)).pod("w1", 8, "?a", labels=gang("g", 2))
    dump.node("b-1").pod("fills", 8, "b-1", [90] * 8).pod("waits", 8, "?b")
    for name in ("b-2", "b-3"):
        dump.node(name, 4, {"nvidia.com/gpu.product": "Tesla-T4"})
        dump.node(f"{name}-sliced", 4, TIME_SLICED)

    assert dump.audit()["findings"] == []


def test_gpus_count_while_a_pod_holds_them_whatever_became_of_it_or_the_node(dump):
    dump.node("a-1").node("unplugged-1", 0).pod("forgotten", 8, "unplugged-1", [0] * 8)
    for name, due in (("stuck", 24), ("going", 0)):
        dump.pod(name, 4, "a-1").items[-1]["metadata"]["deletionTimestamp"] = ago(due)

    report = dump.audit()

    assert found_in(report) == {"a/stuck": ("idle", 4), "a/forgotten": ("idle", 8)}
    assert (report["fleet"]["gpus"], report["held"]["gpus"]) == (16, 16)
    assert any("unplugged-1" in note for note in report["notes"])


@pytest.mark.parametrize(("labels", "lent"), [({}, 4), (gang("g", 20), None)])
def test_a_sweep_could_use_idle_quota_that_is_too_little_for_a_gang(dump, labels, lent):
    dump.node("a-1", 4)
    for team, has in (("a", 0), ("b", 4)):
        dump.add("ResourceQuota", quota(team, has, 0))
    sweep = job("sweep", 20, labels=labels)
    sweep["metadata"]["namespace"] = "a"
    dump.add("Job", sweep, "batch/v1")

    assert found_in(dump.audit()) == ({"a/job/sweep": ("idle-quota", lent)} if lent else {})


@pytest.mark.parametrize(
    ("taint", "model", "mend"),
    [
        ("node.kubernetes.io/disk-pressure", "H100", None),
        ("ToBeDeletedByClusterAutoscaler", "H100", None),
        ("launch", "T4", None),
        ("launch", "H100", "Open the pool"),
        ("node.kubernetes.io/unschedulable", "H100", "Uncordon the nodes"),
    ],
)
def test_a_pool_is_reserved_only_if_it_is_well_and_of_the_right_model(dump, taint, model, mend):
    dump.node("a-1", taints=[{"key": taint, "effect": "NoSchedule"}])
    dump.pod("waits", 8, labels={"giveway.dev/gpu-model": model})

    said = [each["mend"].startswith(mend or "") for each in dump.audit()["findings"]]

    assert said == [True] * bool(mend)


@pytest.mark.parametrize(("hog", "is_found"), [("critical", False), ("experiment", True)])
def test_a_job_is_behind_others_only_if_their_going_frees_its_cpus_too(dump, hog, is_found):
    dump.node("a-1").pod("sweep", 4, "a-1", tier="experiment")
    dump.pod("hog", 4, "a-1", tier=hog, asks={"cpu": "60"})
    dump.pod("urgent", 4, tier="critical", asks={"cpu": "32"})

    assert found_in(dump.audit()) == ({"a/urgent": ("inverted", 4)} if is_found else {})
