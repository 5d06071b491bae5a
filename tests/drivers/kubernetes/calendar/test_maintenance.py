"""Maintenance is booked in a node's annotation, by hand or by `giveway drain`."""

import json

import pytest

from tests.drivers.kubernetes.harness.dates import from_now, iso
from tests.drivers.kubernetes.harness.manifests import job, replicated
from tests.support import eventually, giveway

KEY = "giveway.dev/maintenance"


def annotation(cluster, name):
    return cluster.node(name)["metadata"].get("annotations", {}).get(KEY)


def annotate_all(cluster, text):
    for name in cluster.kubelets.capacity:
        cluster.annotate_node(name, {KEY: text})


def entries(cluster):
    return [(each["reason"], sorted(each["devices"])) for each in cluster.calendar()]


def test_annotated_nodes_are_emptied_in_time_and_used_again_afterwards(cluster):
    cluster.add_nodes(2).serve()
    saver = {"giveway.dev/checkpoint": "on-notice"}
    quick = {"terminationGracePeriodSeconds": 1}
    cluster.create(
        "deployments", replicated("a", gpus=8, tier="standard", annotations=saver, **quick)
    )
    [first] = cluster.pods(1, app="a")
    first.runs()
    start = from_now(3600)
    annotate_all(cluster, f"{iso(start)} for 4h: new driver")
    eventually(lambda: entries(cluster) == [("new driver", ["n0", "n1"])])
    assert "new driver" in cluster.giveway("status", "--kubernetes")
    assert first.is_untouched

    start = from_now(2)
    annotate_all(cluster, f"{iso(start)} for 4h: new driver")

    first.goes().is_told("Cleared", "maintenance (new driver)")
    [second] = cluster.pods(1, app="a")
    second.waits("HeldByPolicy", "maintenance (new driver)")
    end = from_now(2)
    annotate_all(cluster, f"{iso(start)} for {end - start}s: new driver")
    record = second.runs().record
    assert record["started_at"] >= end - 0.1
    assert (record["attempt"], record.get("preemptions", 0)) == (2, 0)
    eventually(lambda: cluster.calendar() == [])


@pytest.mark.slow
def test_drain_with_a_lead_time_lets_a_pod_start_and_why_names_its_fate(cluster):
    cluster.add_nodes(1).serve()
    when = ("--at", iso(from_now(12 * 86400)), "--for", "4h", "--lead-time", "1d")

    cluster.giveway("drain", "--kubernetes", "n0", *when, "--reason", "fans")

    assert annotation(cluster, "n0").endswith(" for 4h lead-time 1d: fans")
    pod = cluster.submit("train", 8).runs()
    fate = "lose what it has not saved, for maintenance"
    eventually(lambda: fate in cluster.giveway("why", "--kubernetes", pod.id))


@pytest.mark.slow
def test_cordoned_node_is_vacated_with_notice_if_the_policy_says_so(cluster):
    cluster.add_nodes(1).serve()
    body = job("stock", gpus=8, forgiving=False, labels={"app": "a"})
    body["spec"]["backoffLimit"] = 0
    cluster.create("jobs", body)
    first = cluster.pods(1, app="a")[0].runs()
    cluster.add_nodes(1).change_node("n0", unschedulable=True)
    cluster.settle()
    assert first.is_untouched

    cluster.set_policy(preemption={"grace": 2}, kubernetes={"vacate_cordoned": True})

    assert "cordoned" in eventually(lambda: first.notice)["message"]
    first.goes().is_told("Cleared", "suspending Job")
    record = cluster.pods(1, app="a")[0].runs(on="n1").record
    assert (record["attempt"], record.get("preemptions", 0)) == (2, 0)
    cluster.change_node("n0", unschedulable=False)
    cluster.submit("next", 8).runs(on="n0")


@pytest.mark.slow
def test_bad_annotations_are_reported_until_they_are_mended(cluster):
    cluster.add_nodes(3).serve()
    good = f"{iso(from_now(3600))} for 1h: fans"
    bad = {
        "has no time zone": {KEY: f"2031-01-12 08:00 for 4h; {good}"},
        "is in the past": {KEY: "2020-01-12T08:00Z for 4h"},
        "means nothing to Giveway": {"giveway.dev/maintainance": good},
    }

    for number, annotations in enumerate(bad.values()):
        cluster.annotate_node(f"n{number}", annotations)

    for number, saying in enumerate(bad):
        cluster.warns(saying)
        [message] = eventually(lambda n=number: cluster.node_events(f"n{n}"))
        assert saying in message
    assert entries(cluster) == [("fans", ["n0"])]
    for number, annotations in enumerate(bad.values()):
        cluster.annotate_node(f"n{number}", dict.fromkeys(annotations))
    eventually(lambda: not cluster.status()["problems"] and not cluster.calendar())


