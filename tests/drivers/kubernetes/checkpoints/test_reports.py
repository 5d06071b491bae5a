"""Pods report their checkpoints, with tokens that the API server has made and checks."""

import http.client
import json
import sys

import pytest

from tests.checkpoint.runs import EXAMPLES, need, python, story
from tests.drivers.kubernetes.harness.budgets import budget
from tests.drivers.kubernetes.harness.containers import Container, token_for
from tests.drivers.kubernetes.harness.manifests import gang, replicated
from tests.support import assert_refused, eventually, free_port, giveway

ON_NOTICE = {"giveway.dev/checkpoint": "on-notice"}
LONG_GRACE = {"grace": "1h"}
LOOP = [sys.executable, EXAMPLES / "train_loop.py", "100000"]


class Endpoint:
    """This is a client for the scheduler's checkpoint endpoint, on a port that it picks."""

    def __init__(self, cluster, preemption=LONG_GRACE):
        self._cluster = cluster.set_policy(preemption=preemption)
        self._port = free_port()
        self.flag = f"--reports=127.0.0.1:{self._port}"

    def post(self, token, what="saved", body=""):
        connection = http.client.HTTPConnection("127.0.0.1", self._port)
        headers = {"Authorization": f"Bearer {token}"} if token else {}
        connection.request("POST", f"/v1/{what}", body, headers)
        answer = connection.getresponse()
        said = answer.status, answer.read().decode()
        connection.close()
        return said

    def hears(self, pod, what="saved", **report):
        token = token_for(self._cluster, pod)
        eventually(lambda: self.post(token, what, json.dumps(report))[0] == 204)


def serve(cluster, nodes=1, gpus=1, **how):
    endpoint = Endpoint(cluster.add_nodes(nodes, gpus), **how)
    cluster.serve(endpoint.flag)
    return endpoint


def shown(cluster, pod):
    return json.loads(cluster.giveway("why", pod.id, "--json"))


def test_a_pod_is_evicted_once_it_has_saved_and_waits_for_that(cluster):
    serve(cluster)
    cluster.create("deployments", replicated("train", tier="standard", annotations=ON_NOTICE))
    with Container(cluster, *cluster.pods(1, app="train"), LOOP) as first:
        first.prints("step 3")

        urgent = cluster.submit("urgent", 1, "critical").runs()

    assert (first.process.returncode, first.exited_before_its_eviction) == (75, False)
    urgent.ends()
    with Container(cluster, *cluster.pods(1, app="train"), LOOP) as second:
        steps = story(first.log + second.prints("step", 3).log)
        assert steps == [f"step {n}" for n in range(1, len(steps) + 1)]
        report = shown(cluster, second.pod)
        assert (report["at_notice"], report["save_seconds"] > 0) == ("saved", True)


@pytest.mark.slow
def test_a_pod_that_has_saved_waits_for_its_gang_and_goes_on_if_that_is_spared(cluster):
    endpoint = serve(cluster, gpus=2)
    pods = [
        cluster.submit(n, labels=gang("g", 2) | {"x": "1"}, annotations=ON_NOTICE) for n in "ab"
    ]
    [pod.runs() for pod in pods]
    allow = budget(cluster, 2, x="1")
    with Container(cluster, pods[0], LOOP) as container:
        container.prints("step 3")
        cluster.submit("urgent", 2, "critical")
        eventually(lambda: pods[0].record.get("saved_on_notice"))
        stopped_at = len(story(container.log))
        cluster.settle()
        assert not any("deletionTimestamp" in pod.read()["metadata"] for pod in pods)

        allow(0)
        endpoint.hears(pods[1])

        container.prints("the notice is withdrawn").prints(f"step {stopped_at + 1}\n")


@pytest.mark.slow
def test_two_pods_agree_though_one_alone_has_notice(cluster):
    need("torch")
    serve(cluster, gpus=2)
    core = cluster.submit("core", labels=gang("g", 1), annotations=ON_NOTICE).runs()
    spare = cluster.submit("spare", labels=gang("g", 1), annotations=ON_NOTICE)
    command = [*python(), EXAMPLES / "train_pytorch.py", "100000"]
    world = {"MASTER_ADDR": "127.0.0.1", "MASTER_PORT": str(free_port()), "WORLD_SIZE": "2"}
    with (
        Container(cluster, core, command, RANK="0", **world) as first,
        Container(cluster, spare, command, RANK="1", **world) as second,
    ):
        first.prints("step 3 ")

        cluster.submit("urgent", 1, "critical").runs()

        assert (second.process.wait(), second.exited_before_its_eviction) == (75, False)
        assert (first.process.wait(), core.is_untouched) == (75, True)
    [last] = sorted((cluster.folder / "checkpoints").glob("save-*"))[-1:]
    assert last.name.endswith(f"-step-{len(story(first.log))}")


