"""What someone sees who opens the dashboard without its token."""

from urllib.parse import urlsplit

import pytest

from tests.web.checks import check_page


@pytest.mark.slow
def test_a_shared_address_asks_for_the_link_and_then_opens_its_view(machine, page):
    link = machine.serve(gpus=1).giveway("dashboard").stdout.strip()
    address = f"http://{urlsplit(link).netloc}/#teams"

    assert page.goto(address).status == 401
    assert page.locator("h1").inner_text() == "This dashboard needs its token"
    assert check_page(page, "token").count("giveway dashboard") == 3

    def give(text):
        page.get_by_label("Paste the link").fill(text)
        with page.expect_navigation() as navigation:
            page.keyboard.press("Enter")
        return navigation.value.status

    assert give("<b>stale") == 401
    assert page.locator("h1").inner_text() == "That is not this dashboard's token"
    assert "stale" not in page.content()
    assert give(f" {link} ") == 200
    assert page.url == address
