"""This module follows a job: it reads it again whenever a watch tells of a change."""

import asyncio
import concurrent.futures
import contextlib
import json
import math
import time
from collections.abc import Callable, Coroutine, Iterator
from dataclasses import replace
from typing import Any

from giveway._backends.kubernetes.cluster import Cluster
from giveway._backends.kubernetes.published import Published
from giveway._backends.kubernetes.reports import Reports
from giveway._backends.kubernetes.states import has_finished, trouble_of
from giveway._backends.kubernetes.targets import Finder, NoSuchJob, Source, Target, numbers_of
from giveway._backends.kubernetes.workloads import MemberPod
from giveway._kube.client.api import ApiError
from giveway._kube.translate.steering import TASKS
from giveway._protocol.client import NoAnswer
from giveway._protocol.errors import UserError
from giveway._protocol.status import JobStatus
from giveway._protocol.task_numbers import TaskNumbers

Document = dict[str, Any]

_LOOK_AGAIN_AFTER = 30.0
_REPLAYED_WITHIN = 2.0
_POLL_EVERY = 2.0
"""This is for a user who may not watch, and for an API server that does not answer."""
_LEAST_PAUSE = 0.05
_PAUSE_PER_READ = 4
"""A large sweep changes all the time, so the pause is this many times what a read of it takes."""
_OUTPUT_POLL = 0.1
_PUBLISHED_LASTS = 10.0
_LOOK_STAYS_FRESH_FOR = 1.0
_MOST_WATCHES_KEPT = 200


class Watch:
    """A Watch is one job as it was last seen, with the pods and tasks that have gone since."""

    def __init__(self, cluster: Cluster, job_id: str) -> None:
        self._cluster = cluster
        self._job_id = job_id
        self._sources: list[Source] = []
        self._read_took = 0.0
        self._has_looked = False
        self.target = Target(job_id, [])

    async def look(self) -> Target:
        while not await self._try_to_look():
            pass
        return self.target

    async def _try_to_look(self) -> bool:
        """Look once, and return False if another look ended first.

        This one's result is then dropped. It may be the older, and make a new pod seem gone.
        """
        before = self.target
        finder = Finder(self._cluster, self._cluster.session.api)
        began = time.monotonic()
        try:
            found = await finder.find(self._job_id)
        except NoSuchJob:
            if not self._has_looked:
                raise
            found = self.target._replace(works=[])
        self._read_took = time.monotonic() - began
        if self._has_looked:
            last_versions = await self._last_versions(
                _uids_in(self.target) - _uids_in(found, ended=True)
            )
            found = _with_what_has_gone(found, self.target, last_versions)
        if self.target is not before:
            return False
        self._sources = finder.sources
        self.target = found
        self._has_looked = True
        return True

    async def look_after_a_change(self, within: float = _LOOK_AGAIN_AFTER) -> Target:
        await asyncio.sleep(min(within, _LEAST_PAUSE + _PAUSE_PER_READ * self._read_took))
        await _first_of([self._wait_for(source) for source in self._sources], within)
        return await self.look()

    async def until(self, is_reached: Callable[[Target], bool], within: float) -> bool:
        give_up_at = time.monotonic() + within
        while not is_reached(self.target):
            if (left := give_up_at - time.monotonic()) <= 0:
                return False
            await self.look_after_a_change(left)
        return True

    async def _last_versions(self, uids: set[str]) -> dict[str, Document]:
        """Return how these objects ended, which only a watch from before they went can tell."""
        versions: dict[str, Document] = {}
        left = set(uids)

        async def replay(source: Source) -> None:
            api = self._cluster.session.api
            stream = api.stream(source.path, _REPLAYED_WITHIN, watch="1", **source.query)
            with contextlib.suppress(ApiError, ValueError):
                async with contextlib.aclosing(stream):
                    async for lines in stream:
                        for event in map(json.loads, lines):
                            document = event["object"]
                            uid = document["metadata"].get("uid")
                            if uid not in left:
                                continue
                            versions[uid] = document
                            status = document.get("status")
                            phase = status.get("phase") if isinstance(status, dict) else None
                            if event["type"] == "DELETED" or phase in ("Succeeded", "Failed"):
                                left.remove(uid)
                        if not left:
                            return

        if left and self._sources:
            await _first_of([replay(source) for source in self._sources], _REPLAYED_WITHIN)
        return versions

    async def _wait_for(self, source: Source) -> None:
        with contextlib.suppress(ApiError):
            stream = self._cluster.session.api.stream(
                source.path, _LOOK_AGAIN_AFTER, watch="1", **source.query
            )
            async with contextlib.aclosing(stream):
                async for lines in stream:
                    if lines:
                        return
        await asyncio.sleep(_POLL_EVERY)


