"""A namespace moves in and out again as the manual says, and no Job loses a pod."""

import json

import pytest
from ruamel.yaml import YAML

from tests.drivers.kubernetes.harness.client import path_of
from tests.drivers.kubernetes.harness.control_plane import HOME
from tests.drivers.kubernetes.harness.manifests import job, pod
from tests.manual.pages import blocks_of, page_named
from tests.support import eventually

MUTATING = (
    "--feature-gates=MutatingAdmissionPolicy=true",
    "--runtime-config=admissionregistration.k8s.io/v1beta1=true",
)
STOCK = {"schedulerName": "default-scheduler"}


def start_the_stand_in(plane):
    """Run the chart's kube-scheduler as a process, with its configuration and its account."""
    name = "giveway-hand-back"
    spec = plane.api.get(path_of("deployments", HOME, name))["spec"]["template"]["spec"]
    config = plane.api.get(path_of("configmaps", HOME, name))["data"]["config.yaml"]
    kubeconfig = plane.write_kubeconfig(name, {"token": plane.token_of(spec["serviceAccountName"])})
    config = YAML(typ="safe").load(config) | {"clientConnection": {"kubeconfig": str(kubeconfig)}}
    (plane.folder / "config.yaml").write_text(json.dumps(config))
    plane.run(*(word.replace("/etc/giveway/", "") for word in spec["containers"][0]["command"]))


@pytest.mark.long
@pytest.mark.parametrize("own_cluster", [MUTATING], indirect=True, ids=["mutating"])
def test_in_and_out_with_jobs_waiting_and_running(reader, own_cluster):
    cluster, plane, api = own_cluster.add_nodes(1), own_cluster.plane, own_cluster.api
    reader.with_examples().machine.environment["KUBECONFIG"] = str(plane.kubeconfig)
    opt_in, hand_back, resume, remaining, uninstall = blocks_of(page_named("kubernetes/moving"))
    namespace = cluster.namespace()

    def submit(name, held=None, **fields):
        body = job(name, forgiving=False, gpus=8, **fields)
        body["spec"] |= {"backoffLimit": 0, "suspend": held is not None}
        body["metadata"]["annotations"] = held or {}
        cluster.create("jobs", body)

    def pod_of(name):
        return cluster.pods(1, **{"job-name": name})[0]

    def scheduler_given(team, **spec):
        body = pod("probe", **STOCK, **spec)
        path = path_of("pods", cluster.namespace(team)) + "?dryRun=All"
        return api.call("POST", path, body)["spec"]["schedulerName"]

    reader.types(opt_in.replace("research", namespace))
    eventually(lambda: scheduler_given("a") == "giveway")
    assert scheduler_given("other") == "default-scheduler"
    claims = [{"name": "gpu", "resourceClaimName": "gpu"}]
    assert scheduler_given("a", resourceClaims=claims) == "giveway"
    scheduler = cluster.serve()
    submit("running", **STOCK)
    running = pod_of("running").runs()
    submit("waiting", priorityClassName="giveway-standard")
    waiting = pod_of("waiting").waits("Unschedulable")

    scheduler.stop()
    submit("preempted", held={"giveway.dev/suspended": "by the leader"})
    submit("paused", held={}, priorityClassName="giveway-experiment", **STOCK)
    reader.types(hand_back.replace("KUBE_SCHEDULER_IMAGE", "kube-scheduler"))
    start_the_stand_in(plane)
    reader.types(resume)

    waiting.is_told("FailedScheduling", "0/1 nodes are available")
    assert "has been handed back" in cluster.giveway("status")
    preempted = pod_of("preempted")
    assert running.is_untouched
    assert waiting.name in reader.types(remaining)
    for ended, following in ((running, waiting), (waiting, preempted)):
        ended.ends()
        following.runs()
    preempted.ends()
    assert "No resources found" in reader.types(remaining)

    plane.end("kube-scheduler")
    reader.types(uninstall)
    assert api.get(path_of("jobs", namespace, "paused"))["spec"]["suspend"]
    api.patch(path_of("jobs", namespace, "paused"), {"spec": {"suspend": False}})
    assert pod_of("paused").read()["spec"]["schedulerName"] == "default-scheduler"
    eventually(lambda: sum(j["status"].get("succeeded", 0) for j in api.items("jobs")) == 3)
    assert not any(each["status"].get("failed") for each in api.items("jobs"))
