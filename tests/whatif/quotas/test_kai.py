"""These tests convert KAI's queues."""

from tests.audit.dumps import as_yaml
from tests.whatif.quotas.manifests import converted, thing


def test_kai(file):
    def queue(name, parent, **gpu):
        return thing(
            "scheduling.run.ai/v2", "Queue", name, parentQueue=parent, resources={"gpu": gpu}
        )

    queues = [
        queue("all", None, quota=-1, limit=-1, overQuotaWeight=1),
        queue("a", "all", quota=2.5, limit=8, overQuotaWeight=2),
        queue("b", "absent", quota=4, limit=-1, overQuotaWeight=0),
    ]

    policy, said = converted(file(as_yaml(*queues)))

    assert policy["teams"] == {
        "all": {},
        "a": {"parent": "all", "guarantee": 2.5, "limit": 8, "weight": 2},
        "b": {"guarantee": 4, "limit": 4},
    }
    assert all(lost in said for lost in ("a quota of -1", "the parent absent"))


def test_kais_limits_are_in_millicpus_and_megabytes(file):
    resources = {"gpu": {"quota": 1}, "cpu": {"limit": 2500}, "memory": {"quota": 1, "limit": 1000}}

    policy, said = converted(
        file(as_yaml(thing("scheduling.run.ai/v2", "Queue", "a", resources=resources)))
    )

    assert (policy["teams"]["a"]["cpu_limit"], policy["teams"]["a"]["memory_limit"]) == (
        2.5,
        "954M",
    )
    assert "the guarantee of memory" in said
