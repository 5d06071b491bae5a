"""These tests convert Volcano's queues."""

import pytest

from tests.audit.dumps import as_yaml
from tests.whatif.quotas.manifests import GPU, converted, thing


@pytest.mark.parametrize("false", [False, "no"])
def test_volcano(file, false):
    def queue(name, **spec):
        return thing("scheduling.volcano.sh/v1beta1", "Queue", name, **spec)

    amounts = {
        "deserved": {GPU: "8", "cpu": 4},
        "capability": {GPU: 16, "cpu": "64", "memory": "1Ti"},
        "guarantee": {"resource": {GPU: 2}},
    }
    queues = [
        queue("root"),
        queue("slices", capability={"nvidia.com/mig-1g.5gb": 7}),
        queue("ml", parent="root", **amounts),
        queue("x", parent="ml", weight=3, reclaimable=false, priority=5),
    ]

    policy, said = converted(file(as_yaml(*queues)))

    assert policy["teams"] == {
        "ml": {
            "guarantee": 8,
            "limit": 16,
            "lending_limit": 6,
            "cpu_limit": 64,
            "memory_limit": "1024G",
        },
        "slices": {"mig_limit": {"1g.5gb": 7}},
        "x": {"parent": "ml", "weight": 3},
    }
    assert all(
        lost in said for lost in ("spec.deserved.cpu", "reclaimable: false", "spec.priority")
    )
