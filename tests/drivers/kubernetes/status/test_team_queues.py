"""A team lead with rights in one namespace sees their team by kubectl, and nobody else's work."""

import json
import re
import shlex
import time
from datetime import datetime

import pytest
from msgspec.structs import replace

from giveway._drivers.kubernetes.status.team_queue_writer import object_name
from giveway._drivers.kubernetes.status.team_queues import says_the_same, without_other_namespaces
from giveway._kube.objects.teams import TeamQueueStatus, WaitingWorkload
from tests.drivers.kubernetes.harness.client import path_of
from tests.drivers.kubernetes.harness.kubectl import kubectl
from tests.drivers.kubernetes.harness.manifests import gang, job
from tests.manual.pages import block
from tests.support import eventually

QUEUES = "giveway.dev/v1/teamqueues"


def shown(cluster, team, namespace=None):
    found = cluster.api.get(path_of(QUEUES, cluster.namespace(namespace or team), team))
    return (found or {}).get("status", {})


def writes(cluster):
    """The API server's own count, which includes the writes that change nothing."""
    counted = r'^apiserver_request_total\{.*"teamqueues".*verb="(?:APPLY|DELETE)".* (\d+)$'
    return sum(map(int, re.findall(counted, cluster.api.get("/metrics"), re.MULTILINE)))


def grant(cluster, user, role):
    binding = {
        "metadata": {"name": user},
        "roleRef": {"kind": "ClusterRole", "name": role},
        "subjects": [{"kind": "User", "name": user}],
    }
    cluster.create("rolebindings", binding)


def test_a_lead_sees_their_queue_and_it_is_written_only_when_it_changes(cluster):
    for left in cluster.api.items(QUEUES):  # Those of earlier tests would be counted as writes.
        cluster.api.delete(path_of(QUEUES, left["metadata"]["namespace"]))
    teams = {"a": {"guarantee": 6, "namespaces": ["a", "a2"]}, "b": {"guarantee": 2}}
    cluster.add_nodes(1).set_policy(teams, {"min_runtime": "40m"}).serve()
    namespace = cluster.namespace()
    hour = {"giveway.dev/time-limit": "1h"}
    for role in ("view", "edit", "admin"):
        grant(cluster, role, role)
    cluster.submit("secret-run", 6, team="b", annotations=hour).runs()
    cluster.submit("own", 2, annotations=hour).runs()
    ahead = cluster.submit("secret-next", 4, team="a2", annotations=hour).waits("Unschedulable")
    time.sleep(1)  # A new leader knows the age of a pod only to the second.
    cluster.create("jobs", job("train", gpus=4, annotations=hour))
    cluster.submit("wrong", 1, "no-such-tier")
    cluster.submit("half", 1, labels=gang("pair", 2))

    def first():
        return next(iter(shown(cluster, "a").get("workloads", ())), {})

    eventually(lambda: first().get("place") == 2, lambda: shown(cluster, "a"))

    def as_lead(*words, role="view"):
        return kubectl(cluster.plane, f"--as={role}", f"--namespace={namespace}", *words)

    head, row = (line.split() for line in as_lead("get", "teamqueues").splitlines())
    columns = dict(zip(head, row, strict=True))
    start = datetime.fromisoformat(columns.pop("START")).timestamp()
    assert time.time() + 1800 < start < time.time() + 3 * 3600
    assert list(columns.values()) == [
        "a",
        "6",
        "2",
        "3",
        "job/train",
        "2",
        "standard",
        "min-runtime",
    ]
    command = block("kubernetes/teams", "jsonpath={range").replace("\\\n", "")
    listed = as_lead(*shlex.split(command.replace("fraud", "a"))[1:], role="edit").splitlines()
    assert {line.split("\t")[0]: line.split("\t")[3] for line in listed} == {
        "job/train": "min-runtime",
        "pod/wrong": "InvalidRequest",
        "gang/pair": "WaitingForGang",
    }
    everything = as_lead("get", "teamqueues", "-o=json", role="admin")
    assert "able to preempt job (elsewhere) in " in everything
    assert "secret" not in everything
    assert "Forbidden" in as_lead("get", "teamqueues", "-n", ahead.namespace)
    assert "Forbidden" in as_lead("delete", "teamqueue", "a", role="admin")

    # Neither time nor a new leader brings a write.
    eventually(lambda: shown(cluster, "a", "a2")["workloads"][0].get("place") == 1)
    eventually(lambda: shown(cluster, "b")["used"] == 6)
    eventually(lambda: len(cluster.api.items(QUEUES, cluster.namespace("b"))) == 1)
    before, statuses = writes(cluster), [each["status"] for each in cluster.api.items(QUEUES)]
    cluster.schedulers[-1].kill()
    cluster.api.patch(path_of("configmaps", "giveway-system", "giveway-status"), {"data": None})
    cluster.restart()
    eventually(lambda: "outlooks.json" in str(cluster.api.items("configmaps", "giveway-system")))
    time.sleep(2)
    assert [each["status"] for each in cluster.api.items(QUEUES)] == statuses
    assert writes(cluster) == before

    # A burst in two namespaces is one write a second for the team, and the list has an end.
    began_at = time.monotonic()
    for number in range(60):
        cluster.submit(f"more-{number}", 4, team="a" if number % 10 else "a2", annotations=hour)
    eventually(lambda: shown(cluster, "a")["waiting"] + shown(cluster, "a", "a2")["waiting"] == 64)
    assert 2 <= writes(cluster) - before <= time.monotonic() - began_at + 1
    assert len(shown(cluster, "a")["workloads"]) == 50

    # What is deleted comes back, and a namespace that leaves a team no longer sees it.
    cluster.api.delete(path_of(QUEUES, cluster.namespace("b"), "b"))
    eventually(lambda: shown(cluster, "b"))
    cluster.set_policy(teams | {"a": {}}, {"min_runtime": "40m"})
    eventually(lambda: not shown(cluster, "a", "a2"))
    eventually(lambda: shown(cluster, ahead.namespace, "a2").get("waiting") == 7)


