"""A pod's output comes whole and once, or a remark says what is missing.

A script stands in for the kubelet's answers. test_real_logs.py has the main cases on a real one.
"""

import asyncio
import json
import threading
from types import SimpleNamespace

import pytest

from giveway._backends.kubernetes import watching
from giveway._backends.kubernetes.cluster import Cluster
from giveway._backends.kubernetes.logs import pod_log
from giveway._backends.kubernetes.logs.output import Outputs
from giveway._backends.kubernetes.targets import Target
from giveway._backends.kubernetes.workloads import MemberPod, WorkloadWithPods
from giveway._kube.client.api import ApiError
from giveway._protocol.errors import UserError

ID = "5e" * 32
WENT = f'rpc error: code = NotFound desc = no container "{ID}": not found'
REMOVED = f"unable to retrieve container logs for containerd://{ID}"
NO_WATCHER = "failed to create fsnotify watcher: too many open files"
STARTING = ApiError(400, "container main is waiting to start: ContainerCreating")
LOST = ApiError(400, "container main is terminated")
DELETED = ApiError(404, "pod not found")
UNREACHABLE = ApiError(500, "connection refused")
HANGS = object()
CUT_SHORT = "the last lines of pod a/p may be missing: "
MISSING = "the output of pod a/p is missing: "


def at(second, text, zone="Z"):
    return f"2027-01-01T08:00:{second:012.9f}{zone} {text}"


ONE, TWO, THREE = at(1.1, "one\n"), at(2.1, "two\n"), at(3.1, "three\n")


def a_pod(name="p", phase="Running", **state):
    status = {"phase": phase, "containerStatuses": [{"name": "main", "state": state}]}
    pod = {
        "metadata": {"name": name, "namespace": "a", "uid": name},
        "spec": {"nodeName": "n0", "containers": [{"name": "main"}]},
        "status": status,
    }
    return MemberPod(json.dumps(pod).encode())


def a_job(*members):
    spec = {"template": {"spec": {"containers": [{}]}}}
    document = {"metadata": {"name": "j", "namespace": "a", "uid": "j"}, "spec": spec}
    return Target("a/j", [WorkloadWithPods("Job", "", document, list(members))])


@pytest.fixture
def connection(tmp_path):
    """This has a real session, which sends nothing."""
    config = {
        "current-context": "c",
        "clusters": [{"name": "c", "cluster": {"server": "http://cluster.invalid"}}],
        "users": [{"name": "c", "user": {"token": "t"}}],
        "contexts": [{"name": "c", "context": {"cluster": "c", "user": "c"}}],
    }
    (tmp_path / "kubeconfig").write_text(json.dumps(config))
    remarks = []
    cluster = Cluster(tmp_path / "kubeconfig", None, None, remarks.append)
    cluster.remarks = remarks
    return cluster


class Reader:
    """This reads a pod whose kubelet gives these answers in turn. Each is one part, or a list."""

    def __init__(self, cluster, answers):
        self.answers = list(answers)
        self.pod = a_pod()
        cluster.session.api.stream = self._stream
        watcher = SimpleNamespace(latest=lambda _: a_job(self.pod))
        self.output = Outputs(cluster, watcher).open("a/j", 1, with_outcome=False)

    async def _stream(self, path, timeout, on_rest, **query):
        answer = self.answers.pop(0) if self.answers else DELETED
        for part in answer if isinstance(answer, list) else [answer]:
            if part is HANGS:
                await asyncio.Event().wait()
            if isinstance(part, ApiError):
                raise part
            *lines, rest = part.encode().split(b"\n")
            yield lines
            on_rest(rest)

    def read(self):
        return b"".join(data for _, data in self.output.read()).decode()

    def follow_until_it_goes(self):
        text = ""
        while self.answers:
            text += self.read()
        self.pod = a_pod(phase="Failed", terminated={"exitCode": 143})
        self.pod.is_gone = True
        return text + self.read()


@pytest.fixture(autouse=True)
def _no_pauses(monkeypatch):
    monkeypatch.setattr(pod_log, "_REOPEN_AFTER", 0)


WHOLE = {
    "it exits": ([STARTING, ONE + TWO], "one\ntwo\n"),
    "it is silent": ([STARTING, ""], ""),
    "it is removed as it exits": ([STARTING, ONE + WENT], "one\n"),
    "and in mid-line": ([STARTING, ONE + at(2, "tw") + WENT], "one\ntw"),
    "it is removed later": ([STARTING, ONE, REMOVED], "one\n"),
    "the stream breaks": ([ONE, [ONE + TWO, UNREACHABLE], TWO + THREE], "one\ntwo\nthree\n"),
    "a node cannot follow": ([STARTING, ONE + NO_WATCHER, ONE + TWO], "one\ntwo\n"),
    "lines share a stamp": ([ONE, ONE + ONE + TWO], "one\none\ntwo\n"),
    "stamps are out of order": ([at(1.5, "out\n"), at(1.5, "out\n") + ONE], "out\none\n"),
    "a line comes in parts": (
        [ONE + at(2.1, "t"), ONE + at(2.1, "tw"), ONE + TWO],
        "one\ntwo\n",
    ),
    "a long line's end comes again": ([ONE + TWO, "ne\n" + TWO + THREE], "one\ntwo\nthree\n"),
    "a container restarts": ([STARTING, ONE, THREE], "one\nthree\n"),
    "there are no stamps": (["one\n", "one\ntwo\n"], "one\ntwo\n"),
}
IN_PART = {
    "it goes before it is followed": ([ONE], "one\n", CUT_SHORT + "Kubernetes has deleted"),
    "it goes between two streams": ([STARTING, [ONE, UNREACHABLE]], "one\n", CUT_SHORT),
    "its node is lost": ([STARTING, ONE, UNREACHABLE], "one\n", CUT_SHORT),
    "a node never follows": ([STARTING, ONE + NO_WATCHER], "one\n", CUT_SHORT),
    "it goes before it is read": ([STARTING, REMOVED], "", MISSING),
    "its log is rotated": ([ONE, THREE], "one\nthree\n", "lines of pod a/p may be missing: its"),
}