class Watcher:
    """A Watcher follows one cluster's jobs, and shares what it sees with those who read output."""

    def __init__(self, cluster: Cluster) -> None:
        self._cluster = cluster
        self._recent_watches: dict[str, tuple[float, Watch]] = {}
        self._reports: tuple[float, Reports] | None = None

    def latest(self, job_id: str, *, afresh: bool = False) -> Target:
        """Return a job as it is now, or as it was a moment ago."""
        watch = self._watch_of(job_id)
        if afresh or not self.following(job_id):
            self._cluster.session.run(watch.look())
            self._note(job_id, watch)
        return watch.target

    def following(self, job_id: str) -> Watch | None:
        """Return the watch of a job, if that has only just seen it."""
        seen_at, watch = self._recent_watches.get(job_id, (-math.inf, None))
        return watch if time.monotonic() - seen_at < _LOOK_STAYS_FRESH_FOR else None

    def forget(self) -> None:
        """Let nothing that was seen before a change be taken for the present."""
        for job_id, (_, watch) in list(self._recent_watches.items()):
            self._recent_watches[job_id] = -math.inf, watch

    def watch(self, job_id: str, for_output: bool, known: JobStatus | None) -> Iterator[JobStatus]:
        if known:
            yield known
            if known["ended_at"] is not None and not for_output:
                return
        session = self._cluster.session
        watch = self._watch_of(job_id)
        while True:
            try:
                job = session.run(self._first(watch, for_output))
                break
            except NoAnswer as no_answer:
                if known is None:
                    raise
                self._cluster.remark_once(f"still waiting for job {job_id}, but {no_answer}")
            yield known
            time.sleep(_POLL_EVERY)
        upcoming = None
        try:
            while True:
                self._note(job["id"], watch)
                yield job
                if job["ended_at"] is not None:
                    return
                upcoming = upcoming or session.start(self._next(watch))
                is_printing = for_output and job["state"] != "waiting"
                if concurrent.futures.wait([upcoming], _OUTPUT_POLL if is_printing else None).done:
                    job = upcoming.result()
                    upcoming = None
        finally:
            if upcoming:
                upcoming.cancel()

    def _watch_of(self, job_id: str) -> Watch:
        _, watch = self._recent_watches.get(job_id, (0.0, None))
        return watch or Watch(self._cluster, job_id)

    def _note(self, job_id: str, watch: Watch) -> None:
        self._recent_watches.pop(job_id, None)
        self._recent_watches[job_id] = time.monotonic(), watch
        for oldest in list(self._recent_watches)[:-_MOST_WATCHES_KEPT]:
            self._recent_watches.pop(oldest, None)

    async def _first(self, watch: Watch, for_output: bool) -> JobStatus:
        target = await watch.look()
        work = target.works[0]
        if work.is_endless and not for_output:
            raise UserError(f"{target.id} is a {work.kind}, which never ends.")
        if target.is_group and "." not in target.id:
            with contextlib.suppress(ValueError):
                stated = TaskNumbers.parse(work.metadata.annotations.get(TASKS, ""))
                if missing := stated - numbers_of(target.works):
                    self._cluster.remark_once(
                        f"warning: {target.id}.{missing} is left out, since no Job is there for it"
                    )
        return await self._report(target)

    async def _next(self, watch: Watch) -> JobStatus:
        """Once a job has been seen, this outlasts an API server that does not answer."""
        is_silent = False
        while True:
            try:
                return await self._report(await watch.look_after_a_change())
            except ApiError as error:
                if not isinstance(problem := self._cluster.session.explain(error), NoAnswer):
                    raise problem from None
                if not is_silent:
                    self._cluster.remark(f"still waiting for job {watch.target.id}, but {problem}")
                is_silent = True
                await asyncio.sleep(_POLL_EVERY)

    async def _report(self, target: Target) -> JobStatus:
        if trouble := next(filter(None, map(trouble_of, target.works)), None):
            self._cluster.remark_once(f"warning: {trouble}")
        if self._reports is None or time.monotonic() - self._reports[0] > _PUBLISHED_LASTS:
            published = Published(self._cluster.session.api, self._cluster.scheduler_namespace)
            self._reports = time.monotonic(), Reports(await published.read_jobs(), published.rules)
        return self._reports[1].of(target)


async def _first_of(works: list[Coroutine[Any, Any, None]], within: float) -> None:
    tasks = [asyncio.ensure_future(work) for work in (*works, asyncio.sleep(within))]
    try:
        await asyncio.wait(tasks, return_when=asyncio.FIRST_COMPLETED)
    finally:
        for task in tasks:
            task.cancel()


def _uids_in(target: Target, *, ended: bool = False) -> set[str]:
    """Return the uids of its workloads and pods. Those that have `ended` cannot change any more."""
    works = [work for work in target.works if ended or not (work.is_gone or has_finished(work))]
    members = (member for work in works for member in work.members)
    uids = {member.uid for member in members if ended or not member.is_over}
    return uids | {work.metadata.uid for work in works}


def _with_what_has_gone(
    found: Target, before: Target, last_versions: dict[str, Document]
) -> Target:
    """A stopped pod is deleted, and without it the count of attempts would fall."""
    works = {work.id: work for work in found.works}
    for old in before.works:
        document = last_versions.get(old.metadata.uid, old.document)
        new = works.get(old.id) or replace(old, document=document, members=[], is_gone=True)
        present = {member.uid for member in new.members}
        gone = [
            MemberPod(json.dumps(last_versions[each.uid]).encode())
            if each.uid in last_versions
            else each
            for each in old.members
            if each.uid not in present
        ]
        for member in gone:
            member.is_gone = True
        ran = [member for member in gone if member.pod.spec.node_name or old.kind == "Pod"]
        works[old.id] = replace(new, members=ran + new.members)
    return before._replace(works=sorted(works.values(), key=lambda work: work.task or ()))
