"""An audit of a Slurm cluster has exact figures, and says what it could not read."""

import csv
import json
import time
from pathlib import Path

import pytest

from giveway._sources.slurm.allocations import SACCT_COMMAND
from giveway._sources.slurm.nodes import SINFO_COMMAND
from giveway._sources.slurm.queue import SQUEUE_COMMAND
from giveway._sources.telemetry.series import GPU_UTIL, Telemetry
from giveway._sources.telemetry.slurm_jobs import JobGpus, SlurmAttribution
from tests.audit.slurm import HOUR, NOW, Site, tres
from tests.prometheus import UTIL, Prometheus, series
from tests.support import assert_refused, giveway

EXAMPLE = sorted((Path(__file__).parents[2] / "examples/audit-slurm").iterdir())
SAVED = Path(__file__).parents[1] / "sources/slurm"


@pytest.fixture
def site(tmp_path):
    return Site(tmp_path)


def json_of(command, *words, **options):
    done = giveway(command, *map(str, words), "--price=2", "--json", **options)
    assert done.returncode == 0, done.stderr
    return json.loads(done.stdout)


def found_in(report):
    return {each["subject"]: (each["kind"], each["gpus"]) for each in report["findings"]}


def past_of(report):
    return {kind["kind"]: (kind["runs"], kind["gpu_hours"]) for kind in report["past"]["kinds"]}


def doubts_of(report):
    return " ".join(doubt["text"] for doubt in report["doubts"])


def test_the_example(tmp_path):
    report = json_of("audit", *EXAMPLE, f"--html={tmp_path / 'page.html'}")

    assert found_in(report) == {
        "4101": ("idle", 2),
        "gpu03": ("drained", 4),
        "4111": ("other-partition", 4),
        "4112": ("stranded", 2),
        "4113": ("time-limit", 1),
    }
    assert (report["fleet"]["gpus"], report["held"]["gpus"], report["doubts"]) == (20, 8, [])
    assert report["wasted"]["monthly_cost"] == 13 * 2 * 730
    assert past_of(report) == {
        "was-idle": (0, None),
        "preempted": (1, 8 * 10),
        "timed-out": (1, 4 * 24),
        "node-failed": (1, 4 * 6),
        "long-limits": (5, None),
    }
    running = 2 * 9 + 2 * 4 + 6 + 3 * 21
    assert report["past"]["held"]["cost"] == 2 * (running + 96 + 80 + 160 + 24 + 5)
    text = " ".join(giveway("audit", *map(str, EXAMPLE), "--price=2").stdout.split())
    for shown in (text, (tmp_path / "page.html").read_text()):
        for phrase in (
            "13 of 20 GPUs",
            "at most $192",
            "--time=01:30:00",
            "checkpoints loses less",
        ):
            assert phrase in shown


def test_the_manual_has_the_commands_that_messages_advise():
    page = (Path(__file__).parents[2] / "docs/slurm/audit.md").read_text()

    for command in (SACCT_COMMAND, SQUEUE_COMMAND, SINFO_COMMAND):
        assert f"\n{command} > " in page


def test_a_free_gpu_goes_to_one_job_that_waits_for_room(site):
    site.node("gpu01", used=1, cpus=4, memory=250000)
    site.node("gpu02", used=2, state="mixed+drain")
    site.node("lab01", partition="lab", model="v100")
    site.node("new01", state="future")
    site.running(1, "gpu01", tres(1))
    site.running(2, "gpu02", tres(2), state="SUSPENDED")
    site.waiting(3, tres(1, memory="8G"), priority=900, reason="AssocGrpGRES")
    site.waiting(7, tres(1, memory="900G"), priority=850)
    site.waiting("4_[1-9%2]", tres(1, memory="8G"), priority=800)
    site.waiting("5_[1-9]", tres(1, memory="8G"), priority=700)
    site.waiting(6, tres(1, memory="8G"), priority=600)

    report = json_of("audit", *site.save())

    assert found_in(report) == {
        "2": ("idle", 2),
        "gpu02": ("drained", 2),
        "4_[1-9%2]": ("stranded", 2),
        "5_[1-9]": ("stranded", 1),
    }
    assert report["fleet"]["gpus"] == 12
    assert "5.9 GiB of memory left, and it needs 8 GiB" in str(report["findings"])


def test_fragments_and_mig_instances(site):
    site.node("gpu01", used=2)
    site.node("gpu02", used=1)
    site.node("gpu03", state="down", model="a100_1g.5gb")
    site.running(1, "gpu[01-02]", tres(3, nodes=2))
    site.waiting(2, tres(4))

    assert found_in(json_of("audit", *site.save())) == {
        "2": ("fragmented", 4),
        "gpu03": ("drained", 0.568),
    }


