"""These fixtures build scenarios for the tests of replays, and replay the Venus trace."""

import functools

import pytest

from giveway._drivers.replay.defaults import JobOverrides
from giveway._drivers.replay.fitting import fit_to_fleet
from giveway._drivers.replay.scenario import build_scenario
from giveway._policy.load import parse_policy
from giveway.whatif._inputs import fleet_for, read_history
from tests.drivers.replay.venus import replay_venus


@pytest.fixture(scope="session")
def venus_on(tmp_path_factory):
    """Return a function that replays Venus on a file of nodes, unless this worker already has."""

    @functools.cache
    def replay(nodes):
        return replay_venus(nodes, tmp_path_factory.mktemp("venus"))

    return replay


@pytest.fixture
def scenario(tmp_path):
    """Builds a scenario from the text of its files. A space stands for a line break."""

    def build(jobs, nodes="node,gpus n,8", policy="", **assumed):
        for name, content in (("jobs.csv", jobs), ("nodes.csv", nodes)):
            raw = content if isinstance(content, bytes) else "\n".join(content.split()).encode()
            (tmp_path / name).write_bytes(raw)
        history = read_history(str(tmp_path / "jobs.csv"))
        fleet = fleet_for(history, str(tmp_path / "nodes.csv"))
        jobs = fit_to_fleet(history, fleet)
        return build_scenario(
            jobs,
            fleet,
            parse_policy(policy),
            JobOverrides(**assumed),
            history.source,
            history.origin,
        )

    return build