@pytest.mark.parametrize(("answers", "printed"), WHOLE.values(), ids=WHOLE)
def test_each_line_comes_once_with_no_remark(connection, answers, printed):
    assert Reader(connection, answers).follow_until_it_goes() == printed
    assert connection.remarks == []


@pytest.mark.parametrize(("answers", "printed", "said"), IN_PART.values(), ids=IN_PART)
def test_what_cannot_be_had_is_said_to_be_missing(connection, answers, printed, said):
    assert Reader(connection, answers).follow_until_it_goes() == printed
    [remark] = connection.remarks
    assert remark.startswith(said)


def test_a_stream_that_never_closes_is_given_up_with_a_remark(connection, monkeypatch):
    monkeypatch.setattr(pod_log, "_CLOSES_WITHIN", 0.05)

    assert Reader(connection, [ONE, HANGS]).follow_until_it_goes() == "one\n"
    assert connection.remarks == [CUT_SHORT + "Kubernetes has deleted its log"]


@pytest.mark.parametrize(("answer", "why"), [(REMOVED, f"its node says: {REMOVED}"), (LOST, LOST)])
def test_an_ended_pod_whose_container_was_removed_has_lost_its_output(connection, answer, why):
    async def get(path, query):
        if isinstance(answer, ApiError):
            raise answer
        return answer.encode()

    connection.session.api.get = get
    reader = Reader(connection, [answer])
    reader.pod = a_pod(phase="Succeeded", terminated={"exitCode": 0})

    assert (reader.read(), reader.output.was_removed()) == ("", True)
    assert connection.remarks == [f"{MISSING}{why}"]


def test_a_container_that_never_started_has_lost_nothing(connection):
    reader = Reader(connection, [STARTING])
    reader.pod = a_pod(phase="Failed", waiting={"reason": "PodInitializing"})

    assert (reader.read(), connection.remarks) == ("", [])


def test_a_pod_that_its_kubelet_has_yet_to_hear_of_has_lost_nothing(connection):
    reader = Reader(connection, [DELETED, DELETED, STARTING, ONE])
    reader.pod.states.clear()

    assert (reader.follow_until_it_goes(), connection.remarks) == ("one\n", [])


def test_a_missing_right_is_an_error(connection):
    with pytest.raises(UserError, match="Grant that right"):
        Reader(connection, [ApiError(403, "forbidden")]).read()


def test_ctrl_c_in_the_middle_of_a_read_loses_no_line(connection, monkeypatch):
    class Interrupting:
        """This pattern is applied to each line, and is interrupted at the second."""

        def sub(self, _, text):
            if text == b"two\n":
                raise KeyboardInterrupt
            return text

    reader = Reader(connection, [ONE + TWO + THREE])
    with monkeypatch.context() as patch:
        patch.setattr("giveway._backends.kubernetes.logs.output.mark_of", lambda _: "a mark")
        patch.setattr(
            "giveway._backends.kubernetes.logs.output.pattern_of", lambda _: Interrupting()
        )
        with pytest.raises(KeyboardInterrupt):
            reader.read()

    assert reader.read() == "one\ntwo\nthree\n"


def test_ctrl_c_while_lines_are_printed_repeats_none(connection, monkeypatch):
    monkeypatch.setattr("giveway._backends.kubernetes.logs.output._LINES_AT_ONCE", 2)
    reader = Reader(connection, [ONE + TWO + THREE])
    reading = reader.output.read()

    _, printed = next(reading)
    reading.close()

    assert (printed, reader.read()) == (b"one\ntwo\n", "three\n")


def test_a_look_that_was_overtaken_does_not_take_a_new_pod_for_gone(connection, monkeypatch):
    pods, has_listed, may_end = [], threading.Event(), asyncio.Event()

    async def find(finder, job_id):
        found = a_job(*map(a_pod, pods))
        if pods == ["old"] and watch.target.works:
            has_listed.set()
            await may_end.wait()
        return found

    async def release():
        may_end.set()

    monkeypatch.setattr(watching.Finder, "find", find)
    session, watch = connection.session, watching.Watch(connection, "a/j")
    pods.append("old")
    session.run(watch.look())
    slow_look = session.start(watch.look())
    has_listed.wait()
    pods.append("new")
    session.run(watch.look())

    session.run(release())

    members = slow_look.result().works[0].members
    assert {each.uid: each.is_gone for each in members} == {"old": False, "new": False}
