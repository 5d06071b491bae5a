"""The files in `slurm` were printed by Slurm 22.05, for jobs on four nodes with stand-in GPUs."""

import io
import itertools
import json
import re
from pathlib import Path

import pytest
from ruamel.yaml import YAML

from giveway import whatif
from giveway._protocol.errors import UserError
from giveway._sources.files import text_file
from giveway._sources.history.fleets import read_fleet
from giveway.whatif._inputs import read_history
from tests.support import ROOT

SLURM = Path(__file__).with_name("slurm")
SAMPLES = ROOT.parent / "shared/samples/sacct"
TEXT = (SLURM / "sacct.txt").read_text()
T0 = 1_900_000_000
HEADER = "JobID|Account|State|Submit|Start|End|Elapsed|Timelimit|AllocTRES"


def runs_in(name):
    """Leave out the job that was still running, and so grew between two exports."""
    records = read_history(str(name)).records
    return {
        r.id: (r.metadata, r.request, r.submit, r.start, r.duration)
        for r in records
        if "@" not in r.id
    }


def test_steps_arrays_requeues_and_dependencies():
    history = read_history(str(SLURM / "sacct.txt"))

    # A requeued job's second run has an id such as 7@1900000014, and is called 7' here.
    jobs = {re.sub("@.*", "'", record.id): record for record in history.records}
    assert sorted(jobs) == [
        "1",
        "2",
        *(f"3_{n}" for n in range(1, 7)),
        "5",
        "7",
        "7'",
        "8+0",
        "8+1",
    ]
    assert (jobs["1"].request.gpus, jobs["1"].request.models, jobs["1"].duration) == (
        2,
        ("a100",),
        6,
    )
    assert (jobs["1"].metadata.team, jobs["1"].metadata.classes) == ("vision", ("high", "gpu"))
    assert (jobs["2"].request.gpus, jobs["2"].request.nodes) == (4, 2)
    assert (jobs["5"].submit, jobs["5"].start) == (8, 12)
    assert (jobs["7"].duration, jobs["7'"].submit, jobs["7'"].duration) == (12, 14, 15)
    assert [each.count for each in history.skipped.all()] == [14, 1]


def delimited(mark, order=lambda cells: cells, end=""):
    rows = (order(line.split("|", 16)) for line in TEXT.splitlines())
    return "".join(mark.join(cells) + end + "\n" for cells in rows)


def in_columns(text, width):
    """Without -P, sacct aligns each cell to the right, and ends one that is too long with +."""
    header, *rows = (line.split("|", 16) for line in text.splitlines())
    return "".join(
        "".join(f"{c if len(c) <= width else c[: width - 1] + '+':>{width}} " for c in cells) + "\n"
        for cells in [header, ["-" * width] * len(header), *rows]
    )


def as_yaml(document):
    writer = YAML(typ="safe")
    writer.default_flow_style = False
    text = io.StringIO()
    writer.dump(document, text)
    return "%YAML 1.1\n---\n" + text.getvalue()


@pytest.mark.parametrize(
    "text",
    [
        *(delimited(mark) for mark in (",", ";", "\t", " ", ":", "@@", "|#", "^|^", ";;", "xSEPx")),
        delimited("|#", end="|#"),
        in_columns(TEXT, width=100),
        "# Saved on Monday\n" + (SLURM / "sacct.json").read_text(),
        as_yaml(json.loads((SLURM / "sacct.json").read_text())),
        delimited("|", end="|"),
        delimited("|", reversed),
        delimited(",", reversed, end=","),
        delimited(",", lambda cells: [f'"{cell}"' for cell in cells]),
        TEXT + TEXT,
        (SLURM / "sacct.json").read_text(),
    ],
    ids=itertools.count(),
)
def test_any_delimiter_order_or_format_gives_the_same_jobs(file, text):
    assert runs_in(file(text)) == runs_in(SLURM / "sacct.txt")


def test_json_is_the_same_wherever_its_pieces_are_cut(monkeypatch):
    whole = runs_in(SLURM / "sacct.json")
    for size in (7, 100, 1001):
        monkeypatch.setattr(text_file, "_CHUNK", size)
        assert runs_in(SLURM / "sacct.json") == whole


def test_yaml_in_which_slurm_has_tagged_everything(file):
    text = f"""%YAML 1.1
--- !!map
!!str jobs: !!seq
- !!map
  !!str job_id: !!int 7
  !!str time: !!map
    !!str submission: !!int {T0}
    !!str start: !!int {T0}
    !!str elapsed: !!int 60
  !!str tres: !!map
    !!str allocated: !!seq
    - !!map {{!!str type: !!str gres, !!str name: !!str gpu, !!str count: !!int 2}}
...
"""
    assert read_history(file(text)).gpu_seconds == 120


