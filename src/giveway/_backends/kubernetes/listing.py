"""This module lists jobs and chooses among them.

The scheduler publishes pods and gangs, and only while they wait or run. So the Jobs of the user's
own namespace are read too, which adds sweeps, and what has ended or is between pods.
"""

import graphlib
import re
from collections import Counter
from collections.abc import Iterable, Sequence
from fnmatch import fnmatchcase

from giveway._backends.kubernetes.cluster import Cluster
from giveway._backends.kubernetes.published import Published
from giveway._backends.kubernetes.reports import Reports
from giveway._backends.kubernetes.states import LIVE, STATES, state_of
from giveway._backends.kubernetes.targets import Finder, Target, sweep_id_of
from giveway._backends.kubernetes.workloads import WorkloadWithPods
from giveway._kube.client.api import ApiError
from giveway._kube.translate.keys import PREFIX
from giveway._kube.translate.steering import awaited_in
from giveway._protocol.errors import UserError, suggest
from giveway._protocol.quoting import one_line
from giveway._protocol.status import JobFilter, JobStatus, SchedulerStatus, TeamStatus
from giveway._protocol.units import count_of

_ENDED_JOBS_SHOWN = 10
_MOST_READ_SINGLY = 8


class Listing:
    """A Listing answers one question about which jobs there are."""

    def __init__(self, cluster: Cluster) -> None:
        self._cluster = cluster
        self._finder = Finder(cluster, cluster.session.api)
        self._published = Published(cluster.session.api, cluster.scheduler_namespace)

    async def status(
        self, all_jobs: bool, job_ids: Sequence[str], wanted: JobFilter
    ) -> SchedulerStatus:
        _check(wanted)
        status = await self._published.read_status()
        reports = Reports(status["jobs"], self._published.rules)
        if job_ids:
            jobs = await self._named(job_ids, status, reports)
            status["jobs"] = [job for job in jobs if _is_in(job, wanted.get("states"))]
            status["job_counts"] = dict(Counter(job["state"] for job in status["jobs"]))
            return status
        try:
            targets = await self._own_targets()
        except ApiError as error:
            if error.status != 403:
                raise
            targets = []
            self._cluster.remark(f"sweeps and ended Jobs are left out: {error}")
        jobs, unlisted = _merge(status, reports, targets)
        if wanted:
            jobs = self._matching(jobs, wanted, status["teams"])
            if unlisted:
                status["problems"].append(
                    f"the scheduler lists only some jobs, so {unlisted.total():,} outside the Jobs "
                    f"of namespace {self._cluster.config.namespace} were not searched."
                )
                unlisted.clear()
        ended = sorted((job for job in jobs if job["state"] not in LIVE), key=_ended_at)
        if not all_jobs and all(state in LIVE for state in wanted.get("states", ())):
            ended = ended[-_ENDED_JOBS_SHOWN:]
        status["jobs"] = [job for job in jobs if job["state"] in LIVE] + ended
        counts = unlisted + Counter(job["state"] for job in status["jobs"])
        status["job_counts"] = dict.fromkeys(LIVE, 0) | counts
        return status

    def narrowed(
        self, status: SchedulerStatus, named: list[JobStatus], wanted: JobFilter
    ) -> SchedulerStatus:
        """Choose among the jobs of a status that lists them all, or among those named."""
        _check(wanted)
        if named or wanted:
            status["jobs"] = self._matching(named or status["jobs"], wanted, status["teams"])
            status["job_counts"] = dict(Counter(job["state"] for job in status["jobs"]))
        return status

    async def select(self, job_ids: Sequence[str], wanted: JobFilter) -> list[str]:
        _check(wanted)
        if job_ids:
            targets = [await self._finder.find(job_id) for job_id in job_ids]
        else:
            status = (
                await self._published.read_status() if wanted.keys() & {"team", "tier"} else None
            )
            reports = Reports(status["jobs"] if status else (), self._published.rules)
            by_id = {target.id: target for target in await self._own_targets()}
            live = [job for job in map(reports.of, by_id.values()) if job["state"] in LIVE]
            jobs = self._matching(live, wanted, status["teams"] if status else [])
            targets = [by_id[job["id"]] for job in jobs]
            if "team" in wanted:
                namespace = self._cluster.config.namespace
                self._cluster.remark(f"this chooses only among the Jobs of namespace {namespace}")
        states = wanted.get("states") or STATES
        chosen = []
        for target in targets:
            works = [work for work in target.works if state_of(work).name in states]
            if any(state_of(work).name in LIVE for work in works):
                chosen.append(target.part(works).id)
        return chosen

    async def in_order(self, job_ids: Sequence[str]) -> list[str]:
        """Put the oldest first, but each after those that it runs after, which may be remade."""
        names = {job_id: self._cluster.parse_id(job_id) for job_id in job_ids}
        works: dict[str, WorkloadWithPods] = {}
        for namespace in {name.namespace for name in names.values() if not name.is_gang}:
            try:
                for work in await self._finder.jobs_in(namespace, with_pods=False):
                    works[sweep_id_of(work) or work.id] = work
            except ApiError:
                continue  # Acting on the job will say what is wrong.
        wholes = {job_id: str(name).partition(".")[0] for job_id, name in names.items()}
        known = sorted(set(wholes.values()) & works.keys(), key=lambda each: _created(works[each]))
        sorter = graphlib.TopologicalSorter(dict.fromkeys(known, ()))
        for each in known:
            sorter.add(each, *awaited_by(works[each]))
        try:
            places = {each: place for place, each in enumerate(sorter.static_order())}
        except graphlib.CycleError:
            places = {}
        return sorted(job_ids, key=lambda job_id: places.get(wholes[job_id], 0))

    async def _named(
        self, job_ids: Sequence[str], status: SchedulerStatus, reports: Reports
    ) -> list[JobStatus]:
        """Anyone may see what the scheduler lists, though it is a gang or in another namespace."""
        listed = {job["id"]: job for job in status["jobs"]}
        namespaces = Counter(each.partition("/")[0] for each in job_ids if "/" in each)
        works = {
            work.id: work
            for namespace, count in namespaces.items()
            if count > _MOST_READ_SINGLY and not listed.keys() >= set(job_ids)
            for work in await self._finder.jobs_in(namespace)
        }
        jobs = []
        for job_id in job_ids:
            if job_id in listed:
                jobs.append(listed[job_id])
            elif job_id in works:
                jobs.append(reports.of_work(works[job_id]))
            else:
                jobs += map(reports.of_work, (await self._finder.find(job_id)).works)
        return jobs

    async def _own_targets(self) -> list[Target]:
        works = await self._finder.jobs_in(self._cluster.config.namespace)
        return targets_of(work for work in works if work.is_ours)

    def _matching(
        self, jobs: list[JobStatus], wanted: JobFilter, teams: list[TeamStatus]
    ) -> list[JobStatus]:
        jobs = [job for job in jobs if _is_in(job, wanted.get("states"))]
        if user := wanted.get("user"):
            jobs = [job for job in jobs if job["user"] == user]
        if pattern := wanted.get("name"):
            jobs = [job for job in jobs if _has_name(job, pattern)]
        if team := wanted.get("team"):
            self._remark_on_unknown("team", sum(job["team"] is None for job in jobs))
            subtree = _subtree(team, teams)
            jobs = [job for job in jobs if job["team"] in subtree]
        if tier := wanted.get("tier"):
            self._remark_on_unknown("tier", sum(job["tier"] is None for job in jobs))
            jobs = [job for job in jobs if job["tier"] == tier]
        return jobs

    def _remark_on_unknown(self, what: str, count: int) -> None:
        if count:
            self._cluster.remark(
                f"warning: this leaves out {count_of(count, 'job')} whose {what} is not known "
                "from a key, a pod or the scheduler's list"
            )


