"""The manual's links lead somewhere, and its commands and policies are valid."""

import re

import pytest

from giveway._cli.main import COMMANDS, parser_of
from giveway._policy.advice import policy_warnings
from giveway._policy.load import parse_policy
from tests.manual.pages import DOCS, PAGES, README, blocks_of, page_named
from tests.support import ROOT

every_page = pytest.mark.parametrize("page", PAGES, ids=lambda page: str(page.relative_to(ROOT)))


def anchors_of(page):
    headings = re.findall(r"^#+ (.*)", page.read_text(), re.MULTILINE)
    return {re.sub(r"[^\w -]", "", heading.lower()).replace(" ", "-") for heading in headings}


def links_of(page):
    """Return the file and the anchor of each link within the repository."""
    links = re.findall(r"\]\((?!https?:)([^)#]*)#?([^)]*)\)", page.read_text())
    return [((page.parent / (path or page.name)).resolve(), anchor) for path, anchor in links]


@every_page
def test_links_lead_somewhere(page):
    for target, anchor in links_of(page):
        assert target.exists(), target
        assert not anchor or anchor in anchors_of(target), f"{target}#{anchor}"


def test_the_readme_leads_to_the_index_and_that_to_every_page():
    index = DOCS / "README.md"

    assert index in dict(links_of(README))
    assert set(dict(links_of(index))) == set(PAGES) - {README, index}


@every_page
def test_commands_and_their_options_exist(page):
    """In blocks and in sentences alike."""
    text = page.read_text().replace("\\\n", "")
    for name, rest in re.findall(r"(?:^|`|\$\(|&& )giveway ([a-z][\w-]*)([^`\n#&|>]*)", text, re.M):
        assert name in COMMANDS
        known = parser_of(name)._option_string_actions
        own = rest.partition(" -- ")[0]
        for option in re.findall(r"(?<= )--?[a-z][\w-]*", own):
            assert option in known, f"giveway {name} {option}"


@pytest.mark.parametrize("name", ["concepts", "admin/writing-a-policy", "admin/idle", "admin/cost"])
def test_the_policies_in_the_guides_draw_no_warning(name):
    policies = blocks_of(page_named(name), "yaml")

    assert policies
    for text in policies:
        assert policy_warnings(parse_policy(text)) == [], text
