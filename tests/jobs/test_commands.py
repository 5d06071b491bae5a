"""`submit` runs a command with the options of `giveway run`, and a Job follows it."""

import signal
import sys
import time
from datetime import UTC, datetime, timedelta
from pathlib import Path

import pytest

from giveway import jobs
from giveway._cli.main import parser_of
from giveway._cli.options import job_spec
from giveway.jobs._options import CommandOptions, spec_of
from tests.drivers.local.harness import until
from tests.jobs.support import call_folders, states
from tests.released import surface
from tests.support import eventually


def test_a_command_runs_here_with_its_gpus(here, monkeypatch):
    here.serve()
    monkeypatch.setenv("GREETING", "héllo")
    script = 'echo "$GREETING $CUDA_VISIBLE_DEVICES $PWD $0 $1"; echo oops >&2; exit 3'

    job = jobs.submit(["sh", "-c", script, Path("a b"), 0.5], gpus=2, tier="experiment")

    assert (job.id, job.wait(), job.state) == ("1", 3, "failed")
    assert sorted(job.logs().splitlines()) == [f"héllo 0,1 {here.work} a b 0.5", "oops"]
    assert here.status()["jobs"][0]["tier"] == "experiment"
    with pytest.raises(jobs.JobError, match="runs a command, so it has no result"):
        job.result()


def test_waiting_cancelling_and_the_codes_of_giveway_wait(here):
    here.serve(gpus=1)
    first = jobs.submit(["sh", "-c", until("never")])
    second = jobs.submit(["sleep", "1000"], time_limit=0.1, grace=0)
    assert (first.state, second.state, second.logs()) == ("running", "waiting", "")
    with pytest.raises(TimeoutError, match="job 2 is still waiting"):
        second.wait(timeout=0.05)

    first.cancel()

    assert (first.wait(), second.wait(timeout=600), first.wait(timeout=0)) == (130, 124, 130)
    first.cancel()
    assert (first.state, second.state) == ("cancelled", "timed-out")


def test_a_sweep_between_two_jobs(here):
    here.serve()
    first = jobs.submit(["sh", "-c", until("go")])
    sweep = jobs.submit(
        ["echo", "{lr}", "{text}"], each={"lr": [0.1, 1e-5], "text": ["a,b; $c"]}, after=first
    )
    last = jobs.submit("true", after=[sweep, first.id])
    assert (sweep.state, last.state) == ("waiting", "waiting")

    here.release()

    assert (last.wait(), sweep.wait(timeout=0)) == (0, 0)
    assert jobs.Job("2.2").logs() == "1e-05 a,b; $c\n"
    with pytest.raises(jobs.JobError, match="each has its own output"):
        sweep.logs()


def test_a_handle_is_found_by_id_and_follows_a_rerun(here):
    here.serve()
    job = jobs.submit(["sh", "-c", "printf try; test -e mended"])
    assert job.wait() == 1
    assert {jobs.Job(1), jobs.Job("1")} == {job}
    with pytest.raises(jobs.JobError, match="there is no job '2'"):
        jobs.Job(2)

    here.release("mended")
    here.giveway("rerun", "1")

    assert (job.wait(), job.logs()) == (0, "try\ntry")


def test_a_handle_outlasts_the_server_and_an_ended_job_needs_none(here, caplog):
    here.serve()
    job = jobs.submit(["sh", "-c", f"echo ran; {until('go')}"])
    eventually(job.logs)
    here.kill_server()

    assert job.state == "running"
    with pytest.raises(TimeoutError):
        job.wait(timeout=0.1)
    assert caplog.text.count("the server has gone") == 1
    here.release()
    here.start_again()
    assert job.wait() == 0

    here.giveway("stop")
    found = jobs.Job(1)
    assert (job.state, found.state, found.wait(), found.logs()) == ("done", "done", 0, "ran\n")


