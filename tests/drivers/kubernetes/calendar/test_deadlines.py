"""A pod's deadline is read, promotes it once, and is reported once, whoever leads."""

import json

import pytest

from tests.drivers.kubernetes.harness.dates import from_now, iso
from tests.drivers.kubernetes.harness.manifests import gang, replicated
from tests.support import eventually

HOUR = 3600
NOTE = "giveway.dev/deadline-note"


def keys(deadline=None, escalate=None, limit="1h", **others):
    if isinstance(deadline, int):
        deadline = iso(from_now(deadline))
    stated = {"deadline": deadline, "escalate": escalate, "time-limit": limit, **others}
    return {f"giveway.dev/{name}": value for name, value in stated.items() if value}


def note_of(pod):
    return json.loads(pod.annotations.get(NOTE, "{}"))


def told(*pods):
    reasons = ("Promoted", "DeadlineAtRisk", "DeadlineMissed")
    return [reason for pod in pods for reason in reasons for _ in pod.events(reason)]


@pytest.mark.slow
def test_bad_keys_keep_a_pod_pending_and_a_past_deadline_does_not(cluster):
    tiers = {"critical": {"teams": ["b"]}, "standard": {"max_time_limit": "2h"}}
    cluster.add_nodes(1).set_policy({"b": {}}, tiers=tiers).serve()
    refused = {
        "has no time zone": keys("2031-01-15 17:00"),
        "does not exist in Europe/Berlin": keys("2031-03-30 02:30 Europe/Berlin"),
        "depends on when it is read": keys("+2h"),
        "'soon' is not a time": keys("soon"),
        "Set giveway.dev/time-limit": keys(HOUR, limit=None),
        "Set giveway.dev/deadline": keys(escalate="standard"),
        "may not use tier 'critical'": keys(HOUR, "critical"),
        "more than tier 'standard' allows": keys(HOUR, "standard", limit="3h"),
    }
    pods = {
        saying: cluster.submit(f"p{number}", 1, "experiment", annotations=annotations)
        for number, (saying, annotations) in enumerate(refused.items())
    }
    late = cluster.submit("late", 1, "experiment", annotations=keys(-HOUR, "experiment"))

    for saying, pod in pods.items():
        pod.waits("InvalidRequest", saying).is_told("FailedScheduling", saying)
    late.runs().is_told("DeadlineMissed")
    late.is_told("Advice", "'experiment' is not above 'experiment'")
    eventually(lambda: cluster.job(late.id).get("deadline"))
    assert cluster.job(late.id)["deadline"]["state"] == "missed"
    story = json.loads(cluster.giveway("why", "--kubernetes", "--json", late.id))
    assert story["deadline"]["state"] == "missed"


