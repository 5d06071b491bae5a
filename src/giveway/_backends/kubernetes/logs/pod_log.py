"""This module reads one pod's log from its kubelet, and says if a part of it could not be had.

A kubelet answers 200 before it opens the log, so it writes any later error into the answer, with no
stamp and no line end. It removes a deleted pod's log about a second after the container has exited,
so only a stream that is open by then is sure to get the last lines.
"""

import asyncio
import concurrent.futures
import contextlib
import math
import re
import time
from collections import Counter, deque
from collections.abc import Iterator
from datetime import datetime
from typing import NamedTuple

from giveway._backends.kubernetes.cluster import Cluster
from giveway._backends.kubernetes.states import start_error_of
from giveway._backends.kubernetes.workloads import MemberPod
from giveway._kube.client.api import ApiError
from giveway._protocol.quoting import one_line

_STAMP = re.compile(rb"([0-9]{4}-[-0-9]{5}T[0-9:.]+(?:Z|[-+][0-9:]{5})) ")
_TO_THE_SECOND = len("2027-01-01T00:00:00")
_CONTAINER_WENT = re.compile(rb"rpc error: code = \w+ desc = .{,200}[0-9a-f]{64}.{,200}$")
"""This matches the error that a kubelet adds to a whole log, if the container has been removed."""
_DELETED = "Kubernetes has deleted its log"
_FOLLOW_FOR = 300.0
"""A stream is opened anew after this long, in case its connection has died in silence."""
_READ_WITHIN = 3600.0
_REOPEN_AFTER = 0.5
_CLOSES_WITHIN = 10.0
_BATCHES_AHEAD = 64
_PAUSE = 0.02
_BYTES_TO_PROBE = 64


class Line(NamedTuple):
    """This is a line of output, with the time at which the kubelet says that it was printed."""

    stamp: bytes
    text: bytes


class _Position:
    """This is how far a log has been read.

    A kubelet can begin only at a whole second, so a new request repeats that second's lines.
    Lines can share a stamp, and those of two streams can be out of order, so they are counted.
    """

    def __init__(self) -> None:
        self.since = b""
        """A stamp of the latest second."""
        self.stamps: Counter[bytes] = Counter()
        """Those of the whole lines that have been read since that second began."""
        self.unended: Line | None = None
        """The start of a line that has been read without its end."""

    def advance(self, line: Line) -> bytes:
        """Go past a line, and return the part of its text that had not been read."""
        start = self.unended
        known = len(start.text) if start and start.stamp == line.stamp else 0
        if line.text.endswith(b"\n"):
            self.unended = None
            self._count(line.stamp)
        elif len(line.text) > known:
            self.unended = line
        return line.text[known:]

    def _count(self, stamp: bytes) -> None:
        is_other_second = stamp and stamp[:_TO_THE_SECOND] != self.since[:_TO_THE_SECOND]
        if is_other_second and (not self.since or _time_of(stamp) > _time_of(self.since)):
            self.since = stamp
            self.stamps.clear()
        self.stamps[stamp] += 1


