"""Every view counts the same GPUs for claims, on a real control plane with a real Prometheus."""

import json
import sqlite3
import urllib.request
from collections import Counter
from datetime import datetime

import pytest
from prometheus_client.parser import text_string_to_metric_families

from giveway.whatif._inputs import read_history
from tests.audit.claims import card_series, slice_series
from tests.audit.dumps import audit
from tests.drivers.kubernetes.harness import devices, manifests
from tests.drivers.kubernetes.harness.kubectl import kubectl
from tests.drivers.kubernetes.status.test_team_queues import shown
from tests.prometheus import Exporter, Prometheus
from tests.support import eventually, free_port, giveway

MODEL = "NVIDIA-H100-80GB-HBM3"
RECLAIM = {"tiers": {"standard": {"reclaim_idle": True}}, "idle": {"after": 3, "warning": 2}}
SAVED = "nodes,pods,jobs,resourceslices,resourceclaims,resourceclaimtemplates,deviceclasses"
OTHER = {"schedulerName": "other"}


def on_card(index):
    return f"device.attributes['resource.kubernetes.io'].pciBusID == '0000:{0x10 + index:02x}:00.0'"


def share(index, memory):
    return devices.request(where=on_card(index), capacity={"requests": {"memory": memory}})


def read(address, token=""):
    request = urllib.request.Request(address, headers={"Authorization": f"Bearer {token}"})
    with urllib.request.urlopen(request) as answer:
        return answer.read().decode()


def by_team(pairs):
    sums = Counter()
    for team, gpus in pairs:
        sums[team] += gpus
    return {team: round(gpus, 3) for team, gpus in sums.items() if gpus}


def metric(address, name, label="team"):
    families = text_string_to_metric_families(read(f"http://{address}/metrics"))
    [samples] = [family.samples for family in families if family.name == f"giveway_{name}"]
    return by_team((sample.labels[label], sample.value) for sample in samples)


def runs(cluster):
    """The rows of the ledger, oldest first."""
    query = "SELECT * FROM runs ORDER BY started_at"
    with sqlite3.connect(cluster.folder / "ledger.db") as connection:
        connection.row_factory = sqlite3.Row
        rows = [dict(row) | {"gpus": json.loads(row["gpus"])} for row in connection.execute(query)]
    connection.close()
    return rows


def open_runs(cluster):
    live = (run for run in runs(cluster) if run["ended_at"] is None)
    return by_team((run["team"], run["gpus"].get(MODEL, 0) / 1000) for run in live)


def why(cluster, name):
    return json.loads(cluster.giveway("why", "--json", name))


@pytest.fixture
def exporter():
    with Exporter() as exporter:
        yield exporter


@pytest.fixture
def prometheus(exporter, tmp_path):
    with Prometheus(tmp_path / "prometheus", scrapes=[exporter.address]) as server:
        yield server


