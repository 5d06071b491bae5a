"""The manual's links lead somewhere, and its commands and policies are valid."""

import re

import pytest

from giveway._cli.main import COMMANDS, parser_of
from giveway._policy.advice import policy_warnings
from giveway._policy.load import parse_policy
from tests.manual.pages import PAGES, README, blocks_of, page_named
from tests.support import ROOT

every_page = pytest.mark.parametrize("page", PAGES, ids=lambda page: str(page.relative_to(ROOT)))

# A path from the repository's root, such as docs/rules.md#standing or examples/jobs.csv.
PATH = re.compile(
    r"(?<![\w./-])((?:docs|src|tests|benchmarks|examples|deploy)/[\w./-]*\w)(?:#([\w-]+))?"
)


def anchors_of(page):
    prose = re.sub(r"^```.*?^```", "", page.read_text(), flags=re.DOTALL | re.MULTILINE)
    headings = re.findall(r"^#+ (.*)", prose, re.MULTILINE)
    return {re.sub(r"[^\w -]", "", heading.lower()).replace(" ", "-") for heading in headings}


def links_of(page):
    """Return the file and the anchor of each link within the repository."""
    links = re.findall(r"\]\((?!https?:)([^)#]*)#?([^)]*)\)", page.read_text())
    return [((page.parent / (path or page.name)).resolve(), anchor) for path, anchor in links]


def paths_named_in(file):
    """Return the file and the anchor of each path that a text, comment or message names."""
    paths = PATH.findall(file.read_text(errors="replace"))
    kubectls_deployment = "deploy/giveway"
    return [(ROOT / path, anchor) for path, anchor in paths if path != kubectls_deployment]


def broken(links):
    return [
        f"{target}#{anchor}"
        for target, anchor in links
        if not target.exists() or (anchor and anchor not in anchors_of(target))
    ]


@every_page
def test_links_lead_somewhere(page):
    assert broken(links_of(page) + paths_named_in(page)) == []


@pytest.mark.parametrize("folder", ["src/giveway", "deploy", "examples", "benchmarks"])
def test_paths_in_messages_comments_and_the_charts_notes_lead_somewhere(folder):
    files = [
        path for path in (ROOT / folder).rglob("*") if path.is_file() and path.suffix != ".pyc"
    ]

    assert files
    for file in files:
        assert broken(paths_named_in(file)) == [], file


def test_the_readme_leads_to_every_page():
    assert set(PAGES) - set(dict(links_of(README))) == {README}


def test_the_readmes_figures_are_those_of_the_benchmarks():
    """Those that the README derives, by division or by rounding, are left out."""
    number = re.compile(r"\d+(?:[,.]\d+)*")
    figures = README.read_text().partition("## Figures")[2].partition("\n## ")[0]
    derived = {"11", "0.3", "1.0"}
    measured = set(number.findall(page_named("benchmarks").read_text()))

    assert number.search(figures)
    assert set(number.findall(figures)) - derived <= measured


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


@pytest.mark.parametrize(
    "name", ["concepts", "admin/writing-a-policy", "admin/idle", "admin/cost", "admin/calendar"]
)
def test_the_policies_in_the_guides_draw_no_warning(name):
    policies = blocks_of(page_named(name), "yaml")

    assert policies
    for text in policies:
        assert policy_warnings(parse_policy(text)) == [], text


def test_make_runs_every_benchmark():
    makefile = (ROOT / "Makefile").read_text()
    run = set(re.findall(r"benchmarks[./](\w+)", makefile))

    # The one that is left only sets up a Slurm for another.
    assert {path.stem for path in (ROOT / "benchmarks").glob("*.py")} - run == {"slurm"}
