"""A slip in a command is named before it changes anything, and kubectl's habits work."""

import pytest

from tests.backends.kubernetes.test_acting import Tenant
from tests.drivers.kubernetes.harness.client import path_of
from tests.drivers.kubernetes.harness.steered_job import SteeredJob
from tests.support import assert_refused, eventually, giveway


@pytest.mark.slow
@pytest.mark.long
def test_a_job_with_no_pod_is_judged_by_the_published_rules_and_named_as_by_kubectl(cluster):
    tiers = {"critical": {"teams": ["b"]}, "standard": {"max_time_limit": "2h"}}
    cluster.add_nodes(1).set_policy({"a": {}, "b": {}}, tiers=tiers).serve()
    ana = Tenant(cluster)
    job = SteeredJob(cluster, "train", cancel="ana").has_ended("cancelled")
    dry_run = ["--dry-run", "--image=i"]

    plan = "It would run for team a, in tier standard, limited to 2h."
    eventually(lambda: plan in ana.attempt(*dry_run, "true").stdout)
    assert_refused(ana.attempt(*dry_run, "--tier=critical", "true"), "--tier: team a may not")
    assert_refused(ana.attempt(*dry_run, "--team=b", "true"), "--team: ", "not granted")
    for command in ("rerun", "resume"):
        assert_refused(ana.tries(command, "train", "--time-limit=3h"), "--time-limit: ", "2h or")
    assert job.ending

    story = ana.why("jobs/train")
    assert (story["state"], story["team"], story["tier"]) == ("cancelled", "a", "standard")
    admin = ["--kubeconfig", cluster.plane.kubeconfig]
    assert giveway("wait", "-n", ana.namespace, "jobs.batch/train", *admin).returncode == 130
    for command in ("wait", "logs", "why"):
        mistaken = giveway(command, "--namespace", ana.namespace, "train", *admin)
        assert_refused(mistaken, "--namespace says where Giveway runs")
    assert_refused(giveway("logs", "-n", "vision", "7"), "Add --kubernetes")


@pytest.mark.slow
def test_a_job_that_cannot_be_suspended_is_rerun_and_leaves_no_pod_behind(cluster):
    cluster.add_nodes(1).serve()
    admitted = {"labels": {"app": "train", "kueue.x-k8s.io/podset": "main"}, "subdomain": "train"}
    job = SteeredJob(cluster, "train", template=admitted, hold="true")
    owner = {"apiVersion": "batch/v1", "kind": "Job", "name": "train"}
    owned = {"ownerReferences": [owner | {"uid": job.read()["metadata"]["uid"]}]}
    cluster.create(
        "services", {"metadata": {"name": "train"} | owned, "spec": {"clusterIP": "None"}}
    )
    old = job.pod.waits("OnHold")
    job.set(cancel="ana")
    eventually(lambda: job.ending)
    assert not job.read()["spec"]["suspend"]

    Tenant(cluster).does("rerun", "train")

    old.goes()
    assert job.pod.runs().name != old.name
    service = cluster.api.get(path_of("services", cluster.namespace(), "train"))
    assert service["metadata"]["ownerReferences"][0]["uid"] == job.read()["metadata"]["uid"]
