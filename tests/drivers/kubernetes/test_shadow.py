"""Shadow mode says what it would do, beside the real kube-scheduler."""

import itertools
import json
import os
import time
import urllib.request

import pytest
from playwright.sync_api import expect

from giveway import whatif
from tests.drivers.kubernetes.harness.manifests import gang, job
from tests.prometheus import UTIL, Exporter, Prometheus, series
from tests.support import assert_refused, eventually, free_port, giveway
from tests.web.checks import check_page

OTHER = {"schedulerName": "default-scheduler"}
UNSERVED = {"schedulerName": "nobody"}


def ask(cluster, *words):
    """Run a command where shadow mode runs, with no more rights than that has."""
    if words[0] != "report":
        words += (f"--kubeconfig={cluster.own_kubeconfig}",)
    return giveway(*words, env=os.environ | {"GIVEWAY_HOME": str(cluster.folder)})


def report(cluster, *words):
    return json.loads(ask(cluster, "report", "--shadow", "--json", *words).stdout or "{}")


def reported(cluster, kind, *jobs):
    def has_them():
        time.sleep(0.5)
        found = report(cluster)
        return {line["job"] for line in found.get(kind, ())} >= set(jobs) and found

    return eventually(has_them, lambda: f"{jobs} among {kind}, in {report(cluster)}")


def gauge(port, verdict):
    with urllib.request.urlopen(f"http://127.0.0.1:{port}/metrics") as response:
        lines = response.read().decode().splitlines()
    assert {"giveway_shadow 1.0", "giveway_leader 0.0"} <= set(lines)
    name = f'giveway_shadow_gpus{{verdict="{verdict}"}}'
    return next(float(line.split()[1]) for line in lines if line.startswith(name))


def assert_credited_in_turn(cluster, *pods):
    """Check that pods which would have had the same GPUs were never credited at the same time."""
    lines = {line["job"]: line for line in report(cluster)["sooner"]}
    assert lines.keys() == {pod.id for pod in pods}
    for first, second in itertools.pairwise(lines[pod.id] for pod in pods):
        assert first["at"] + first["seconds"] <= second["at"]


def test_shadow_mode_reports_with_read_rights_alone(own_cluster):
    cluster = own_cluster.add_nodes(2).set_policy({"c": {"limit": 1}}, prices={"default": 3600})
    cluster.plane.install_chart(shadow=True)
    cluster.plane.start_kube_scheduler()
    sweep = cluster.submit("sweep", 8, "experiment", **OTHER).runs()
    port = free_port()
    shadow = cluster.serve("--shadow", f"--metrics=127.0.0.1:{port}")

    greedy = cluster.submit("greedy", 8, team="c", **OTHER).runs()
    shadow.says(
        f"default-scheduler bound {greedy.id}, which Giveway would have kept waiting: needs 8"
    )
    urgent = cluster.submit("urgent", 8, "critical", team="b", **OTHER)
    shadow.says(f"would stop {sweep.id}: giving way to job {urgent.id}")
    reported(cluster, "sooner", urgent.id)

    status = ask(cluster, "status").stdout
    assert status.startswith("Shadow mode")
    rows = {line.split()[0]: line for line in status.splitlines() if "/" in line}
    assert "running" in rows[sweep.id]
    assert "Giveway would have stopped it" in rows[sweep.id]
    assert "Giveway would have kept it waiting" in rows[greedy.id]
    why = ask(cluster, "why", urgent.id).stdout
    assert why.startswith("Shadow mode")
    assert "has been waiting for" in why
    assert f"Giveway would start it on {sweep.node}" in why
    assert [gauge(port, kind) for kind in ("sooner", "gave_way", "kept_waiting")] == [8, 8, 8]
    address, _, token = ask(cluster, "dashboard").stdout.strip().partition("/?token=")
    request = urllib.request.Request(f"{address}/scene.json", None, {"Authorization": token})
    with urllib.request.urlopen(request) as response:
        assert "shadow mode" in json.load(response)["title"]
    request.full_url = f"{address}/job.json?id={urgent.id}"
    with urllib.request.urlopen(request) as response:
        assert f"Giveway would start it on {sweep.node}" in response.read().decode()

    greedy.delete()
    urgent.runs()
    shadow.stop()
    assert sweep.is_untouched
    assert "giveway.dev/record" not in sweep.annotations
    assert "stopped 1. It would have kept 1 pod waiting" in shadow.log
    found = report(cluster)
    [sooner], [victim], [kept] = (found[kind] for kind in ("sooner", "gave_way", "kept_waiting"))
    assert (sooner["job"], victim["job"], kept["job"]) == (urgent.id, sweep.id, greedy.id)
    assert 5 <= sooner["seconds"] <= found["clusters"][0]["watched_seconds"]
    assert victim["lost_cost"] == pytest.approx(8 * victim["lost_seconds"], abs=0.01)
    assert victim["lost_seconds"] > 0
    real = json.loads(ask(cluster, "report", "--kubernetes", "--json", "--since=1h").stdout)[
        "total"
    ]
    assert (real["preemptions"], real["saving"], real["redone_hours"]) == (0, 0, 0)
    assert real["held_hours"] == real["outside_hours"] > 0


