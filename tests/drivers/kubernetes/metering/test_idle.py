"""Idle pods are reclaimed and use is recorded, with a real Prometheus and PostgreSQL."""

import json
import time
import urllib.request

import psycopg
import pytest

from giveway.whatif._inputs import read_history
from tests.audit.dumps import Dump, audit, found_in, wasteful
from tests.drivers.kubernetes.harness.client import path_of
from tests.drivers.kubernetes.harness.manifests import gang, job, replicated
from tests.prometheus import UTIL, Exporter, Prometheus, series
from tests.support import eventually, free_port, giveway
from tests.web.viewer import Viewer

RECLAIM = {"tiers": {"standard": {"reclaim_idle": True}}, "idle": {"after": 3, "warning": 2}}


@pytest.fixture
def exporter():
    with Exporter() as exporter:
        yield exporter


@pytest.fixture
def prometheus(exporter, tmp_path):
    with Prometheus(tmp_path / "prometheus", scrapes=[exporter.address], is_private=True) as server:
        yield server


def show(exporter, **busy):
    """Each is a pod and its per cent, and gets a card of its own."""
    for name, (pod, value) in busy.items():
        exporter.values[series(UTIL, pod.runs().node, name, pod.id)] = value


def total(cluster, *words):
    done = giveway(
        "report",
        "--kubernetes",
        "--json",
        "--since=1h",
        *words,
        env={"GIVEWAY_HOME": str(cluster.folder)},
    )
    return json.loads(done.stdout)["total"] if done.returncode == 0 else {}


def test_an_idle_pod_is_warned_then_reclaimed_and_the_others_are_kept(
    cluster, exporter, prometheus, slack
):
    cluster.add_nodes(1, gpus=16).set_policy(**RECLAIM).serve(
        *prometheus.flags, f"--webhook={slack.url}"
    )
    idle, busy, unmeasured, snoozed = map(cluster.submit, ("idle", "busy", "unmeasured", "snoozed"))
    protected = cluster.submit("protected", 1, "critical")
    foreign = cluster.submit("foreign", nodeName="n0", schedulerName="other")
    ranks = [cluster.submit(f"rank{n}", labels=gang("g", 2)) for n in (0, 1)]
    cluster.create("deployments", replicated("server", tier="standard"))
    [serving] = cluster.pods(1, app="server")
    cluster.giveway("snooze", snoozed.id, "1h")
    show(exporter, a=(busy, 90), b=(serving, 0), c=(snoozed, 0), d=(protected, 0), e=(foreign, 0))
    show(exporter, f=(ranks[0], 0), g=(ranks[1], 80))
    serving.is_told("Idle", "the policy does not reclaim it")

    show(exporter, h=(idle, 2))

    idle.is_told("Idle", f"To keep it: giveway snooze --kubernetes {idle.id} 8h")
    idle.goes().is_told("Reclaimed", "its GPUs are reclaimed")
    assert slack.lines.index(slack.hears(f"{idle.id} 8h")) < slack.lines.index(
        slack.hears("being stopped")
    )
    assert all(
        pod.is_untouched for pod in (busy, serving, unmeasured, snoozed, protected, foreign, *ranks)
    )
    assert not any(pod.events("Idle") for pod in (busy, unmeasured, foreign, *ranks))
    snoozed.is_told("Idle", "it is snoozed")
    found = eventually(lambda: (found := total(cluster)).get("saving") and found)
    assert (found["reclaims"], found["runs"]) == (1, 9)
    assert 0 < found["used_hours"] < found["measured_hours"] < found["held_hours"]
    assert "word" not in cluster.schedulers[0].log + cluster.giveway("status")
    records = read_history(str(cluster.folder / "cluster-ledger.db")).records
    past = {record.id: record for record in records}
    assert (past[idle.id].use.ends_in_reclaim, past[idle.id].use.stretches[-1].peak) == (True, 2)
    assert (past[serving.id].metadata.serving, past[foreign.id].use) == (True, None)


