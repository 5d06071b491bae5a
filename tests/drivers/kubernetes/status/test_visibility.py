"""What happens to a workload or a node can be seen under its own name."""

import json
import re
import urllib.request

import pytest

from tests.drivers.kubernetes.harness.client import path_of
from tests.drivers.kubernetes.harness.kubelets import GPU
from tests.drivers.kubernetes.harness.manifests import job, replicated
from tests.support import assert_refused, eventually, free_port, giveway


def test_job_has_one_event_for_all_its_pods_and_why_takes_its_name(cluster):
    cluster.add_nodes(1, 2)
    namespace = cluster.namespace()
    uid = cluster.create("jobs", job("train", 8, labels={"app": "train"}))["metadata"]["uid"]
    cluster.pods(8, app="train")
    cluster.serve()

    def events():
        # `kubectl describe` selects by these.
        about = f"involvedObject.kind=Job,involvedObject.name=train,involvedObject.uid={uid}"
        found = cluster.api.items("events", namespace, f"fieldSelector={about},source=giveway")
        return sorted(each["reason"] for each in found)

    eventually(lambda: set(events()) == {"FailedScheduling", "Scheduled"})
    story = json.loads(cluster.giveway("why", f"{namespace}/train", "--json"))

    assert len(events()) <= 4
    assert (story["id"], story["state"], story["gpus"]) == (f"{namespace}/train", "waiting", 8)
    assert "6 of its 8 pods are waiting" in story["reason"]["text"]
    assert "all are busy" in story["reason"]["text"]
    assert {each["action"] for each in story["decisions"]} == {"FailedScheduling", "Scheduled"}


@pytest.mark.slow
def test_why_takes_other_owners_and_one_that_has_no_pods(cluster):
    cluster.add_nodes(1).serve()
    namespace = cluster.namespace()
    cluster.create("deployments", replicated("api"))
    paused = job("paused")
    paused["spec"]["suspend"] = True
    cluster.create("jobs", paused)
    cluster.pods(1, app="api")[0].runs()

    assert "is running. It is on node n0" in cluster.giveway("why", f"{namespace}/api")
    assert "It is suspended" in cluster.giveway("why", f"{namespace}/paused")
    cluster.create("jobs", job("api", gpus=16, labels={"app": "twin"}))
    cluster.pods(1, app="twin")[0].waits("Unschedulable")
    ambiguous = giveway("why", f"{namespace}/api", "--kubeconfig", cluster.plane.kubeconfig)
    assert_refused(ambiguous, f"{namespace}/deployment/api or {namespace}/job/api")
    assert "has been waiting" in cluster.giveway("why", f"{namespace}/job/api")


@pytest.mark.slow
def test_why_does_not_take_a_pod_that_is_slow_to_go_for_a_running_one(cluster):
    cluster.add_nodes(1).serve()
    cluster.create("deployments", replicated("api"))
    old = cluster.pods(1, app="api")[0].runs()
    cluster.kubelets.lingering.add(old.name)

    old.delete()
    cluster.pods(1, app="api")[0].runs()

    assert "is stopping. It has been deleted" in cluster.giveway("why", old.id)
    story = json.loads(cluster.giveway("why", f"{old.namespace}/api", "--json"))
    assert (story["state"], story["gpus"]) == ("running", 1)
    assert "of its 2 pods" not in story["reason"]["text"]


@pytest.mark.slow
def test_failed_gpu_has_its_nodes_name_an_event_and_a_metric(cluster):
    address = f"127.0.0.1:{free_port()}"
    cluster.add_nodes(2).serve(f"--metrics={address}")

    def offer(count):
        status = {"status": {"allocatable": {GPU: str(count)}}}
        cluster.api.patch(f"{path_of('nodes', name='n1')}/status", status)

    def failed():
        with urllib.request.urlopen(f"http://{address}/metrics") as text:
            return re.findall(r'giveway_failed_gpus{node="(.*)"} (.*)', text.read().decode())

    offer(7)

    cluster.warns("on node n1, 1 of 8 GPUs has failed")
    eventually(lambda: any("1 of 8 GPUs has failed" in m for m in cluster.node_events("n1")))
    assert failed() == [("n0", "0.0"), ("n1", "1.0")]
    offer(8)
    eventually(lambda: "All of its GPUs are offered again." in cluster.node_events("n1"))
    assert failed() == [("n0", "0.0"), ("n1", "0.0")]