@pytest.mark.slow
def test_what_is_on_hold_is_never_shown_as_next_while_another_is_queued(cluster):
    cluster.add_nodes(1).set_policy({"a": {}}).serve()
    cluster.submit("running", 8).runs()
    cluster.submit("held", 1, annotations={"giveway.dev/hold": "true"}).waits("OnHold")
    eventually(lambda: shown(cluster, "a").get("waiting") == 1)

    cluster.submit("queued", 1)

    status = eventually(lambda: (found := shown(cluster, "a"))["waiting"] == 2 and found)
    assert [each["name"] for each in status["workloads"]] == ["pod/queued", "pod/held"]


def test_only_the_namespaces_own_names_are_left_in_a_reason():
    reason = "jobs a/one, ab/two, b/jobset/x%40y and b/z; budget b/web (no topology.io/zone) b/c.d."

    assert without_other_namespaces(reason, "a") == (
        "jobs a/one, (elsewhere), (elsewhere) and (elsewhere); "
        "budget (elsewhere) (no topology.io/zone) (elsewhere)."
    )


@pytest.mark.parametrize(
    ("change", "is_news"),
    [
        ({"message": "it preempts a/b in 59s"}, False),
        ({"message": "it preempts a/c in 4m 59s"}, True),
        ({"estimated_start": "1970-01-01T01:05:00Z"}, False),
        ({"estimated_start": "1970-01-01T01:10:00Z"}, True),
        ({"estimated_start": None}, True),
        ({"place": 2}, True),
    ],
)
def test_countdowns_and_drift_are_no_news(change, is_news):
    old = WaitingWorkload("pod/p", 1, 1, "min-runtime", "it preempts a/b in 4m 59s", place=1)
    old = replace(old, estimated_start="1970-01-01T01:00:00Z")
    one, two = (
        TeamQueueStatus("a", 0, 0, 0, 0, 1, workloads=(each,))
        for each in (old, replace(old, **change))
    )

    assert says_the_same(one, two, date=0) != is_news


def test_any_team_has_a_name_of_its_own():
    teams = ["ml.a-1", "ML_A", "ml_a", "namespace:x", "研究", "a" * 300]

    names = [object_name(team) for team in teams]

    assert names[0] == teams[0]
    assert len(set(names)) == len(teams), json.dumps(names)
    assert all(re.fullmatch(r"[a-z0-9][a-z0-9.-]{0,61}[a-z0-9]", name) for name in names)
