"""These tests read histories from saved pods, and from kube-state-metrics in a real Prometheus."""

import json
import time
from datetime import UTC, datetime

import pytest

from giveway import whatif
from giveway._sources.telemetry.prometheus import PrometheusAccess
from giveway.whatif._inputs import read_history
from tests.audit.claims import V1, claim, dra_node, naming
from tests.audit.dumps import H100, as_yaml
from tests.drivers.kubernetes.harness import devices, manifests
from tests.prometheus import Prometheus
from tests.support import assert_refused, giveway

T0 = 1_900_000_000
A_HALF = {"memory": "40Gi"}


def at(second):
    return datetime.fromtimestamp(T0 + second, UTC).strftime("%Y-%m-%dT%H:%M:%SZ")


def pod(name, gpus, made, bound=None, ended=None, team="a", **fields):
    body = manifests.pod(name, gpus, **fields) | {"apiVersion": "v1", "kind": "Pod"}
    body["metadata"] |= {"namespace": team, "creationTimestamp": at(made), "uid": name}
    status = {"phase": "Pending"}
    if bound is not None:
        body["spec"]["nodeName"] = "n"
        condition = {"type": "PodScheduled", "status": "True", "lastTransitionTime": at(bound)}
        status |= {"phase": "Running", "conditions": [condition]}
    if ended is not None:
        state = {"terminated": {"finishedAt": at(ended)}}
        status |= {"phase": "Succeeded", "containerStatuses": [{"name": "main", "state": state}]}
    return body | {"status": status}


def saved(*pods, when=0):
    node = manifests.node("n", 8, H100) | {"apiVersion": "v1", "kind": "Node"}
    node["status"]["conditions"][0]["lastHeartbeatTime"] = at(when)
    return {"apiVersion": "v1", "items": [node, *pods], "kind": "List"}


def lives(history):
    return [(r.id, r.request.gpus, r.submit, r.start, r.duration) for r in history.records]


@pytest.mark.parametrize("encode", [json.dumps, as_yaml])
def test_saved_pods(file, encode):
    gang = {"labels": manifests.gang("g", 2)}
    pods = [
        pod("done", 4, 0, 0, 1000, priorityClassName="urgent"),
        *(pod(f"first-{n}", 4, 10, 1000, 1100, team="b", **gang) for n in range(2)),
        *(pod(f"again-{n}", 4, 1200, 1200, 1300, team="b", **gang) for n in range(2)),
        pod("running", 1, 1500, 1500),
        pod("waiting", 8, 1600),
        pod("web", 0, 0, 0),
    ]
    name = file(encode(saved(*pods, when=2000)))
    policy = "teams: {vision: {namespaces: [b]}}\ntiers: {critical: {priority_classes: [urgent]}}"

    report = whatif.simulate(name, policies=file(policy, "policy"), sizing=False)

    assert [each[1:] for each in lives(read_history(name))] == [
        (4, 0, 0, 1000),
        (8, 10, 1000, 100),
        (8, 1200, 1200, 100),
        (1, 1500, 1500, 500),
    ]
    assert [each["first"] for each in report["history"]["left_out"]] == ["a/web", "a/waiting"]
    for result in report["results"]:
        assert result["delay_s_by_team"]["vision"]["max"] == 990, result["scheduler"]
        assert result["delay_s_by_tier"]["critical"]["jobs"] == 1


def test_saves_of_several_days_make_one_history(file):
    monday = saved(pod("deleted", 1, 0, 0), pod("long", 2, 5, 5), when=100)
    tuesday = saved(pod("long", 2, 5, 5, 500), when=900)
    tuesday["items"][0]["metadata"]["name"] = "its-replacement"

    history = read_history(file(json.dumps(monday) + json.dumps(tuesday)))

    assert lives(history) == [("a/deleted", 1, 0, 0, 100), ("a/long", 2, 5, 5, 495)]
    assert history.fleet.gpus == 8


def kube_state(now):
    """Three days. `trimmed` lacks the metrics that kube-prometheus drops."""
    history = {}

    def series(name, since, until, value, **labels):
        listed = ",".join(f'{key}="{each}"' for key, each in labels.items())
        times = range(now - since, now - until, 30)
        history[f"{name}{{{listed}}}"] = [
            (t, value(t) if callable(value) else value) for t in times
        ]

    def lived(name, gpus, made, bound, ended, trimmed=False, **info):
        own = {"namespace": "a", "pod": name, "uid": name}
        gone = ended if trimmed else ended - 600
        for resource, amount in (("cpu", 2), ("nvidia_com_gpu", gpus)):
            if amount:
                asked = {"container": "main", "resource": resource}
                series("kube_pod_container_resource_requests", made, gone, amount, **own, **asked)
        series("kube_pod_info", made, gone, 1, **own, node="n1" if bound else "", **info)
        for phase, (since, until) in {"Pending": (made, bound), "Running": (bound, ended)}.items():

            def is_so(t, since=since, until=until):
                return int(now - since <= t < now - until)

            series("kube_pod_status_phase", made, gone, is_so, **own, phase=phase)
        if not trimmed:
            series("kube_pod_created", made, gone, now - made, **own)
            series("kube_pod_status_scheduled_time", bound, gone, now - bound, **own)
            series("kube_pod_completion_time", ended, gone, now - ended, **own)

    for node, since in (("n1", 260_000), ("n2", 90_000)):
        for resource, amount in (("cpu", 64), ("nvidia_com_gpu", 8)):
            series("kube_node_status_allocatable", since, 0, amount, node=node, resource=resource)
        series("kube_node_labels", since, 0, 1, node=node, label_nvidia_com_gpu_product="H100")
    series("kube_node_status_allocatable", 90_000, 0, 64, node="by-dra", resource="cpu")
    series("kube_node_labels", 90_000, 0, 1, node="by-dra", label_nvidia_com_gpu_product="H100")
    lived("days", 8, 250_000, 249_000, 49_000, priority_class="urgent")
    limited = {"namespace": "a", "pod": "days", "uid": "days"}
    limited["annotation_giveway_dev_time_limit"] = "3d"
    series("kube_pod_annotations", 250_000, 49_000, 1, **limited)
    for rank in range(2):
        lived(
            f"rank-{rank}",
            2,
            40_000,
            39_993,
            30_000,
            created_by_kind="PyTorchJob",
            created_by_name="t",
        )
    lived("trimmed", 1, 20_000, 17_000, 7000, trimmed=True)
    lived("waiting", 8, 5000, 0, 0, trimmed=True)
    lived("web", 0, 9000, 9000, 1000)
    return history


