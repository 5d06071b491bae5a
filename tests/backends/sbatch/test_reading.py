"""A batch script's directives mean what they do to sbatch, or else Giveway says so."""

import gzip
import os
import signal
from datetime import datetime

import pytest

from giveway._backends.job_spec import JobSpec
from giveway._backends.sbatch import notations
from giveway._backends.sbatch.job import job_of_script
from giveway._backends.scripts import script_with_directives
from giveway._protocol.errors import UserError

HOUR = 3600


@pytest.fixture(autouse=True)
def in_a_scratch_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    for name in [name for name in os.environ if name.startswith(("SLURM_", "SBATCH_"))]:
        monkeypatch.delenv(name)


def read(content, given=(), **flags):
    with open("job", "wb") as file:
        file.write(os.fsencode(content))
    return job_of_script(JobSpec(["job", "an argument"], **flags), given)


def job_with(directives, **how):
    """Each of the directives, which have | between them, gets a line."""
    lines = "".join(f"#SBATCH {each}\n" for each in directives.split("|"))
    return read(f"#!/bin/sh\n{lines}true\n", **how)


def fields_of(spec, names):
    return {name: getattr(spec, name) for name in names}


def test_a_script_with_no_directives_has_slurms_defaults():
    spec, warnings = read("#! /usr/bin/env  -S sh -e \ntrue")

    assert spec.command == ["/usr/bin/env", "-S sh -e", os.path.abspath("job"), "an argument"]
    assert (spec.gpus, spec.cpu, spec.name, spec.output) == (0, 0, "job", "slurm-{job}.out")
    assert ("SLURM_NTASKS" in spec.variables, warnings) == (False, [])


@pytest.mark.parametrize(
    ("directives", "expected"),
    [
        ("--gres=gpu", {"gpus": 1, "gpu_models": []}),
        ("--gres gpu:2", {"gpus": 2}),
        ("--gres=gpu:a100", {"gpus": 1, "gpu_models": ["a100"]}),
        ("--gres=gres/gpu:3090:4", {"gpus": 4, "gpu_models": ["3090"]}),
        ("--gres=gpu:a100_1g.10gb:1", {"gpus": 1, "mig": "1g.10gb", "gpu_models": ()}),
        ("-G3", {"gpus": 3}),
        ("--gpus-per-node=h100:2|-N 1-4", {"gpus": 2, "gpu_models": ["h100"]}),
        ("-n 4 -c 2|--gpus-per-task=2", {"gpus": 8, "cpu": 8000}),
        ("--gpus=2 --ntasks-per-gpu=3", {"gpus": 2, "cpu": 6000}),
        ("--gpus=4 --gpus-per-task=2 -c 3", {"gpus": 4, "cpu": 6000}),
        ("--gpus=2 --cpus-per-gpu=3 --mem-per-gpu=2g", {"cpu": 6000, "memory": 4096}),
        ("--tasks-per-node=2 -c4 --mem-per-cpu=500", {"cpu": 8000, "memory": 4000}),
        ("--mem-per-cpu=1T", {"cpu": 0, "memory": 1024**2}),
        ("--mem=16GB", {"memory": 16384}),
        ("--mem=1025K", {"memory": 2}),
        ("-t 90", {"time_limit": 5400}),
        ("-t 1:30", {"time_limit": 120}),
        ("-t 36:00:00", {"time_limit": 36 * HOUR}),
        ("-t 2-12", {"time_limit": 60 * HOUR}),
        ("-t 1-0:30", {"time_limit": 24.5 * HOUR}),
        ("-t 0-01:00:01", {"time_limit": HOUR + 60}),
        ("-t 5|-t 0", {"time_limit": None}),
        ("--time=UNLIMITED", {"time_limit": None}),
        ("-a 0-15:4%2", {"array": "0-15:4", "at_once": 2, "output": "slurm-{job}_{task}.out"}),
        ("--array=[1,3]%0", {"array": "1,3", "at_once": None}),
        ("-d afterok:1:2_3,afterany:4_*,5", {"after": ["1", "2.3"], "after_any": ["4", "5"]}),
        ("--begin=2030-01-20T12:34", {"begin": datetime(2030, 1, 20, 12, 34).timestamp()}),
        ("-o %x/%u-%j-%%j.%q -e %A.err", {"output": "{name}/{user}-{job}-%j.%q"}),
        ("-a 1 -o %j -e %A_%a", {"output": "{job}0000{task}", "error_output": "{job}_{task}"}),
        ("-o log -e log --open-mode=append", {"output": "log", "error_output": None}),
        (r"-o a\\%j", {"output": "a%j"}),
        ("-D /", {"folder": "/"}),
        ("--requeue --no-requeue", {"requeue": False}),
        ("--no-requeue|--requeue", {"requeue": True}),
        ("--signal=10", {"checkpoint": "on-notice", "signal": 10, "grace": 60, "time_limit": None}),
        ("--signal=B:SIGUSR2@90 -t 10", {"signal": signal.SIGUSR2, "grace": 90, "time_limit": 510}),
        ('-J "a #1 run"  # it\'s a comment', {"name": "a #1 run"}),
        ("\t--job=a'b c'\\ d#e", {"name": "ab c d"}),
        (r"-J 'it\'s' --gres=gpu:1", {"name": "it's", "gpus": 1}),
        ("-J $USER|", {"name": "$USER"}),
    ],
)
def test_what_directives_mean(directives, expected):
    spec, warnings = job_with(directives)

    assert (fields_of(spec, expected), warnings) == (expected, [])