@pytest.mark.slow
def test_no_pod_is_reclaimed_that_would_harm_another_or_may_not_be_idle(
    cluster, exporter, prometheus, slack
):
    cluster.add_nodes(1, gpus=16).set_policy(**RECLAIM)
    cluster.serve(*prometheus.flags, f"--webhook={slack.url}")
    cluster.create("jobs", job("fragile", 2, forgiving=False, labels={"app": "fragile"}))
    sibling, busy = cluster.pods(2, app="fragile")
    serves, matters, namesake = (cluster.submit(name).runs() for name in ("s", "m", "namesake"))
    serves.patch(labels={"giveway.dev/serving": "true"})
    matters.patch(labels={"giveway.dev/tier": "critical"})
    exporter.values[series(UTIL, "another-clusters-node", 0, namesake.id)] = 0
    show(exporter, a=(sibling, 0), b=(busy, 99), c=(serves, 0), d=(matters, 0))
    sibling.is_told("Idle", "could fail the other pods of its Job")
    ranks = [cluster.submit(f"rank{n}", labels=gang("g", 2)) for n in (0, 1)]

    show(exporter, e=(ranks[0], 0), f=(ranks[1], 0))

    [rank.goes() for rank in ranks]
    slack.hears(f"giveway snooze --kubernetes {ranks[0].id[:-1]}")
    assert all(pod.is_untouched for pod in (sibling, busy, serves, matters, namesake))
    eventually(lambda: "another-clusters-node" in "".join(cluster.status()["problems"]))


@pytest.mark.slow
def test_what_replaces_a_reclaimed_pod_waits_until_its_owner_wakes_it(
    cluster, exporter, prometheus
):
    cluster.add_nodes(1, gpus=16).set_policy(**RECLAIM).serve(*prometheus.flags)
    keys = {"giveway.dev/interactive": "true", "giveway.dev/tier": "standard"}
    cluster.create("statefulsets", replicated("woken", labels=keys))
    cluster.create("statefulsets", replicated("deleted", labels={"notebook-name": "kubeflows"}))
    cluster.create("deployments", replicated("pair", 2, labels=keys | gang("pair", 2)))
    counts = {"woken": 1, "deleted": 1, "pair": 2}
    old = [pod for app, count in counts.items() for pod in cluster.pods(count, app=app)]
    show(exporter, **{f"card{n}": (pod, 0) for n, pod in enumerate(old)})
    [pod.goes() for pod in old]
    exporter.values.clear()
    woken, deleted, *pair = (
        pod for app, count in counts.items() for pod in cluster.pods(count, app=app)
    )
    cluster.schedulers[0].stop()
    cluster.serve(*prometheus.flags).says("scheduling")
    cluster.settle()
    [pod.waits("Reclaimed", "would only idle again") for pod in (woken, deleted, *pair)]
    woken.waits("Reclaimed", f"snooze --kubernetes {woken.id} 8h")

    for pod in (woken, pair[0]):
        cluster.giveway("snooze", pod.id)
    deleted.delete().goes()

    [pod.runs() for pod in (woken, *pair, *cluster.pods(1, app="deleted"))]


@pytest.mark.slow
def test_telemetry_that_stops_reclaims_nothing(cluster, exporter, prometheus):
    policy = RECLAIM | {"idle": {"after": 3, "warning": 8}}
    cluster.add_nodes(1).set_policy(**policy).serve(*prometheus.flags)
    show(exporter, a=(pod := cluster.submit("idle"), 0))
    pod.is_told("Idle")
    stop_at = eventually(lambda: (cluster.status()["jobs"][0]["idle"] or {}).get("stop_at"))

    exporter.values.clear()

    eventually(lambda: "no recent series" in "".join(cluster.status()["problems"]))
    eventually(lambda: time.time() > stop_at + 3)
    prometheus.process.kill()
    eventually(lambda: "nothing is reclaimed" in "".join(cluster.status()["problems"]))
    assert pod.is_untouched


