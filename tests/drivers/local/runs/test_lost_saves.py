"""A save that was cut short counts as lost work, in `why` and in the ledger."""

import json
import os
import signal
import sqlite3
import subprocess
import sys

import psutil
import pytest

from tests.checkpoint.runs import need
from tests.drivers.local.harness import QUICK
from tests.support import eventually

TRAINER = """
import os, signal, subprocess, sys, time
def save(*_):
    {save}
signal.signal(signal.SIGTERM, save)
{more}
print("ready", flush=True)
open(os.environ["GIVEWAY_JOB_ID"], "w").close()
time.sleep(1000)
"""
PYTHON = f"{sys.executable} -S"
IGNORES_EXIT_CODE = f"{PYTHON} -c 'import subprocess, sys; subprocess.run(sys.argv[1:])'"
DRIVER = (
    f"exec {PYTHON} -c 'import signal, subprocess, sys; signal.signal(15, lambda *_: sys.exit());"
    " subprocess.%s(sys.argv[1:]).wait()' {train}"
)


def knows_exits_of_collected_processes():
    return tuple(map(int, os.uname().release.split(".")[:2])) >= (6, 15)


def submit(machine, name, save, line="exec {train}", more="", options=""):
    (machine.work / f"{name}.py").write_text(TRAINER.format(save=save, more=more))
    script = line.format(train=f"{PYTHON} {name}.py")
    return machine.submit(script, f"--checkpoint on-notice {options}")


def preempt_all(machine, jobs):
    eventually(lambda: all((machine.work / job.id).exists() for job in jobs))
    return machine.hold(f"--tier critical --gpus {len(jobs)}")


def loses_work(machine):
    """Stop the server, and return whether its ledger has work to redo for each job."""
    machine.giveway("stop")
    with sqlite3.connect(machine.home.ledger) as ledger:
        return {job: redone > 0 for job, redone in ledger.execute("SELECT job, redone FROM runs")}


@pytest.mark.slow
@pytest.mark.long
def test_only_a_save_that_ended_well_loses_nothing(machine):
    fails = "raise OSError('disk full')"
    is_killed = "os.kill(os.getpid(), signal.SIGKILL)"
    weights = "weights = b'1' * 50_000_000"
    no_handler = f"signal.signal(signal.SIGTERM, signal.SIG_DFL); {weights}"
    logger = (
        "subprocess.Popen(['sh', '-c', 'trap exit TERM; echo; while sleep 0.05; do :; done'],"
        " stdout=subprocess.PIPE).stdout.readline()"
    )
    reports = "open(os.environ['GIVEWAY_SAVED_FILE'], 'w').close()"
    short = "--grace 1s"
    cases = {
        "exits": ("unreported", "sys.exit()"),
        "exits_143": ("unreported", "sys.exit(143)", "{train} | tee copy"),
        "fails": ("unsaved", fails),
        "fails_before_tee": ("unsaved", fails, "{train} | tee copy"),
        "fails_in_timeout": ("unsaved", fails, "exec timeout 1h {train}"),
        "is_killed": ("unsaved", is_killed, "{train}; true"),
        "one_of_two_fails": ("unsaved", fails, f"{PYTHON} exits.py >/dev/null & {{train}}"),
        "is_slow": ("unsaved", "time.sleep(1000)", "{train}; true", "", short),
        "gives_up": ("unsaved", "signal.signal(15, lambda *_: sys.exit())", "{train}", "", short),
        "its_driver_kills_it": ("unsaved", "sys.exit()", DRIVER % "run", weights),
        "its_driver_leaves_it": ("unreported", "sys.exit()", DRIVER % "Popen"),
        "used_to_report": ("unsaved", "sys.exit()", "exec {train}", reports),
        "no_handler_in_timeout": ("unhandled", "pass", "exec timeout 1h {train}", no_handler),
        "only_its_logger_has_one": ("unhandled", "pass", "{train}", f"{no_handler}\n{logger}"),
        "only_its_shell_has_one": ("unhandled", "pass", "trap exit TERM; {train}", no_handler),
    }
    if knows_exits_of_collected_processes():
        cases["fails_unseen"] = ("unsaved", fails, f"exec {IGNORES_EXIT_CODE} {{train}}")
    machine.serve(gpus=len(cases))
    jobs = {name: submit(machine, name, *how) for name, (_, *how) in cases.items()}
    eventually(lambda: "ready" in jobs["one_of_two_fails"].output())

    preempt_all(machine, jobs.values()).reaches("running")

    outcomes = {name: job["at_notice"] for name, job in jobs.items()}
    assert outcomes == {name: outcome for name, (outcome, *_) in cases.items()}
    lost = loses_work(machine)
    lossless = {name for name, job in jobs.items() if not lost[job.id]}
    assert lossless == {"exits", "exits_143", "its_driver_leaves_it"}


LOADER = """
import torch
{handler}
batches = iter(torch.utils.data.DataLoader(range(100), num_workers=1, prefetch_factor=1))
next(batches)
"""


@pytest.mark.slow
def test_a_data_loaders_workers_neither_break_a_save_nor_pass_for_one(machine):
    need("torch")
    machine.serve(gpus=2)
    save = "list(batches); sys.exit()"
    line = f"exec timeout 1h {sys.executable} %s.py"
    no_handler = "signal.signal(signal.SIGTERM, signal.SIG_DFL)"
    jobs = [
        submit(machine, name, save, line % name, LOADER.format(handler=handler))
        for name, handler in (("saves", ""), ("dies", no_handler))
    ]

    preempt_all(machine, jobs).reaches("running")

    assert [job["at_notice"] for job in jobs] == ["unreported", "unhandled"]


def test_a_save_that_dies_with_its_supervisor_is_not_judged_by_the_last_one(machine):
    save = "sys.exit() if os.environ['GIVEWAY_ATTEMPT'] == '1' else print('saving')"
    job = submit(machine.serve(gpus=1, policy=QUICK), "train", save)
    claimant = preempt_all(machine, [job]).reaches("running")
    assert job["at_notice"] == "unreported"
    (machine.work / job.id).unlink()
    machine.giveway("cancel", claimant.id)
    claimant = preempt_all(machine, [job])
    job.prints("saving")

    started = machine.home.run_folder(job.id, 2) / "started"
    psutil.Process(json.loads(started.read_text())["pid"]).send_signal(signal.SIGKILL)

    claimant.reaches("running")
    assert job["at_notice"] == "unsaved"
    assert loses_work(machine)[job.id]


OLD_KERNEL = """
import os, subprocess, sys, time
from giveway._supervisor.notice_signal import NoticeSignal
del os.pidfd_open
job = subprocess.Popen(sys.argv[1:], stdout=subprocess.PIPE)
job.stdout.readline()
sent = NoticeSignal(15)
sent.note_exit(job.pid, os.waitpid(job.pid, 0)[1])
print(sent.was_cut_short())
"""


@pytest.mark.parametrize(("code", "is_cut_short"), [(0, False), (1, True)])
def test_where_the_kernel_does_not_tell_the_wrappers_exit_code_counts(code, is_cut_short):
    script = f"trap 'exit {code}' TERM; echo; while :; do sleep 0.05; done"
    command = [sys.executable, "-c", OLD_KERNEL, "timeout", "1h", "sh", "-c", script]

    assert subprocess.check_output(command, text=True) == f"{is_cut_short}\n"
