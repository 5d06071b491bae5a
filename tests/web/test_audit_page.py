"""An audit's page, in a real browser."""

import os

import pytest

from giveway._audit.wording import describe_prices
from tests.audit.dumps import TIME_SLICED, wasteful
from tests.audit.test_slurm import EXAMPLE
from tests.support import giveway
from tests.web.checks import check_page

MARKUP = '"><script>alert(1)</script>{{ 7 * 7 }}'


def open_audit(page, folder, *words):
    done = giveway("audit", *words, "--html", folder / "audit.html")
    assert done.returncode == 0, done.stderr
    page.goto((folder / "audit.html").as_uri())
    return done.stdout


def dollars(cells):
    return [int(text.strip("$*").replace(",", "")) for text in cells.all_inner_texts()]


def test_a_large_audit_adds_up_and_prints_whole_and_names_stay_text(dump, page):
    planted = wasteful(dump)
    dump.node("odd-1").pod(MARKUP, 1, "odd-1", [0]).pod("x" * 200, 1, "odd-1", [0])
    for node in range(30):
        dump.node(f"idle-{node}")
        for card in range(8):
            dump.pod(f"notebook-{node}-{card}-", 1, f"idle-{node}", [0])
    asked = []
    page.on("request", asked.append)

    said = open_audit(page, dump.folder, dump.save(), dump.scrape(), "--price=4")

    names = page.locator(".finding b.name").all_text_contents()
    assert len(names) == 252
    assert {*planted, f"a/{MARKUP}"} <= set(names)
    assert (len(asked), page.locator("script").count()) == (1, 0)
    assert "269.86 of 300 GPUs are wasted: $787,985 a month" in page.locator("h1").inner_text()
    assert dollars(page.locator(".total td:last-child")) == [787_985]
    assert sum(dollars(page.locator(".waste td:last-child"))) == 787_985
    for text in (page.locator("body").inner_text(), said):
        assert "A GPU-hour costs $4.00, as stated." in text
        assert "lower-priority jobs (not in the total)" in text
        assert "This is a snapshot, not an average" in text

    printed = check_page(page, "audit")

    assert [name for name in names if not printed.count(name)] == []


@pytest.mark.slow
def test_the_page_of_a_slurm_cluster_has_its_past(page, tmp_path):
    open_audit(page, tmp_path, *EXAMPLE, "--price=2")

    assert check_page(page, "audit-slurm").count("These rows are outside the headline") == 1


@pytest.mark.slow
def test_the_page_of_one_machine(machine, set_cards, page):
    set_cards(f"1 idle {os.getppid()}", "2 ok 0")

    machine.giveway("audit", "--price=2", "--html=audit.html")

    page.goto((machine.work / "audit.html").as_uri())
    assert check_page(page, "audit-machine").count("1 of 2 GPUs are wasted: $1,460 a month") == 1


@pytest.mark.slow
def test_a_page_with_no_answer_opens_with_the_reason(dump, page):
    open_audit(page, dump.folder, dump.node("a-1", 40).pod("idle", 1, "a-1", [0]).save())

    assert page.locator("header + #doubts").count() == 1
    check_page(page, "audit-in-doubt")


def test_each_stated_price_is_shown_as_it_was_given(dump):
    dump.node("a-1").node("b-1", 4, TIME_SLICED)

    report = dump.audit("--price=T4=0.526")

    assert describe_prices(report) == (
        "As stated, a GPU-hour costs $4.00 for NVIDIA-H100-80GB-HBM3; $0.526 for Tesla-T4."
    )
