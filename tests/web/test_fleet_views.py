"""The overview, the timeline, and the views of teams and of use, in a real browser."""

import re
import subprocess
import sys

import pypdfium2
import pytest
from playwright.sync_api import expect

from tests.drivers.local.harness import SHORT_GRACE
from tests.support import ROOT, eventually
from tests.web.busy_calendar import MARKUP, serve_a_busy_calendar
from tests.web.checks import Printed, check_page

expect.set_options(timeout=120_000)


def link_of(machine):
    return machine.giveway("dashboard").stdout.strip()


@pytest.fixture
def invented(tmp_path, request, within_one_day):
    """Return the link of an invented fleet, with as many nodes as the parameter says."""
    command = [sys.executable, "-m", "tests.web.invented", str(request.param), tmp_path]
    with subprocess.Popen(command, cwd=ROOT, stdout=subprocess.PIPE, text=True) as server:
        yield server.stdout.readline().strip()
        server.kill()


def open_view(page, name):
    page.get_by_role("navigation").get_by_role("link", name=name).click()


def table_of(chart):
    """Open a chart's table by keyboard, and return its rows as dictionaries."""
    chart.locator("summary").press("Enter")
    chart.locator("tbody tr").first.wait_for()
    read = "(rows) => rows.map((row) => [...row.cells].map((cell) => cell.textContent))"
    headers, *rows = chart.locator("tr").evaluate_all(read)
    chart.locator("summary").press("Enter")
    return [dict(zip(headers, row, strict=True)) for row in rows]


def colours(page):
    """Of the middle of each device in the map's first row."""
    return page.evaluate(
        """() => [...Array(4).keys()].map((n) => document.getElementById("map")
            .getContext("2d").getImageData(n * 30 + 14, 30, 1, 1).data.join())"""
    )


@pytest.mark.usefixtures("within_one_day")
def test_it_is_live_and_shows_names_as_text(machine, page):
    machine.serve(gpus=4, policy=f"{SHORT_GRACE}teams: {{'<i>lab': {{guarantee: 1}}}}")
    machine.hold(f"--gpus 2 --tier experiment --team '<i>lab' --name '{MARKUP}'")
    page.goto(link_of(machine))
    expect(page.locator("#figures")).to_contain_text("2 of 4 GPUs")
    expect(page.locator("#teams")).to_contain_text("<i>lab")
    held, also_held, free, also_free = colours(page)
    assert held == also_held != free == also_free
    page.locator("#colour").get_by_role("link", name="Use").click()
    expect(page.locator("#legend")).to_contain_text("under 5%")
    assert colours(page)[0] not in (held, free)
    page.locator("#map").hover(position={"x": 14, "y": 30})
    expect(page.locator("#tip")).to_contain_text(f"Job 1 {MARKUP}")

    machine.hold("--gpus 3 --tier critical")

    expect(page.locator("#queue")).to_contain_text(MARKUP)
    expect(page.locator("#queue")).to_contain_text("needs 2 GPUs, only 1 is free")
    expect(page.locator("#stops")).to_contain_text(re.compile("giving way to job 2.*is protected"))
    expect(page.locator("#money")).to_contain_text("<i>lab")
    expect(page.locator("#money-notes")).to_contain_text("$2.50 a GPU-hour is assumed")
    assert (page.locator("img").count(), "token" in page.url) == (0, False)

    open_view(page, "Timeline")
    expect(page.locator("#lanes .ended")).to_have_attribute("data-text", f"1 {MARKUP}")
    expect(page.locator("#lanes .running").first).to_have_attribute("data-text", "2")
    expect(page.locator("#forecast-notes")).to_contain_text("1 job with no time limit, on 3 GPUs")
    page.locator("#runs-details summary").press("Enter")
    expect(page.locator("#runs tbody tr").first).to_contain_text("GPU 0, GPU 1ended")
    assert page.locator("img").count() == 0
    page.locator("#lanes .running").first.click()
    expect(page).to_have_url(re.compile("#job[?]id=2"))

    open_view(page, "Use")
    expect(page.locator("#use-notes")).to_contain_text("None of the held hours were measured")
    today = table_of(page.locator("#use-chart"))[-1]
    assert (today["Busy"], today["Held, not busy"]) == ("not known", "not known")
    assert today["Held"] == today["Held, not measured"] != "0%"