@pytest.mark.slow
def test_the_victim_is_the_pod_that_saves_faster_also_for_a_new_leader(cluster):
    endpoint = serve(cluster, gpus=2)
    older, newer = (cluster.submit(name, annotations=ON_NOTICE).runs() for name in "ab")
    endpoint.hears(older, seconds=1)
    endpoint.hears(newer, seconds=500)
    eventually(lambda: all(pod.record.get("saving") for pod in (older, newer)))
    cluster.restart()

    cluster.submit("urgent", 1, "critical")

    eventually(lambda: older.notice)
    assert newer.is_untouched
    assert "and took 8m" in cluster.giveway("why", newer.id)


@pytest.mark.slow
def test_a_save_that_is_not_to_stop_on_does_not_end_the_grace(cluster):
    endpoint = serve(cluster)
    victim = cluster.submit("victim", annotations=ON_NOTICE).runs()
    urgent = cluster.submit("urgent", 1, "critical")
    eventually(lambda: victim.notice)

    endpoint.hears(victim, continues=True)
    endpoint.hears(victim, ago=600)
    cluster.settle()

    assert "deletionTimestamp" not in victim.read()["metadata"]
    endpoint.hears(victim)
    urgent.runs()


@pytest.mark.slow
@pytest.mark.parametrize(
    ("reports", "event", "outcome", "remark"),
    [
        (True, "DidNotSave", "unsaved", "did not save on notice"),
        (False, "NoSaveReported", "unreported", "reported no save on notice"),
    ],
)
def test_a_pod_that_claims_to_save_and_does_not_is_shown(cluster, reports, event, outcome, remark):
    endpoint = serve(cluster, preemption={"grace": 1})
    cluster.create("deployments", replicated("train", tier="standard", annotations=ON_NOTICE))
    [first] = cluster.pods(1, app="train")
    if first.runs() and reports:
        endpoint.hears(first, "watching")

    cluster.submit("urgent", 1, "critical").runs().ends()

    first.is_told(event)
    [second] = cluster.pods(1, app="train")
    assert shown(cluster, second.runs())["at_notice"] == outcome
    eventually(lambda: remark in " ".join(cluster.giveway("status").split()))


@pytest.mark.slow
@pytest.mark.parametrize(("exit_code", "outcome"), [(137, "unsaved"), (0, "unreported")])
def test_a_pod_that_reports_nothing_is_judged_by_its_exit_code(cluster, exit_code, outcome):
    serve(cluster, preemption={"grace": 1})
    cluster.create("deployments", replicated("train", tier="standard", annotations=ON_NOTICE))
    [first] = cluster.pods(1, app="train")
    [container] = cluster.api.call("GET", first.runs().path)["spec"]["containers"]
    ended = {"name": container["name"], "state": {"terminated": {"exitCode": exit_code}}}
    cluster.api.patch(f"{first.path}/status", {"status": {"containerStatuses": [ended]}})

    cluster.submit("urgent", 1, "critical").runs().ends()

    first.is_told("DidNotSave" if exit_code else "NoSaveReported")
    [second] = cluster.pods(1, app="train")
    assert shown(cluster, second.runs())["at_notice"] == outcome
    assert "giving way" in cluster.giveway("why", first.goes().id).splitlines()[0]


def test_only_a_pods_own_token_for_giveway_is_taken(cluster):
    endpoint = serve(cluster)
    pod = cluster.submit("ours").runs()
    foreign = cluster.submit("foreign", 0, schedulerName="another")
    gone = cluster.submit("gone", 0).runs()
    stale = token_for(cluster, gone)
    good = token_for(cluster, pod)
    gone.delete().goes()
    cluster.submit("gone", 0).runs()
    of_no_pod = cluster.plane.token_of("default", pod.namespace, audiences=["giveway"])

    for token in (None, "nonsense", token_for(cluster, pod, audience=None), of_no_pod, stale):
        assert endpoint.post(token)[0] == 401
    assert endpoint.post(token_for(cluster, foreign))[0] == 404
    for body in ("{", "[]", '{"seconds": -1}', '{"seconds": NaN}', '{"continues": "no"}'):
        assert endpoint.post(good, body=body)[0] == 400
    assert endpoint.post(good, body=" " * 5000)[0] == 413
    assert "saving" not in pod.record
    assert endpoint.post(good) == (204, "")
    eventually(lambda: "saving" in pod.record)


@pytest.mark.slow
def test_a_replica_that_stands_by_turns_reports_away(cluster):
    serve(cluster)
    standby = Endpoint(cluster)
    cluster.start(standby.flag).says("standing by")

    status, said = standby.post(token_for(cluster, cluster.submit("ours").runs()))

    assert (status, "is not the leader" in said) == (503, True)


@pytest.mark.parametrize(
    ("words", "said"),
    [
        (["--reports=:8082"], "Add --reports-url"),
        (["--reports-url=http://giveway"], "needs --reports"),
        (["--reports=:8082", "--reports-url=giveway:8082"], "http://HOST:PORT"),
    ],
)
def test_an_address_that_pods_could_not_use_is_refused(plane, words, said):
    assert_refused(giveway("serve", f"--kubeconfig={plane.kubeconfig}", *words), said)