@pytest.mark.slow
def test_promotion_and_saved_time_outlast_restarts_and_a_replacement(cluster):
    cluster.add_nodes(1).serve()
    wall = cluster.submit("wall", 8, "critical").runs()
    urgent = keys(HOUR // 2, "standard", checkpoint="on-notice")
    body = replicated("paper", gpus=8, tier="experiment", annotations=urgent)
    cluster.create("deployments", body)
    [first] = cluster.pods(1, app="paper")
    first.is_told("Promoted", "tier standard")
    first.is_told("DeadlineAtRisk")
    eventually(lambda: note_of(first).get("flagged") == "at-risk")

    second_leader = cluster.restart()
    assert "from tier experiment to tier standard" in cluster.giveway(
        "why", "--kubernetes", first.id
    )
    wall.delete()
    record = first.runs().record
    assert (record["traits"]["tier"], record["traits"].get("escalate_to")) == ("standard", None)
    eventually(lambda: from_now(0) > record["started_at"] + 3)
    wall = cluster.submit("wall2", 8, "critical").runs()
    first.goes()

    third_leader = cluster.restart()
    [second] = cluster.pods(1, app="paper")
    eventually(lambda: cluster.job(second.id).get("tier") == "standard")
    assert cluster.job(second.id)["deadline"]["promoted_from"] == "experiment"
    wall.delete()
    record = second.runs().record
    second.is_told("Scheduled")
    assert record["traits"]["tier"] == "standard"
    assert record["time_saved"] == record["time_run"] >= 2
    assert told(first, second) == ["Promoted", "DeadlineAtRisk"]
    assert "promoted" not in second_leader.log + third_leader.log


@pytest.mark.slow
def test_pod_is_told_as_soon_as_the_forecast_has_it_late(cluster):
    cluster.add_nodes(1).serve()
    cluster.submit("wall", 8, "critical", annotations=keys(limit="9h")).runs()

    paper = cluster.submit("paper", 8, "experiment", annotations=keys(5 * HOUR))

    paper.is_told("DeadlineAtRisk", "it ends too late")
    eventually(lambda: cluster.job(paper.id).get("deadline", {}).get("state") == "at-risk")


def test_promoted_gang_preempts_and_its_new_pod_joins_in_the_new_tier(cluster):
    cluster.add_nodes(1).serve()
    blocker = cluster.submit("blocker", 8, "standard", team="b").runs()
    member = {"tier": "experiment", "labels": gang("g", 2)}
    head = cluster.submit("head", 4, annotations=keys(HOUR + 4, "critical"), **member)
    worker = cluster.submit("worker", 4, **member)

    worker.runs()

    blocker.goes()
    assert head.runs().record["protected"]
    worker.delete().goes()
    again = cluster.submit("again", 4, **member).runs()
    assert (again.record["traits"]["tier"], again.record["protected"]) == ("critical", True)
    again.is_told("Scheduled")
    assert (len(head.events("Promoted")), again.events("Promoted")) == (1, [])


@pytest.mark.slow
def test_running_pod_is_promoted_and_a_note_gains_no_other_tier(cluster):
    cluster.add_nodes(1).set_policy({"b": {}}, tiers={"critical": {"teams": ["b"]}}).serve()
    deadline = from_now(9 * HOUR)
    claim = {NOTE: json.dumps({"deadline": deadline, "promoted_to": "critical"})}

    climber = cluster.submit(
        "climber", 1, "experiment", annotations=keys(iso(deadline), "standard") | claim
    )
    honest = cluster.submit("honest", 1, "experiment", annotations=keys(HOUR + 4, "standard"))

    assert climber.runs().record["traits"]["tier"] == "experiment"
    eventually(lambda: honest.runs().record["traits"]["tier"] == "standard")
    honest.is_told("Promoted")


@pytest.mark.slow
def test_gang_that_is_cleared_keeps_its_promotion_and_misses_its_deadline_once(cluster):
    cluster.add_nodes(1).serve()
    urgent = keys(8, "standard", checkpoint="on-notice")
    member = {"gpus": 4, "tier": "experiment", "annotations": urgent}
    cluster.create("deployments", replicated("g", 2, gang("g", 2), **member))
    first = [pod.runs() for pod in cluster.pods(2, app="g")]
    first[0].is_told("DeadlineMissed")

    cluster.annotate_node("n0", {"giveway.dev/maintenance": iso(from_now(-1))})
    [pod.goes() for pod in first]
    second = [pod.waits("HeldByPolicy") for pod in cluster.pods(2, app="g")]
    cluster.restart()
    cluster.annotate_node("n0", {"giveway.dev/maintenance": None})

    for pod in second:
        record = pod.runs().record
        pod.is_told("Scheduled")
        assert record["traits"]["tier"] == "standard"
        assert record["time_saved"] == record["time_run"] > 0
    assert told(first[0]) == ["Promoted", "DeadlineAtRisk", "DeadlineMissed"]
    assert told(*second) == []


@pytest.mark.slow
def test_gang_with_two_deadlines_is_told(cluster):
    cluster.add_nodes(1).serve()

    pods = [
        cluster.submit(f"m{n}", labels=gang("g", 2), annotations=keys(n * HOUR)) for n in (2, 3)
    ]

    pods[0].waits("InvalidRequest", "differ in deadline")


@pytest.mark.slow
def test_deadline_of_one_pod_leaves_the_time_limit_of_its_gang_alone(cluster):
    cluster.add_nodes(1).set_policy(tiers={"standard": {"max_time_limit": "2h"}}).serve()

    def worker_of(name, limit, escalate=None):
        member = {"tier": "experiment", "labels": gang(name, 2)}
        cluster.submit(
            f"{name}-launcher", 0, annotations=keys(99 * HOUR, escalate, "15s"), **member
        )
        return cluster.submit(f"{name}-worker", 1, annotations=keys(limit=limit), **member)

    traits = worker_of("long", "6h").runs().record["traits"]

    assert traits["time_limit"] == 6 * HOUR
    assert traits["deadline"] > from_now(98 * HOUR)
    worker_of("endless", None).waits("InvalidRequest", "time-limit on all of its pods")
    worker_of("climber", "6h", "standard").waits("InvalidRequest", "more than tier 'standard'")


@pytest.mark.slow
def test_bound_pod_is_told_that_its_deadline_cannot_change(cluster):
    cluster.add_nodes(1).serve()
    urgent = keys(HOUR // 2, "standard")
    same = cluster.submit("same", 1, "experiment", annotations=urgent).runs()
    same.is_told("Promoted")
    changes = [keys(2 * HOUR), keys("soon"), {"giveway.dev/deadline": None}]
    pods = [cluster.submit(f"p{n}", annotations=keys(9 * HOUR)).runs() for n in range(3)]

    for pod, change in zip(pods, changes, strict=True):
        pod.patch(annotations=change)

    for pod in pods:
        pod.is_told("Advice", "new-deadline")
    assert not same.events("Advice")
    assert cluster.schedulers[0].log.count("is promoted to tier standard") == 1


@pytest.mark.slow
def test_why_gives_the_deadline_of_a_waiting_gang_for_each_of_its_pods(cluster):
    cluster.add_nodes(1).serve()
    cluster.submit("wall", 8, "critical").runs()
    deadline = from_now(9 * HOUR)
    cluster.submit("head", labels=gang("g", 2), annotations=keys(iso(deadline)))
    worker = cluster.submit("worker", labels=gang("g", 2), annotations=keys())

    def shown():
        return json.loads(cluster.giveway("why", "--kubernetes", "--json", worker.id))["deadline"]

    assert eventually(shown)["at"] == deadline
