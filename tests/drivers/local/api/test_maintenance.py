"""`giveway drain` with a time, and the policy's reservations, on a real server."""

import shlex
import time
from datetime import UTC, datetime

import pytest

from giveway._protocol.client import ask
from giveway._protocol.dates import show_moment
from giveway._protocol.errors import UserError
from tests.drivers.local.harness import QUICK, SHORT_GRACE
from tests.support import assert_refused, eventually

HOUR = 3600


def drain(machine, words, **how):
    return machine.giveway("drain", *shlex.split(words), **how).stdout


def calendar(machine):
    return ask(machine.home, "status")["calendar"]


def iso(seconds_from_now):
    return datetime.fromtimestamp(int(time.time() + seconds_from_now), UTC).isoformat()


def class_in(seconds, gpus=2):
    entry = f"team: teaching, gpus: {gpus}, start: {iso(seconds)}, duration: 2h, repeat: weekly"
    return f"{QUICK}teams: {{teaching: {{}}}}\nreservations: {{class: {{{entry}}}}}\n"


def test_job_saves_for_maintenance_and_resumes_once_that_is_over(machine, set_date, standing_hook):
    machine.serve(gpus=1)
    job = machine.train("--retries 1")

    said = drain(machine, "--all --at +2h --for 4h --reason 'driver upgrade'")
    assert "To save and move before it begins: job 1." in said
    assert "From now on, a job starts there only if its time limit ends in time" in said
    fate = "will get notice to save and move, for maintenance 'drain 1' (driver upgrade), from "
    assert fate in machine.giveway("why", job.id).stdout
    assert "job 1; maintenance in " in machine.giveway("status").stdout
    machine.kill_server()
    machine.start_again()
    assert job["state"] == "running"

    set_date(2 * HOUR - 60)
    assert job.reaches("waiting")["reason"]["kind"] == "reserved"
    set_date(3 * HOUR)
    eventually(lambda: calendar(machine)[0]["has_begun"])
    assert "1 virtual GPU, 0 free" in machine.giveway("status").stdout
    set_date(7 * HOUR)

    story = job.reaches("running", attempt=2).prints("resumed from attempt 1").report()
    logs = machine.giveway("logs", job.id)
    assert "attempt 1 of job 1 ended" in logs.stderr
    assert "giving way to maintenance (driver upgrade)" in logs.stderr
    assert (story["preemptions"], story["retries"], story["at_notice"]) == (0, 0, "saved")
    assert eventually(standing_hook)[0].startswith("preempted 1 preempted :giving way to maint")
    eventually(lambda: "driver upgrade" not in machine.home.drains.read_text())
    assert calendar(machine) == []


def test_now_moves_what_it_may_and_names_each_jobs_fate(machine):
    machine.serve(policy=SHORT_GRACE)
    saver = machine.train("--grace 5m")
    loser = machine.hold().reaches("running")
    protected = machine.hold("--tier critical").reaches("running")
    cards = ",".join(str(job["cards"][0]) for job in (saver, loser, protected))
    (spare,) = {0, 1, 2, 3} - set(map(int, cards.split(",")))

    said = drain(machine, f"{cards} --now")

    assert "until it is undone" in said
    assert "To save and move now: job 1." in said
    assert "To be stopped now, losing what is not saved: job 2." in said
    assert "In the way, and not to be stopped: job 3." in said
    assert "is in the way of maintenance 'drain 1', from " in machine.giveway("why", "3").stdout
    assert saver.reaches("running", attempt=2)["cards"] == [spare]
    assert loser.reaches("waiting")["runs"][0]["lost"] > 0
    assert (protected["state"], protected["attempts"]) == ("running", 1)
    assert "maintenance 'drain 1' has job 3 in its way" in machine.status()["problems"][0]
    assert drain(machine, "--undo drain 1") == "'drain 1' is undone.\n"
    loser.reaches("running", attempt=2)


def test_run_says_when_the_calendar_keeps_a_job_waiting(machine):
    machine.serve().environment["TZ"] = "Europe/Berlin"
    dates = "from Mon 2099-01-12 08:00 CET until Mon 2099-01-12 12:00 CET."
    assert f"takes GPUs 0-3 {dates}" in drain(machine, "--all --at '2099-01-12 08:00' --for 4h")

    for words in (["run", "-d", "true"], ["run", "--dry-run", "true"], ["why", "1"]):
        done = machine.giveway(*words)
        assert f"The GPUs are set aside {dates}" in done.stdout + done.stderr
    assert machine.submit("true", "--time-limit 1h").exit_code() == 0


