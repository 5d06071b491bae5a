"""The dashboard of a real server, in a real browser."""

import http.client
import re
import subprocess
import sys
from urllib.parse import urlsplit

import psutil
from playwright.sync_api import expect

from tests.drivers.local.harness import SHORT_GRACE
from tests.support import ROOT, assert_refused, eventually, free_port
from tests.web.busy_calendar import MARKUP, serve_a_busy_calendar

expect.set_options(timeout=120_000)


def fetch(link, path, method="GET", **headers):
    connection = http.client.HTTPConnection("127.0.0.1", urlsplit(link).port)
    connection.request(method, path, headers=headers)
    answer = connection.getresponse()
    found = answer.status, answer.read().decode()
    connection.close()
    return found


def link_of(machine):
    return machine.giveway("dashboard").stdout.strip()


def colours(page):
    """Of the middle of each device in the map's first row."""
    return page.evaluate(
        """() => [...Array(4).keys()].map((n) => document.getElementById("map")
            .getContext("2d").getImageData(n * 30 + 14, 30, 1, 1).data.join())"""
    )


def test_it_is_live_and_shows_names_as_text(machine, page):
    machine.serve(gpus=4, policy=f"{SHORT_GRACE}teams: {{'<i>lab': {{guarantee: 1}}}}")
    machine.hold(f"--gpus 2 --tier experiment --team '<i>lab' --name '{MARKUP}'")
    page.goto(link_of(machine))
    expect(page.locator("#figures")).to_contain_text("2 of 4 GPUs")
    expect(page.locator("#teams")).to_contain_text("<i>lab")
    held, also_held, free, also_free = colours(page)
    assert held == also_held != free == also_free
    page.get_by_role("button", name="Use").click()
    assert colours(page)[0] not in (held, free)
    page.locator("#map").hover(position={"x": 14, "y": 30})
    expect(page.locator("#tip")).to_contain_text(f"Job 1 {MARKUP}")

    machine.hold("--gpus 3 --tier critical")

    expect(page.locator("#queue")).to_contain_text(MARKUP)
    expect(page.locator("#queue")).to_contain_text("needs 2 GPUs, only 1 is free")
    expect(page.locator("#notices")).to_contain_text("giving way to job 2, which is protected")
    expect(page.locator("#money")).to_contain_text("<i>lab")
    expect(page.locator("#money-notes")).to_contain_text("$2.50 a GPU-hour is assumed")
    assert page.locator("#chart .unmeasured").get_attribute("d")
    assert (page.locator("img").count(), "token" in page.url) == (0, False)
    machine.kill_server()
    expect(page.locator("#pulse")).to_contain_text("does not answer")


def test_it_shows_the_calendar_and_deadlines(machine, page):
    def colour_at(cell, x, y):
        read = "([x, y]) => map.getContext('2d').getImageData(x, y, 1, 1).data.join()"
        return page.evaluate(read, [cell * 30 + x, 16 + y])

    serve_a_busy_calendar(machine)
    page.goto(link_of(machine))

    periods = page.locator("#calendar tr")
    expect(periods).to_have_count(5)
    expect(periods.filter(has_text="lesson")).to_contain_text(f"team <i>lab{MARKUP}")
    expect(periods.filter(has_text="lesson")).to_contain_text("under way")
    expect(periods.filter(has_text="upgrade")).to_contain_text(
        f"Will not be stopped: job 1 {MARKUP}"
    )
    expect(periods.filter(has_text="later")).to_contain_text(
        re.compile(r"Jan 2127 \d\d:[0134][05]")
    )
    expect(page.locator("#deadline-counts")).to_have_text("1 missed1 at risk1 on track")
    expect(page.locator("#deadlines b")).to_have_text(["at risk", "missed", "on track"])
    expect(page.locator("#deadlines")).to_contain_text(f"2 {MARKUP}")
    expect(page.locator("#deadlines tr").last).to_contain_text("its tasks run or are in the queue")
    expect(page.locator("#money")).to_contain_text("Reserved, unused")
    for label in ("reserved now", "in maintenance", "maintenance within a day"):
        expect(page.locator("#legend")).to_contain_text(label)
    ink, red = "23,32,46,255", "194,55,46,255"
    assert (colour_at(0, 2, 25), colour_at(1, 1, 14), colour_at(2, 14, 14)) == (red, ink, red)
    assert colour_at(3, 2, 25) == colour_at(3, 1, 14) == colour_at(1, 14, 14)
    page.locator("#map").hover(position={"x": 44, "y": 30})
    expect(page.locator("#tip")).to_contain_text(f"Reserved for team <i>lab ({MARKUP}) until")
    assert page.locator("img").count() == 0
    page.set_viewport_size({"width": 390, "height": 900})
    page.locator("h1").hover()
    assert page.evaluate("document.documentElement.scrollWidth") <= 390


def test_it_needs_its_token_and_its_host_and_only_reads(machine):
    machine.serve().submit("sleep 1000 # hush", environment={"SECRET": "hush"}).reaches("running")
    link = link_of(machine)
    token = {"Authorization": f"Bearer {link.partition('=')[2]}"}

    for path in (
        "/",
        "/?token=",
        "/?token=%FF",
        "/scene.json",
        "/history.json",
        "/map.js",
        "/nothing",
    ):
        assert fetch(link, path)[0] == fetch(link, path, Authorization="Bearer no")[0] == 401
    for host in ("example.com", "127.0.0.1.example.com", "localhost:x", ""):
        assert fetch(link, "/scene.json", Host=host, **token)[0] in (400, 421)
    assert fetch(link, "/scene.json", Host="localhost:9", **token)[0] == 200
    assert fetch(link, "/scene.json", "POST", **token)[0] == 405
    eventually(lambda: fetch(link, "/history.json", **token)[0] == 200)
    assert (
        "hush"
        not in fetch(link, "/scene.json", **token)[1] + fetch(link, "/history.json", **token)[1]
    )
    listening = psutil.Process(machine.server.pid).net_connections()
    assert {each.laddr.ip for each in listening} == {"127.0.0.1"}


def test_its_link_outlasts_a_restart_and_a_port_in_use_is_named(machine):
    port = free_port()
    flags = ["--virtual-gpus=1", f"--dashboard=:{port}", "--dashboard-host=gpus.example.com"]
    links = []
    for _ in range(2):
        server = machine.start("serve", *flags)
        links.append(eventually(lambda: machine.attempt("dashboard").stdout.strip()))
        path = f"/?{urlsplit(links[-1]).query}"
        assert fetch(links[-1], path, Host="gpus.example.com")[0] == 303
        other = machine.attempt("serve", *flags, environment={"GIVEWAY_HOME": str(machine.work)})
        assert_refused(other, "--dashboard", "in use")
        machine.giveway("stop")
        server.wait()

    assert links[0] == links[1]


def test_eight_thousand_gpus_are_one_picture_and_few_elements_even_on_a_phone(page, tmp_path):
    width = 390
    command = [sys.executable, "-m", "tests.web.invented", "1000", tmp_path]
    with subprocess.Popen(command, cwd=ROOT, stdout=subprocess.PIPE, text=True) as server:
        try:
            page.set_viewport_size({"width": width, "height": 900})
            page.goto(server.stdout.readline())
            expect(page.locator("#money")).to_contain_text("research")
        finally:
            server.kill()

    assert "of 8,000 GPUs" in page.locator("#figures").inner_text()
    assert page.evaluate("document.querySelectorAll('*').length") < 4000
    assert page.evaluate("document.documentElement.scrollWidth") <= width
