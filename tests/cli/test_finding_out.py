"""Filters, the ends of logs, and what can be read while no server runs."""

import json
import shutil
import time
from datetime import datetime

import pytest

from giveway._backends import local
from giveway._backends.job_options import parse_job_ids
from giveway._cli.printing.status import print_chosen_jobs
from giveway._protocol.client import ask
from giveway._protocol.dates import parse_begin
from giveway._protocol.errors import UserError
from tests.drivers.local.harness import SHORT_GRACE, Job, until
from tests.support import ROOT, assert_refused, eventually


def listed(machine, *words):
    return [
        job["id"] for job in json.loads(machine.giveway("status", "--json", *words).stdout)["jobs"]
    ]


def test_filters_choose_the_same_jobs_for_status_wait_and_cancel(machine):
    machine.serve(gpus=1).submit("false", "--name bert-0").reaches("failed")
    machine.hold("--name bert-1 --team nlp")
    machine.hold("--name 'gpt[1]' --team nlp --tier experiment")
    machine.hold("--name bert-2 --array 1-3 --team nlp")

    assert listed(machine, "--name", "bert-*") == ["1", "2", "4"]
    assert listed(machine, "--name", "gpt[1]") == listed(machine, "--tier", "experiment") == ["3"]
    assert listed(machine, "--mine", "--state", "Failed,running") == ["1", "2"]
    assert listed(machine, "--team", "nlp", "--state", "waiting") == ["3", "4"]
    assert listed(machine, "--user", "nobody") == []
    machine.giveway("cancel", "--state", "waiting", "--name", "bert-*")
    assert listed(machine, "--state", "cancelled") == ["4"]
    machine.release()
    machine.giveway("wait", "--team", "nlp")
    assert listed(machine, "--state", "done") == ["2", "3"]
    assert machine.attempt("wait", "2-4", "1").returncode == 130


@pytest.mark.parametrize(
    ("words", "cause"),
    [
        (["cancel"], "name a job"),
        (["cancel", "--name", ""], "--name is empty"),
        (["cancel", "--state", "pending"], "there is no state 'pending'"),
        (["cancel", "1", "--mine"], "--state is the only filter"),
        (["cancel", "1-99999999"], "1 to 50,000 jobs"),
        (["wait", "1", "9"], "there is no job '9'"),
    ],
)
def test_an_unclear_choice_touches_no_job(machine, words, cause):
    job = machine.serve().hold()

    assert_refused(machine.attempt(*words), cause)
    assert job["state"] == "running"


@pytest.mark.slow
def test_status_stays_short(machine):
    machine.serve(gpus=1).hold()
    for number in range(300):
        ask(machine.home, "submit", token=str(number), command=["true"], folder="/", environment={})

    lines = machine.giveway("status").stdout.splitlines()

    assert len(lines) < 30
    assert lines[-1] == "... and 285 more: 285 waiting. --all lists them."
    assert len(machine.giveway("status", "--all").stdout.splitlines()) > 300
    assert len(listed(machine)) == 301


def test_a_server_of_the_first_release_is_asked_for_the_whole_queue(machine, monkeypatch):
    def ask_old_server(home, operation, **arguments):
        for key in arguments.keys() - {"all"}:
            raise UserError(f"the server did not understand the request (unknown field `{key}`).")
        return {"jobs": ["all of them"]}

    monkeypatch.setattr(local, "ask", ask_old_server)

    status = local.LocalBackend(machine.home, remark=print).status(most_waiting=1)

    assert status == {"jobs": ["all of them"]}


def test_a_long_queue_shows_the_callers_own_jobs_first(machine, capsys):
    machine.serve(gpus=1).hold()
    machine.hold()
    status = json.loads(machine.giveway("status", "--json").stdout)
    # An admin is shown everyone's commands, so those do not tell whose a job is.
    waiting = status["jobs"][1]
    status["jobs"] = [waiting | {"id": str(number), "user": "ben"} for number in range(5000)]
    status["jobs"][-1]["user"] = "ana"
    status["job_counts"] = {"waiting": 5000}

    print_chosen_jobs(status, lambda: "ana", all_jobs=False)

    lines = capsys.readouterr().out.splitlines()
    assert [line.split()[0] for line in lines[1:4]] == ["4999", "0", "1"]
    assert lines[-1] == "... and 4,900 more: 4,900 waiting. --all lists them."


def test_the_tail_spans_attempts_and_a_line_between_them_says_why(machine):
    script = "seq ${GIVEWAY_ATTEMPT}00000; [ $GIVEWAY_ATTEMPT = 2 ] || exec sleep 1000; printf end"
    job = machine.serve(gpus=1, policy=SHORT_GRACE).submit(script).prints("100000")
    machine.submit("true", "--tier critical")
    job.reaches("done")

    short = machine.giveway("logs", "--tail", "2", job.id)
    long = machine.giveway("logs", "--tail", "200003", job.id)

    assert (short.stdout, short.stderr) == ("200000\nend", "")
    assert long.stdout.startswith("99999\n100000\n1\n2\n")
    assert long.stderr.startswith("giveway: attempt 1 of job 1 ended: ")
    assert "job 2" in long.stderr
    assert machine.giveway("logs", "--tail", "0", job.id).stdout == ""
    assert machine.giveway("logs", "--tail", "999999", job.id).stdout == job.output()


