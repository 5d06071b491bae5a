import pytest

from giveway._drivers.replay.defaults import Assumed
from giveway._drivers.replay.scenario import scenario_of
from giveway._drivers.replay.shapes import fitted
from giveway._policy.load import parse_policy
from giveway.whatif._inputs import fleet_for, read_history


@pytest.fixture
def scenario(tmp_path):
    """Builds a scenario from the text of its files. A space stands for a line break."""

    def build(jobs, nodes="node,gpus n,8", policy="", **assumed):
        for name, content in (("jobs.csv", jobs), ("nodes.csv", nodes)):
            raw = content if isinstance(content, bytes) else "\n".join(content.split()).encode()
            (tmp_path / name).write_bytes(raw)
        history = read_history(str(tmp_path / "jobs.csv"))
        fleet = fleet_for(history, str(tmp_path / "nodes.csv"))
        jobs = fitted(history, fleet)
        return scenario_of(jobs, fleet, parse_policy(policy), Assumed(**assumed), history.source)

    return build
