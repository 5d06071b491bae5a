"""A Job's `FailJob` rules also judge the pods that its suspension deletes."""

import pytest

from tests.drivers.kubernetes.harness.client import path_of
from tests.drivers.kubernetes.harness.manifests import FORGIVE_PREEMPTION, job
from tests.support import eventually

[FORGIVE] = FORGIVE_PREEMPTION["rules"]
FAIL_ON_ERRORS = {"action": "FailJob", "onExitCodes": {"operator": "NotIn", "values": [0]}}


def start(cluster, name, *rules):
    # With more time to exit than its preemptor allows, the pod would be evicted as well.
    body = job(name, gpus=8, labels={"app": name}, terminationGracePeriodSeconds=1)
    body["spec"]["podFailurePolicy"] = {"rules": list(rules)}
    cluster.create("jobs", body)
    return cluster.pods(1, app=name)[0].runs()


@pytest.mark.slow
def test_job_that_forgives_disruptions_and_fails_on_errors_comes_back(cluster):
    cluster.add_nodes(1).serve()
    victim = start(cluster, "strict", FORGIVE, FAIL_ON_ERRORS)
    cluster.kubelets.lingering.add(victim.name)

    def status():
        return cluster.api.get(path_of("jobs", victim.namespace, "strict"))["status"]

    urgent = cluster.submit("urgent", 8, "critical")
    eventually(lambda: status().get("terminating"))
    exited = {"name": "main", "image": "none", "state": {"terminated": {"exitCode": 143}}}
    ended = {"phase": "Failed", "containerStatuses": [exited]}
    cluster.api.patch(f"{victim.path}/status", {"status": ended})
    eventually(lambda: not status().get("terminating"))
    cluster.kubelets.let_go(victim.name)

    assert [each["type"] for each in status()["conditions"]] == ["Suspended"]
    urgent.runs().delete()
    assert cluster.pods(1, app="strict")[0].runs().record["preemptions"] == 1
    assert not victim.events("Advice")


@pytest.mark.slow
def test_job_that_a_stop_would_fail_is_warned_and_goes_last(cluster):
    cluster.add_nodes(2).serve()
    safe = start(cluster, "safe", FORGIVE, FAIL_ON_ERRORS)
    fragile = start(cluster, "fragile", FAIL_ON_ERRORS, FORGIVE)

    cluster.submit("urgent", 8, "critical").runs()

    fragile.is_told("Advice", "FailJob")
    safe.goes()
    assert fragile.is_untouched
