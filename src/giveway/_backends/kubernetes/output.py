"""This module reads what a job's pods print, from their kubelets by way of the API server.

Kubernetes keeps a pod's output only for as long as the pod, and does not tell its streams apart.
"""

import asyncio
import concurrent.futures
import contextlib
import heapq
import itertools
import re
import time
from collections.abc import Iterator
from typing import NamedTuple

from giveway._backends.kubernetes.cluster import Cluster
from giveway._backends.kubernetes.states import start_error_of
from giveway._backends.kubernetes.watching import Watcher
from giveway._backends.kubernetes.workloads import MemberPod, WorkloadWithPods
from giveway._backends.outcome_lines import mark_of, pattern_of
from giveway._kube.client.api import ApiError

_STDOUT = 1
_STAMP = re.compile(rb"([0-9]{4}-[-0-9]{5}T[0-9:.]+(?:Z|[-+][0-9:]{5})) ")
_FOLLOW_FOR = 300.0
"""A stream is opened anew after this long, in case its connection has died in silence."""
_READ_WITHIN = 3600.0
_REOPEN_AFTER = 0.5
_CLOSES_WITHIN = 5.0
_BATCHES_AHEAD = 64
_LINES_AT_ONCE = 500


class _Line(NamedTuple):
    """This is a line of output, with the time at which the kubelet says that it was printed."""

    stamp: bytes
    text: bytes


class Outputs:
    """This opens the output of one cluster's jobs."""

    def __init__(self, cluster: Cluster, watcher: Watcher) -> None:
        self.cluster = cluster
        self.watcher = watcher
        self.read_pods: set[str] = set()
        """The uids of the pods whose output has been read, so that their going loses nothing."""

    def open(self, job_id: str, attempt: int, *, with_outcome: bool) -> "PodsOutput":
        return PodsOutput(self, job_id, attempt, with_outcome=with_outcome)


class PodsOutput:
    """This reads one attempt. If that has several pods, each line begins with its pod's rank."""

    def __init__(self, outputs: Outputs, job_id: str, attempt: int, *, with_outcome: bool) -> None:
        self._outputs = outputs
        self._job_id = job_id
        self._attempt = attempt
        self._with_outcome = with_outcome
        self._logs: dict[str, _PodLog] = {}
        self._has_looked = False

    def was_removed(self) -> bool:
        members = self._work().attempts.get(self._attempt, ())
        unread = [member for member in members if member.uid not in self._outputs.read_pods]
        return len(unread) == len(members) and not any(
            _PodLog(self._outputs, member, b"").exists() for member in unread
        )

    def read(self) -> Iterator[tuple[int, bytes]]:
        work = self._work()
        members = work.attempts.get(self._attempt, [])
        self._remark_on_losses(work, members)
        for member in members:
            if member.uid not in self._logs:
                self._logs[member.uid] = _PodLog(self._outputs, member, _label(work, member))
        sources = [self._logs[member.uid].read(member) for member in members]
        mark = None if self._with_outcome else mark_of(work.main_container.get("command", ()))
        unwanted = pattern_of(mark) if mark else None
        texts: list[bytes] = []
        for line in heapq.merge(*sources, key=lambda line: line.stamp):
            if text := unwanted.sub(b"", line.text) if unwanted else line.text:
                texts.append(text)
            if len(texts) == _LINES_AT_ONCE:
                yield _STDOUT, b"".join(texts)
                texts.clear()
        if texts:
            yield _STDOUT, b"".join(texts)

    def _work(self) -> WorkloadWithPods:
        watcher = self._outputs.watcher
        work = watcher.latest(self._job_id).works[0]
        if self._attempt > work.last_attempt and not self._has_looked:
            work = watcher.latest(self._job_id, afresh=True).works[0]
        self._has_looked = True
        return work

    def _remark_on_losses(self, work: WorkloadWithPods, members: list[MemberPod]) -> None:
        what = f"attempt {self._attempt} of job {self._job_id}"
        if not members:
            text = f"the output of {what} is gone: Kubernetes deletes it with a pod that is stopped"
            self._outputs.cluster.remark_once(text)
        elif all(each.is_over for each in members) and len(members) < work.pods_at_once:
            self._outputs.cluster.remark_once(
                f"{what} had {work.pods_at_once:,} pods. The output of all but {len(members):,} "
                "is gone: Kubernetes deletes it with a pod that is stopped"
            )