@pytest.mark.slow
def test_drain_now_outlasts_a_change_of_leader_and_is_undone(cluster):
    leader = cluster.add_nodes(2).set_policy(preemption={"grace": 4}).serve()
    standby = cluster.start().says("standing by")
    pod = cluster.submit("train", 8).runs()
    drained = pod.node
    [other] = {"n0", "n1"} - {drained}
    later = ("--at", iso(from_now(86400)), "--for", "90m", "--reason", "firmware; all")
    cluster.giveway("drain", "--kubernetes", "--all", *later)

    cluster.giveway("drain", "--kubernetes", drained, "--now", "--reason", "bad fan")
    leader.stop()

    standby.says("scheduling, with")
    pod.goes().is_told("Cleared", "bad fan")
    brief = {"annotations": {"giveway.dev/time-limit": "1h"}}
    cluster.submit("brief", 8, **brief).runs(on=other)
    waiting = cluster.submit("waiting", 8, **brief).waits("HeldByPolicy", "bad fan")
    eventually(lambda: len(entries(cluster)) == 2)
    assert entries(cluster) == [("bad fan", [drained]), ("firmware, all", ["n0", "n1"])]

    cluster.giveway("drain", "--kubernetes", "--undo", cluster.calendar()[0]["name"])

    waiting.runs(on=drained)
    assert annotation(cluster, drained) == f"{later[1]} for 90m: firmware, all"
    said = cluster.giveway("drain", "--kubernetes", "--undo", other)
    eventually(lambda: entries(cluster) == [("firmware, all", [drained])])
    assert other not in said
    cluster.giveway("drain", "--kubernetes", "--undo", "--all")
    assert annotation(cluster, drained) is None


def test_drain_that_cannot_be_done_changes_no_node(cluster):
    cluster.add_nodes(1)
    refused = {
        "there is no node 'n9'": ["n0", "n9", "--now"],
        "kubectl cordon": ["n0"],
        "device plugin": ["0", "--now"],
        "no node has a drain named": ["--undo", "drain 7"],
    }

    for saying, words in refused.items():
        done = giveway("drain", "--kubernetes", "--kubeconfig", cluster.plane.kubeconfig, *words)
        assert done.returncode
        assert saying in done.stderr

    assert annotation(cluster, "n0") is None


@pytest.mark.slow
def test_drain_with_no_scheduler_says_so_and_holds_once_there_is_one(cluster):
    cluster.add_nodes(1)
    words = ("--kubeconfig", cluster.plane.kubeconfig, "n0", "--now", "--for", "1h")

    done = giveway("drain", "--kubernetes", *words)

    assert "no scheduler has confirmed it" in done.stderr
    assert "takes 8 GPUs of n0" in done.stdout
    cluster.serve()
    cluster.submit("train").waits("HeldByPolicy", "maintenance")


@pytest.mark.slow
def test_drain_names_the_reservation_that_it_leaves_short_in_any_period(cluster):
    start = from_now(3600)
    entry = {"team": "b", "gpus": 4, "start": iso(start), "duration": "2h", "repeat": "daily"}
    cluster.add_nodes(1).set_policy({"b": {}}, reservations={"class": entry}).serve()

    cluster.annotate_node("n0", {KEY: f"{iso(start + 3 * 86400)} for 1h"})

    cluster.warns("takes 4 GPUs from reservation 'class' in its period of ")
    said = cluster.giveway("drain", "--kubernetes", "n0", "--at", iso(start), "--for", "1h")
    assert "It takes 4 GPUs from reservation 'class'" in said


@pytest.mark.slow
def test_mig_plan_cuts_no_node_that_is_under_maintenance(cluster):
    labels = {
        "nvidia.com/mig.strategy": "mixed",
        "nvidia.com/gpu.product": "NVIDIA-H100-80GB-HBM3",
        "nvidia.com/gpu.count": "1",
    }
    cluster.add_nodes(1, 0, labels=labels, has={"nvidia.com/mig-3g.40gb": "2"})
    cluster.add_nodes(2, 1, labels=labels)
    for name in ("n0", "n1"):
        cluster.annotate_node(name, {KEY: iso(from_now(-1))})
    cluster.serve()

    cluster.submit("booked", 0, asks={"nvidia.com/mig-3g.40gb": "1"}).waits("HeldByPolicy")
    cluster.submit("absent", 0, asks={"nvidia.com/mig-2g.20gb": "1"}).waits("Unschedulable")

    eventually(lambda: (cluster.status() or {}).get("job_counts", {}).get("waiting") == 2)
    [change] = json.loads(cluster.giveway("mig-plan", "--json"))["nodes"]
    assert (change["node"], change["serves"]) == ("n2", 1)