def test_kube_state_metrics_in_prometheus(tmp_path):
    # So low a limit that a day is too much for some queries.
    limit = "--query.max-samples=2500"
    with Prometheus(tmp_path, limit, history=kube_state(int(time.time()))) as prometheus:
        history = read_history(PrometheusAccess(prometheus.url), window=3 * 86400)
        done = giveway(
            "simulate", *prometheus.flags, "--window=3d", "--tier-of=urgent=critical", "--json"
        )
        other = giveway("simulate", *prometheus.flags, "--prometheus-label=cluster=other")

    *exact, estimated = lives(history)
    assert exact == [("a/days", 8, 0, 1000, 200_000), ("a/pytorchjob/t", 4, 210_000, 210_007, 9993)]
    assert estimated == pytest.approx(("a/trimmed", 1, 230_000, 233_000, 10_000), abs=90)
    assert history.records[0].request[1:4] == (2, 0, ("H100",))
    assert "The cards of 1 node, such as by-dra, are left out" in " ".join(history.assumptions)
    assert [record.time_limit for record in history.records] == [3 * 86400, None, None]
    report = json.loads(done.stdout)
    assert (report["fleet"]["gpus"], report["today"]) == (16, "actual")
    assert [each["first"] for each in report["history"]["left_out"]] == ["a/waiting"]
    assert report["results"][0]["delay_s_by_tier"]["critical"]["jobs"] == 1
    assert_refused(other, "there are no jobs", "kube-state-metrics")


def test_saved_pods_have_the_gpus_that_their_claims_had(file, dump):
    cards = [*(devices.gpu("n", index) for index in range(7)), devices.shareable_gpu("n", 7)]
    dra_node(dump, "n", cards)
    template = {"metadata": {"name": "three", "namespace": "a"}, "spec": {}}
    template["spec"]["spec"] = devices.claim_spec(3)
    dump.add("ResourceClaimTemplate", template, V1)
    always = list(dump.items)
    claim(dump, "own", "n", "gpu-0", "gpu-1", pods=["own"])
    claim(dump, "shared", "n", "gpu-2", pods=["first", "second"])
    claim(dump, "part", "n", "gpu-7", pods=["part"], shareID="x", consumedCapacity=A_HALF)
    claim(dump, "made", "n", "gpu-7", pods=["plain"], shareID="y", consumedCapacity=A_HALF)
    claim(dump, "admin", "n", "gpu-0", pods=["admin"], adminAccess=True)
    claim(dump, "forgotten", "n", "gpu-3")
    for each in dump.items:
        for consumer in each.get("status", {}).get("reservedFor", ()):
            consumer["uid"] = consumer["name"]
    # By the second list, the pods have ended and their claims have gone.
    ended = [
        *(pod(name, 0, 0, 0, 100, **naming(name)) for name in ("own", "part", "admin", "unseen")),
        pod("first", 0, 1, 10, 200, **naming("shared")),
        pod("second", 0, 2, 20, 300, **naming("shared")),
        pod("brief", 0, 400, 400, 450, **devices.claiming("three")),
    ]
    ended.append(pod("plain", 1, 0, 0, 100))
    ended[-1]["status"]["extendedResourceClaimStatus"] = {"resourceClaimName": "made"}
    lists = ({"kind": "List", "items": items} for items in (dump.items, always + ended))

    history = read_history(file("".join(map(json.dumps, lists))))

    assert sorted(lives(history)) == [
        ("a/brief", 3, 400, 400, 50),
        ("a/first", 1, 1, 10, 290),
        ("a/own", 2, 0, 0, 100),
        ("a/part", 0.5, 0, 0, 100),
        ("a/plain", 0.5, 0, 0, 100),
    ]
    assert {record.request.models for record in history.records} == {("NVIDIA-H100-80GB-HBM3",)}
    assert history.fleet.gpus == 8
    left_out = {group.first: group.reason for group in history.skipped.all()}
    assert left_out.keys() == {"a/admin", "a/unseen", "a/second", "a/claim/forgotten"}
    assert "Add resourceclaims" in left_out["a/unseen"]