@pytest.mark.parametrize(
    ("starts_in", "longest", "is_found"),
    [(3, 2, True), (2.9, 2, False), (24, 2, False), (20, 7, False)],
)
def test_a_limit_is_priced_only_if_a_shorter_one_would_start_the_job(
    site, starts_in, longest, is_found
):
    site.node("gpu01", used=3)
    site.running(1, "gpu01", tres(3))
    site.waiting(2, tres(4), priority=900, reason="Resources", starts_in=starts_in)
    site.waiting(3, tres(1))
    for job in range(10, 15):
        site.ran(job, "COMPLETED", 31, 30)
    site.ran(15, "CANCELLED by 0", 30 + longest, 30)

    report = json_of("audit", *site.save())

    assert found_in(report) == ({"3": ("time-limit", 1)} if is_found else {})
    assert ("would seem to fit" in str(report["notes"])) != is_found


def test_past_idleness_comes_from_prometheus_and_is_not_lost_work_too(tmp_path):
    # Spans are 300 s long, and lie on multiples of that. So the runs begin and end with spans.
    site = Site(tmp_path, now=int(time.time()) // 300 * 300)
    site.node("gpu01", used=1)
    site.node("gpu02")
    site.running(1, "gpu01", tres(1), hours=3)
    site.ran(2, "TIMEOUT", 5, 1, nodes="gpu01")
    site.ran(3, "COMPLETED", 5, 1, gpus=2, nodes="gpu01", user="unlabelled")
    site.ran(4, "COMPLETED", 5, 2.5, gpus=2, nodes="gpu02", user="alone")

    def samples(since, until, busy_until=99):
        ages = range(since * HOUR - 30, until * HOUR, -60)
        return [(site.now - age, 90 * (age > busy_until * HOUR)) for age in ages]

    history = {
        series(UTIL, "gpu01", 0, hpc_job=1): samples(3, 0),
        series(UTIL, "gpu01", 1, hpc_job=2): samples(5, 1, busy_until=4),
        series(UTIL, "gpu01", 2): samples(5, 0, busy_until=0),
        series(UTIL, "gpu01", 3): samples(5, 0),
        **{series(UTIL, "gpu02.example.com", gpu): samples(5, 0) for gpu in range(4)},
    }
    with Prometheus(tmp_path / "prometheus", history=history) as prometheus:
        report = json_of("audit", *site.save(), *prometheus.flags, "--window=5h")

    assert found_in(report) == {"1": ("idle", 1)}
    assert {(f["kind"], f["subject"]): f["gpu_hours"] for f in report["past"]["findings"]} == {
        ("was-idle", "ada"): 3,
        ("was-idle", "bo"): 3,
        ("timed-out", "bo"): 1,
        ("was-idle", "alone"): 5,
    }


@pytest.mark.parametrize(
    ("job", "gpus_on_node", "expected"),
    [
        (JobGpus(["7"], ["n1"], 1, {"n1": [1]}), 3, (0, True, True)),
        (JobGpus(["8"], ["n1"], 1, {"n1": [1]}), 3, (90, True, True)),
        (JobGpus(["8"], ["n1"], 1), 3, (90, True, False)),
        (JobGpus(["8"], ["n1"], 3), 3, (90, True, True)),
        (JobGpus(["7"], ["n1"], 2), 3, (0, False, True)),
        # Slurm has fewer GPUs than the exporter, so its numbers may be others.
        (JobGpus(["8"], ["n1"], 1, {"n1": [0]}), 2, (90, True, False)),
        (JobGpus(["7"], ["n2"], 1), 3, None),
    ],
)
def test_a_job_is_measured_by_label_or_index_or_node(job, gpus_on_node, expected):
    telemetry = Telemetry([(0, 60)])
    for gpu, (label, busy) in enumerate([("7", 0), ("", 90), ("", 0)]):
        labels = {"gpu": str(gpu), "Hostname": "n1", "hpc_job": label}
        telemetry.series_for(labels).add(0, GPU_UTIL, "max", busy)

    [usage] = SlurmAttribution(telemetry, {"n1": gpus_on_node, "n2": 1}).usage_of_job(job)

    assert (usage and (usage.peak, usage.is_complete, usage.is_exclusive)) == expected


def test_a_part_that_is_missing_is_said(site):
    site.node("gpu01", used=3)
    site.running(1, "gpu01", tres(1))
    site.ran(2, "TIMEOUT", 30, 6)
    site.tables["sacct"] += [site.tables["sacct"][-1], "3|3|cut"]

    present = json_of("audit", *site.save("sinfo", "squeue"))
    past = json_of("audit", *site.save("sacct"), "--window=10h")

    assert present["past"] is None
    assert "no history was given" in doubts_of(present)
    assert "2 more GPUs in use" in doubts_of(present)
    assert past_of(past)["timed-out"] == (1, 4)
    assert "No nodes are listed" in doubts_of(past)
    assert "1 row, the first at line 5, cannot be counted" in doubts_of(past)
    assert_refused(giveway("audit", *map(str, site.save("squeue"))), "sinfo -a -N")
    assert_refused(giveway("audit", *map(str, site.save("sacct") * 2)), "from sacct too")
    assert_refused(giveway("audit", "--slurm", env={"PATH": str(site.folder)}), "not on PATH")


def test_accounts_with_no_gpus_name_the_setting(site):
    site.ran(1, "COMPLETED", 2, 1, gpus=0)

    assert_refused(giveway("report", *map(str, site.save("sacct"))), "AccountingStorageTRES")


def test_accounts_that_lack_something_do_not_pass_for_no_waste(site):
    [path] = site.save("sacct")
    header = "JobID;Submit;Start;End;AllocTRES"
    row = "2030-01-01 09:00;2030-01-01 09:00;2030-01-01 11:00;gres/gpu=2"
    path.write_text(f"{header}\n1;{row}\n")

    report = json_of("audit", path)

    assert report["past"]["held"]["gpu_hours"] == 4
    for phrase in ("No run has a state", "with a time limit", "read as UTC"):
        assert phrase in str(report["notes"])
    path.write_text(f"{header}\n1.0;{row}\n")
    assert_refused(giveway("audit", path), "none of its rows can be counted", "it is a step")


def test_other_forms_of_the_nodes_and_the_queue(site):
    (site.folder / "scontrol").write_text(
        "".join(
            f"NodeName={name}\n   CPUAlloc={cpus} CPUTot=32\n   Gres=gpu:a100:4(S:0-1)\n"
            f"   RealMemory=256000 AllocMem=0\n   State={state}\n   Partitions=gpu,all\n"
            f"   CfgTRES=cpu=32,gres/gpu=4\n   AllocTRES={held}\n{reason}\n"
            for name, cpus, state, held, reason in [
                ("gpu01", 32, "ALLOCATED", "cpu=32,gres/gpu=1", ""),
                ("gpu02", 0, "IDLE+DRAIN", "", "   Reason=fan State=bad [root@2030-01-01]\n"),
            ]
        )
    )
    shared = {"account": "nlp", "partition": "gpu", "tres_req_str": tres(1)}
    running = {"job_id": 1, "job_state": "RUNNING", "nodes": "gpu01", "start_time": NOW}
    waiting = {"job_id": 2, "job_state": ["PENDING"], "state_reason": "Resources"}
    waiting |= {"array_job_id": {"set": True, "number": 2}, "array_task_string": "0-1"}
    (site.folder / "queue").write_text(json.dumps({"jobs": [shared | running, shared | waiting]}))

    report = json_of("audit", site.folder / "scontrol", site.folder / "queue")

    assert found_in(report) == {"gpu02": ("drained", 4), "2_[0-1]": ("stranded", 2)}
    assert "given is: fan State=bad" in report["findings"][0]["evidence"]
    of_replays = json_of("audit", SAVED / "sinfo.txt", SAVED / "sacct.json")
    assert of_replays["fleet"]["gpus"] == 10
    assert "does not say what is in use on 3 nodes" in doubts_of(of_replays)
    assert of_replays["past"]["runs"]


def test_a_report_from_sacct(site):
    site.node("gpu01")
    site.ran("7_1", "COMPLETED", 30, 28, waited=1)
    site.ran("7_2", "PREEMPTED", 30, 27, waited=3)
    site.ran("7_2", "COMPLETED", 20, 16, waited=2)
    site.ran(8, "COMPLETED", 50, 10, gpus=2, team="=vision", qos="critical")
    files = site.save("sacct", "sinfo")

    whole = json_of("report", *files, "--by=job,tier", "--price=A100=3")
    period = ["--since=2026-09-20T00:00", "--until=2026-09-20T12:00"]
    done = giveway("report", *map(str, files), *period, "--csv", "--price=1")

    keys = ("job", "tier", "held_hours", "cost", "runs", "preemptions", "mean_wait", "redone_hours")
    assert [tuple(line[key] for key in keys) for line in whole["lines"]] == [
        ("8", "critical", 80, 240, 1, 0, 0, None),
        ("7", "normal", 9, 27, 3, 1, 2 * HOUR, None),
    ]
    lines = csv.DictReader(done.stdout.splitlines())
    assert [(line["team"], line["held_hours"], line["runs"]) for line in lines] == [
        ("'=vision", "24.0", "0"),
        ("nlp", "5.0", "2"),
    ]


@pytest.mark.parametrize("respell", [str.lower, str.title])
def test_headers_are_read_in_any_case(tmp_path, respell):
    for path in EXAMPLE:
        header, _, rows = path.read_text().partition("\n")
        if path.stem == "sinfo":
            rows, header = f"{respell(header)}\n{rows}", f"$ {SINFO_COMMAND}"
        elif path.suffix == ".txt":
            header = respell(header)
        (tmp_path / path.name).write_text(f"{header}\n{rows}")

    respelt = json_of("audit", *tmp_path.iterdir())

    assert respelt["findings"] == json_of("audit", *EXAMPLE)["findings"]


def test_a_requeue_is_not_passed_off_as_lost_work_nor_as_no_preemption(site):
    site.node("gpu01")
    site.ran(7, "PREEMPTED", 30, 27)
    site.ran(8, "REQUEUED", 30, 28)
    files = site.save("sacct", "sinfo")

    [finding] = json_of("audit", *files)["past"]["findings"]
    report = json_of("report", *files)

    assert "1 of them is REQUEUED, as is a job that has saved" in finding["evidence"]
    assert report["total"]["preemptions"] == 1
    assert "Preemptions leave out 1 run that sacct shows as REQUEUED" in " ".join(report["notes"])