class PodLog:
    """This reads one pod's log: first what is there, and from then on through an open stream.

    A request runs in the session's thread. There is one at a time, and it fills `_batches`.
    """

    def __init__(self, cluster: Cluster, member: MemberPod, label: bytes) -> None:
        self._cluster = cluster
        self._member = member
        self._label = label
        self._request: concurrent.futures.Future[None] | None = None
        self._requested_at: float | None = None
        self._batches: deque[deque[Line]] = deque()
        self._position = _Position()
        self._problem: str | None = None
        """Why the last request did not get to the log's end."""
        self._has_end = False
        """Whether the kubelet has sent all that the container printed before it exited."""
        self._has_gap = False
        self._is_finished = False

    @property
    def was_read(self) -> bool:
        """Whether any of it has been had, or it is known to be empty."""
        return bool(self._position.stamps or self._position.unended or self._has_end)

    def exists(self) -> bool:
        async def probe() -> bool:
            query = self._query() | {"limitBytes": str(_BYTES_TO_PROBE)}
            try:
                start = await self._cluster.session.api.get(self._path, query)
            except ApiError as error:
                if error.status == 403:
                    raise
                return False
            return not start or bool(_STAMP.match(start))

        return bool(start_error_of(self._member)) or self._cluster.session.run(probe())

    def read(self, member: MemberPod) -> Iterator[Line]:
        """Yield what is new. `member` is the pod as it was last seen."""
        self._member = member
        yield from self._take(_CLOSES_WITHIN if member.is_over else 0)
        if self._is_finished:
            return
        if member.is_over:
            yield from self._finish()
        elif self._requested_at is None:
            self._start(follow=False)
            self._requested_at = -math.inf
            yield from self._take(_READ_WITHIN)
            self._remark_on_problem()
        elif not self._request and time.monotonic() - self._requested_at > _REOPEN_AFTER:
            self._start(follow=True)
        if self._has_gap:
            self._cluster.remark_once(
                f"lines of pod {member.pod.id} may be missing: "
                "its node began a new log while it was not being read"
            )

    def _finish(self) -> Iterator[Line]:
        if self._request:
            self._request.cancel()
            self._has_end = False
        # Its name may be another pod's by now, so one that has gone is asked for only at need.
        if not (self._has_end and self._member.is_gone):
            self._start(follow=False)
        yield from self._take(_READ_WITHIN)
        self._is_finished = True
        if error := start_error_of(self._member):
            yield Line(self._position.since, self._label + f"{error}\n".encode())
        else:
            self._remark_on_problem()

    def _remark_on_problem(self) -> None:
        """Only a missing right is an error. The rest must not cost a job's exit code."""
        if self._has_end or not self._problem:
            return
        pod = f"pod {self._member.pod.id}"
        if self.was_read:
            self._cluster.remark_once(f"the last lines of {pod} may be missing: {self._problem}")
        else:
            self._cluster.remark_once(f"the output of {pod} is missing: {self._problem}")

    def _start(self, *, follow: bool) -> None:
        self._requested_at = time.monotonic()
        self._request = self._cluster.session.start(self._fill(follow))

    def _take(self, patience: float) -> Iterator[Line]:
        """Yield what has come. With patience, go on until the request ends or falls silent."""
        give_up_at = time.monotonic() + patience
        while request := self._request:
            has_ended = request.done()
            # There is a limit, or a pod that prints fast would starve the others.
            for _ in range(len(self._batches)):
                batch = self._batches[0]
                while batch:
                    yield batch[0]
                    batch.popleft()  # Only now, since Ctrl-C may end this generator.
                self._batches.popleft()
                give_up_at = time.monotonic() + patience
            if has_ended:
                self._request = None
                self._raise_error_of(request)
            elif time.monotonic() >= give_up_at:
                return
            else:
                concurrent.futures.wait([request], _PAUSE)

    def _raise_error_of(self, request: concurrent.futures.Future[None]) -> None:
        try:
            with contextlib.suppress(concurrent.futures.CancelledError):
                request.result()
        except ApiError as error:
            raise self._cluster.session.explain(error) from None

    async def _fill(self, follow: bool) -> None:
        was_over = self._member.is_over
        query = self._query() | {"follow": str(follow).lower()}
        if since := self._position.since:
            query["sinceTime"] = since.decode()
        repeats = self._position.stamps.copy()
        # If the last lines that were read do not come again, the kubelet has rotated the log.
        expects_repeats = bool(since) and not self._has_end
        rest = bytearray()
        timeout = _FOLLOW_FOR if follow else _READ_WITHIN
        stream = self._cluster.session.api.stream(self._path, timeout, rest.extend, **query)
        self._problem = None
        try:
            async with contextlib.aclosing(stream):
                async for texts in stream:
                    lines = [_parse(text + b"\n") for text in texts]
                    # With no stamp, it is the end of a long line that began before `since`.
                    lines = [line for line in lines if line.stamp or not since]
                    if lines and expects_repeats:
                        self._has_gap |= lines[0].stamp not in repeats
                        expects_repeats = False
                    await self._add([line for line in lines if _is_new(line, repeats)])
        except ApiError as error:
            self._note_failure(error)
            return
        last = _parse(_CONTAINER_WENT.sub(b"", bytes(rest)) if follow else bytes(rest))
        if last.text and not last.stamp:
            self._problem = one_line(f"its node says: {last.text.decode(errors='replace')}")
            return
        if last.text and _is_new(last, repeats):
            await self._add([last])
        self._has_gap |= expects_repeats and last.stamp not in repeats
        self._has_end = follow or was_over

    async def _add(self, lines: list[Line]) -> None:
        batch: deque[Line] = deque()
        for line in lines:
            if text := self._position.advance(line):
                end = b"\n" if self._label and not text.endswith(b"\n") else b""
                batch.append(Line(line.stamp, self._label + text + end))
        if batch:
            self._has_end = False
            self._batches.append(batch)
        while len(self._batches) >= _BATCHES_AHEAD:
            await asyncio.sleep(_PAUSE)

    def _note_failure(self, error: ApiError) -> None:
        if error.status == 403:
            raise error
        member = self._member
        if error.status == 404:
            # A kubelet also says that of a pod which it has yet to hear of.
            if member.is_over or member.container in member.states:
                self._problem = _DELETED
        elif error.status != 400:
            # A stream also ends in good order when the API server loses the kubelet.
            self._has_end = False
            self._problem = str(error)
        elif self.was_read or (member.is_over and not member.state.waiting):
            self._problem = str(error)  # Otherwise its container has not started.

    @property
    def _path(self) -> str:
        return f"{self._member.pod.path}/log"

    def _query(self) -> dict[str, str]:
        return {"container": self._member.container, "timestamps": "true"}


def _parse(text: bytes) -> Line:
    match = _STAMP.match(text)
    return Line(match[1], text[match.end() :]) if match else Line(b"", text)


def _is_new(line: Line, repeats: Counter[bytes]) -> bool:
    """Say whether a line is none of those that are expected again. If it is one, count it off."""
    if not repeats[line.stamp]:
        return True
    repeats[line.stamp] -= 1
    return False


def _time_of(stamp: bytes) -> datetime:
    """Stamps cannot be compared as text, since a node's offset from UTC can change."""
    return datetime.fromisoformat(stamp.decode())
