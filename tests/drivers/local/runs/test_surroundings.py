"""A job has its own submitter's priorities and limits, whoever's `run` started the server."""

import os
import shlex
import signal
import subprocess

import pytest

from giveway._supervisor.surroundings import held_back_in
from tests.drivers.local.harness import Job, until
from tests.processes import GIVEWAY

pytestmark = pytest.mark.long

PROBE = (
    "nice; ionice; chrt -p $$ | cut -d: -f2; cat /proc/self/oom_score_adj; umask; ls /proc/self/fd;"
    "grep Cpus_allowed_list /proc/self/status; grep -v 'open files' /proc/self/limits; ulimit -Hn"
)
# glibc keeps signals 32 and 33 for itself, and may ignore them in a process that make starts.
C_LIBRARYS_SIGNALS = 0b11 << 31
SIGNALS = "exec grep -E 'Sig(Blk|Ign)' /proc/self/status"
HELD_BACK = (
    f"nice -n 7 taskset -c {min(os.sched_getaffinity(0))} ionice -c 3 chrt --batch 0 "
    "choom -n 1000 -- prlimit --fsize=100000000: --stack=4000000: --cpu=5000:"
)
# Without these, root is as unable as any user to undo nice, or to raise a hard limit.
AS_A_USER = "setpriv --bounding-set=-sys_nice,-sys_resource" if os.geteuid() == 0 else ""
VIRTUAL = {"GIVEWAY_VIRTUAL_GPUS": "2"}


def run(machine, before, script, *options, environment=VIRTUAL, **how):
    program = [*shlex.split(before), *GIVEWAY]
    words = ["run", *options, "--", "sh", "-c", script]
    return machine.giveway(*words, program=program, environment=environment, **how)


def outside(before, script):
    return subprocess.check_output([*shlex.split(before), "sh", "-c", script], text=True)


def test_a_later_job_has_nothing_of_the_first_submitters(machine):
    def mask_signals():
        signal.signal(signal.SIGHUP, signal.SIG_IGN)
        signal.pthread_sigmask(signal.SIG_BLOCK, {signal.SIGCHLD, signal.SIGTERM, signal.SIGUSR1})

    with open(os.devnull) as inherited:
        how = {"preexec_fn": mask_signals, "pass_fds": [inherited.fileno()]}
        first = run(machine, HELD_BACK, PROBE, **how)
    cpus = str(len(os.sched_getaffinity(0)))

    assert first.stdout == outside(HELD_BACK, PROBE)
    assert run(machine, "", PROBE, "--cpus", cpus).stdout == outside("", PROBE)
    masks = machine.submit(SIGNALS).reaches("done").output().split()[1::2]
    assert [int(mask, 16) & ~C_LIBRARYS_SIGNALS for mask in masks] == [0, 0]


def test_a_server_that_cannot_undo_a_limit_gives_its_place_to_a_freer_one(machine):
    held_back = f"{AS_A_USER} nice -n 5 prlimit --nofile=512"
    first = Job(machine, run(machine, held_back, f"{until('go')}; nice", "-d").stdout.strip())

    later = run(machine, AS_A_USER, PROBE)

    assert later.stdout == outside("", PROBE)
    machine.release()
    assert first.reaches("done", attempt=1).output() == outside(held_back, "nice")


def test_it_stays_and_says_so_if_the_next_would_have_other_gpus(machine):
    run(machine, f"{AS_A_USER} prlimit --nofile=512", "true")

    later = run(machine, AS_A_USER, "ulimit -Hn", environment={})

    assert later.stdout == "512\n"
    assert "stricter RLIMIT_NOFILE than yours" in later.stderr
    assert "this job has the server's RLIMIT_NOFILE" in later.stderr


def test_two_submitters_who_are_each_held_back_do_not_take_turns():
    niced = {"nice": 10, "RLIMIT_AS": [-1, -1], "ionice": 0}
    limited = {"nice": 0, "RLIMIT_AS": [5, 5], "ionice": 3}

    assert held_back_in(niced, limited) == ["nice"]
    assert held_back_in(limited, niced) == ["RLIMIT_AS"]
