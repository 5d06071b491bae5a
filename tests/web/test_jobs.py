"""The dashboard's list of jobs, and a job's page, on one machine."""

import contextlib
import json
import re
import shlex
import signal
import socket
from urllib.parse import urlsplit

import pytest
from playwright.sync_api import expect

from giveway._web.dashboard import dashboard_application
from tests.drivers.local.harness import SHORT_GRACE, Machine
from tests.service.shadow_ledgers import Shadow
from tests.support import eventually
from tests.web.busy_calendar import MARKUP
from tests.web.checks import check_page
from tests.web.viewer import Viewer, commands_in

expect.set_options(timeout=120_000)

TEAMS = "teams: {lab: {}, '<i>sub': {parent: lab}, ops: {}}"


def link_of(machine):
    return machine.giveway("dashboard").stdout.strip()


def test_a_researcher_finds_a_job_and_who_it_gave_way_to(machine, page):
    machine.serve(gpus=2, policy=SHORT_GRACE + TEAMS)
    long_name = f"{MARKUP} {'x' * 60}"
    victim = machine.hold(f"--gpus 2 --tier experiment --team '<i>sub' --name '{long_name}'")
    victim.prints("holding")
    machine.hold("--gpus 2 --tier critical --team ops --name urgent --time-limit 2h").reaches(
        "running"
    )
    machine.hold("--tier experiment --team lab --array 1-500 --name rates")
    page.goto(f"{link_of(machine)}#jobs")
    rows = page.locator("#jobs tbody tr")
    expect(rows).to_have_count(3)
    expect(page.locator("#found")).to_have_text("501 waiting, 1 running, 0 ended")

    # A sweep unfolds, by keyboard, and its button keeps the focus.
    unfold = page.get_by_role("button", name="500 tasks")
    unfold.press("Enter")
    expect(rows.filter(has_text=re.compile(r"3\.\d+-500"))).to_have_count(1)
    expect(unfold).to_be_focused()
    check_page(page, "jobs")

    # Each search has an address, and a refresh leaves what the user is doing alone.
    page.locator("[name=team]").select_option("lab")
    page.get_by_role("searchbox").press_sequentially("IMG")
    expect(rows).to_have_count(1)
    expect(rows).to_contain_text(re.compile(r"waiting.*\d\d:\d\d, in (1h 5\dm|2h).*needs 2 GPUs"))
    assert page.url.endswith("/#jobs?open=3&team=lab&q=IMG")
    page.evaluate("getSelection().selectAllChildren(document.querySelector('#jobs td a'))")
    waited = rows.locator("[data-label=Since]")
    expect(waited).not_to_have_text(waited.inner_text())
    assert page.evaluate("String(getSelection())") == f"1 {long_name}"
    expect(page.get_by_role("searchbox")).to_be_focused()

    rows.get_by_role("link").click()
    now = page.locator("#job-now")
    expect(now).to_contain_text(f"Job 1 {long_name}")
    expect(now).to_contain_text(re.compile(r"Place in the queue\d of \d+Estimated start"))
    attempts = page.locator("#job-attempts")
    expect(attempts).to_contain_text("It has given way once.")
    expect(attempts).to_contain_text(re.compile(r"way to job 2 urgent \(\w+, team ops, critical\)"))
    expect(page.locator("#job-checkpoints")).to_contain_text(re.compile(r"Work lost\d+s, which is"))
    check_page(page, "job")
    page.context.grant_permissions(["clipboard-read"])
    page.get_by_role("button", name="Copy: giveway cancel").click()
    copied = page.evaluate("navigator.clipboard.readText()")
    assert copied == "giveway cancel 1"
    machine.giveway(*shlex.split(copied)[1:])
    expect(now).to_contain_text(re.compile(r"cancelled \d+s ago: cancelled by"))
    expect(page.locator("#job-commands")).to_contain_text("giveway resume 1")

    page.go_back()
    expect(page.get_by_role("searchbox")).to_have_value("IMG")
    expect(rows).to_contain_text("cancelled")
    page.go_back()
    expect(page.get_by_role("searchbox")).to_have_value("")
    page.go_forward()
    expect(rows).to_have_count(1)
    assert page.locator("img").count() == 0


def test_an_open_page_outlives_a_frozen_server_and_a_restart_on_the_default_port(machine, page):
    machine.serve().hold("--name steady").reaches("running")
    link = link_of(machine)
    address, token = link.split("?token=")
    page.goto(f"{address}#job?id=1")
    page.get_by_role("textbox").fill(token)
    page.keyboard.press("Enter")
    expect(page.locator("#job-now")).to_contain_text("Job 1 steady")
    expect(page.locator("#pulse")).to_contain_text("Live")

    machine.server.send_signal(signal.SIGSTOP)
    try:
        # The age at which it says so is by the page's own clock.
        expect(page.locator("#pulse")).to_contain_text(re.compile(r"Not live: as of .*, \d+s ago"))
        expect(page.locator("#trouble")).to_contain_text("The server does not answer.")
    finally:
        machine.kill_server()
    machine.start_again()

    expect(page.locator("#pulse")).to_contain_text("Live")  # Nobody has asked for the link.
    expect(page.locator("#trouble")).to_be_empty()
    machine.release()
    expect(page.locator("#job-now")).to_contain_text(re.compile(r"done \d+s ago"))
    assert (page.url, link_of(machine)) == (f"{address}#job?id=1", link)


