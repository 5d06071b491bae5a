"""Layouts change through a stand-in for mig-manager, with the rights that the chart gives."""

import json
import urllib.request

import pytest

from tests.backends.submitting.researcher import Researcher
from tests.drivers.kubernetes.harness.client import path_of
from tests.drivers.kubernetes.mig.manager import (
    CONFIG,
    CONFIG_MAP,
    PRODUCT,
    STATE,
    STOCK,
    MigManager,
)
from tests.support import assert_refused, eventually, free_port, giveway

KEY = "giveway.dev/mig-change"
FLAG = "--mig-config=default/mig-config"
HALF = {"nvidia.com/mig-3g.40gb": "1"}
QUICK = {"automatic": True, "after": 0, "config_delay": 0}


@pytest.fixture(scope="module")
def rights(plane):
    plane.install_chart(migConfigMap="default/mig-config")
    yield
    plane.install_chart()


@pytest.fixture
def add_node(rights, cluster):
    body = {"metadata": {"name": "mig-config"}, "data": {"config.yaml": STOCK}}
    cluster.api.create("configmaps", body, "default")
    managers = []

    def add(**fields):
        managers.append(MigManager(cluster, **fields))
        return managers[-1]

    yield add
    for manager in managers:
        manager.stop()
    cluster.api.delete(CONFIG_MAP)
    assert not any(manager.was_asked_while_busy for manager in managers)


def change(cluster, node="n0"):
    text = cluster.node(node)["metadata"].get("annotations", {}).get(KEY)
    return {"step": "planned"} | json.loads(text)["change"] if text else {"step": None}


def reaches(cluster, step):
    eventually(lambda: change(cluster)["step"] == step, lambda: f"{step}, not {change(cluster)}")
    return change(cluster)


def scraped(address):
    with urllib.request.urlopen(f"http://{address}/metrics") as response:
        return response.read().decode()


def apply(cluster, *words):
    eventually(lambda: (cluster.status() or {}).get("mig", {}).get("nodes"))
    return giveway("mig-plan", "--apply", *words, "--kubeconfig", cluster.plane.kubeconfig)


@pytest.mark.long
def test_a_node_is_cut_for_a_pod_through_kills_and_made_whole_by_a_command(cluster, add_node):
    manager = add_node()
    cluster.set_policy(mig=QUICK).serve(FLAG)
    low = cluster.submit("low", 1, "experiment").runs()
    no_gpu = cluster.submit("no-gpu", 0, "experiment").runs()
    cluster.kubelets.lingering.add("low")
    manager.may_cut.clear()
    manager.plugin_may_start.clear()

    pod = cluster.submit("half", 0, asks=HALF)

    low.is_told("Cleared", f"a new MIG layout for job {pod.id}")
    reaches(cluster, "clearing")
    cluster.restart(FLAG)
    pod.waits("Unschedulable", "node n0 is getting a MIG layout")
    assert manager.labels[CONFIG] == "all-disabled"
    assert json.loads(cluster.giveway("why", "--json", pod.id))["gpus"] == 0.428

    cluster.kubelets.let_go("low")
    eventually(lambda: manager.labels.get(STATE) == "pending")
    cluster.schedulers[-1].kill()
    manager.may_cut.set()
    eventually(lambda: manager.labels[STATE] == "success")
    metrics = f"127.0.0.1:{free_port()}"
    cluster.restart(FLAG, f"--metrics={metrics}")
    eventually(lambda: "is being made" in cluster.giveway("status", "--kubernetes"))
    assert not [each for each in cluster.status()["problems"] if "failed" in each]
    eventually(lambda: 'giveway_mig_changing_nodes{step="cutting"} 1.0' in scraped(metrics))
    assert "is getting a MIG layout" in cluster.giveway("why", "--kubernetes", pod.id)

    manager.plugin_may_start.set()
    pod.runs(on="n0")
    assert not [each for each in pod.events() if "limit" in each]
    assert change(cluster)["step"] == "done"
    assert [outcome for _, outcome in manager.runs] == ["success"]
    assert manager.cards[0]["3g.40gb"] == 1
    assert manager.cards[1] is None
    assert no_gpu.is_untouched
    assert "# The operator's default." in cluster.api.get(CONFIG_MAP)["data"]["config.yaml"]
    eventually(lambda: any("is in place" in each for each in cluster.node_events("n0")))

    eventually(lambda: 'giveway_mig_changes_total{outcome="done"} 1.0' in scraped(metrics))

    large = cluster.submit("large", 2, "critical")
    large.waits("Unschedulable", "a card is left alone for a while after each change")
    done = apply(cluster, "--whole", "--busy")
    assert (done.returncode, done.stderr) == (0, "")
    assert done.stdout.endswith("(GPU 0: whole) is in place.\n")
    pod.goes()
    large.runs(on="n0")


@pytest.mark.slow
def test_without_the_config_map_nothing_is_changed_and_status_says_why(cluster, add_node):
    manager = add_node()
    cluster.set_policy(mig=QUICK).serve()
    cluster.submit("half", 0, asks=HALF)

    cluster.warns("mig.automatic does nothing")
    done = apply(cluster, "--want=1g.10gb", "--json")

    [report] = json.loads(done.stdout)["changes"]
    assert (done.returncode, report["step"]) == (1, "called-off")
    assert "migConfigMap" in report["problem"]
    assert manager.runs == []


