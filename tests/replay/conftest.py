import pytest

from giveway.policy.load import parse_policy
from giveway.replay.scenario import load_scenario


@pytest.fixture
def scenario(tmp_path):
    """Builds a scenario from the text of its files. A space stands for a line break."""

    def build(jobs, nodes="node,gpus n,8", policy=""):
        for name, content in (("jobs.csv", jobs), ("nodes.csv", nodes)):
            raw = content if isinstance(content, bytes) else "\n".join(content.split()).encode()
            (tmp_path / name).write_bytes(raw)
        return load_scenario(tmp_path / "jobs.csv", tmp_path / "nodes.csv", parse_policy(policy))

    return build