def targets_of(works: Iterable[WorkloadWithPods]) -> list[Target]:
    """Gather tasks into their sweeps. The oldest comes first."""
    targets: dict[str, Target] = {}
    for work in sorted(works, key=_created):
        sweep_id = sweep_id_of(work)
        job_id = sweep_id or work.id
        targets.setdefault(job_id, Target(job_id, [], bool(sweep_id))).works.append(work)
    for target in targets.values():
        target.works.sort(key=lambda work: work.task or ())
    return list(targets.values())


def awaited_by(work: WorkloadWithPods) -> list[str]:
    """Return the ids of the Jobs and the whole sweeps that a workload runs after."""
    return [f"{work.metadata.namespace}/{each.name}" for each in awaited_in(work.metadata.keys)]


def _merge(
    status: SchedulerStatus, reports: Reports, targets: list[Target]
) -> tuple[list[JobStatus], Counter[str]]:
    """Return the published jobs with these, and how many in each state are in neither list.

    A Job that `run` did not make stays listed as its pods, for as long as the scheduler lists any.
    """
    listed = {job["id"]: job for job in status["jobs"]}
    unlisted = Counter(status.get("job_counts")) - Counter(job["state"] for job in listed.values())
    own: list[JobStatus] = []
    whole: set[str] = set()
    for target in targets:
        first = target.works[0]
        job = reports.of(target)
        is_plain = not (target.is_group or first.was_made_by_run)
        if is_plain and job["state"] in LIVE and reports.listed_for(first):
            continue
        own.append(job)
        for work in target.works:
            whole.add(f"{work.metadata.namespace}/{work.metadata.name}")
            parts = reports.listed_for(work)
            for part in parts:
                listed.pop(part["id"], None)
            if not parts:
                unlisted -= _schedulers_jobs_in(work)
    # The scheduler's list is a moment old, and may have pods of those Jobs that are gone.
    present = {each.pod.id for target in targets for work in target.works for each in work.members}
    others = [
        job
        for job_id, job in listed.items()
        if job_id in present or whole.isdisjoint(_jobs_that_could_make(job_id))
    ]
    return own + others, unlisted


def _jobs_that_could_make(pod_id: str) -> list[str]:
    """A Job's pod has the Job's name, perhaps an index, and five letters that spell no word."""
    match = re.fullmatch(r"((.+?)(?:-[0-9]+)?)-[bcdfghj-np-tv-xz24-9]{5}", pod_id)
    return list(match.groups()) if match else []


def _schedulers_jobs_in(work: WorkloadWithPods) -> Counter[str]:
    pods = sum(member.is_running or member.is_waiting for member in work.members)
    return Counter({state_of(work).name: min(pods, 1) if f"{PREFIX}gang" in work.keys else pods})


def _check(wanted: JobFilter) -> None:
    for state in wanted.get("states", ()):
        if state not in STATES:
            raise UserError(one_line(f"there is no state '{state}'. {suggest(state, STATES)}"))


def _is_in(job: JobStatus, states: list[str] | None) -> bool:
    return not states or any(state in states for state in job.get("tasks") or [job["state"]])


def _has_name(job: JobStatus, pattern: str) -> bool:
    names = filter(None, (job.get("name"), job["id"].rpartition("/")[2]))
    return any(name == pattern or fnmatchcase(name, pattern) for name in names)


def _subtree(team: str, teams: list[TeamStatus]) -> set[str]:
    names = {team}
    while below := {each["name"] for each in teams if each["parent"] in names} - names:
        names |= below
    return names


def _created(work: WorkloadWithPods) -> float:
    return work.metadata.created_at


def _ended_at(job: JobStatus) -> float:
    return job["ended_at"] or 0.0
