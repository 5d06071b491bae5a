"""A change of policy takes effect whole, or is refused where its author will see that."""

import json
import urllib.request
from concurrent.futures import ThreadPoolExecutor

import pytest

from tests.drivers.kubernetes.declared.test_objects import BOOKING, RESERVATIONS, TEAMS, Declared
from tests.drivers.kubernetes.harness.client import path_of
from tests.drivers.kubernetes.harness.control_plane import HOME
from tests.drivers.kubernetes.harness.kubectl import kubectl
from tests.drivers.kubernetes.harness.manifests import job
from tests.support import eventually, free_port, giveway

GOLD = "tiers: {gold: {protected: %s}, standard: {}}"


def test_a_refused_policy_or_object_has_an_event_and_a_metric(cluster):
    port = free_port()
    cluster.add_nodes(1).serve(f"--metrics=127.0.0.1:{port}")
    uid = cluster.api.get(path_of("configmaps", HOME, "giveway-policy"))["metadata"]["uid"]

    def metric_is(value):
        with urllib.request.urlopen(f"http://127.0.0.1:{port}/metrics") as response:
            return f"giveway_policy_refused {value}" in response.read().decode()

    def events(reason):
        query = f"fieldSelector=involvedObject.uid={uid},reason={reason}"
        return str([each["message"] for each in cluster.api.items("events", HOME, query)])

    eventually(lambda: metric_is(0))
    cluster.policy_file.write_text("teams: {a: {garantee: 4}}")
    eventually(lambda: "garantee" in events("PolicyRefused"))
    assert metric_is(1)

    cluster.set_policy({"a": {"guarantee": 4}})
    eventually(lambda: metric_is(0) and "in force" in events("PolicyApplied"))

    team = Declared(cluster, TEAMS, "b", garantee=4)
    eventually(lambda: metric_is(1))
    booking = Declared(cluster, RESERVATIONS, "class", **BOOKING | {"duration": "0s"})
    for named in ("team/b", "reservation/class"):
        eventually(lambda: "Warning  Refused" in kubectl(cluster.plane, "describe", named))  # noqa: B023
    team.change(garantee=None, guarantee=4)
    cluster.api.delete(booking.path)
    eventually(lambda: metric_is(0))


@pytest.mark.slow
def test_a_tier_that_a_jobs_template_contradicts_is_pointed_out(cluster):
    cluster.add_nodes(1).serve()
    body = job("train", tier="experiment")
    body["metadata"]["labels"] = {"giveway.dev/tier": "critical"}

    cluster.create("jobs", body)

    [pod] = cluster.pods(1)
    pod.runs().is_told("Advice", "'critical' on the pod's owner, but 'experiment' on the pod")


@pytest.mark.slow
def test_check_refuses_what_the_leader_would(cluster, tmp_path):
    cluster.add_nodes(1).serve()
    pod = cluster.submit("low", tier="experiment").runs()
    eventually(lambda: cluster.api.get(path_of("configmaps", HOME, "giveway-state")).get("data"))

    def check(text):
        (tmp_path / "new").write_text(text)
        done = giveway("check", tmp_path / "new", "--kubeconfig", cluster.own_kubeconfig)
        assert bool(done.returncode) == bool(done.stderr)
        return done.stderr

    booked = {"team": "a", "gpus": 9, "start": "2077-01-01T08:00:00Z", "duration": "1h"}
    assert f"which job {pod.id} is in" in check(GOLD % "true")
    assert "is empty" in check("# Nothing.")
    assert "class" in check(json.dumps({"teams": {"a": {}}, "reservations": {"class": booked}}))
    assert check("teams: {a: {guarantee: 4}}") == ""


def run_the_hook(cluster):
    """Stand in for a kubelet: run the check's container as a process, with its account."""
    api = cluster.api

    def new_pods():
        pods = api.items("pods", HOME, "labelSelector=job-name=giveway-policy-check")
        return [pod for pod in pods if pod["status"]["phase"] == "Pending"]

    [pod] = eventually(new_pods)
    mounted = cluster.folder / "mounted.yaml"
    name = pod["spec"]["volumes"][0]["configMap"]["name"]
    mounted.write_text(api.get(path_of("configmaps", HOME, name))["data"]["policy.yaml"])
    words = pod["spec"]["containers"][0]["args"]
    words = [mounted if word == "/etc/giveway/policy.yaml" else word for word in words]
    assert pod["spec"]["serviceAccountName"] == "giveway"
    done = giveway(*words, "--kubeconfig", cluster.own_kubeconfig)
    status = {"status": {"phase": "Failed" if done.returncode else "Succeeded"}}
    api.patch(path_of("pods", HOME, pod["metadata"]["name"]) + "/status", status)
    return done.stderr


@pytest.mark.slow
def test_a_refused_policy_fails_the_release_and_a_protected_tier_does_not(own_cluster):
    cluster, plane = own_cluster, own_cluster.plane

    def upgrade(policy):
        with ThreadPoolExecutor() as pool:
            helm = pool.submit(plane.install_chart, replicas=1, policy=policy)
            return run_the_hook(cluster), helm.exception()

    def in_force():
        config_map = cluster.api.get(path_of("configmaps", HOME, "giveway-policy"))
        gold = cluster.api.get(path_of("priorityclasses", name="giveway-gold"))
        return config_map["data"]["policy.yaml"], gold["value"]

    plane.install_chart(policy=GOLD % "false")

    said, failure = upgrade(GOLD % "true" + "\nteems: {}")
    assert "teems" in said
    assert "giveway-policy-check" in str(failure)
    assert json.loads(plane.helm("status", "giveway", "-o=json"))["info"]["status"] == "failed"
    assert in_force() == (GOLD % "false", 1000)

    assert upgrade(GOLD % "true") == ("", None)
    assert in_force() == (GOLD % "true", 10**9)

    plane.helm("rollback", "giveway", "2")
    assert in_force() == (GOLD % "false", 1000)
