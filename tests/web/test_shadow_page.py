"""Shadow mode's page is read in Chromium."""

import pytest

from tests.service.shadow_ledgers import Shadow, a_day, verdict
from tests.support import giveway
from tests.web.checks import check_page

HOSTILE = "<img src=x onerror=alert(1)>" + "w" * 70


@pytest.fixture
def written(tmp_path):
    """This comes before the browser, which has an event loop of its own."""
    ledger = a_day(tmp_path / "ledger.db")
    many = [verdict("kept_waiting", f"lab/task-{number}", 1, team="lab") for number in range(12)]
    odd = verdict("sooner", HOSTILE, team=HOSTILE, reason=HOSTILE)
    Shadow(ledger, at=24, prices={"H100": 4, "A100": 1500}).sees(1, odd, *many).stops()
    giveway("report", "--database", ledger, "--html", tmp_path / "shadow.html")
    return tmp_path / "shadow.html"


def test_the_page_has_the_gains_the_costs_and_the_limits(written, page):
    page.goto(written.as_uri())

    assert page.locator(".figures b").all_inner_texts() == [
        "2 jobs",
        "$42,000",
        "$96.00",
        "13 jobs",
    ]
    assert page.locator("#sooner td").all_inner_texts().count(HOSTILE) == 3
    printed = check_page(page, "shadow")
    assert printed.count("lab/task-") == 12
    for sentence in ("None of this happened", "It was not watched for 2h", "do not feed back"):
        assert printed.count(sentence) == 1
