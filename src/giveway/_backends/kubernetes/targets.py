"""This module finds what a command names: a job, a sweep, a task or a range of tasks."""

import contextlib
import re
from typing import Any, NamedTuple

import msgspec

from giveway._backends.kubernetes import owners
from giveway._backends.kubernetes.cluster import Cluster
from giveway._backends.kubernetes.names import Name, jobs_path
from giveway._backends.kubernetes.workloads import MemberPod, WorkloadWithPods
from giveway._kube.client.api import Api, ApiError
from giveway._kube.client.informer import list_pages
from giveway._kube.objects.batch import JOB_NAME
from giveway._kube.translate.keys import PREFIX
from giveway._kube.translate.steering import SWEEP, TASK
from giveway._protocol.errors import UserError
from giveway._protocol.quoting import one_line
from giveway._protocol.task_numbers import TaskNumbers, task_id

_NAME = re.compile(r"[a-z0-9]([-a-z0-9.]{0,251}[a-z0-9])?")
_LABEL_VALUE = re.compile(r"[a-z0-9A-Z]([-\w.]{0,61}[a-z0-9A-Z])?", re.ASCII)
_TASKS = re.compile(r"(.+)\.([0-9][-0-9:,]*)")
_MOST_NAMES_IN_A_SELECTOR = 50
_MOST_NAMESAKES = 3


class NoSuchJob(UserError):
    """Nothing has this id."""


class NotAnId(NoSuchJob):
    """This is what some jobs were named with `--name`, and their ids differ from it."""


class Source(NamedTuple):
    """This is a list that was read, and whose watch would tell of any change to it since."""

    path: str
    query: dict[str, str]


class Target(NamedTuple):
    """A Target is one job or task, or several tasks of one sweep in the order of their numbers."""

    id: str
    works: list[WorkloadWithPods]
    is_group: bool = False
    """Whether it is a sweep or a range, and not one job or task."""

    def part(self, works: list[WorkloadWithPods]) -> "Target":
        """Return the target that some of this one's tasks make."""
        if len(works) == len(self.works):
            return self
        if len(works) == 1:
            return Target(works[0].id, works)
        return Target(task_id(sweep_id_of(works[0]) or "", numbers_of(works)), works, True)


def sweep_id_of(work: WorkloadWithPods) -> str | None:
    return f"{work.metadata.namespace}/{work.task[0]}" if work.task else None


def numbers_of(works: list[WorkloadWithPods]) -> TaskNumbers:
    return TaskNumbers.of([work.task[1] for work in works if work.task])


