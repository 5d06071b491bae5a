"""The report and the status count the same GPUs as borrowed."""

import json

import pytest

from tests.support import eventually, giveway


@pytest.mark.slow
def test_a_protected_pod_borrows_nothing_though_its_team_has_no_guarantee(cluster):
    cluster.add_nodes(1).set_policy({"a": {}}).serve()
    cluster.submit("plain", 1).runs()
    cluster.submit("protected", 2, "critical").runs()
    cluster.submit("foreign", 4, nodeName="n0", schedulerName="other").runs()

    def borrowed_shares():
        words = ["report", "--kubernetes", "--json", "--since=1h", "--by=job"]
        done = giveway(*words, env={"GIVEWAY_HOME": str(cluster.folder)})
        lines = json.loads(done.stdout)["lines"] if done.returncode == 0 else []
        return {
            line["job"].partition("/")[2]: round(line["borrowed_hours"] / line["held_hours"], 1)
            for line in lines
            if line["held_hours"] > 0.0005
        }

    eventually(lambda: len(borrowed_shares()) == 3)
    assert borrowed_shares() == {"plain": 1, "protected": 0, "foreign": 1}
    team = cluster.team("a")
    assert (team["used"], team["protected"], team["borrowed"]) == (7, 2, 5)