def test_class_gets_its_gpus_from_a_job_that_used_them_until_then(machine, set_date):
    machine.serve(gpus=2, policy=class_in(HOUR))
    borrower = machine.train("--gpus 2")
    assert "job 1; reserved for team teaching in " in machine.giveway("status").stdout

    set_date(HOUR + 1)
    lesson = machine.hold("--team teaching --gpus 2").reaches("running")

    assert borrower["state"] == "waiting"
    assert "job 2, reserved for team teaching" in machine.giveway("status").stdout
    machine.release()
    assert lesson.exit_code() == 0
    borrower.prints("resumed from attempt 1")
    assert "weekly; 2 lent\n" in machine.giveway("status").stdout


@pytest.mark.slow
def test_lead_time_lets_a_plain_job_start_and_its_owner_is_warned_once(
    machine, set_date, standing_hook
):
    machine.serve(gpus=1)
    assert "give it --lead-time 1d" in drain(machine, "--all --at +12d --for 4h")
    drain(machine, "--undo --all")
    assert "Until then any job may start" in drain(machine, "0 --at +12d --for 4h --lead-time 1d")
    job = machine.hold().reaches("running")
    assert "lose what it has not saved, for maintenance" in machine.giveway("why", job.id).stdout

    set_date(11.5 * 24 * HOUR)

    assert eventually(standing_hook)[0].startswith("will-lose-work 1 running :it will be stopped")
    assert "Deadlines, reservations and drains follow the new" in machine.status()["problems"][0]
    assert "Only a running server gives jobs notice" in machine.giveway("stop").stderr
    machine.start_again()
    other = machine.submit("true", "--gpus 0", environment={"GIVEWAY_HOOK": ""})
    assert (other.exit_code(), machine.submit("true")["reason"]["kind"]) == (0, "reserved")
    assert [each["action"] for each in job["decisions"]] == ["start", "warn"]


def test_job_that_fits_between_no_two_classes_is_told_so(machine):
    machine.serve(policy=class_in(HOUR))

    said = machine.giveway("run", "-d", "--gpus", "4", "true").stderr

    assert "job 1 cannot start as it is" in said
    for text in (said, machine.giveway("why", "1").stdout):
        assert "repeats weekly, and as it is, the job will never fit between its periods" in text
        assert "a time limit under 6d 21h or saved on notice" in text


def test_drain_names_the_reservations_that_it_leaves_short_in_any_week(machine):
    machine.serve(policy=class_in(HOUR))
    next_week = iso(7 * 24 * HOUR)

    assert "reservation" not in drain(machine, f"0-1 --at {iso(14 * 24 * HOUR)} --for 4h")
    assert "reservation" not in drain(machine, f"--all --at {next_week} --for 30m")
    assert machine.status()["problems"] == []
    period = show_moment(calendar(machine)[0]["starts_at"] + 7 * 24 * HOUR)
    loss = f"takes 1 GPU from reservation 'class' in its period of {period}"
    assert f"It {loss}." in drain(machine, f"0-2 --at {next_week} --for 4h")
    assert machine.status()["problems"] == [f"'drain 3' {loss}."]
    said = drain(machine, f"--all --at {iso(20 * 24 * HOUR)} --for 2w")
    assert "It takes 2 GPUs from reservation 'class'" in said
    assert "and overlaps 1 later one." in said


def test_undo_by_cards_leaves_the_rest(machine):
    machine.serve()
    drain(machine, "1")
    drain(machine, "1-2 --at +1h")
    drain(machine, "--all --at +1d --for 1h")

    first, second = drain(machine, "--undo 1").splitlines()
    assert first == "'drain 1' now takes only GPU 2."
    assert second.startswith("virtual GPU 1 is still part of maintenance 'drain 2', from ")
    refusal = "nothing was undone, since 'drain 2' takes the whole machine"
    assert_refused(machine.attempt("drain", "--undo", "0-1"), refusal)
    assert [each["devices"]["local"] for each in calendar(machine)] == [[2], [0, 1, 2, 3]]
    drain(machine, "3")
    drain(machine, "--undo --all")
    assert calendar(machine) == []
    assert {gpu["state"] for gpu in machine.status()["gpus"]} == {"open"}
    assert "'drain 3'" in drain(machine, "0 --now")