class Finder:
    """A Finder reads workloads with their pods, and notes in `sources` where it has looked."""

    def __init__(self, cluster: Cluster, api: Api) -> None:
        self._cluster = cluster
        self._api = api
        self.sources: list[Source] = []

    async def find(self, job_id: str) -> Target:
        """Return what an id names, or raise an error that says why there is no such thing."""
        named = self._cluster.parse_id(job_id)
        kind = ""
        if named.is_gang:
            kind, _, name = named.name.partition("/")
            named = Name(named.namespace, name)
            kind = owners.kind_named(kind) or kind
        elif meant := owners.kind_named(named.namespace):
            return await self._find_by_kind_or_namespace(named, meant)
        if _NAME.fullmatch(named.namespace) and (target := await self._find(named, kind)):
            return target
        if kind == "gang":
            raise NoSuchJob(one_line(f"{job_id} is a gang's id. Name its Job, or its pods."))
        raise await self._not_found(named)

    async def jobs_in(self, namespace: str, *, with_pods: bool = True) -> list[WorkloadWithPods]:
        """Return a namespace's Jobs, but for those that are parts of larger workloads."""
        works = await self._jobs(namespace)
        if with_pods:
            await self._add_pods(namespace, works)
        return [work for work in works if not larger_workload_of(work)]

    async def _find_by_kind_or_namespace(self, words: Name, kind: str) -> Target:
        """Read job/NAME as kubectl does. A plural is first tried as a namespace."""
        own = Name(self._cluster.config.namespace, words.name)
        readings = [(own, kind), (words, "")]
        for named, its_kind in readings if words.namespace == kind != "pod" else readings[::-1]:
            try:
                if target := await self._find(named, its_kind):
                    return target
            except ApiError as error:
                if error.status != 403 or its_kind:  # Few may look into a namespace such as "job".
                    raise
        raise await self._not_found(own)

    async def _not_found(self, named: Name) -> NoSuchJob:
        problem = f"there is no job '{named.name}' in namespace {named.namespace}."
        if advice := await advice_on_namesakes(self._api, named):
            return NotAnId(one_line(f"{problem} {advice}"))
        return NoSuchJob(one_line(f"{problem} 'giveway status --all' lists them."))

    async def _find(self, named: Name, kind: str) -> Target | None:
        is_name = bool(_NAME.fullmatch(named.name))
        by_name = f"metadata.name={named.name}"
        if is_name and kind in ("", "job"):
            if works := await self._jobs(named.namespace, fieldSelector=by_name):
                await self._add_pods(named.namespace, works)
                return Target(works[0].id, works)
            self.sources.clear()
        if not kind and (target := await self._find_tasks(named)):
            return target
        self.sources.clear()
        if not is_name:
            return None
        if kind in ("", "pod"):
            for encoded in await self._list(f"{named.namespace_path}/pods", fieldSelector=by_name):
                work = WorkloadWithPods("Pod", named.path, _document(encoded), [MemberPod(encoded)])
                return Target(work.id, [work])
        return await self._find_other(named, kind)

    async def _find_tasks(self, named: Name) -> Target | None:
        match = _TASKS.fullmatch(named.name)
        sweep = Name(named.namespace, match[1] if match else named.name)
        if not _LABEL_VALUE.fullmatch(sweep.name):
            return None
        numbers = None
        selector = f"{SWEEP}={sweep.name}"
        if match:
            try:
                numbers = TaskNumbers.parse(match[2])
            except ValueError as error:
                raise UserError(f"{error}.") from None
        # Following one task of a large sweep must not read all of them.
        if numbers and len(numbers) == 1:
            narrower = f"{selector},{TASK}={numbers.first}"
            if works := await self._jobs(sweep.namespace, labelSelector=narrower):
                await self._add_pods(sweep.namespace, works[:1])
                return Target(works[0].id, works[:1])
        found = await self._jobs(sweep.namespace, labelSelector=selector)
        tasks = sorted((work for work in found if work.task), key=lambda work: work.task or ())
        if not tasks:
            is_job = match and await self._api.find(f"{jobs_path(sweep.namespace)}/{sweep.name}")
            if is_job:
                raise UserError(f"job {sweep} is not a sweep, so it has no tasks.")
            return None
        works = [
            work for work in tasks if numbers is None or (work.task and work.task[1] in numbers)
        ]
        if not works:
            raise NoSuchJob(f"there is no task {named}. The sweep has {numbers_of(tasks)}.")
        await self._add_pods(sweep.namespace, works)
        if numbers is None:
            return Target(str(sweep), works, is_group=True)
        if len(works) == 1:
            return Target(works[0].id, works)
        return Target(task_id(str(sweep), numbers_of(works)), works, is_group=True)

    async def _find_other(self, named: Name, kind: str) -> Target | None:
        owner = await owners.find_owner(self._api, named.namespace, named.name, kind)
        path = owners.path_of(named.namespace, owner.reference) if owner else None
        if not (owner and path):
            return None
        found = await self._list(
            path.rpartition("/")[0], fieldSelector=f"metadata.name={named.name}"
        )
        if not found:
            return None
        uids = {pod.metadata.uid for pod in owner.pods}
        members = map(MemberPod, await self._list(f"{named.namespace_path}/pods"))
        work = WorkloadWithPods(
            owner.reference.kind, path, _document(found[0]), [m for m in members if m.uid in uids]
        )
        return Target(work.id, [work])

    async def _jobs(self, namespace: str, **selectors: str) -> list[WorkloadWithPods]:
        path = jobs_path(namespace)
        documents = map(_document, await self._list(path, **selectors))
        return [
            WorkloadWithPods("Job", f"{path}/{each['metadata']['name']}", each)
            for each in documents
        ]

    async def _add_pods(self, namespace: str, works: list[WorkloadWithPods]) -> None:
        by_uid = {work.metadata.uid: work for work in works}
        selector = JOB_NAME
        if len(works) <= _MOST_NAMES_IN_A_SELECTOR:
            selector += f" in ({','.join(work.metadata.name for work in works)})"
        if any(work.spec.get("manualSelector") for work in works):
            selector = ""
        path = f"{Name(namespace, '').namespace_path}/pods"
        for member in map(
            MemberPod, await self._list(path, labelSelector=selector) if works else ()
        ):
            for owner in member.pod.metadata.owner_references:
                if owner.uid in by_uid:
                    by_uid[owner.uid].members.append(member)

    async def _list(self, path: str, **selectors: str) -> list[msgspec.Raw]:
        pages = [page async for page in list_pages(self._api, path, **selectors)]
        since = {"resourceVersion": pages[0].metadata["resourceVersion"]}
        self.sources.append(Source(path, selectors | since))
        return [item for page in pages for item in page.items or ()]


async def advice_on_namesakes(api: Api, named: Name) -> str:
    """Offer the ids of the newest jobs that `run` made under this name, if there are any."""
    if not _NAME.fullmatch(named.namespace):
        return ""
    found: list[tuple[str, str]] = []
    with contextlib.suppress(ApiError):
        async for page in list_pages(api, jobs_path(named.namespace)):
            for work in (WorkloadWithPods("Job", "", _document(each)) for each in page.items or ()):
                name = work.task[0] if work.task else work.metadata.name
                stated = work.metadata.annotations.get(f"{PREFIX}name")
                if work.was_made_by_run and named.name in (stated, name.rpartition("-")[0]):
                    found.append((work.document["metadata"]["creationTimestamp"], name))
    names = list(dict.fromkeys(name for _, name in sorted(found, reverse=True)))
    names = [name for name in names if name != named.name][:_MOST_NAMESAKES]
    return f"Did you mean {' or '.join(names)}?" if names else ""


def larger_workload_of(work: WorkloadWithPods) -> str | None:
    """Return the id of what controls a pod or a workload. A CronJob's Jobs stand alone."""
    owner = work.metadata.controller
    if owner is None or owner.kind == "CronJob":
        return None
    return f"{work.metadata.namespace}/{owner.kind.lower()}/{owner.name}"


def _document(encoded: msgspec.Raw) -> dict[str, Any]:
    return msgspec.json.decode(encoded, type=dict[str, Any])