def test_every_job_is_within_reach_and_no_route_has_a_secret(machine, tmp_path):
    secret = {"environment": {"SECRET": "hush"}}
    machine.serve(gpus=1, policy=SHORT_GRACE + TEAMS)
    machine.submit("echo hush; exit 3", "--on-exit 'false hush'", **secret).reaches("failed")
    machine.submit("sleep 99 # hush", "--time-limit 1s", **secret).reaches("timed-out")
    machine.hold("--team ops --output hush.log", **secret).reaches("running")
    values = ",".join(f"hush{n}" for n in range(120))
    machine.submit("echo {key}", f"--team '<i>sub' --each key={values}", **secret)
    machine.giveway("hold", "4.1-110")
    machine.giveway("cancel", "4.119-120")
    viewer = Viewer(link_of(machine))

    rows = viewer.rows_when(lambda rows: rows.get("4", {}).get("outlook"))
    assert {key: row["state"] for key, row in rows.items()} == {
        "4": "waiting", "3": "running", "2": "timed-out", "1": "failed"
    }  # fmt: skip
    assert (rows["4"]["tasks"], rows["4"]["outlook"]["place"]) == (
        {"waiting": 118, "cancelled": 2},
        1,
    )
    pages = [viewer.json("/jobs.json", sweep="4", sort="job", page=n) for n in (1, 2, 99)]
    tasks = [row for each in pages for row in each["rows"]][1:]
    assert [row["id"] for row in tasks[:110]] == [f"4.{n}" for n in range(1, 111)]
    assert sum(row["count"] for row in tasks) == 120
    assert viewer.ids(team="lab") == viewer.ids(state="cancelled") == viewer.ids(q="<I>") == ["4"]
    assert viewer.ids(state="ended", sort="-job") == ["4", "2", "1"]
    assert viewer.ids(user="nobody at all") == viewer.ids(q="hush") == []

    timed_out = viewer.story_when(
        "2", lambda story: story["attempts"] and story["attempts"][0]["ended_at"]
    )
    assert [(each["state"], each["gave_way"]) for each in timed_out["attempts"]] == [
        ("timed-out", False)
    ]
    assert "giveway release 4.1" in commands_in(viewer.json("/job.json", id="4.1"))
    assert viewer.json("/job.json", id="4.120")["job"]["state"] == "cancelled"
    assert viewer.json("/job.json", id="4")["tasks"] == rows["4"]["tasks"]
    for job_id in ("", "5", "4.121", "4.x", "4.1-3", "3.1", "4." + "9" * 5000, "'; --", "4.²"):
        assert viewer.json("/job.json", id=job_id)["job"] is None
    for wrong in ({"sort": "command"}, {"state": "x"}, {"page": "-1"}, {"page": "9" * 5000}):
        assert viewer.get("/jobs.json", **wrong)[0] == 400

    routes = every_route(tmp_path / "unused.db")
    assert routes > {"/", "/jobs.json", "/job.json", "/use/day.json", "/timeline/shift.json"}
    for route in routes:
        eventually(lambda route=route: viewer.get(route)[0] == 200, lambda route=route: route)
        job_ids = ("1", "2", "3", "4", "4.1", "4.118") if route.endswith(".json") else ("1",)
        for job_id in job_ids:
            status, text = viewer.get(route, id=job_id, open="4")
            assert (status, "hush" in text) == (200, False), route


def every_route(database):
    monitoring = Shadow(database).monitoring  # Every kind of server has the same routes.
    with (
        contextlib.closing(monitoring.ledger_writer),
        dashboard_application([], monitoring, "token") as application,
    ):
        return {resource.canonical for resource in application.router.resources()}


@pytest.mark.slow
def test_a_withdrawn_notice_is_no_preemption(machine):
    machine.serve(gpus=1)
    machine.hold("--tier experiment --checkpoint 1h --grace 5m").prints("holding")
    urgent = machine.hold("--tier critical --name urgent")
    viewer = Viewer(link_of(machine))
    stopping = viewer.story_when("1", lambda story: story["job"]["state"] == "stopping")
    assert stopping["giving_way_to"]["name"] == "urgent"

    machine.giveway("cancel", urgent.id)

    story = viewer.story_when("1", lambda story: "reprieve" in json.dumps(story["decisions"]))
    assert [(each["gave_way"], each["ended_at"]) for each in story["attempts"]] == [(False, None)]
    assert viewer.story_when("2", lambda story: story["decisions"])["job"]["state"] == "cancelled"
    assert viewer.json("/preemptions.json")["preemptions"] == []


@pytest.mark.slow
def test_two_servers_each_keep_a_port_and_one_that_is_taken_is_passed_over(machine, tmp_path):
    (tmp_path / "other").mkdir()
    other = Machine(tmp_path / "other")
    with contextlib.ExitStack() as cleanup:
        cleanup.callback(other.clear_away)
        links = [link_of(each.serve()) for each in (machine, other)]
        assert [Viewer(link).get("/pulse.json")[0] for link in links] == [200, 200]
        for each in (other, machine):
            each.kill_server()
        assert [link_of(each.start_again()) for each in (other, machine)] == links[::-1]

        machine.kill_server()
        cleanup.enter_context(socket.create_server(("127.0.0.1", urlsplit(links[0]).port)))
        moved = link_of(machine.start_again())
        assert moved != links[0]
        assert Viewer(moved).get("/pulse.json")[0] == 200


def test_a_user_on_ssh_is_told_of_the_tunnel(machine):
    on_ssh = {"SSH_CONNECTION": "192.0.2.1 50000 192.0.2.7 2222"}
    done = machine.serve().giveway("dashboard", environment=on_ssh)
    port = urlsplit(done.stdout).port

    assert re.search(rf"ssh -N -L {port}:127.0.0.1:{port} -p 2222 \S+@192.0.2.7\n", done.stderr)
    assert machine.giveway("dashboard", environment={"SSH_CONNECTION": ""}).stderr == ""