@pytest.mark.slow
def test_an_outage_of_the_database_stops_nothing_and_no_time_is_counted_twice(cluster, postgres):
    database = f"--database={postgres.new_database()}"
    cluster.add_nodes(1).serve(database)
    steady = cluster.submit("steady", 4).runs()
    eventually(lambda: total(cluster, database).get("held_hours"))

    postgres.crash()
    try:
        during = cluster.submit("during", 4).runs()
        eventually(
            lambda: "Scheduling goes on" in "".join((cluster.status() or {}).get("problems", ()))
        )
        began = [pod.record["started_at"] for pod in (steady, during)]
        cluster.submit("urgent", 4, "critical").runs()
    finally:
        postgres.start()
    cluster.schedulers[0].says("the ledger is being written again")
    cluster.restart(database).stop()

    with psycopg.connect(database.partition("=")[2]) as connection:
        query = "SELECT job, started_at, counted_until, ending FROM runs ORDER BY started_at"
        runs = connection.execute(query).fetchall()
        made = connection.execute("SELECT action FROM decisions WHERE action != 'wait'").fetchall()
    assert [each[1] for each in runs[:2]] == began
    assert sorted(str(each[3]) for each in runs) == ["None", "None", "preempted"]
    assert sorted(made) == [("notice",), ("start",), ("start",), ("start",), ("stop",)]
    hours = sum(4 * (until - since) for _, since, until, _ in runs) / 3600
    assert total(cluster, database)["held_hours"] == pytest.approx(hours, abs=2e-6)
    assert "hush" not in cluster.schedulers[0].log


@pytest.mark.usefixtures("within_one_day")
def test_a_team_past_its_budget_is_held_and_the_dashboard_and_metrics_are_served(cluster):
    metrics = f"127.0.0.1:{free_port()}"
    cluster.add_nodes(1).set_policy({"a": {"budget": {"money": 0.001}}}).serve(
        f"--metrics={metrics}"
    )
    cluster.submit("first", 4).runs()
    cluster.schedulers[0].says("and may not borrow")
    cluster.settle()

    cluster.submit("second", 4).waits("HeldByPolicy", "spent this month's budget")

    address, token = cluster.dashboard_link().split("/?token=")
    request = urllib.request.Request(
        f"{address}/scene.json", headers={"Authorization": f"Bearer {token}"}
    )
    with (
        urllib.request.urlopen(request) as scene,
        urllib.request.urlopen(f"http://{metrics}/metrics") as text,
    ):
        assert [each["name"].partition("/")[2] for each in json.load(scene)["queue"]][:1] == [
            "second"
        ]
        assert b'giveway_held_gpus{team="a",tier="standard"} 4.0' in text.read()
    assert token not in json.dumps(cluster.status())
    timeline = Viewer(f"{address}/?token={token}").timeline_when(bool)
    [run] = timeline["lanes"]["runs"]
    assert (run["job"].partition("/")[2], run["gpus"], run["parts"]) == ("first", 4, [[0, 4]])
    assert (set(timeline["lanes"]["rows"]), timeline["fleet"][-1]) == ({"n0"}, 8)


@pytest.mark.slow
def test_a_live_cluster_is_audited_with_the_right_to_list_alone(own_cluster, tmp_path):
    cluster = own_cluster
    dump = Dump(tmp_path)
    planted = wasteful(dump)
    cluster.kubelets.stop()
    for team in {each["metadata"].get("namespace") for each in dump.items} - {None}:
        cluster.api.create("namespaces", {"metadata": {"name": team}})
        eventually(lambda team=team: cluster.api.get(path_of("serviceaccounts", team, "default")))
    for each in sorted(
        dump.items, key=lambda each: ("Node", "Pod", "ResourceQuota", "Job").index(each["kind"])
    ):
        plural = f"{each['kind'].lower()}s"
        meta = each["metadata"]
        path = path_of(plural, meta.get("namespace"), meta["name"])
        cluster.api.create(plural, each, meta.get("namespace"))
        if plural == "nodes":
            cluster.change_node(meta["name"], taints=each["spec"].get("taints"))
        elif plural != "jobs":
            cluster.api.patch(f"{path}/status", {"status": each["status"]})
    rule = {
        "apiGroups": ["", "batch"],
        "resources": ["nodes", "pods", "resourcequotas", "jobs"],
        "verbs": ["list"],
    }
    cluster.api.create("clusterroles", {"metadata": {"name": "lister"}, "rules": [rule]})
    binding = {
        "roleRef": {"kind": "ClusterRole", "name": "lister"},
        "subjects": [{"kind": "ServiceAccount", "namespace": "ads", "name": "default"}],
    }
    cluster.api.create("clusterrolebindings", binding | {"metadata": {"name": "lister"}})
    reader = cluster.plane.write_kubeconfig(
        "lister", {"token": cluster.plane.token_of("default", "ads")}
    )

    report = audit(f"--kubeconfig={reader}", dump.scrape())

    assert found_in(report) == planted
    assert "the right to list clusterqueues.kueue.x-k8s.io." in report["doubts"][0]["text"]
