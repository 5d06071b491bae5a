"""`--on-exit` and the standing hook are called once each, as the user, and hold nothing up."""

import pwd
import shlex

import psutil
import pytest

from tests.drivers.local.harness import SHORT_GRACE, TELL, is_alive, until
from tests.support import eventually

HOOKS = "from giveway._drivers.local.runs import hooks\n"


def on_exit(script):
    return "--on-exit " + shlex.quote(shlex.join(["sh", "-c", script]))


def lines_of(path, count):
    def found():
        lines = path.read_text().splitlines() if path.exists() else []
        return len(lines) >= count and lines

    return eventually(found, f"{count} lines in {path}")


def calls(machine):
    """Return the lines of every call that is due by now."""
    last = machine.submit("true", f"--gpus 0 {on_exit('true')}", environment={"GIVEWAY_HOOK": ""})
    lines_of(machine.home.run_folder(last.id, 1) / "hooks.log", 1)
    children = psutil.Process(machine.server.pid).children
    eventually(lambda: not any("_supervisor.hook" in command_of(each) for each in children()))
    return sorted((machine.work / "calls").read_text().splitlines())


def command_of(process):
    try:
        return " ".join(process.cmdline())
    except psutil.Error:
        return ""


def test_on_exit_is_told_of_every_kind_of_end(machine):
    machine.serve(gpus=1, policy=SHORT_GRACE)
    tell = on_exit(TELL)
    running = machine.hold(tell).reaches("running")
    waiting = machine.submit("true", tell)
    machine.submit("true", tell)
    failing = machine.submit("exit 3", tell)
    machine.submit("true", f"--after {failing.id} {tell}")
    late = machine.submit("sleep 1000", f"--time-limit 1s {tell}")

    machine.giveway("cancel", waiting.id, running.id)
    late.exit_code()

    found = [line.partition(":") for line in calls(machine)]
    assert [facts for facts, _, _ in found] == [
        *("ended 1 cancelled ", "ended 2 cancelled ", "ended 3 done 0", "ended 4 failed 3"),
        *("ended 5 cancelled ", "ended 6 timed-out "),
    ]
    assert found[3][2] == "it exited with code 3"
    assert found[4][2] == "it was to run after job 4, which did not succeed"


def test_hook_runs_as_the_user_with_the_jobs_environment_and_no_gpus(machine, as_root):
    machine.serve(gpus=1)
    machine.hold().reaches("running")
    script = 'id -un; pwd; echo "$SECRET $GIVEWAY_JOB_NAME [$CUDA_VISIBLE_DEVICES]"'
    options = f"--name '$(a name)' {on_exit(script)}"
    job = machine.submit("true", options, user="nobody", environment={"SECRET": "s"})

    machine.giveway("cancel", job.id)

    log = machine.home.run_folder(job.id, 0) / "hooks.log"
    assert lines_of(log, 4) == [
        *("nobody", str(machine.work), "s $(a name) []"),
        "giveway: the --on-exit command of job 2 succeeded.",
    ]
    assert (log.stat().st_uid, log.stat().st_mode & 0o777) == (pwd.getpwnam("nobody").pw_uid, 0o600)
    assert all(folder.stat().st_mode & 0o001 for folder in log.parents[:3])


def test_sweep_has_one_end(machine, standing_hook):
    machine.serve()

    sweep = machine.submit("exit $((GIVEWAY_TASK == 2))", f"--array 1-3 {on_exit(TELL)}")

    assert sweep.exit_code() != 0
    assert [line.split()[:3] for line in calls(machine)] == [["ended", "1", "failed"]] * 2


@pytest.mark.parametrize(("options", "victim"), [("", "1"), ("--array 5", "1.5")])
def test_standing_hook_hears_of_preemptions_and_on_exit_does_not(
    machine, standing_hook, options, victim
):
    machine.serve(gpus=1, policy=SHORT_GRACE)
    script = "echo $$ > began; [ $GIVEWAY_ATTEMPT = 2 ] || sleep 1000"
    job = machine.submit(script, f"{options} --tier experiment {on_exit('echo exit >> calls')}")
    machine.pid_in("began")

    machine.giveway("run", "--tier", "critical", "true")

    assert job.exit_code() == 0
    *ends, on_exit_call, preemption = calls(machine)
    assert [line.split()[:3] for line in ends] == [["ended", "1", "done"], ["ended", "2", "done"]]
    assert on_exit_call == "exit"
    assert preemption.startswith(f"preempted {victim} preempted :")


@pytest.mark.long
def test_retries_are_no_end_and_a_rerun_has_its_own(machine):
    tell = on_exit("echo $GIVEWAY_ATTEMPT >> calls")
    job = machine.serve().submit("exit 1", f"--retries 1 {tell}")
    job.exit_code()
    assert calls(machine) == ["2"]

    machine.giveway("rerun", job.id)
    machine.giveway("cancel", job.id)

    job.exit_code()
    assert len(calls(machine)) == 2


def test_failure_shows_in_the_jobs_log_and_in_status(machine):
    job = machine.serve().submit("echo work", on_exit("echo no mail today >&2; exit 4"))

    [warning] = eventually(lambda: machine.status()["problems"], "a warning")

    failure = "the --on-exit command of job 1 failed with exit code 4."
    assert warning == f"{failure} See {machine.home.run_folder('1', 1)}/hooks.log"
    assert job.output() == f"work\ngiveway: {failure}\n  no mail today\n"
    assert job.exit_code() == 0


def test_hook_and_all_that_it_started_are_ended_at_the_time_limit(machine):
    machine.server_patch = f"{HOOKS}hooks.TIME_LIMIT = 2"
    job = machine.serve().submit("true", on_exit("setsid sleep 1000 & echo $! > pid; wait"))

    job.prints("was stopped at its time limit of 2")

    assert not is_alive(machine.pid_in("pid"))


@pytest.mark.slow
def test_slow_hooks_hold_up_only_their_owners_and_outlast_a_server(machine, as_root):
    machine.server_patch = f"{HOOKS}hooks.MAX_AT_ONCE_PER_USER = 2"
    machine.serve(gpus=1)
    slow = on_exit(f"echo $GIVEWAY_JOB_ID >> calls; {until('go')}; echo >> finished")
    for _ in range(5):
        assert machine.submit("true", slow).exit_code() == 0

    machine.submit("true", on_exit("echo >> other"), user="nobody")

    lines_of(machine.work / "other", 1)
    assert sorted(lines_of(machine.work / "calls", 2)) == ["1", "2"]
    machine.kill_server()
    machine.release()
    lines_of(machine.work / "finished", 2)
    machine.start_again()
    assert calls(machine) == ["1", "2", "3", "4", "5"]


@pytest.mark.parametrize(
    "moment",
    ["_add(before)", "_add(after)", "_start(before)", "_start(after)", "_collect(before)"],
)
def test_server_that_is_killed_neither_loses_nor_repeats_a_call(machine, moment):
    method, _, when = moment.rstrip(")").partition("(")
    machine.server_patch = f"""{HOOKS}
def die(*arguments, real=hooks.Hooks.{method}):
    import os
    if {when == "after"}:
        real(*arguments)
    os.kill(os.getpid(), 9)
hooks.Hooks.{method} = die
"""
    machine.serve().hold(on_exit("echo once >> calls"))
    machine.release()
    machine.server.wait()
    machine.server_patch = ""

    machine.start_again()
    lines_of(machine.work / "calls", 1)
    machine.kill_server()
    machine.start_again()

    assert calls(machine) == ["once"]
