"""This module replays the Venus trace once for each fleet, since that takes twenty seconds."""

import json
from pathlib import Path
from typing import NamedTuple

import pytest

from tests.support import ROOT, giveway

SHARED = ROOT.parent / "shared"
VENUS = SHARED / "traces" / "venus"

needs_venus = pytest.mark.skipif(not VENUS.is_dir(), reason=f"needs the Venus trace in {VENUS}")


class Replay(NamedTuple):
    """A Replay holds Giveway's figures, and the paths of the run log and of the page."""

    figures: dict
    runs: Path
    html: Path


def replay_venus(nodes, folder):
    runs = folder / "runs.csv"
    html = folder / "venus.html"
    inputs = [VENUS / "jobs.csv", "--nodes", VENUS / nodes]
    done = giveway("simulate", *inputs, "--runs", runs, "--html", html, "--json")
    assert done.returncode == 0, done.stderr
    results = {result["scheduler"]: result for result in json.loads(done.stdout)["results"]}
    return Replay(results["giveway"], runs, html)