@pytest.mark.slow
@pytest.mark.usefixtures("within_one_day")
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
    ink, red = "23,32,46,255", "185,49,41,255"
    assert (colour_at(0, 2, 25), colour_at(1, 1, 14), colour_at(2, 14, 14)) == (red, ink, red)
    assert colour_at(3, 2, 25) == colour_at(3, 1, 14) == colour_at(1, 14, 14)
    page.locator("#map").hover(position={"x": 44, "y": 30})
    expect(page.locator("#tip")).to_contain_text(f"Reserved for team <i>lab ({MARKUP}) until")
    assert page.locator("img").count() == 0
    page.locator("h1").hover()
    check_page(page, "overview-calendar")

    page.locator("#map").press("Home")
    page.keyboard.press("ArrowRight")
    expect(page.locator("#map-detail")).to_contain_text(f"2 of 4Reserved for team <i>lab ({MARKUP}")
    page.keyboard.press("ArrowLeft")
    page.keyboard.press("Enter")
    expect(page).to_have_url(re.compile("#job[?]id=1"))

    open_view(page, "Timeline")
    expect(page.locator("#periods tbody tr")).to_have_count(3)
    expect(page.locator("#lanes .booked")).to_have_count(3)
    expect(page.locator("#periods")).to_contain_text(f"team <i>lab{MARKUP}")

    machine.policy.write_text("{}")
    expect(page.locator("#periods tbody tr")).to_have_count(2)
    expect(page.locator("#periods")).to_contain_text(f"team <i>lab{MARKUP}")
    expect(page.locator("#lanes .booked")).to_have_count(2)
    check_page(page, "timeline-calendar")


@pytest.mark.slow
@pytest.mark.parametrize("invented", [1000], indirect=True)
def test_eight_thousand_gpus_are_few_elements_and_a_rise_in_use_is_seen(page, invented):
    page.goto(invented)
    expect(page.locator("#money")).to_contain_text("research")
    assert "of 8,000 GPUs" in page.locator("#figures").inner_text()
    assert page.evaluate("document.querySelectorAll('*').length") < 4000
    page.locator("#map").press("End")
    expect(page.locator("#map-detail")).to_contain_text("gpu-1000")

    open_view(page, "Timeline")
    expect(page.locator("#forecast-notes")).to_contain_text("too large to give each GPU a row")
    page.get_by_role("link", name="Tier").click()
    expect(page.locator("#timeline-chart .chart-legend")).to_contain_text("critical")
    assert page.evaluate("document.querySelectorAll('*').length") < 300

    open_view(page, "Teams")
    expect(page.locator("#team-charts .chart")).to_have_count(5)
    rows = page.locator("#tree tbody tr")
    expect(rows).to_contain_text(
        ["fraud", "product in all", "search, part of", "vision", "research"]
    )
    check_page(page, "teams")
    rows.get_by_role("link", name="product").click()
    expect(page.locator("#team-charts h3")).to_contain_text(["product", "search", "vision"])
    assert table_of(page.locator("#team-charts .chart").first)[-1]["Guarantee"] == "3,520"

    open_view(page, "Use")
    expect(page.locator("#use-figures b")).to_contain_text(
        [re.compile("6[01]%"), re.compile("8.%")]
    )
    expect(page.locator("#use-figures")).to_contain_text("at least")
    check_page(page, "use")
    page.locator("#use-chart .chart-frame").press("Home")
    expect(page.locator("#use-chart .chart-reading")).to_contain_text("Held, not measured: ")
    page.get_by_role("link", name="Week", exact=True).click()
    page.reload()
    expect(page.locator("#use-rows tbody tr")).to_have_count(7)


@pytest.mark.slow
@pytest.mark.parametrize("invented", [24, 1000], indirect=True)
def test_the_overview_and_timeline_of_a_fleet_pass_the_checks(page, invented):
    page.goto(invented)
    expect(page.locator("#money")).to_contain_text("research")
    expect(page.locator("#use-chart canvas")).to_be_visible()
    check_page(page, "overview")
    open_view(page, "Timeline")
    expect(page.locator("#timeline-chart canvas")).to_be_visible()
    check_page(page, "timeline")