def test_a_server_is_started_and_warnings_are_printed(here, start_script):
    here.environment["GIVEWAY_VIRTUAL_GPUS"] = "2"

    script = start_script("print(jobs.submit(['true'], time_limit='30', grace='9d').wait())")

    printed, said = script.communicate()
    assert printed == "0\n"
    for phrase in ("started a server for 2 virtual GPUs", "read as seconds", "allows a grace of"):
        assert phrase in said


@pytest.mark.parametrize(
    ("options", "flags"),
    [
        ({"gpus": 0.25, "cpus": 1.5, "memory": "2G"}, "--gpus 0.25 --cpus 1.5 --memory 2G"),
        ({"gpus": "2-8", "gpu_model": ["A", "B,C"]}, "--gpus 2-8 --gpu-model A,B,C"),
        ({"gpu_memory": "10G", "isolated": True, "tier": None}, "--gpu-memory 10G --isolated"),
        ({"mig": "1g.10gb", "team": "a", "name": "b"}, "--mig 1g.10gb --team a --name b"),
        ({"time_limit": timedelta(hours=2), "grace": 90}, "--time-limit 2h --grace 90s"),
        (
            {"checkpoint": "on-notice", "signal": signal.SIGUSR1, "checkpoint_dir": Path("c")},
            "--checkpoint on-notice --signal USR1 --checkpoint-dir c",
        ),
        ({"checkpoint": "on-notice", "signal": "none"}, "--checkpoint on-notice --signal none"),
        ({"checkpoint": timedelta(minutes=30)}, "--checkpoint 1800.000000s"),
        ({"requeue": False, "serving": True}, "--no-requeue --serving"),
        ({"retries": 2, "requeue_at_limit": True}, "--retries 2 --requeue-at-limit"),
        ({"after": [7, "8-9"], "after_any": "3.1"}, "--after 7,8,9 --after-any 3.1"),
        ({"begin": datetime(2099, 1, 2, tzinfo=UTC)}, "--begin 2099-01-02T00:00Z"),
        (
            {"deadline": datetime(2099, 1, 2, tzinfo=UTC), "escalate": "critical"},
            "--deadline 2099-01-02T00:00Z --escalate critical",
        ),
        ({"deadline": "2099-01-02 17:00 AoE"}, "--deadline 2099-01-03T05:00Z"),
        ({"array": range(0, 100, 10), "at_once": 4}, "--array 0-90:10%4"),
        ({"array": "1-40%4"}, "--array 1-40 --at-once 4"),
        ({"array": [3, 5]}, "--array 3,5"),
        ({"each": {"a": range(2), "b": ["x"]}}, "--each a=0,1 --each b=x"),
        ({"on_exit": Path("tell"), "output": "o"}, "--on-exit tell --output o"),
    ],
)
def test_options_mean_what_those_of_run_do(options, flags):
    arguments = parser_of("run").parse_args([*flags.split(), "true"])

    assert _plain(spec_of(["true"], options)) == _plain(job_spec.spec_of(arguments))


def _plain(spec):
    return {name: [] if value == () else value for name, value in spec._asdict().items()}


def test_a_timedelta_begins_from_now():
    before = time.time()
    begin = spec_of(["true"], {"begin": timedelta(hours=1)}).begin

    assert before - 1e-3 <= begin - 3600 <= time.time() + 1e-3


def test_every_option_of_run_is_offered_and_recorded_for_a_release():
    flags = {action.dest for action in surface.arguments_of("run")}
    for_a_shell = {"command", "detach", "interactive", "dry_run", "manifest", "local", "sbatch"}
    keywords = {name.removeprefix("no_") for name in flags - for_a_shell}

    assert set(CommandOptions.__annotations__) == keywords
    recorded = set(surface.python("giveway.jobs"))
    assert {f"giveway.jobs.submit({name})" for name in keywords} <= recorded
    assert {"giveway.jobs.Executor(at_once)", "giveway.jobs.Future.job"} <= recorded