def test_without_a_start_it_stops_no_job_and_ends_by_itself(machine, set_date):
    running = machine.serve(gpus=1).hold().reaches("running")

    assert "It stops no job." in drain(machine, "0 --for 1h --reason 'on loan'")

    assert running["state"] == "running"
    assert "on loan; ends in " in machine.giveway("status").stdout
    waiting = machine.submit("true")
    machine.release()
    running.reaches("done")
    assert waiting["reason"]["kind"] == "cards-closed"
    set_date(HOUR + 1)
    assert waiting.exit_code() == 0


@pytest.mark.parametrize("lost", ["giveway.db*", "drain*"])
def test_maintenance_outlasts_the_store_or_its_copy(machine, lost):
    drain(machine.serve(), "2 --at +1h --for 1h --reason fan")
    before = calendar(machine)
    machine.kill_server()
    paths = list(machine.home.path.glob(lost))
    for path in paths:
        path.unlink()

    machine.start_again()

    assert paths
    assert calendar(machine) == before


@pytest.mark.slow
def test_maintenance_follows_its_card_and_takes_no_other_once_that_has_gone(machine, set_cards):
    set_cards("1 ok 0 id=aaaaaaaa", "2 ok 0 id=bbbbbbbb")
    drain(machine.serve(gpus=None), "1 --now")

    for cards, taken in ((["2 ok 0 id=bbbbbbbb"], [0]), (["1 ok 0 id=aaaaaaaa"], [])):
        machine.kill_server()
        set_cards(*cards)
        machine.start_again()
        assert calendar(machine)[0]["devices"]["local"] == taken
    assert machine.submit("true").exit_code() == 0


def test_only_an_admin_puts_a_protected_job_in_the_way(machine, as_root):
    machine.serve()
    for tier in ("critical", "standard"):
        machine.hold(f"--tier {tier} --time-limit 1h", user="nobody").reaches("running")
    drain(machine, "--all --at +2h --for 1h")

    def raise_limit(job_id, **how):
        return machine.attempt("update", job_id, "--time-limit", "3h", **how)

    assert_refused(raise_limit("1", user="nobody"), "only an admin", exit_code=77)
    assert calendar(machine)[0]["in_the_way"] == []
    assert "It will be stopped for that" in raise_limit("2", user="nobody").stderr
    assert "It will not be stopped" in raise_limit("1").stderr
    assert [calendar(machine)[0][key] for key in ("in_the_way", "losing_work")] == [["1"], ["2"]]
    assert machine.attempt("drain", "--undo", "drain 1", user="nobody").returncode == 77


MISTAKES = {
    "": "nothing to drain",
    "0 --all": "cannot go with a list",
    "n0": "add --kubernetes",
    "0, --now": "is not a whole number",
    "9 --now": "there is no GPU 9",
    "1 --now --lead-time 1d": "Add --at",
    "0 --now --at +1h": "not allowed with",
    "0 --at '2020-01-01 08:00Z'": "is in the past",
    "0 --at 2099-01-12": "Add a time",
    "0 --at '2099-03-29 02:30 Europe/Berlin'": "does not exist",
    "0 --now --for 0s": "longer than 0",
    "0 --now --reason 'two\nlines'": "on one line",
    "0 --undo --now": "takes effect at once",
    "--undo 'drain 7'": "there is no drain named 'drain 7'",
    "--undo 'drain 7' 0": "either names or GPUs",
}


@pytest.mark.slow
def test_mistakes_change_nothing_and_the_number_of_drains_is_bounded(machine):
    machine.serve()
    for words, message in MISTAKES.items():
        assert_refused(machine.attempt("drain", *shlex.split(words)), message)
    assert calendar(machine) == []

    request = {"gpus": [0], "drained": True, "start": time.time() + HOUR}
    for _ in range(100):
        ask(machine.home, "drain", **request)
    with pytest.raises(UserError, match="100 drains"):
        ask(machine.home, "drain", **request)