@pytest.mark.parametrize("invented", [16], indirect=True)
def test_a_team_keeps_its_colour_and_paper_is_the_same_from_any_screen(page, invented):
    def colours_in(legend):
        items = page.locator(f"{legend} li").filter(has_text=re.compile("fraud|search|vision"))
        expect(items).to_have_count(4)
        return items.evaluate_all(
            """(items) => items.map((item) => [
                item.textContent.split(" ")[0], getComputedStyle(item.firstChild).backgroundColor,
            ])"""
        )

    def printed_from(width):
        page.set_viewport_size({"width": width, "height": 800})
        page.evaluate("new Promise((done) => setTimeout(() => requestAnimationFrame(done), 100))")
        return len(pypdfium2.PdfDocument(page.pdf(width="210mm", height="120mm")))

    page.goto(invented)
    expect(page.locator("#money")).to_contain_text("research")
    expect(page.locator("#stops")).to_contain_text("giving way")
    expect(page.locator("#use-chart canvas")).to_be_visible()
    expect(page.locator("#queue-notes")).to_contain_text("the first 5 of")
    on_the_map = colours_in("#legend")
    assert printed_from(1280) == printed_from(360)

    open_view(page, "Timeline")
    assert colours_in("#timeline-chart") == colours_in("#lanes-legend") == on_the_map
    assert_the_two_nows_line_up(page)


def assert_the_two_nows_line_up(page):
    """The chart has the edges of the rows below it, and ink right above their line."""
    lines_up = """() => {
        const box = (selector) => document.querySelector(selector).getBoundingClientRect();
        const plot = box("#timeline-chart .u-over");
        const canvas = document.querySelector("#timeline-chart canvas");
        const x = Math.round(box("#lanes .now").left - box("#timeline-chart canvas").left);
        const { data } = canvas.getContext("2d").getImageData(x - 1, 25, 3, 1);
        const hasLine = [0, 4, 8].some((at) => data[at] < 80 && data[at + 3] > 120);
        return hasLine && Math.abs(plot.left - box(".lanes-area").left) < 1
            && Math.abs(plot.right - box(".lanes-area").right) < 1;
    }"""
    for width in (360, 1280):
        page.set_viewport_size({"width": width, "height": 800})
        eventually(lambda: page.evaluate(lines_up), f"the lines to meet at {width} px")


@pytest.mark.slow
def test_paper_has_every_team_and_a_screen_folds_them(machine, page):
    teams = ", ".join(f"team-{n:02}: {{}}" for n in range(25))
    machine.serve(policy=f"teams: {{{teams}}}")
    page.goto(link_of(machine))

    expect(page.locator("#teams tbody tr:visible")).to_have_count(10)
    assert Printed(page).count("team-24") == 1
    page.get_by_role("link", name="Show all 25").click()
    expect(page.locator("#teams tbody tr:visible")).to_have_count(25)


# This counts what is painted on the map, and keeps all that the page has said is wrong.
WATCH = """() => {
    const context = document.getElementById("map").getContext("2d");
    Object.assign(window, { painted: 0, troubles: [] });
    context.fillRect = () => (window.painted += 1);
    const trouble = document.getElementById("trouble");
    new MutationObserver(() => troubles.push(trouble.textContent))
        .observe(trouble, { childList: true });
}"""


def test_a_page_keeps_what_it_has_while_nothing_changes_or_the_ledger_is_slow(machine, page):
    def answered(route, status):
        page.wait_for_event("response", lambda each: route in each.url and each.status == status)

    def later(seconds):
        page.clock.set_system_time(page.evaluate("Date.now()") / 1000 + seconds)

    slow = "the ledger is slow to answer."
    machine.serve(gpus=2).hold("--name steady").reaches("running")
    page.clock.install()
    page.goto(link_of(machine))
    expect(page.locator("#stops")).to_have_text("None in the last week.")
    expect(page.locator("#figures")).to_contain_text("1 of 2 GPUs")
    page.evaluate(WATCH)

    page.route("**/preemptions.json", lambda route: route.fulfill(status=503, body=slow))
    answered("pulse", 304)
    answered("preemptions", 503)
    answered("overview", 200)
    assert page.evaluate("[painted, troubles]") == [0, []]
    expect(page.locator("#stops")).to_have_text("None in the last week.")
    later(15)
    expect(page.locator("#trouble")).to_have_text(slow)
    page.unroute("**/preemptions.json")
    expect(page.locator("#trouble")).to_be_empty()

    def without_its_past(route):
        lack = {"attempts": [], "problem": slow, "is_ledger_slow": True}
        route.fulfill(json=route.fetch().json() | lack)

    page.evaluate("location.hash = 'job?id=1'")
    expect(page.locator("#job-attempts tbody tr")).to_have_count(1)
    page.route("**/job.json*", without_its_past)
    for _ in range(2):
        answered("job.json", 200)
    assert page.locator("#job-attempts tbody tr").count() == 1
    assert slow not in page.locator("#job-now").inner_text()
    later(15)
    expect(page.locator("#job-now")).to_contain_text(slow)
    page.unroute_all(behavior="ignoreErrors")
