"""These tests convert Kueue's queues and cohorts."""

import json

from tests.audit.dumps import as_yaml
from tests.whatif.quotas.manifests import KUEUE, converted, kueue, thing


def test_kueue(file):
    policy, said = converted(file(as_yaml(*kueue())))

    assert policy["teams"] == {
        "all": {"guarantee": 20, "limit": 20, "lending_limit": 0},
        "ads": {
            "parent": "all",
            "guarantee": 8,
            "limit": 12,
            "lending_limit": 2,
            "namespaces": ["ads-prod"],
        },
        "lab": {"parent": "all", "guarantee": 8, "weight": 0.5},
        "alone": {"guarantee": 4, "limit": 4, "lending_limit": 0},
    }
    for lost in ("quota of cpu (ads", "spec.preemption (ads)", "by flavor", "who may use a queue"):
        assert lost in said


def test_kueues_flavors_become_models(file):
    flavors = [
        thing(KUEUE, "ResourceFlavor", name, nodeLabels={"nvidia.com/gpu.product": model})
        for name, model in (("big", "H100"), ("small", "T4"))
    ]

    teams = converted(file(json.dumps({"apiVersion": "v1", "items": kueue() + flavors})))[0][
        "teams"
    ]

    assert teams["all"]["guarantee"] == {"H100": 16, "T4": 4}
    assert (teams["ads"]["guarantee"], teams["ads"]["limit"]) == (
        {"H100": 8},
        {"H100": 12, "T4": 0},
    )
    assert teams["alone"]["limit"] == {"H100": 0, "T4": 4}