def test_a_line_break_in_a_cell_loses_no_job(file):
    rows = [
        "JobID|SubmitLine|Submit|Start|ElapsedRaw|AllocTRES",
        f"1|sbatch --wrap cd data\n\nls | wc\ntrain|{T0}|{T0}|60|gres/gpu=2",
        "2|a row that was cut",
        f"3|sbatch job.sh|{T0}|{T0}|30|gres/gpu=1",
    ]

    history = read_history(file("\n".join(rows)))

    assert [(each.id, each.line, each.duration) for each in history.records] == [
        ("1", 2, 60),
        ("3", 7, 30),
    ]
    assert str(history.skipped) == "its cells do not match the header (1, first at line 6)"


def test_jobs_that_never_started_or_never_ended(file):
    day = "2030-01-01T00:00:00"
    rows = [
        f"1_[5-99%10]|a|PENDING|{day}|Unknown|Unknown|00:00:00|UNLIMITED|",
        f"2|a|CANCELLED by 7|{day}|{day}|{day}|00:00:00|Partition_Limit|",
        f"3|a|RUNNING|{day}|{day}|Unknown|400-00:00:00|1-00:00:00|gres/gpu=2",
        f"4|a|PREEMPTED|{day}|{day}|2030-01-01T00:09:00|0:05:00||gres/gpu:a=1,gres/gpu:b=2,gres/gpumem=9G",
        "the rest of a name",
    ]

    history = read_history(file("\n".join([HEADER, *rows])))

    found = [(r.id, r.request.gpus, r.duration, r.preemptions) for r in history.records]
    assert found == [("3", 2, 86400, 0), ("4", 3, 300, 1)]
    assert [each.count for each in history.skipped.all()] == [96, 1]
    assert "removed 19,152 GPU-hours" in history.notes[0]


@pytest.mark.parametrize(
    ("text", "said"),
    [
        (re.sub(r"gres/gpu[^,]*,", "", TEXT), "AccountingStorageTRES"),
        (in_columns(TEXT, width=20), "line 3, column '...*TRES': sacct was run without -P"),
        (f"{HEADER}\n1|a|RUNNING|09:00:00|09:00:05|Unknown|||gres/gpu=1", "SLURM_TIME_FORMAT"),
        (f"{HEADER}\n1|a|RUNNING|Ystday 09:00|Ystday 09:00||||gres/gpu=1", "SLURM_TIME_FORMAT"),
        (f"{HEADER}\n1|a|RUNNING|{T0}|{T0}||0.0625||gres/gpu=1", "could be days or seconds"),
        (f"{HEADER}\n1|a|COMPLETED|{T0}|{T0}|{T0 * 3}|||gres/gpu=1", "more than 100 years"),
        (
            "JobID|JobName|Partition|Account|AllocCPUS|State|ExitCode\n",
            "no column 'Submit'.*sacct -a",
        ),
        (TEXT.partition("\n")[2], "header is missing"),
        (
            f"{HEADER}\n1|||{T0}|{T0}||9||gres/gpu=8,node=1\n2|||{T0}|{T0}||9||gres/gpu=1",
            "line 3: the file ends in the middle",
        ),
        (TEXT + delimited("|", reversed), "a second header has other columns"),
        ((SLURM / "sacct.json").read_text()[:5000], r"line \d+: the JSON is damaged or cut short"),
        ('{"jobs": [{"job_id": 1, "submit_time": 5}]}', "no time.submission"),
    ],
    ids=itertools.count(),
)
def test_a_wrong_export_is_told_how_to_be_right(file, text, said):
    with pytest.raises(UserError, match=said):
        read_history(file(text))


def test_a_job_from_long_before_the_export_does_not_lengthen_its_period(file):
    def row(name, submit, start):
        return f"{name}|a|COMPLETED|{T0 + submit}|{T0 + start}|{T0 + start + 1000}|1000||gres/gpu=8"

    rows = [row("0", -500_000, 0), *(row(n, n * 1000, n * 1000) for n in range(1, 30))]
    history = file("\n".join([HEADER, *rows]))

    report = whatif.simulate(history, nodes="2x8", sizing=False)

    assert [each["allocated_pct"] for each in report["results"]] == [50] * 6
    assert "a: {guarantee: 8}" in whatif.policy_from(history)


def counted_apart(sample):
    """GPUs and seconds of each job, with none of the reader's code."""
    if sample.suffix == ".json":
        for job in json.loads(sample.read_text())["jobs"]:
            [gpus] = [each["count"] for each in job["tres"]["allocated"] if each["name"] == "gpu"]
            time = job["time"]
            yield gpus, time["elapsed"] if time["end"] else time["limit"]["number"] * 60
        return
    header, *rows = (line.split("|") for line in sample.read_text().splitlines())
    for row in (dict(zip(header, row, strict=False)) for row in rows):
        if "." not in row["JobID"] and (gpus := re.search(r"gres/gpu=(\d+)", row["AllocTRES"])):
            yield int(gpus[1]), int(row["ElapsedRaw"])


