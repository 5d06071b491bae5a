"""A cluster's dashboard shows its calendar and its pods' deadlines, in a real browser."""

import pytest
from playwright.sync_api import expect

from tests.web.busy_calendar import MARKUP, in_hours

expect.set_options(timeout=120_000)


@pytest.mark.slow
def test_the_calendar_and_deadlines_are_shown(cluster, page):
    upgrade = {"nodes": ["n1"], "start": in_hours(-1), "duration": "5h", "reason": MARKUP}
    cluster.add_nodes(2).set_policy(reservations={"upgrade": upgrade}).serve()
    dates = {"giveway.dev/time-limit": "2h", "giveway.dev/deadline": in_hours(1)}
    cluster.submit("late", 8, annotations=dates).runs()

    page.goto(cluster.dashboard_link())

    expect(page.locator("#calendar")).to_contain_text(f"maintenance{MARKUP}")
    expect(page.locator("#legend")).to_contain_text("in maintenance")
    expect(page.locator("#deadlines tr").last).to_contain_text("/late")
    expect(page.locator("#deadline-counts")).to_have_text("1 at risk")
