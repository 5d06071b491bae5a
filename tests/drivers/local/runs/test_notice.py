import json
import time

import pytest

from tests.drivers.local.harness import SHORT_GRACE, is_alive, until

CRITICAL = "--tier critical"
ON_NOTICE = "--checkpoint on-notice"
UNTIL_NOTICE = until('"$GIVEWAY_NOTICE_FILE"')
FIRST_ATTEMPT_ONLY = '[ "$GIVEWAY_ATTEMPT" = 1 ] || exit 0'


@pytest.mark.parametrize("exit_code", [0, 1])
def test_signalled_job_is_queued_again_whatever_its_exit_code(machine, exit_code):
    victim = machine.serve(gpus=1).submit(
        f"""saved="$GIVEWAY_CHECKPOINT_DIR/step"
        if [ -e "$saved" ]; then echo "attempt $GIVEWAY_ATTEMPT from $(cat "$saved")"; exit; fi
        trap 'echo 41 > "$saved"; exit {exit_code}' TERM
        echo ready; while :; do sleep 0.05; done""",
        ON_NOTICE,
    )
    victim.prints("ready")

    claimant = machine.submit("true", CRITICAL)

    assert victim.exit_code() == 0
    assert "attempt 2 from 41" in victim.output()
    first, second = victim["runs"]
    [between] = claimant["runs"]
    assert first["ended_at"] <= between["started_at"] <= between["ended_at"] <= second["started_at"]
    [notice] = [made["reason"] for made in victim["decisions"] if made["action"] == "notice"]
    assert (notice["claimant"], notice["ground"]) == (claimant.id, "protected")


def test_job_gets_the_signal_of_its_choice(machine):
    victim = machine.serve(gpus=1).submit_python(
        "signal.signal(signal.SIGUSR1, lambda *_: sys.exit('got USR1'))\n"
        "print('ready'); time.sleep(1000)",
        f"{ON_NOTICE} --signal USR1",
    )
    victim.prints("ready")

    machine.hold(CRITICAL).reaches("running")

    assert "got USR1" in victim.output()
    assert victim["state"] == "waiting"


def test_signal_reaches_the_trainer_behind_a_shell_and_spares_its_tee(machine):
    (machine.work / "train.sh").write_text(
        "trap 'sleep 0.3; echo saved; exit' TERM; echo ready; while :; do sleep 0.05; done"
    )
    victim = machine.serve(gpus=1).submit("sh train.sh | tee copy; echo after", ON_NOTICE)
    victim.prints("ready")

    machine.hold(CRITICAL).reaches("running")

    assert (machine.work / "copy").read_text() == "ready\nsaved\n"


def test_job_that_watches_the_file_is_not_signalled_and_is_stopped_once_it_has_saved(machine):
    victim = machine.serve(gpus=1).submit(
        f"""{FIRST_ATTEMPT_ONLY}; trap 'echo signalled; exit' TERM
        touch "$GIVEWAY_WATCHING_FILE"; echo ready; {UNTIL_NOTICE}
        cp "$GIVEWAY_NOTICE_FILE" notice; echo saving; {until("written")}
        echo saved; touch "$GIVEWAY_SAVED_FILE"; while :; do sleep 0.05; done""",
        ON_NOTICE,
    )
    victim.prints("ready")
    claimant = machine.submit("true", CRITICAL)

    victim.prints("saving")
    assert (victim["state"], claimant["reason"]["kind"]) == ("stopping", "awaiting-release")
    notice = json.loads((machine.work / "notice").read_text())
    assert notice["deadline"] == pytest.approx(victim["stop_at"], abs=5)
    assert f"giving way to job {claimant.id}" in notice["message"]
    machine.release("written")

    assert victim.reaches("done")["attempts"] == 2
    said = [line for line in victim.output().split() if line != "Terminated"]
    assert said == ["ready", "saving", "saved", "signalled"]


