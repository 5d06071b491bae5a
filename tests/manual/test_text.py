"""Links lead somewhere, and every command of the manual is one that Giveway has."""

import argparse
import re

import pytest

from giveway._cli.main import COMMANDS, module_of
from tests.manual.pages import PAGES
from tests.support import ROOT

every_page = pytest.mark.parametrize("page", PAGES, ids=lambda page: page.stem)


def anchors_of(page):
    headings = re.findall(r"^#+ (.*)", page.read_text(), re.MULTILINE)
    return {re.sub(r"[^\w -]", "", heading.lower()).replace(" ", "-") for heading in headings}


@every_page
def test_links_lead_somewhere(page):
    for path, anchor in re.findall(r"\]\((?!https?:)([^)#]*)#?([^)]*)\)", page.read_text()):
        target = page.parent / path if path else page
        assert target.exists(), path
        assert not anchor or anchor in anchors_of(target), f"{path}#{anchor}"


def test_the_readme_leads_to_every_page():
    linked = set(re.findall(r"\]\((docs/[\w-]+\.md)", (ROOT / "README.md").read_text()))
    assert linked == {f"docs/{page.name}" for page in PAGES[1:]}


@every_page
def test_commands_and_their_options_exist(page):
    """In blocks and in sentences alike."""
    text = page.read_text().replace("\\\n", "")
    for name, rest in re.findall(r"(?:^|`|\$\(|&& )giveway ([a-z][\w-]*)([^`\n#&|>]*)", text, re.M):
        assert name in COMMANDS
        module_of(name).add_arguments(parser := argparse.ArgumentParser())
        own = rest.partition(" -- ")[0]
        for option in re.findall(r"(?<= )--?[a-z][\w-]*", own):
            assert option in parser._option_string_actions, f"giveway {name} {option}"