@pytest.mark.skipif(not SAMPLES.exists(), reason="needs ../shared/samples")
def test_real_samples_give_what_an_independent_count_gives():
    samples = sorted(SAMPLES.iterdir())
    assert len(samples) >= 4
    for sample in samples:
        jobs = list(counted_apart(sample))

        history = whatif.simulate(sample, nodes="16x8", sizing=False)["history"]

        hours = sum(gpus * seconds for gpus, seconds in jobs) / 3600
        assert (history["jobs"], history["gpu_hours"]) == (len(jobs), round(hours, 4)), sample


def of_group(names, gres, cpus, memory):
    sizes = {"cpus": {"maximum": cpus}, "memory": {"maximum": memory}}
    return {"nodes": {"nodes": names}, "gres": {"total": gres}, **sizes}


@pytest.mark.parametrize(
    "text",
    [
        *((SLURM / name).read_text() for name in ("scontrol.txt", "sinfo.txt", "sinfo-wide.txt")),
        (SLURM / "scontrol.txt").read_text().replace("\n   ", " "),
        "NODELIST|GRES|CPUS|MEMORY\ng[01,02]|gpu:a100:4(S:0,1),shard:a100:32|32|64000\n"
        "v01|tmp:7T,gpu:v100:2|16|32000",
        json.dumps(
            {
                "sinfo": [
                    of_group(["g01", "g02"], "gpu:a100:4(S:0-1)", 32, 64000),
                    of_group(["v01"], "gpu:v100:2", 16, 32000),
                ]
            }
        ),
        as_yaml(
            {
                "sinfo": [
                    of_group(["g01", "g02"], "gpu:a100:4", 32, 64000),
                    of_group(["v01"], "gpu:v100:2", 16, 32000),
                ]
            }
        ),
        "NodeName=DEFAULT Gres=gpu:a100:4 CPUs=32\nNodeName=default RealMemory=64000\n"
        "  NodeName=g[01-02]\nNodeName=v01 Gres=gpu:v100:2 CPUs=16 RealMemory=32000",
        "# A long preface.\n" * 500 + "nodename = g01,g02 procs=32 \\ # and\n"
        '  Gres="gpu:a100:4" realmemory=64000 # Gres=gpu:8\n#NodeName=old Gres=gpu:8\n'
        "NodeName=cpu1\nNodeSet=all Gres=gpu:1\n"
        "NodeName=v01 Sockets=2 CoresPerSocket=4 ThreadsPerCore=2 RealMemory=32000 Gres=gpu:v100:2",
    ],
    ids=itertools.count(),
)
def test_nodes(file, text):
    nodes = read_fleet(file(text)).nodes

    assert [(n.name, [card.model for card in n.devices], n.cpu, n.memory) for n in nodes] == [
        ("g01", ["a100"] * 4, 32_000, 64000),
        ("g02", ["a100"] * 4, 32_000, 64000),
        ("v01", ["v100"] * 2, 16_000, 32000),
    ]


@pytest.mark.parametrize(
    ("text", "said"),
    [
        (
            "PARTITION AVAIL NODES STATE NODELIST\ngpu* up 4 idle g[1-4]",
            "did not list each node's GPUs",
        ),
        ("NODELIST GRES\ng1 gpu:nvidia_a100-sxm4", "may be cut short"),
        ("NODELIST GRES\ng[1-3,7 gpu:4", "is cut short"),
        ("NODELIST GRES\ng[1-99999][1-99999] gpu:4", "more than 100,000 nodes"),
        ("NodeName=c1 Gres=(null)", "no node has a GPU"),
        ("ClusterName=a\nInclude nodes.conf", "'nodes.conf' was not found"),
        ("NodeName=g[1-4] Name=gpu File=/dev/nvidia[0-7]", "this is a gres.conf"),
        ("ClusterName=a\nInclude *", "include itself"),
        ("NODELIST GRES MEMORY\ng1 gpu:4 64,000", "'64,000' is not a number"),
    ],
    ids=itertools.count(),
)
def test_nodes_that_cannot_be_read(file, text, said):
    with pytest.raises(UserError, match=said):
        read_fleet(file(text))


def test_a_slurm_conf_is_read_with_the_files_that_it_includes(file):
    file("NodeName=a[1-2]\nNodeName=DEFAULT Gres=gpu:2", "lab-nodes.conf")
    conf = (
        "ClusterName=Lab\nNodeName=DEFAULT Gres=gpu:4\ninclude %c-nodes.conf\nInclude gone.conf\n"
    )
    conf += "NodeName=b\nPartitionName=old State=DOWN"

    fleet = read_fleet(file(conf, "slurm.conf"))

    assert {node.name: len(node.devices) for node in fleet.nodes} == {"a1": 4, "a2": 4, "b": 2}
    [note] = fleet.notes
    assert "line 4: the included file 'gone.conf' was not found" in note
    file("\nNodeName=a Gres=gpu:a100", "lab-nodes.conf")
    with pytest.raises(UserError, match=r"lab-nodes.conf, line 2: .* no count of GPUs"):
        read_fleet(file(conf, "slurm.conf"))