def test_job_that_exits_after_saving_is_queued_again(machine):
    victim = machine.serve(gpus=1).submit(
        f'{FIRST_ATTEMPT_ONLY}; echo ready; {UNTIL_NOTICE}; touch "$GIVEWAY_SAVED_FILE"; exit 0'
    )
    victim.prints("ready")

    machine.submit("true", CRITICAL)

    assert victim.reaches("done")["attempts"] == 2


@pytest.mark.parametrize(("exit_code", "state"), [(0, "done"), (3, "failed")])
def test_job_that_finishes_by_itself_in_the_grace_never_runs_again(machine, exit_code, state):
    victim = machine.serve(gpus=1).submit(
        f'touch "$GIVEWAY_SAVED_FILE"; echo ready; {UNTIL_NOTICE}; exit {exit_code}',
        "--checkpoint 30m",
    )
    victim.prints("ready")

    claimant = machine.submit("true", CRITICAL)

    assert claimant.exit_code() == 0
    assert (victim["state"], victim["attempts"], victim["exit_code"]) == (state, 1, exit_code)


def test_other_jobs_are_signalled_only_when_the_grace_ends(machine):
    victim = machine.serve(gpus=1).submit_python(
        "signal.signal(signal.SIGTERM, lambda *_: sys.exit(f'{time.time()}'))\n"
        "print('ready'); time.sleep(1000)",
        "--grace 2s",
    )
    victim.prints("ready")
    before = time.time()

    machine.hold(CRITICAL).reaches("running")

    assert float(victim.output().split()[1]) >= before + 2
    assert victim["state"] == "waiting"


def test_claimant_starts_only_once_a_stubborn_tree_has_gone(machine):
    machine.serve(gpus=1, policy=SHORT_GRACE)
    machine.submit("trap '' TERM; setsid sleep 1000 & echo $! > worker; wait", ON_NOTICE)
    worker = machine.pid_in("worker")

    claimant = machine.submit(f"[ ! -e /proc/{worker} ]", CRITICAL)

    assert claimant.exit_code() == 0
    assert not is_alive(worker)


def test_job_that_asked_not_to_be_is_not_queued_again(machine):
    victim = machine.serve(gpus=1).hold(f"{ON_NOTICE} --no-requeue").prints("holding")

    machine.submit("true", CRITICAL)

    assert victim.exit_code() == 75
    assert (victim["state"], victim["attempts"]) == ("preempted", 1)


def test_run_follows_its_job_through_a_preemption(machine):
    machine.serve(gpus=1)
    script = f"echo attempt $GIVEWAY_ATTEMPT; {FIRST_ATTEMPT_ONLY}; exec sleep 1000"
    client = machine.start("run", *ON_NOTICE.split(), "--", "sh", "-c", script)
    assert client.stdout.readline() == "attempt 1\n"

    machine.submit("true", CRITICAL)

    assert client.communicate()[0] == "attempt 2\n"
    assert client.returncode == 0


def test_notice_is_withdrawn_with_its_claimant(machine):
    notice = '"$GIVEWAY_NOTICE_FILE"'
    victim = machine.serve(gpus=1).submit(
        f"echo ready; {UNTIL_NOTICE}; echo noticed; while [ -e {notice} ]; do sleep 0.05; done"
    )
    victim.prints("ready")
    claimant = machine.submit("true", CRITICAL)
    victim.prints("noticed")

    machine.giveway("cancel", claimant.id)

    assert victim.reaches("done")["attempts"] == 1


def test_job_that_obeys_a_withdrawn_notice_is_not_taken_for_finished(machine):
    victim = machine.serve(gpus=1).submit(
        f"""{FIRST_ATTEMPT_ONLY}; echo ready; {UNTIL_NOTICE}; echo noticed
        while [ -e "$GIVEWAY_NOTICE_FILE" ]; do sleep 0.05; done; touch "$GIVEWAY_SAVED_FILE" """
    )
    victim.prints("ready")
    claimant = machine.submit("true", CRITICAL)
    victim.prints("noticed")

    machine.giveway("cancel", claimant.id)

    assert victim.reaches("done")["attempts"] == 2