@pytest.mark.parametrize(
    ("text", "moment"),
    [
        ("16:00", "2030-06-15T16:00"),
        ("9:30:15", "2030-06-16T09:30:15"),
        ("12:30 AM", "2030-06-16T00:30"),
        ("4:00pm", "2030-06-15T16:00"),
        ("teatime", "2030-06-15T16:00"),
        ("midnight", "2030-06-16T00:00"),
        ("tomorrow", "2030-06-16T00:00"),
        ("tomorrowT08:00", "2030-06-16T08:00"),
        ("noon tomorrow", "2030-06-16T12:00"),
        ("now+60", "2030-06-15T13:01"),
        ("now+2hours", "2030-06-15T15:00"),
        ("2031-01-20", "2031-01-20T00:00"),
        ("01/20/31-10:00", "2031-01-20T10:00"),
        ("070430", "2030-07-04T00:00"),
        ("01/20", "2031-01-20T00:00"),
    ],
)
def test_times_to_begin(text, moment):
    now = datetime(2030, 6, 15, 13)

    assert notations.begin(text, now) == datetime.fromisoformat(moment).timestamp()


def test_flags_win_and_what_follows_from_them_is_worked_out_again():
    directives = (
        "--gres=mps:50 -c 8 --mem-per-gpu=1G -t 9 -a 1-9%3 -d singleton -b never -J a -o %r"
        "|--signal=USR1 --no-requeue"
    )
    flags = {"gpus": 3, "cpu": 2000, "time_limit": 7, "array": "4-8:2", "after": ["1"], "begin": 5}
    flags |= {"name": "b", "output": "log", "checkpoint": "never", "requeue_at_limit": True}

    spec, warnings = job_with(directives, given=["cpu", "checkpoint"], **flags)

    assert (fields_of(spec, flags), warnings) == (flags, [])
    assert (spec.memory, spec.at_once, spec.grace, spec.requeue) == (3072, None, None, True)
    names = ["CPUS_PER_TASK", "GPUS_ON_NODE", "MEM_PER_NODE"]
    names += [f"ARRAY_TASK_{name}" for name in ("COUNT", "MIN", "MAX", "STEP")]
    assert [int(spec.variables[f"SLURM_{name}"]) for name in names] == [2, 3, 3072, 3, 4, 8, 2]


def test_whatever_is_ignored_is_named(monkeypatch):
    monkeypatch.setenv("SBATCH_ACCOUNT", "lab")
    spec, warnings = read(
        "#!/bin/sh\n"
        "#SBATCH -p gpu -vO\n"
        "##SBATCH --nodes=2\n"
        "# SBATCH --nodes=2\n"
        "\n"
        "  #SBATCH --nodes=2\n"
        "#SBATCH --gres=tmpfs:10G --export=A=1,B -o %3j\n"
        "cp data $SLURM_TMPDIR/$SLURM_JOB_ID/${SLURM_OTHER:-x}\n"
        "#SBATCH --nodes=2\n"
        "#SBATCH --nodes=2\n"
        "trap 'scontrol requeue $SLURM_JOB_ID' USR1\n"
    )

    expected = [
        "job, line 2: --overcommit is ignored.",
        "job, line 2: --partition=gpu is ignored; Giveway has --tier.",
        "no line asks for a GPU",
        "job, line 2: --verbose is ignored.",
        "job, line 6 is ignored: a directive has to begin with #SBATCH",
        "the rest of your environment too",
        "tmpfs is ignored",
        "not padded",
        "job, lines 9, 10 are ignored: directives end at the first command",
        "job uses SLURM_TMPDIR, which",
        "--requeue-at-limit",
        "ignores SBATCH_ACCOUNT",
    ]
    for said, warning in zip(expected, warnings, strict=True):
        assert said in warning
    assert spec.variables["A"] == "1"