@pytest.mark.slow
def test_a_layout_that_has_not_reached_mig_manager_is_asked_for_again(cluster, add_node):
    manager = add_node(strategy="single")
    manager.sees_config_map.clear()
    cluster.set_policy(mig=QUICK | {"config_delay": "1h"}).serve(FLAG)
    selector = {"nvidia.com/gpu.product": f"{PRODUCT}-MIG-2g.20gb"}
    pod = cluster.submit("by-product", nodeSelector=selector)

    eventually(lambda: manager.runs)
    manager.sees_config_map.set()
    cluster.set_policy(mig=QUICK | {"keep_for": "1s"}).restart(FLAG)

    pod.runs()
    [(first, failed), (second, succeeded)] = manager.runs
    assert (failed, succeeded, second) == ("failed", "success", f"{first}-b")
    assert manager.cards == [{"2g.20gb": 3}] * 2
    pod.ends()
    cluster.submit("whole", 2, nodeSelector={"nvidia.com/gpu.product": PRODUCT}).runs()
    eventually(lambda: [each["devices"] for each in cluster.status()["models"]] == [2])


@pytest.mark.slow
def test_a_failure_goes_back_to_the_administrators_layout_across_a_kill(cluster, add_node):
    manager = add_node(config="all-3g.40gb")
    manager.mishaps = ["fail", "fail"]
    manager.plugin_may_start.clear()
    cluster.set_policy(mig=QUICK).serve(FLAG)
    whole = cluster.submit("whole")

    reaches(cluster, "reverting")
    cluster.restart(FLAG)
    half = cluster.submit("half", 0, asks=HALF)
    cluster.settle()
    assert not half.node
    manager.plugin_may_start.set()

    assert "mig-manager failed to apply" in reaches(cluster, "reverted")["problem"]
    assert manager.labels[CONFIG] == "all-3g.40gb"
    half.runs().ends()
    cluster.restart(FLAG)
    whole.waits("Unschedulable", "the last change there has failed")
    assert [outcome for _, outcome in manager.runs] == ["failed", "failed", "success"]


@pytest.mark.slow
def test_a_stuck_mig_manager_leaves_the_node_drained_until_it_is_restarted(cluster, add_node):
    manager = add_node()
    cluster.serve(FLAG)
    assert apply(cluster, "--want=3g.40gb").returncode == 0
    made = list(manager.cards)
    manager.mishaps = ["stick"]
    cluster.set_policy(mig={"timeout": "5s", "config_delay": 0}).restart(FLAG)

    done = apply(cluster, "--whole")

    assert done.returncode == 1
    assert "not done within 5s (mig-manager's state is pending)" in done.stdout
    assert "the device plugin offers other GPUs" in done.stdout
    cluster.warns("so its GPUs stay drained")
    assert "has to end first" in apply(cluster, "--whole").stderr
    for word in ("mig n0", "n0"):
        undoing = giveway("drain", "--undo", word, "--kubeconfig", cluster.plane.kubeconfig)
        assert_refused(undoing, f"kubectl annotate node n0 {KEY}-")

    manager.restart()
    reaches(cluster, "reverted")
    assert manager.cards == made
    cluster.submit("half", 0, asks=HALF).runs()


@pytest.mark.slow
def test_a_standby_takes_over_and_an_administrators_label_prevails(cluster, add_node):
    manager = add_node()
    manager.may_cut.clear()
    leader = cluster.set_policy(mig=QUICK).serve(FLAG)
    standby = cluster.start(FLAG)
    pod = cluster.submit("half", 0, asks=HALF)
    eventually(lambda: manager.labels.get(STATE) == "pending")
    leader.stop()
    standby.says("scheduling, with")

    labels = {"metadata": {"labels": {CONFIG: "all-3g.40gb"}}}
    cluster.api.patch(path_of("nodes", name="n0"), labels)

    assert "someone else has set" in reaches(cluster, "called-off")["problem"]
    assert manager.labels[CONFIG] == "all-3g.40gb"
    pod.delete()


@pytest.mark.slow
def test_what_would_fail_is_called_off_before_any_pod_is_stopped(cluster, add_node):
    manager = add_node()
    cluster.serve(FLAG)
    safe = cluster.submit("safe", 1, "critical").runs()

    def refusal():
        done = apply(cluster, "--want=1g.10gb", "--busy")
        assert done.returncode == 1
        return done.stdout

    assert f"it may not stop job {safe.id}" in refusal()
    safe.ends()
    pod = cluster.submit("plain").runs()
    cluster.api.patch(CONFIG_MAP, {"data": {"config.yaml": "mig-configs: ["}})
    assert "config.yaml is not YAML" in refusal()
    cluster.api.delete(CONFIG_MAP)
    assert "there is no ConfigMap default/mig-config" in refusal()
    labels = {"nvidia.com/gpu.deploy.mig-manager": None}
    cluster.api.patch(path_of("nodes", name="n0"), {"metadata": {"labels": labels}})
    assert "no mig-manager runs there" in refusal()
    cluster.annotate_node("n0", {KEY: "{"})
    cluster.warns(f"{KEY} cannot be read")
    assert pod.is_untouched
    assert manager.runs == []


@pytest.mark.slow
def test_run_asks_for_a_slice_by_the_name_that_it_will_have(cluster, add_node):
    add_node()
    cluster.set_policy({"a": {}}, mig=QUICK).serve(FLAG)
    eventually(lambda: (cluster.status() or {}).get("mig", {}).get("nodes"))
    ann = Researcher(cluster)

    try:
        [pod] = ann.pods_of(ann.run("--mig", "1g.10gb", "--", "true"))
        pod.runs(on="n0")
        [other] = ann.pods_of(ann.run("--mig", "1g.10gb+me", "--", "true"))
        other.waits("Unschedulable", "1g.10gb+me")
        limits = other.read()["spec"]["containers"][0]["resources"]["limits"]
        assert limits == {"nvidia.com/mig-1g.10gb.me": "1"}
    finally:
        ann.clear_away()