@pytest.mark.slow
def test_shadow_mode_says_once_what_the_calendar_would_do(cluster):
    cluster.add_nodes(1)
    dated = {"deadline": iso(from_now(600)), "escalate": "standard", "time-limit": "1h"}
    keys = {f"giveway.dev/{name}": value for name, value in dated.items()}
    foreign = {"schedulerName": "default-scheduler", "nodeName": "n0"}
    pod = cluster.submit("train", 8, "experiment", annotations=keys, **foreign).runs()
    shadow = cluster.serve("--shadow").says(f"would promote {pod.id}")

    cluster.annotate_node("n0", {KEY: f"{iso(from_now(0))}: fans; soon"})

    shadow.says(f"would stop {pod.id}: giving way to maintenance (fans)")
    shadow.says("'soon' is not a time")
    cluster.annotate_node("n0", {KEY: f"{iso(from_now(0))}: power"})
    shadow.says(f"would stop {pod.id}: giving way to maintenance (power)")
    shadow.stop()
    assert [shadow.log.count(f"would {verb} ") for verb in ("promote", "warn", "stop")] == [1, 1, 2]
    assert pod.is_untouched
    assert pod.annotations == keys


@pytest.mark.slow
def test_mistyped_year_evicts_nothing_and_keeps_new_pods_off_until_it_is_mended(cluster):
    cluster.add_nodes(1).serve()
    running = cluster.submit("running").runs()

    cluster.annotate_node("n0", {KEY: "2021-01-12T08:00Z: fans"})

    cluster.warns("the node gets no new pods")
    new = cluster.submit("new").waits("Unschedulable", "annotation is mended")
    cluster.annotate_node("n0", {KEY: None})
    new.runs()
    assert running.is_untouched


@pytest.mark.slow
def test_drain_says_what_it_may_fail_and_what_the_policy_still_holds(cluster):
    work = {"nodes": ["n0"], "start": iso(from_now(86400)), "duration": "1h", "lead_time": "1m"}
    typo = work | {"team": "bb", "start": iso(from_now(2 * 86400))}
    cluster.add_nodes(1).set_policy({"b": {}}, reservations={"pm": work, "lab": typo}).serve()
    # A Job of one pod would be suspended, which counts no failure. One pod of two is evicted.
    for name in ("strict", "lenient"):
        cluster.create("jobs", job(name, 2, forgiving=name == "lenient", labels={"app": name}))
    strict, lenient = (
        [pod.runs() for pod in cluster.pods(2, app=n)] for n in ("strict", "lenient")
    )
    cluster.warns("'bb' is not under teams")

    said = cluster.giveway("drain", "--kubernetes", "node/n0", "--at", "+1h")

    [warning] = [line for line in said.splitlines() if "may not start job" in line]
    assert all(pod.id in warning for pod in strict)
    assert all(pod.id in said and pod.id not in warning for pod in lenient)
    waiting = cluster.submit("endless").waits("HeldByPolicy", "a time limit that ended by")
    assert "(no reason given); it could" in waiting.condition()["message"]
    said = cluster.giveway("drain", "--kubernetes", "--undo", "n0")
    assert "Maintenance 'pm' still takes n0" in said
    for word, saying in (("pm", "is the policy's"), ("10-0-0-1", "there is no node '10-0-0-1'")):
        done = giveway("drain", "--kubeconfig", cluster.plane.kubeconfig, "--undo", word)
        assert saying in done.stderr


@pytest.mark.slow
def test_warning_of_a_short_reservation_ends_when_a_node_joins(cluster):
    start = iso(from_now(3600))
    entry = {"team": "b", "gpus": 4, "start": start, "duration": "2h"}
    cluster.add_nodes(1).set_policy({"b": {}}, reservations={"class": entry}).serve()
    cluster.annotate_node("n0", {KEY: f"{start} for 1h"})
    cluster.warns("from reservation 'class'")

    cluster.add_nodes(1)

    eventually(lambda: "from reservation" not in str(cluster.status()["problems"]))