def test_why_shows_a_failed_jobs_last_lines_as_text(machine):
    script = r"seq 30; printf '10%%\r90%%\n\033[31mKeyError\033[0m \033]0;title\007\n' >&2; exit 1"
    job = machine.serve().submit(f"exec 1>&2; {script}").reaches("failed")

    why = machine.giveway("why", job.id).stdout

    assert "Its last lines were:\n  23\n" in why
    assert "  30\n  90%\n  KeyError ?]0;title?\n" in why
    assert "It has run for" in why


def files_in(machine):
    return {path: path.read_bytes() for path in machine.home.path.rglob("*") if path.is_file()}


def test_ended_jobs_are_read_with_no_server_and_nothing_is_started_or_changed(machine):
    machine.serve().submit("echo {v}; exit {v}", "--each v=0,3").reaches("failed")
    running = machine.hold().prints("holding")
    told = Job(machine, "1.2").report()
    machine.giveway("stop")
    machine.server.wait()
    before = files_in(machine)

    status = machine.giveway("status")
    why = json.loads(machine.giveway("why", "--json", "1.2").stdout)

    assert "No server is running" in status.stdout
    assert "2 tasks: 1 done, 1 failed" in status.stdout
    assert why | {"now": 0} == told | {"now": 0}
    assert machine.giveway("logs", "1.2").stdout == "3\n"
    assert machine.attempt("wait", "1").returncode == 3
    assert "as they were when it stopped" in machine.giveway("logs", running.id).stderr
    assert machine.attempt("wait", running.id).returncode == 69
    assert files_in(machine) == before


def test_a_job_that_ends_after_a_crash_is_read_as_ended(machine):
    machine.serve().submit(f"{until('go')}; echo printed; exit 3").reaches("running")
    eventually(machine.home.run_folder("1", 1).joinpath("started").exists)

    machine.kill_server()
    machine.release()

    eventually(lambda: machine.attempt("wait", "1").returncode == 3)
    assert listed(machine, "--state", "failed") == ["1"]
    assert machine.giveway("logs", "1").stdout == "printed\n"
    [offline] = machine.status()["jobs"]
    [online] = machine.start_again().status()["jobs"]
    assert online["ended_at"] == pytest.approx(offline["ended_at"], abs=0.05)


def test_the_first_releases_jobs_are_read_without_migrating_its_store(machine):
    shutil.copytree(ROOT / "tests/released/0.1.0/state", machine.home.path)
    before = files_in(machine)

    assert listed(machine) == list("123456")
    assert "has ended (done)" in machine.giveway("why", "1").stdout
    assert files_in(machine) == before


def test_ids_and_their_ranges():
    assert parse_job_ids("7-9,12") == ["7", "8", "9", "12"]
    assert parse_job_ids("7.1-3,5") == ["7.1-3,5"]
    assert parse_job_ids("7.1,8.2") == ["7.1", "8.2"]


@pytest.mark.parametrize("text", ["+2h", "2h", "now+2hours", "in 120 min", "now + 1h60m"])
def test_a_delay_as_people_write_it(text):
    assert parse_begin(text) == pytest.approx(time.time() + 7200, abs=60)


def stop_the_clock(monkeypatch, *local_time):
    monkeypatch.setattr(time, "time", datetime(*local_time).timestamp)


@pytest.mark.parametrize("text", ["22:00", "22:00:00", "10pm", "10:00 PM"])
def test_a_time_of_day_is_the_next_one(text, monkeypatch):
    stop_the_clock(monkeypatch, 2030, 12, 31, 21, 59)
    assert time.localtime(parse_begin(text))[:6] == (2030, 12, 31, 22, 0, 0)
    stop_the_clock(monkeypatch, 2030, 12, 31, 22, 1)
    assert time.localtime(parse_begin(text))[:6] == (2031, 1, 1, 22, 0, 0)


def test_a_date_is_local_unless_it_has_a_zone(monkeypatch):
    stop_the_clock(monkeypatch, 2030, 12, 31, 23, 59)

    assert parse_begin("2031-01-15t17:00z") == parse_begin("2031-01-15 18:00+01:00") == 1926262800
    assert time.localtime(parse_begin("2031-01-15 17:00"))[:5] == (2031, 1, 15, 17, 0)
    assert time.localtime(parse_begin("tomorrow 8am"))[:5] == (2031, 1, 1, 8, 0)
