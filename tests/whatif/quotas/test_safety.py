"""An imported policy can be enforced as it is written."""

import pytest

from giveway import whatif
from giveway._policy.admission import may_use
from giveway._policy.advice import policy_warnings
from giveway._policy.load import parse_policy
from tests.audit.dumps import as_yaml
from tests.whatif.quotas.manifests import kueue, thing

SOURCES = {
    "kueue": as_yaml(*kueue()),
    "volcano": as_yaml(thing("scheduling.volcano.sh/v1beta1", "Queue", "q", weight=2)),
    "kai": as_yaml(thing("scheduling.run.ai/v2", "Queue", "q", resources={"gpu": {"quota": 1}})),
    "slurm": "Account|ParentName|User|Share\nml|root||1\nml||ana|1\nsub|ml||1\n",
}


@pytest.mark.parametrize("source", SOURCES)
def test_no_team_may_use_a_protected_tier(file, source):
    policy = parse_policy(whatif.policy_from(file(SOURCES[source])))

    [protected] = (tier for tier in policy.tiers if tier.protected)
    assert not any(may_use(policy, team, protected) for team in [*policy.teams, "unnamed"])
    assert policy_warnings(policy) == []
