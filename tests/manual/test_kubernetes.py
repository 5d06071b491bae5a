"""The blocks that need a cluster work as written, but for its addresses and names."""

import time

import pytest

from tests.drivers.kubernetes.harness.client import path_of
from tests.drivers.kubernetes.harness.control_plane import HOME
from tests.manual.pages import block, blocks_of, page_named
from tests.prometheus import Prometheus
from tests.sources.test_kubernetes import kube_state
from tests.support import eventually

EXAMPLE = "https://prometheus.example"


@pytest.fixture
def pod(reader, cluster):
    """One that another scheduler has started."""
    reader.machine.environment["KUBECONFIG"] = str(cluster.plane.kubeconfig)
    pod = cluster.add_nodes(1).submit("train", 2, schedulerName="other")
    binding = {"metadata": {"name": "train"}, "target": {"name": "n0"}}
    cluster.api.call("POST", path_of("pods", cluster.namespace(), "train") + "/binding", binding)
    return pod.runs()


def test_the_audit_and_the_histories(reader, pod, tmp_path):
    with Prometheus(tmp_path / "prometheus", history=kube_state(int(time.time()))) as prometheus:

        def types(text):
            return reader.types(text.replace(".com", "").replace(EXAMPLE, prometheus.url))

        assert types(block("kubernetes/audit", "--kubernetes")).count("Audit of") == 3
        assert types(block("evaluating/histories", "simulate pods")).count("Jobs finished") == 2
    assert "<html" in reader.file("audit.html").read_text()


@pytest.mark.parametrize(
    "page", [pytest.param("README", marks=pytest.mark.slow), "evaluating/shadow-mode"]
)
def test_shadow_mode(reader, pod, cluster, page):
    reader.file("policy.yaml").write_text("")
    waiting = cluster.submit("waiting", schedulerName="other")
    with reader.file("log").open("w") as log:
        reader.start(block(page, "--kubernetes --shadow"), stdout=log)

    read = reader.file("log").read_text
    eventually(lambda: f"would start {waiting.id}" in read(), read)
    if page != "README":
        reports = block(page, "report --shadow")
        eventually(lambda: "Shadow mode on" in reader.types("giveway report --shadow || true"))
        assert '"shadow": true' in reader.types(reports)
        assert "<html" in reader.file("shadow.html").read_text()


def test_seeing_what_it_does(reader, pod, cluster):
    cluster.serve()
    waiting = cluster.submit("large", 8)
    eventually(lambda: waiting.id in str(cluster.status()))

    output = reader.types(block("kubernetes/operating", "why").replace("NAMESPACE/POD", waiting.id))

    assert output.count(waiting.id) >= 2


@pytest.mark.slow
def test_maintenance(reader, pod, cluster):
    cluster.add_nodes(3).serve()

    def types(word):
        # Whenever this runs, the maintenance must be yet to come.
        text = block("kubernetes/calendar", word).replace("2030-", "2090-")
        return reader.types(text.replace("tuesday", "2090-01-08"))

    types("kubectl annotate")
    eventually(lambda: [each["node_count"] for each in cluster.calendar()] == [2])
    output = types("giveway drain")

    assert "32 GPUs of 4 nodes" in output
    assert pod.id in output
    assert "giveway.dev/maintenance" not in cluster.node("n3")["metadata"].get("annotations", {})


@pytest.mark.slow
def test_from_shadow_mode_to_enforcement(reader, own_cluster):
    """No image is built, and the scheduler is a process with the rights that the chart gave it."""
    cluster, plane = own_cluster.add_nodes(1), own_cluster.plane
    plane.helm("uninstall", "giveway")
    reader.machine.environment["KUBECONFIG"] = str(plane.kubeconfig)
    reader.with_examples()
    reader.file("policy.yaml").symlink_to("giveway-examples/policy.yaml")
    may_bind = "kubectl auth can-i create pods --subresource=binding --as "
    may_bind += f"system:serviceaccount:{HOME}:giveway || true"

    reader.types(block("kubernetes/install", "helm install").splitlines()[-1] + " --set replicas=0")
    assert reader.types(may_bind).startswith("no")
    _build, _install, *moving_teams_over = blocks_of(page_named("kubernetes/install"))
    reader.types("".join(moving_teams_over))

    cluster.serve(kubeconfig=plane.write_kubeconfig("anew", {"token": plane.token_of()}))
    eventually(lambda: any("nodeName" in p["spec"] for p in cluster.api.items("pods", "default")))
    assert "research" in reader.types(
        "kubectl get validatingadmissionpolicybindings,validatingadmissionpolicies -o yaml"
    )
    reader.types("kubectl delete -f giveway-examples/kubernetes/first.yaml")