@pytest.mark.slow
def test_one_victim_is_credited_to_one_pod_at_a_time_and_across_a_restart(cluster):
    cluster.add_nodes(1).set_policy({"c": {"limit": 0}})
    sweep = cluster.submit("sweep", 8, "experiment", nodeName="n0", **UNSERVED).runs()
    cluster.serve("--shadow")
    first = cluster.submit("first", 8, "standard", team="b", **UNSERVED)
    cluster.submit("second", 8, "standard", team="b", **UNSERVED)
    reported(cluster, "sooner", first.id)
    urgent = cluster.submit("urgent", 8, "critical", team="b", **UNSERVED)
    before = reported(cluster, "sooner", urgent.id)

    cluster.restart("--shadow")
    eventually(lambda: report(cluster)["clusters"][0]["gaps"], "a gap")
    eventually(lambda: report(cluster)["sooner"] != before["sooner"], "more credit")

    assert_credited_in_turn(cluster, first, urgent)
    found = report(cluster)
    [victim] = found["gave_way"]
    assert victim["job"] == sweep.id
    assert victim["lost_seconds"] == before["gave_way"][0]["lost_seconds"]
    assert found["totals"]["sooner"]["seconds"] <= found["clusters"][0]["watched_seconds"]


@pytest.mark.slow
@pytest.mark.parametrize("by_claims", [False, True])
def test_gpus_that_a_real_pod_takes_are_no_longer_credited(request, cluster, by_claims):
    site = request.getfixturevalue("dra") if by_claims else cluster
    request.getfixturevalue("kube_scheduler")
    site.add_nodes(1, gpus=2)
    port = free_port()
    cluster.serve("--shadow", f"--metrics=127.0.0.1:{port}")
    first = site.submit("first", 2, **UNSERVED)
    site.submit("second", 2, **UNSERVED)
    reported(cluster, "sooner", first.id)
    assert gauge(port, "sooner") == 2

    real = site.submit("real", 2, **OTHER).runs()

    eventually(lambda: gauge(port, "sooner") == 0, "the credit to end")
    reported(cluster, "kept_waiting", real.id)
    cluster.restart("--shadow", f"--metrics=127.0.0.1:{port}")
    eventually(lambda: gauge(port, "kept_waiting") == 2, "the verdict to be taken over")
    real.delete().goes()
    eventually(lambda: gauge(port, "sooner") == 2, "the credit to begin again")
    assert_credited_in_turn(cluster, first)