@pytest.mark.parametrize(
    ("directives", "said"),
    [
        ("-N 2", "one machine"),
        ("-n 8 --ntasks-per-node=4", "one machine"),
        ("--gpus=8 --gpus-per-node=4", "one machine"),
        ("-w node[1-2]", "one machine"),
        ("hetjob", "heterogeneous"),
        ("-d singleton", "not 'singleton'"),
        ("-d afterok:1?afterok:2", "no ? for any one"),
        ("-d afterok:$FIRST", "not expanded"),
        ("-d afterok:", "is not a job's id"),
        ("--gres=gpu:a100:1,gpu:v100:1", "several types"),
        ("--gres=gpu:0.5", "not a number of GPUs"),
        ("--gres=gpu=2", "not of the form"),
        ("--gres=shard:1", "--gpus 0.25"),
        ("--mem=1.5G", "whole amount"),
        ("--mem=1G --mem-per-cpu=1G", "cannot go with --mem"),
        ("-c 0", "above 0"),
        ("-t 2h", "not a time"),
        ("-t 999999999999", "100 years"),
        ("-t 1 --signal=USR1@60", "Raise --time"),
        ("--signal=KILL", "can catch"),
        ("-b 25:00", "not a time"),
        ("-a 5-1", "is empty"),
        ("-D missing", "no such folder"),
        ("-o %r", "no %r"),
        ("-H", "--hold: the job would start at once"),
        ("-i data", "no standard input"),
        ("--gress=gpu:1", "Did you mean '--gres'?"),
        ("--gpu=1", "could be --gpu-bind or"),
        ("--no-requeue=1", "takes no value"),
        ("--mem", "needs a value"),
        ("--time = 10", "no spaces around ="),
        ("\N{EN DASH}mem=1G", "not ASCII"),
        ("-J 'open", "never closed"),
        ("-v " * 1001, "1,000 directives"),
    ],
    ids=lambda value: value[:30],
)
def test_what_would_be_wrong_to_ignore_is_refused(directives, said):
    with pytest.raises(UserError, match=r"^job, line 3: ") as refusal:
        job_with(f"-J fine|{directives}")

    assert said in str(refusal.value)


SCRIPT = "#!/bin/sh\n#SBATCH -G 1\ntrue\n"


@pytest.mark.parametrize(
    ("content", "said"),
    [
        (SCRIPT.replace("\n", "\r\n"), "Windows line ends"),
        (SCRIPT.replace("\n", "\r"), "carriage returns"),
        (SCRIPT.encode("utf-8-sig"), "byte order mark"),
        (SCRIPT.encode("utf-16"), "UTF-16"),
        (gzip.compress(SCRIPT.encode()), "compressed"),
        ("\n" + SCRIPT, "first line must name an interpreter"),
        ("#!/no/bash\n", "no interpreter '/no/bash'"),
        (" \n", "is empty"),
        (SCRIPT + "#" * (4 << 20), "larger than 4 MiB"),
    ],
    ids=lambda value: value if isinstance(value, str) and "#" not in value else "",
)
def test_a_file_that_its_interpreter_could_not_run_is_refused(content, said):
    with pytest.raises(UserError, match=said):
        read(content)


@pytest.mark.parametrize(
    ("command", "found"),
    [
        ("./job", "./job"),
        ("/bin/bash -l job x", "job"),
        ("python3 job", "job"),
        ("cat job", None),
        ("python submit.py job", None),
        ("./writes-one", None),
    ],
)
def test_which_commands_run_a_script_that_has_directives(tmp_path, command, found):
    (tmp_path / "job").write_text(SCRIPT)
    (tmp_path / "writes-one").write_text(f"#!/bin/sh\ncat <<END\n{SCRIPT}END\n")

    assert script_with_directives(command.split()) == found


def test_a_deadline_is_honoured_or_else_named():
    directive = "--deadline=2099-01-20T12:30"

    spec, (warning,) = job_with(f"{directive}|--time=60")
    assert spec.deadline == datetime(2099, 1, 20, 12, 30).timestamp()
    assert "does not remove a job that misses it" in warning
    spec, (warning,) = job_with(directive)
    assert spec.deadline is None
    assert "ignored, since a deadline needs --time" in warning
    assert job_with(directive, deadline=5.0)[0].deadline == 5.0
    with pytest.raises(UserError, match=r"line 2.*it has passed"):
        job_with("--deadline=2020-01-20|--time=60")
