"""These tests check how files are recognized, or refused."""

import pytest

from giveway import whatif
from tests.audit.dumps import as_yaml
from tests.sources.test_slurm import SLURM
from tests.whatif.quotas.manifests import KUEUE, converted, groups, thing


def test_sacct_is_a_history_and_not_a_list_of_accounts():
    assert converted(SLURM / "sacct.txt")[0]["teams"].keys() == {"nlp", "vision"}
    assert "a history of 13 jobs" in converted(SLURM / "sacct.txt")[1]


@pytest.mark.parametrize(
    ("content", "said"),
    [
        (as_yaml(thing("v1", "Service", "s")), "there is no ClusterQueue"),
        (
            as_yaml(
                thing(KUEUE, "ClusterQueue", "q", resourceGroups=groups(a={"nominalQuota": "x"}))
            ),
            "'q' of clusterqueues.* Expected a quantity - at .*nominalQuota",
        ),
        ("   Cluster    Account   Share GrpTRES\n---------- ---", "sacctmgr -P"),
    ],
    ids=range(3),
)
def test_quotas_that_cannot_be_read(file, content, said):
    with pytest.raises(whatif.InputError, match=said):
        whatif.policy_from(file(content))