class _PodLog:
    """This reads one pod's log: first what is there, and from then on through an open stream.

    Only a stream gets the last lines of a pod that is deleted as soon as it has exited.
    """

    def __init__(self, outputs: Outputs, member: MemberPod, label: bytes) -> None:
        self._outputs = outputs
        self._session = outputs.cluster.session
        self._member = member
        self._label = label
        self._batches: asyncio.Queue[list[_Line] | ApiError | None] = asyncio.Queue(_BATCHES_AHEAD)
        self._stream: concurrent.futures.Future[None] | None = None
        self._opened_at: float | None = None
        self._last_stamp = b""
        self._is_complete = False

    def exists(self) -> bool:
        async def probe() -> bool:
            try:
                query = {"container": self._member.container, "limitBytes": "1"}
                await self._session.api.get(f"{self._member.pod.path}/log", query)
            except ApiError as error:
                if error.status == 403:
                    raise
                return False
            return True

        return self._session.run(probe())

    def read(self, member: MemberPod) -> Iterator[_Line]:
        """Yield what is new. `member` is the pod as it was last seen."""
        self._member = member
        if self._is_complete:
            return
        if self._stream:
            yield from self._take(_CLOSES_WITHIN if member.is_over else 0)
        if member.is_over or self._opened_at is None:
            self._open(follow=False)
            self._is_complete = member.is_over
            yield from self._take(_READ_WITHIN)
            if self._is_complete and (error := start_error_of(member)):
                yield _Line(self._last_stamp, self._label + f"{error}\n".encode())
            if not self._is_complete:
                self._opened_at = 0.0
        elif not self._stream and time.monotonic() - self._opened_at > _REOPEN_AFTER:
            self._open(follow=True)

    def _open(self, *, follow: bool) -> None:
        if self._stream:
            self._stream.cancel()
        self._batches = asyncio.Queue(_BATCHES_AHEAD)
        self._opened_at = time.monotonic()
        self._stream = self._session.start(self._fill(self._batches, self._last_stamp, follow))

    async def _fill(
        self, batches: "asyncio.Queue[list[_Line] | ApiError | None]", since: bytes, follow: bool
    ) -> None:
        query = {"container": self._member.container, "timestamps": "true"}
        query["follow"] = str(follow).lower()
        if since:
            query["sinceTime"] = since.decode()
        rest: list[bytes] = []
        path = f"{self._member.pod.path}/log"
        timeout = _FOLLOW_FOR if follow else _READ_WITHIN
        stream = self._session.api.stream(path, timeout, rest.append, **query)
        try:
            async with contextlib.aclosing(stream):
                async for texts in stream:
                    self._outputs.read_pods.add(self._member.uid)
                    lines = [self._line(text, b"\n") for text in texts]
                    # The server rounds `sinceTime` down to a second, and so repeats some lines.
                    if new := [line for line in lines if not since or line.stamp > since]:
                        await batches.put(new)
        except ApiError as error:
            if not follow or error.status == 403:
                await batches.put(error)
        for line in (self._line(text, b"\n" if self._label else b"") for text in rest):
            if not since or line.stamp > since:
                await batches.put([line])
        await batches.put(None)

    def _line(self, text: bytes, end: bytes) -> _Line:
        match = _STAMP.match(text)
        stamp = match[1] if match else b""
        return _Line(stamp, self._label + text[match.end() if match else 0 :] + end)

    def _take(self, patience: float) -> Iterator[_Line]:
        """Yield what the stream has brought. With patience, go on until it closes."""

        async def take() -> list[_Line] | ApiError | None:
            if not self._batches.empty():
                return self._batches.get_nowait()
            with contextlib.suppress(TimeoutError):
                return await asyncio.wait_for(self._batches.get(), patience)
            return []

        # Without patience there is a limit, or a pod that prints fast would starve the others.
        for _ in itertools.count() if patience else range(self._batches.qsize()):
            batch = self._session.run(take())
            if batch is None:
                self._stream = None
            if not batch:
                return
            if isinstance(batch, ApiError):
                self._explain(batch)
                continue
            self._last_stamp = max(self._last_stamp, *(line.stamp for line in batch))
            yield from batch

    def _explain(self, error: ApiError) -> None:
        """Only a missing right is an error. The rest must not cost a job's exit code."""
        member = self._member
        if error.status == 403:
            raise self._session.explain(error)
        was_read = member.uid in self._outputs.read_pods
        if error.status == 400 or (error.status == 404 and was_read):
            return  # Its container has not started, or it was followed until it went.
        why = "Kubernetes has deleted it with the pod" if error.status == 404 else error
        self._outputs.cluster.remark_once(f"the output of pod {member.pod.id} is missing: {why}")


def _label(work: WorkloadWithPods, member: MemberPod) -> bytes:
    has_one_pod = work.spec.get("parallelism", 1) == 1 and work.spec.get("completions", 1) == 1
    if work.kind == "Pod" or (work.kind == "Job" and has_one_pod):
        return b""
    has_rank = work.kind == "Job" and member.rank is not None
    return f"[{member.rank if has_rank else member.pod.metadata.name}] ".encode()