@pytest.mark.slow
def test_why_and_the_dashboard_give_the_place_that_a_job_would_have(cluster, page):
    def why(pod, waiting):
        def story():
            found = json.loads(ask(cluster, "why", pod.id, "--json").stdout or "{}")
            return (found.get("outlook") or {}).get("waiting") == waiting and found

        return eventually(story, lambda: ask(cluster, "why", pod.id))

    cluster.add_nodes(1)
    an_hour = {"annotations": {"giveway.dev/time-limit": "1h"}, **UNSERVED}
    cluster.submit("sweep", 8, "experiment", nodeName="n0", **an_hour).runs()
    cluster.serve("--shadow")
    first = cluster.submit("first", 8, "experiment", **an_hour)
    why(first, waiting=1)
    second = cluster.submit("second", 8, "experiment", **an_hour)

    story = why(second, waiting=2)
    assert story["outlook"]["start_at"] - story["now"] == pytest.approx(7200, abs=300)
    assert "It would be 2nd of 2 in line. Estimated start" in ask(cluster, "why", second.id).stdout

    # Its victim never really goes, but would have.
    urgent = cluster.submit("urgent", 8, "standard", team="b", **an_hour)
    story = why(second, waiting=3)
    assert story["outlook"]["place"] == 3
    assert story["outlook"]["start_at"] - story["now"] == pytest.approx(7200, abs=300)
    assert "in line" not in ask(cluster, "why", urgent.id).stdout

    link = ask(cluster, "dashboard").stdout.strip()
    page.goto(link)
    expect(page.locator("#queue")).to_contain_text(second.id, timeout=120_000)
    check_page(page, "shadow-overview")
    page.goto(f"{link}#job?id={second.id}")
    expect(page.locator("#job-now")).to_contain_text("3 of 3", timeout=120_000)
    expect(page.locator("#job-now")).to_contain_text("Giveway would keep it waiting too")
    check_page(page, "shadow-job")


@pytest.mark.slow
def test_a_gang_has_one_wait_and_workloads_go_by_their_names(cluster):
    cluster.add_nodes(2).serve("--shadow")
    ranks = [cluster.submit(f"rank{n}", 8, labels=gang("g", 2), **UNSERVED) for n in (0, 1)]
    namespace = cluster.namespace()
    cluster.create("jobs", job("train", gpus=8, **UNSERVED))

    [line] = reported(cluster, "sooner", f"{namespace}/gang/g")["sooner"]

    assert line["gpus"] == 16
    assert line["gpu_hours"] == pytest.approx(16 * line["seconds"] / 3600, abs=1e-5)
    assert "would have started it on n0, n1" in ask(cluster, "why", ranks[1].id).stdout
    for name in ("train", "job/train", f"{namespace}/job/train"):
        assert "would keep it waiting too" in ask(cluster, "why", "-n", namespace, name).stdout
    waiting = json.loads(ask(cluster, "status", "--state=waiting", "--json").stdout)
    assert (waiting["server"]["shadow"], waiting["job_counts"]) == (True, {"waiting": 2})
    assert_refused(ask(cluster, "why", "nothing"), "shadow mode sees no")
    assert "shadow mode already runs" in ask(cluster, "serve", "--shadow").stderr


@pytest.mark.slow
def test_idle_gpus_count_until_they_are_busy_again(cluster, tmp_path, postgres, monkeypatch):
    monkeypatch.setenv("GIVEWAY_DATABASE", postgres.new_database())
    tiers = {"standard": {"reclaim_idle": True}}
    cluster.add_nodes(1, gpus=1).set_policy(tiers=tiers, idle={"after": 3, "warning": 1})
    idle = cluster.submit("idle", nodeName="n0", **UNSERVED).runs()
    waiting = cluster.submit("waiting", **UNSERVED)
    with Exporter() as exporter, Prometheus(tmp_path / "p", scrapes=[exporter.address]) as server:
        card = series(UTIL, "n0", "a", idle.id)
        exporter.values[card] = 0
        shadow = cluster.serve("--shadow", *server.flags)
        reported(cluster, "sooner", waiting.id)

        exporter.values[card] = 90

        found = reported(cluster, "woke", idle.id)
        shadow.stop()
    assert shadow.log.count("would stop") == 1
    assert (found["gave_way"], found["idle"][0]["job"]) == ([], idle.id)
    assert found["idle"][0]["seconds"] >= 5
    assert report(cluster)["idle"] == found["idle"]
    policy = tmp_path / "sooner.json"
    rules = {"idle": {"after": 1, "warning": 0}, "preemption": {"grace": 1, "save_time": 1}}
    policy.write_text(json.dumps({"tiers": tiers, **rules}))
    replay = whatif.simulate(os.environ["GIVEWAY_DATABASE"], nodes="1x1", policies=[policy])
    reclaimed = replay["results"][0]["idle"]["reclaimed"]
    assert {(each["job"], each["tier"]) for each in reclaimed} == {(idle.id, "standard")}
    assert idle.is_untouched
