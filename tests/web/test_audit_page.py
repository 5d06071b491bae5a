from tests.audit.dumps import wasteful
from tests.support import giveway

MARKUP = '"><script>alert(1)</script>{{ 7 * 7 }}'


def test_the_page_is_one_file_with_every_finding_and_names_stay_text(dump, page):
    planted = wasteful(dump)
    dump.node("odd-1").pod(MARKUP, 1, "odd-1", [0])
    file = dump.folder / "audit.html"

    assert giveway("audit", dump.save(), dump.scrape(), "--html", file).returncode == 0

    asked = []
    page.on("request", asked.append)
    page.set_viewport_size({"width": 390, "height": 800})
    page.goto(file.as_uri())
    assert set(page.locator(".finding b.name").all_inner_texts()) == {*planted, f"a/{MARKUP}"}
    assert "28.86 of 60 GPUs are wasted: $52,666 a month" in page.locator("h1").inner_text()
    assert "This is a snapshot, not an average" in page.locator("body").inner_text()
    assert (len(asked), page.locator("script").count()) == (1, 0)
    assert page.evaluate("document.documentElement.scrollWidth") <= 390
