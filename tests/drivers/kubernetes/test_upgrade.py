"""An upgrade keeps all that release 0.1.0 had running. That release comes from git's history."""

import json
import os
import subprocess
import sys

import pytest

from tests.drivers.kubernetes.harness.client import path_of
from tests.drivers.kubernetes.harness.cluster import Cluster
from tests.drivers.kubernetes.harness.control_plane import CHART, ControlPlane
from tests.drivers.kubernetes.harness.manifests import gang, job, replicated
from tests.support import ROOT, eventually, giveway, lacking

RELEASE = "901000f"
KEPT = ("state", "tier", "team", "standing", "submitted_at", "started_at", "preemptions")


@pytest.fixture
def old(tmp_path):
    """This is a folder with the release's source and chart."""
    command = ["git", "archive", RELEASE, "src", "deploy"]
    archive = subprocess.run(command, cwd=ROOT, capture_output=True)
    if archive.returncode:
        lacking(f"a clone with the commit {RELEASE}")
    (folder := tmp_path / "old").mkdir()
    subprocess.run(["tar", "-x"], cwd=folder, input=archive.stdout, check=True)
    return folder


@pytest.fixture
def cluster(programs, old, tmp_path):
    class PlaneWithTheOldChart(ControlPlane):
        def install_chart(self):
            chart = old / "deploy/helm/giveway"
            self.helm("install", "giveway", chart, "--create-namespace", "--set=replicas=0")

    with PlaneWithTheOldChart(tmp_path) as plane:
        cluster = Cluster(plane, tmp_path)
        try:
            yield cluster
        finally:
            print(*(scheduler.log for scheduler in cluster.schedulers), sep="\n")
            cluster.clear_away()


def on(node):
    return {"nodeSelector": {"kubernetes.io/hostname": node}}


def told(cluster, pods):
    """Return what the leader has published of the pods."""
    jobs = [cluster.job(pod.id) for pod in pods]
    return all(jobs) and {each["id"]: {key: each[key] for key in KEPT} for each in jobs}


def ledger(cluster):
    words = ["report", "--kubernetes", "--json", "--since=1h", "--by=tier"]
    done = giveway(*words, env=os.environ | {"GIVEWAY_HOME": str(cluster.folder)})
    assert done.returncode == 0, done.stderr
    lines = json.loads(done.stdout)["lines"]
    return {line["tier"]: (line["runs"], line["preemptions"]) for line in lines}


@pytest.mark.slow
def test_running_pods_keep_their_places_tiers_and_history(cluster, old, monkeypatch):
    teams = {"a": {"guarantee": 16}, "b": {"protected": 24}}
    cluster.add_nodes(5).set_policy(
        teams, {"max_grace": "1h"}, tiers={"critical": {"max_grace": "1h"}}
    )
    monkeypatch.setenv("PYTHONPATH", str(old / "src"))
    where = [sys.executable, "-P", "-c", "import giveway; print(giveway.__file__)"]
    assert subprocess.check_output(where, text=True).startswith(str(old))
    old_leader = cluster.serve()
    monkeypatch.undo()

    def urgent(node):
        return cluster.submit(f"urgent-{node}", 8, "critical", team="b", **on(node))

    def replica(name):
        return cluster.pods(1, app=name)[0]

    for name, node in (("veteran", "n0"), ("displaced", "n1")):
        cluster.create("deployments", replicated(name, gpus=8, tier="standard", **on(node)))
    born = {name: replica(name).runs().record["submitted_at"] for name in ("veteran", "displaced")}
    urgent("n0").runs().ends()
    veteran = replica("veteran").runs()
    protected = urgent("n1").runs()
    displaced = replica("displaced").waits("Unschedulable")
    stock = job(
        "stock", forgiving=False, gpus=8, tier="standard", labels={"app": "stock"}, **on("n2")
    )
    stock["spec"]["backoffLimit"] = 0
    cluster.create("jobs", stock)
    trainer = replica("stock").runs()
    ranks = [cluster.submit(n, 2, "standard", labels=gang("g", 2), **on("n3")) for n in "xy"]
    climber = cluster.submit("climber", 4, "experiment", **on("n3")).runs()
    climber.patch(labels={"giveway.dev/tier": "critical"})
    slow = {"giveway.dev/checkpoint": "on-notice", "giveway.dev/grace": "1h"}
    saving = cluster.submit("saving", 8, "experiment", annotations=slow, **on("n4")).runs()
    claimant = urgent("n4")
    notice = eventually(lambda: saving.notice)
    running = [veteran, protected, trainer, climber, *(rank.runs() for rank in ranks)]
    records = [pod.annotations["giveway.dev/record"] for pod in running]
    watched = [veteran, protected, trainer, climber, displaced]
    eventually(lambda: cluster.job(saving.id).get("state") == "stopping")
    before = eventually(lambda: told(cluster, watched))
    assert [before[pod.id]["preemptions"] for pod in watched] == [1, 0, 0, 0, 1]

    cluster.plane.helm("upgrade", "giveway", CHART, "--reuse-values")
    new_leader = cluster.start().says("standing by")
    old_leader.stop()
    new_leader.says("scheduling, with")
    cluster.settle()

    witness = cluster.submit("witness", 64).waits("Unschedulable")
    eventually(lambda: cluster.job(witness.id), "a status from the new leader")
    assert told(cluster, watched) == before
    assert (before[climber.id]["tier"], before[protected.id]["standing"]) == (
        "experiment",
        "protected",
    )
    assert all(pod.is_untouched for pod in running)
    assert [pod.annotations["giveway.dev/record"] for pod in running] == records
    assert saving.notice["deadline"] == notice["deadline"]

    # What was under way goes on, and the histories grow from where they were.
    saving.ends()
    claimant.runs()
    protected.ends()
    record = displaced.runs().record
    assert (record["submitted_at"], record["attempt"]) == (born["displaced"], 2)
    cluster.submit("again", 8, "critical", team="b", **on("n0")).runs().ends()
    record = replica("veteran").runs().record
    assert (record["submitted_at"], record["preemptions"]) == (born["veteran"], 2)
    urgent("n2").runs().ends()
    assert replica("stock").runs().record["attempt"] == 2
    assert not cluster.api.get(path_of("jobs", trainer.namespace, "stock"))["status"].get("failed")
    urgent("n3").runs()
    assert [rank.read() for rank in ranks] == [None, None]

    new_leader.stop()
    assert ledger(cluster) == {"critical": (6, 0), "standard": (9, 6), "experiment": (2, 1)}
    assert not cluster.kubelets.over_commits
    for trouble in ("Traceback", "is forbidden", "write was refused"):
        assert trouble not in old_leader.log + new_leader.log