BAD_OPTIONS = [
    ({"gpu": 1}, "no option 'gpu'. Did you mean 'gpus'?"),
    ({"gpus": -1}, "gpus: '-1' is not a whole number of GPUs"),
    ({"gpus": True}, "gpus: 'True' is not"),
    ({"gpus": 99}, "99 GPUs"),
    ({"cpus": float("nan")}, "cpus: 'nan' is not a number of CPUs"),
    ({"memory": 16}, "is not an amount of memory. Write it like 512M or 16G."),
    ({"gpu_memory": "0G"}, "gpu_memory: it must be more than 0."),
    ({"tier": "experimnet"}, "Did you mean 'experiment'?"),
    ({"tier": 1}, "tier: it must be text, not of type int."),
    ({"name": "two\nlines"}, "not a usable name"),
    ({"time_limit": "soon"}, "time_limit: 'soon' is not a duration"),
    ({"time_limit": 0}, "time_limit: it must be more than 0."),
    ({"time_limit": 10**400}, "time_limit: "),
    ({"grace": timedelta(seconds=-1)}, "grace: -1 is not from 0 seconds"),
    ({"checkpoint": True}, "checkpoint: it must be text"),
    ({"signal": "USR1"}, 'Add checkpoint="on-notice"'),
    ({"requeue": "no"}, "requeue: it must be True or False"),
    ({"retries": 1.5}, "retries: it must be a whole number"),
    ({"at_once": 0}, "at_once: 0 is not from 1"),
    ({"after": None}, "after: it must be a Job, a job's id, or a list of those, not None."),
    ({"after": 7}, "there is no job '7'"),
    ({"begin": 22}, "begin: it must be text"),
    ({"deadline": datetime(2099, 1, 2)}, "deadline: this datetime has no time zone"),
    ({"deadline": datetime(2020, 1, 2, tzinfo=UTC), "time_limit": 60}, "has passed"),
    ({"deadline": "+1h"}, "a deadline needs a time limit"),
    ({"output": ""}, "output: it is empty."),
    ({"on_exit": "no-such-hook"}, "command not found: no-such-hook"),
]
BAD_SWEEPS = [
    ({"array": 40}, 'array: it must be text such as "1-40"'),
    ({"array": range(0)}, "names no task"),
    ({"array": range(10**12)}, "at most 100,000 tasks"),
    ({"array": "1-4%2", "at_once": 3}, "Drop one"),
    ({"each": {"lr": "0.1,0.01"}}, "each: for 'lr', it must be a list"),
    ({"each": {"lr": []}}, "a value for every name"),
    ({"at_once": 2}, "is for a sweep"),
]
BAD_COMMANDS = [
    ("python train.py", "write it as a list"),
    ([], "it is empty"),
    (None, "it must be a list of words, not None"),
    (["echo", None], "it must be text, a path or a number, not None"),
    (["echo", "a\0b"], "NUL"),
    (["pyhton"], "command not found: pyhton"),
]


def test_bad_input_fails_at_once_and_leaves_nothing(here):
    here.serve()

    def assert_refused(phrase, function, *arguments, **options):
        with pytest.raises(jobs.JobError) as raised:
            function(*arguments, **options)
        assert phrase in str(raised.value)
        assert "\n" not in str(raised.value)

    for options, phrase in BAD_OPTIONS:
        assert_refused(phrase, jobs.submit, ["true"], **options)
        assert_refused(phrase, jobs.submit, print, **options)
        assert_refused(phrase, jobs.Executor, **options)
    for options, phrase in BAD_SWEEPS:
        assert_refused(phrase, jobs.submit, ["true"], **options)
    for command, phrase in BAD_COMMANDS:
        assert_refused(phrase, jobs.submit, command)
    assert_refused("use Executor.map", jobs.submit, print, array="1-2")
    assert_refused("use Executor.map", jobs.Executor, each={"a": [1]})
    assert_refused("a single call", jobs.submit, print, at_once=2)
    with jobs.Executor() as pool:
        assert_refused("use jobs.submit", pool.submit, ["true"])
        assert_refused("cannot be pickled (TypeError", pool.submit, print, sys._getframe())

    assert states(here) == call_folders(here) == []