def test_all_views_agree_on_claims_and_only_what_is_idle_is_reclaimed(
    alpha_dra, exporter, prometheus, tmp_path
):
    dra, cluster = alpha_dra, alpha_dra.cluster
    dra.add_nodes(1).add_nodes(1, gpus=0)
    cards = [devices.gpu("n1", index) for index in range(5)]
    slices = [devices.mig_slice("n1", 6, "3g.40gb", start) for start in (0, 4)]
    dra.publish("n1", [*cards, devices.shareable_gpu("n1", 5), *slices])
    cluster.add_nodes(1, labels={"nvidia.com/gpu.product": MODEL, "pool": "plugin"})
    cluster.namespace("c", **{"resource.kubernetes.io/admin-access": "true"})
    foreign = dra.submit("foreign", named=[dra.claim("eight", 8)], **OTHER)
    dra.allocate("eight", "n0", *(f"gpu-{index}" for index in range(8)), pods=[foreign])
    dra.allocate(dra.claim("forgotten", team="c"), "n1", "gpu-4", team="c")
    metrics = f"127.0.0.1:{free_port()}"
    database = f"--database=sqlite:///{cluster.folder / 'ledger.db'}"
    flags = (*prometheus.flags, f"--metrics={metrics}", database)
    cluster.set_policy({"a": {"limit": 8}, "b": {}, "c": {}}, **RECLAIM).serve(*flags)

    # A team that has its limit through another scheduler's claim gets no more, in either way.
    plain, claiming = cluster.submit("plain", 8), dra.submit("claiming", 2)
    [pod.waits("HeldByPolicy", "limit") for pod in (plain, claiming)]
    pair = dra.claim("pair", devices.request(where=on_card(0)), team="b")
    first = dra.submit("first", named=[pair], team="b").runs()
    second = dra.submit("second", named=[pair], team="b").runs()
    cluster.giveway("snooze", second.id, "1h")
    idle = dra.submit("idle", devices.request(where=on_card(1)), team="b").runs()
    unseen = dra.submit("unseen", devices.request(where=on_card(2)), team="b").runs()
    sharing = dra.submit("sharing", share(5, "20Gi"), team="b").runs()
    template = dra.template(devices.request(of=devices.MIG_CLASS), team="b")
    job = manifests.job("sliced", gpus=0, labels={"app": "sliced"}, **devices.claiming(template))
    cluster.create("jobs", job, "b")
    [sliced] = cluster.pods(1, team="b", app="sliced")
    admin = dra.submit("admin", devices.request(where=on_card(0), adminAccess=True), team="c")
    [pod.runs() for pod in (sliced, admin)]
    held = {"a": 8, "b": 3.678, "c": 1}

    def used():
        return by_team((team["name"], team["used"]) for team in cluster.status()["teams"])

    eventually(lambda: used() == held and cluster.job(sliced.id), used)
    models = cluster.status()["models"]
    assert by_team((each["model"], each["gpus"]) for each in models) == {MODEL: 22.856}
    assert by_team((each["model"], each["free"]) for each in models) == {MODEL: 10.178}
    assert metric(metrics, "gpus", "model") == {MODEL: 22.856}
    assert metric(metrics, "held_gpus") == held
    assert metric(metrics, "waiting_gpus") == {"a": 10}
    address, token = cluster.dashboard_link().split("/?token=")
    scene = json.loads(read(f"{address}/scene.json", token))
    assert by_team((each["team"], each["gpus"]) for each in scene["jobs"]) == held
    _, model, cells, _ = scene["nodes"][1]
    names = [cell == -1 or scene["jobs"][cell[0]]["name"].rpartition("/")[2] for cell in cells]
    assert (model, names[:6]) == (MODEL, ["first", "idle", "unseen", True, "forgotten", "sharing"])
    eventually(lambda: {team: shown(cluster, team).get("used") for team in held} == held)
    assert sorted(each["gpus"] for each in shown(cluster, "a")["workloads"]) == [2, 8]
    eventually(lambda: open_runs(cluster) == held, lambda: runs(cluster))

    assert "Its devices: gpu-5 of gpu.nvidia.com/n1." in cluster.giveway("why", sharing.id)
    stories = [why(cluster, each) for each in (claiming.id, f"{sliced.namespace}/sliced")]
    assert [story["gpus"] for story in stories] == [2, 0.428]
    assert stories[1]["devices"] == dra.devices_of(sliced)
    assert why(cluster, foreign.id)["devices"] == dra.devices_of(foreign)

    forgotten = f"{cluster.namespace('c')}/claim/forgotten"
    assert "no pod uses. Delete it" in cluster.giveway("why", forgotten)
    cluster.warns("/forgotten holds 1 GPU, and no pod uses it")

    saved = tmp_path / "cluster.json"
    saved.write_text(kubectl(cluster.plane, "get", SAVED, "-A", "-o", "json"))
    for report in (audit(saved), audit(f"--kubeconfig={cluster.plane.kubeconfig}")):
        assert (report["fleet"]["gpus"], report["held"]["gpus"]) == (22.856, 12.678)
    history = read_history(str(saved))
    in_history = by_team((each.metadata.team, each.request.gpus) for each in history.records)
    assert in_history == {cluster.namespace(team): held[team] for team in "ab"}

    # The exporter names no pod but the one with admin access. Card 2 has no series at all.
    exporter.values |= {card_series("n1", 0, admin.id): 0, card_series("n1", 5): 90}
    exporter.values |= {slice_series("n1", 6, n, "3g.40gb"): n / 2 for n in (0, 1)}
    first.is_told("Idle", "it is snoozed")
    exporter.values[card_series("n1", 1)] = 1
    idle.goes().is_told("Reclaimed")
    assert all(pod.is_untouched for pod in (first, second, unseen, sharing, sliced, admin))
    assert not any(pod.events("Idle") for pod in (unseen, sharing, sliced, admin))

    # A shared claim passes to the pod that is left, and no time is counted twice by a new leader.
    exporter.values.clear()
    first.delete().goes()
    eventually(lambda: second.record.get("claimed_gpus"))
    eventually(lambda: any(run["job"] == second.id and run["gpus"] for run in runs(cluster)))
    eventually(lambda: all(run["ended_at"] for run in runs(cluster) if run["job"] == first.id))
    cluster.restart(*flags).says("scheduling")
    cluster.settle()
    cluster.schedulers[-1].stop()
    assert open_runs(cluster) == held | {"b": 2.678}
    before, after = (r for r in runs(cluster) if r["job"] in (first.id, second.id) and r["gpus"])
    assert after["started_at"] == pytest.approx(before["ended_at"], abs=0.5)
    hours = Counter()
    for run in runs(cluster):
        seconds = run["counted_until"] - run["started_at"]
        hours[run["team"]] += seconds * run["gpus"].get(MODEL, 0) / 1000 / 3600
    done = giveway("report", "--json", "--since=1h", database)
    reported = {row["team"]: row["held_hours"] for row in json.loads(done.stdout)["lines"]}
    assert reported == pytest.approx(hours, abs=2e-6)
    created = datetime.fromisoformat(foreign.read()["metadata"]["creationTimestamp"]).timestamp()
    assert {run["submitted_at"] for run in runs(cluster) if run["job"] == foreign.id} == {created}
    replayed = read_history(str(cluster.folder / "ledger.db")).records
    assert [each.request.gpus for each in replayed if each.metadata.team == "a"] == [8]


