"""These tests read jobs' measured use from a real Prometheus, and replay it."""

import json
import time

import pytest

from giveway import whatif
from giveway._model.use import PARTLY_MEASURED
from giveway._sources.telemetry.prometheus import PrometheusAccess
from giveway.whatif._inputs import read_history
from tests.prometheus import MEMORY, UTIL, Prometheus, series
from tests.sources.test_prometheus import Frontend
from tests.support import assert_refused, giveway

HOUR = 3600
# The jobs run for 10 h across a midnight, at which one day's queries end and the next's begin.
START = (int(time.time()) // 86400 - 1) * 86400 - 4 * HOUR
END = START + 10 * HOUR
TIMES = range(START + 15, END, 60)
POLICY = "team_defaults: {reclaim_idle: true}"


def card(node, gpu, pod=None, busy=(), missing=(), memory=9000, **labels):
    """`busy` and `missing` list the hours in which the card is so."""
    times = [at for at in TIMES if (at - START) // HOUR not in missing]
    return {
        series(UTIL, node, gpu, pod, **labels): [
            (at, 90 if (at - START) // HOUR in busy else 0) for at in times
        ],
        series(MEMORY, node, gpu, pod, **labels): [(at, memory) for at in times],
    }


def pod(name, owner="Job"):
    own = f'namespace="a",pod="{name}",uid="{name}"'
    constants = {
        f'kube_pod_container_resource_requests{{{own},resource="nvidia_com_gpu"}}': 1,
        f'kube_pod_info{{{own},node="n1",created_by_kind="{owner}",created_by_name="t"}}': 1,
        f"kube_pod_created{{{own}}}": START,
        f"kube_pod_status_scheduled_time{{{own}}}": START,
        f"kube_pod_completion_time{{{own}}}": END,
    }
    return {name: [(at, value) for at in TIMES[::4]] for name, value in constants.items()}


def history():
    now = int(time.time())
    node = {
        'kube_node_status_allocatable{node="n1",resource="nvidia_com_gpu"}': 8,
        'kube_node_labels{node="n1",label_nvidia_com_gpu_memory="81920"}': 1,
    }
    samples = {
        name: [(at, value) for at in range(START - 86400, now + HOUR, 240)]
        for name, value in node.items()
    }
    for gpu, (name, owner, options) in enumerate(
        [
            ("forgotten", "Job", {"busy": [0]}),
            ("paused", "Job", {"busy": [0, 9], "memory": 50_000}),
            ("patchy", "Job", {"missing": [2, 5, 8]}),
            ("web", "ReplicaSet", {}),
            ("rank-0", "PyTorchJob", {}),
            ("rank-1", "PyTorchJob", {"busy": range(10)}),
        ]
    ):
        samples |= pod(name, owner) | card("n1", gpu, f"a/{name}", **options)
    samples |= pod("unseen") | pod("sparse")
    samples[series(UTIL, "n1", 7, "a/sparse")] = [(at, 0) for at in TIMES[::5]]
    # Slurm's nodes. Only the first has the label that names a job.
    samples |= card("s1", 0, busy=[0], hpc_job=11) | card("s1", 1, busy=range(10), hpc_job=12)
    return samples | card("s2", 0) | card("s2", 1, busy=[0, 1])


@pytest.fixture(scope="module")
def prometheus(tmp_path_factory):
    with Prometheus(tmp_path_factory.mktemp("prometheus"), history=history()) as server:
        yield server


def taken_back(report):
    reclaimed = report["results"][0]["idle"]["reclaimed"]
    return {each["job"]: (each["at_s"], each["taken_back_gpu_hours"]) for each in reclaimed}


def test_each_pod_has_its_own_use_and_memory(prometheus):
    records = read_history(PrometheusAccess(prometheus.url), window=3 * 86400).records

    def in_hours(use):
        stretches = use.stretches if use else ()
        known = (each for each in stretches if each.peak != PARTLY_MEASURED)
        return [(since / HOUR, until / HOUR, peak) for since, until, peak in known]

    assert {record.id: (in_hours(record.use), record.gpu_memory) for record in records} == {
        "a/forgotten": ([(0, 1, 90), (1, 10, 0)], 9000),
        "a/paused": ([(0, 1, 90), (1, 9, 0), (9, 10, 90)], 50_000),
        "a/patchy": ([(0, 2, 0), (3, 5, 0), (6, 8, 0), (9, 10, 0)], 0),
        "a/web": ([(0, 10, 0)], 9000),
        "a/pytorchjob/t": ([(0, 10, 90)], 0),
        "a/sparse": ([], 0),
        # No series names it, and one GPU of its node is unmeasured.
        "a/unseen": ([], 0),
    }


def test_a_kubernetes_history_is_replayed_with_its_reclaims(prometheus, file):
    words = ["--window=3d", "--price=3", "--no-sizing", "--json", "--policy", file(POLICY)]

    report = json.loads(giveway("simulate", *prometheus.flags, *words).stdout)

    # Both fall idle after an hour, and are stopped 2 h 32 min later.
    assert taken_back(report) == {"a/forgotten": (12_720, 6.4667), "a/paused": (12_720, 5.4667)}
    idle = report["results"][0]["idle"]
    assert (idle["taken_back_cost"], idle["redone_cost"], idle["lost_cost"]) == (35.8, 3, 3)
    assert (idle["jobs_flagged"], report["history"]["use"]["measured_gpu_hours"]) == (4, 57)


def test_a_tiers_share_goes_by_the_memory_that_was_in_use(prometheus, file):
    policy = file("tiers: {standard: {share: 0.25}}")

    report = whatif.simulate(prometheus=prometheus.url, window=3 * 86400, policies=policy)

    notes = " ".join(report["notes"])
    assert "replaces a whole card for 2 jobs" in notes
    assert "not applied to 1 job, since it holds less GPU memory" in notes


def test_the_jobs_are_replayed_even_if_their_use_cannot_be_read(prometheus):
    def refuse(request, form):
        if "DCGM" in form["query"]:
            return 400, b'{"status": "error", "error": "not allowed"}'
        return None

    with Frontend(prometheus, refuse) as frontend:
        found = read_history(frontend.access, window=3 * 86400)

    assert [record.use for record in found.records] == [None] * 7
    assert "use of their GPUs is left out" in found.notes[0]


def sacct(start=START):
    rows = [
        f"{job}|{raw}|u|COMPLETED|{start}|{start}|36000|gres/gpu=1,node=1|{node}"
        for job, raw, node in (("10_1", 11, "s1"), (12, 12, "s1"), (13, 13, "s2"))
    ]
    return "\n".join(
        ["JobID|JobIDRaw|User|State|Submit|Start|ElapsedRaw|AllocTRES|NodeList", *rows]
    )


def test_slurms_jobs_are_judged_by_their_label_or_else_by_their_whole_node(prometheus, file):
    options = {"prometheus": prometheus.url, "policies": file(POLICY, "p.yaml"), "sizing": False}
    jobs = file(sacct(), "jobs.txt")

    report = whatif.simulate(jobs, nodes=file("node,gpus\ns[1-2],2", "nodes.csv"), **options)
    on_other_nodes = whatif.simulate(jobs, nodes="2x2", **options)

    assert taken_back(report) == {"10_1": (12_720, 6.4667), "13": (16_320, 5.4667)}
    assert taken_back(on_other_nodes).keys() == {"10_1"}
    assert report["results"][-1]["scheduler"] == "slurm"
    assert report["results"][-1]["idle"]["reclaims"] == 0


@pytest.mark.parametrize(
    ("text", "problem"),
    [
        (sacct("2030-01-01T00:00:00"), "its times have no zone"),
        (sacct().replace("NodeList", "Other"), "does not say where the jobs ran"),
        ("submit,duration,gpus\n0,1,1", "Only sacct's output goes with --prometheus"),
    ],
    ids=["local times", "no nodes", "CSV"],
)
def test_a_file_that_cannot_be_matched_with_series_is_refused(prometheus, file, text, problem):
    assert_refused(giveway("simulate", file(text), "--nodes=2x2", *prometheus.flags), problem)