@pytest.mark.slow
def test_extended_resources_partitions_gangs_and_mixed_models_agree_too(
    alpha_dra, exporter, prometheus
):
    dra, cluster = alpha_dra, alpha_dra.cluster
    dra.add_nodes(1, gpus=0, labels={"pool": "mixed"})
    dra.publish("n0", [devices.gpu("n0", 0), devices.gpu("n0", 1, product="NVIDIA L4")])
    dra.add_partitionable_node(labels={"pool": "cut"})
    plugin = {"nvidia.com/gpu.product": MODEL, "pool": "plugin"}
    dra.add_nodes(1, gpus=0, channel=True, plugin_gpus=2, labels=plugin)
    dra.add_nodes(1, gpus=3, labels={"pool": "plain"})
    metrics = f"127.0.0.1:{free_port()}"
    database = f"--database=sqlite:///{cluster.folder / 'ledger.db'}"
    cluster.set_policy({"a": {}}, prices={"H100": 4, "L4": 1}, **RECLAIM)
    cluster.serve(*prometheus.flags, f"--metrics={metrics}", database)

    mixed = dra.submit("mixed", 2, nodeSelector={"pool": "mixed"}).runs()
    foreign = dra.submit("foreign", 1, **OTHER)
    [its_claim] = eventually(lambda: dra.claims_of(foreign))
    dra.allocate(its_claim["metadata"]["name"], "n3", "gpu-2", pods=[foreign])
    eventually(lambda: cluster.team("a").get("used") == 3)
    plain = cluster.submit("plain", 2, nodeSelector={"pool": "plain"}).runs()
    of_profile = "device.attributes['gpu.nvidia.com'].profile == '3g.40gb'"
    cut = dra.submit("cut", devices.request(of=devices.MIG_CLASS, where=of_profile)).runs()
    channel = dra.template(devices.request(of=devices.CHANNEL_CLASS))
    both = cluster.submit("both", 0, **devices.claiming(channel, gpus=2)).runs("n2")
    claiming = devices.claiming(dra.template(2))
    keys = {"app": "ranks", "giveway.dev/gang": "true"}
    cluster.create("jobs", manifests.job("ranks", 2, gpus=0, labels=keys, **claiming))
    [pod.waits("Unschedulable") for pod in cluster.pods(2, app="ranks")]

    assert [why(cluster, pod.id)["gpus"] for pod in (mixed, plain, cut, both)] == [2, 2, 0.428, 2]
    assert why(cluster, plain.id)["devices"] == dra.devices_of(plain)
    eventually(lambda: why(cluster, f"{plain.namespace}/ranks")["gpus"] == 4)
    eventually(lambda: [each["gpus"] for each in shown(cluster, "a").get("workloads", ())] == [4])
    assert metric(metrics, "held_gpus") == {"a": 7.428}
    assert metric(metrics, "hourly_cost") == {"a": round(6.428 * 4 + 1, 3)}
    charged = {
        mixed.id: {MODEL: 1000, "NVIDIA-L4": 1000},
        plain.id: {MODEL: 2000},
        foreign.id: {MODEL: 1000},
        cut.id: {MODEL: 428},
        both.id: {MODEL: 2000},
    }
    eventually(lambda: {run["job"]: run["gpus"] for run in runs(cluster)} == charged)
    live = audit(f"--kubeconfig={cluster.plane.kubeconfig}")
    assert (live["fleet"]["gpus"], live["held"]["gpus"], live["waiting_jobs"]) == (8, 7.428, 1)
    assert "2 GPUs" in cluster.giveway("drain", "n0", "--at", "2099-01-01 00:00", "--for", "1h")

    exporter.values |= {card_series("n0", 0): 0, card_series("n0", 1): 50}
    exporter.values |= {card_series("n3", index): 0 for index in (0, 1)}
    exporter.values[slice_series("n1", 0, 2, "3g.40gb")] = 0
    [pod.goes().is_told("Reclaimed") for pod in (plain, cut)]
    assert (mixed.is_untouched, both.is_untouched) == (True, True)
    assert metric(metrics, "used_gpus") == {"a": 0.5}
    foreign.delete().goes()
    eventually(lambda: any(run["ended_at"] for run in runs(cluster) if run["job"] == foreign.id))
    assert not any("/claim/" in run["job"] for run in runs(cluster))
