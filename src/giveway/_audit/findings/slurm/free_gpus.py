"""This module finds waste among a Slurm cluster's free GPUs.

Those of a drained node always count. Any other counts only if a waiting job could use it.
"""

import itertools
import math
from collections import Counter
from collections.abc import Callable, Hashable, Iterable, Iterator
from typing import NamedTuple

from giveway._audit.findings.finding import Finding, FindingKind, first_few
from giveway._audit.findings.slurm.time_limits import long_limits
from giveway._audit.fleet import SlurmFleet, WaitingJob
from giveway._protocol.units import count_of, show_duration, show_memory
from giveway._slurm.jobs import Job
from giveway._slurm.nodes import Node
from giveway._sources.slurm.gpus import sizes_of

_NOT_OFFERED = frozenset(["completing", "maint", "powered_down", "reserved"])
_OUTAGES = ("down", "not_responding", "fail", "invalid_reg", "error", "drain")


class _Share(NamedTuple):
    """This is what a job needs on one node."""

    gpus: int
    cpus: float = 0
    memory: float = 0


class _Room:
    """This is what is left of a node, once earlier findings have taken their part."""

    def __init__(self, node: Node) -> None:
        self.node = node
        self.cpus: float = node.cpus - node.cpus_used
        self.memory: float = node.memory - node.memory_used
        self.gpus = Counter(node.gpus)
        for model, count in node.gpus_used.items():
            self.take(_Share(count), [model] if model in node.gpus else list(node.gpus))

    def free(self, models: Iterable[str]) -> int:
        return sum(map(self.gpus.__getitem__, models))

    def take(self, share: _Share, models: Iterable[str]) -> Counter[str]:
        self.cpus -= share.cpus
        self.memory -= share.memory
        taken = Counter[str]()
        for model in models:
            taken[model] = min(self.gpus[model], share.gpus - taken.total())
        self.gpus -= taken
        return +taken


class _Request(NamedTuple):
    """This is what a job asks for, spread evenly over as few nodes as could hold it."""

    partitions: frozenset[str]
    models: tuple[str, ...]
    """The models that it names, or else those of its partitions."""
    nodes: int
    gpus: int
    share: _Share


class _Reason(NamedTuple):
    """This says why the free GPUs that a job could use are wasted."""

    kind: FindingKind
    evidence: str
    advice: str


def drained_nodes(fleet: SlurmFleet, at: float) -> Iterator[Finding]:
    """Yield a finding for each node that is out of service. A job keeps the GPUs that it has."""
    busy = {name for job in fleet.running for name in job.nodes}
    for node in fleet.nodes:
        is_use_unknown = node.name in fleet.of_unknown_use
        if node.is_available or (is_use_unknown and node.name in busy):
            continue
        if gpus := sizes_of(node.gpus if is_use_unknown else _Room(node).gpus):
            state = next((state for state in _OUTAGES if state in node.states), "unknown")
            evidence = f"Its state is {state.upper()}"
            if node.reason_time and at > node.reason_time:
                evidence += f", and has been for {show_duration(at - node.reason_time)}"
            evidence += f". The reason given is: {node.reason}" if node.reason else ""
            advice = f"Mend it, then run 'scontrol update NodeName={node.name} State=RESUME'."
            yield Finding(
                FindingKind.DRAINED, node.name, "", gpus, f"{evidence.rstrip('.')}.", advice
            )


class WaitingJobAudit:
    """This gives the free GPUs to the waiting jobs in order of priority, and says why each waits.

    A job keeps the GPUs that it is given, so that no GPU is counted twice.
    """

    unexplained: list[str]
    """The jobs that fit as things are, and yet wait. Their GPUs are not counted."""

    def __init__(self, fleet: SlurmFleet, at: float) -> None:
        self._fleet = fleet
        self._at = at
        self.unexplained = []
        self._long_limits = long_limits(fleet.past.runs) if fleet.past else {}
        self._nodes = [
            node
            for node in fleet.nodes
            if node.is_available and node.states.isdisjoint(_NOT_OFFERED)
            if node.name not in fleet.of_unknown_use
        ]
        self._rooms = [room for room in map(_Room, self._nodes) if room.gpus]
        self._rooms_by_partitions: dict[frozenset[str], list[_Room]] = {}
        self._largest: dict[str, Counter[str]] = {}
        for node in fleet.nodes:
            for partition in node.partitions:
                self._largest.setdefault(partition, Counter())
                self._largest[partition] |= Counter(node.gpus)
        # In each partition, the job of higher priority that Slurm expects to start first.
        self._next_to_start: dict[str, Job] = {}

    def findings(self) -> Iterator[Finding]:
        # Once a job gets nothing, so will any that wants the same GPUs and as much of the rest.
        hopeless: dict[Hashable, list[_Share]] = {}
        for waiting in sorted(self._fleet.waiting, key=lambda each: -each.job.priority):
            job = waiting.job
            request = job.waits_for_room and self._request_of(job)
            if not request:
                continue
            share = request.share
            failed = hopeless.setdefault(request._replace(share=_Share(share.gpus)), [])
            if not any(share.cpus >= each.cpus and share.memory >= each.memory for each in failed):
                gpus, reason, is_hopeless = self._try_tasks(job, request)
                if reason:
                    yield self._finding(waiting, gpus, reason)
                if is_hopeless:
                    failed.append(share)
            self._note_start(job)

    def _try_tasks(self, job: Job, request: _Request) -> tuple[Counter[str], _Reason | None, bool]:
        """Try each task of an array. Its finding has the first reason, and those tasks' GPUs."""
        counted = Counter[str]()
        first: _Reason | None = None
        for _ in range(_tasks_that_may_run(job)):
            taken, reason = self._try(job, request)
            if not taken:
                return counted, first, True
            first = first or reason
            if reason is None:
                self.unexplained.append(job.id)
            elif first and reason.kind is first.kind:
                counted += taken
        return counted, first, False

    def _try(self, job: Job, request: _Request) -> tuple[Counter[str], _Reason | None]:
        share = request.share
        own = self._rooms_in(request.partitions)

        def fits(room: _Room) -> bool:
            has_the_rest = room.cpus >= share.cpus and room.memory >= share.memory
            return has_the_rest and room.free(request.models) >= share.gpus

        def is_stranded(room: _Room) -> bool:
            has_gpus = room.free(request.models) >= share.gpus
            return has_gpus and _would_fit_if_empty(room.node, request)

        if rooms := _enough(own, fits, request):
            return _take(rooms, request, share), self._too_long(job, request, rooms)
        if rooms := _enough(own, is_stranded, request):
            reason = _stranded(rooms, request)
            return _take(rooms, request, _Share(share.gpus)), reason
        for partition in sorted(self._largest.keys() - request.partitions):
            if rooms := _enough(self._rooms_in(frozenset([partition])), fits, request):
                reason = _elsewhere(job, partition, rooms)
                return _take(rooms, request, share), reason
        own = [room for room in own if room.free(request.models)]
        if self._is_fragmented(own, request):
            reason = _fragmented(own, request)
            return _take(own, request, _Share(request.gpus)), reason
        return Counter(), None

    def _rooms_in(self, partitions: frozenset[str]) -> list[_Room]:
        """Return the rooms that still have a free GPU."""
        known = self._rooms_by_partitions.get(partitions)
        if known is None:
            known = [room for room in self._rooms if partitions.intersection(room.node.partitions)]
        rooms = self._rooms_by_partitions[partitions] = [room for room in known if room.gpus]
        return rooms

    def _is_fragmented(self, own: list[_Room], request: _Request) -> bool:
        if sum(room.free(request.models) for room in own) < request.gpus:
            return False
        nodes = (node for node in self._nodes if request.partitions & set(node.partitions))
        return sum(_would_fit_if_empty(node, request) for node in nodes) >= request.nodes

    def _too_long(self, job: Job, request: _Request, rooms: list[_Room]) -> _Reason | None:
        """Find a job that backfill would start, if its limit were near what such jobs take."""
        found = self._long_limits.get((job.user, job.time_limit))
        ahead = [self._next_to_start[p] for p in request.partitions if p in self._next_to_start]
        if not found or not ahead:
            return None
        blocker = min(ahead, key=lambda each: each.start or 0)
        gap = (blocker.start or 0) - self._at
        if not found.enough <= gap < found.limit:
            return None
        evidence = (
            f"It fits on {_names(rooms)}, but Slurm expects to start job {blocker.id} in "
            f"{show_duration(gap)}, and its limit is {show_duration(found.limit)}. Its owner's "
            f"{len(found.runs):,} runs with that limit took {show_duration(found.longest)} at most."
        )
        job_id = job.array_id or job.id
        advice = (
            f"If it is like those, run 'scontrol update JobId={job_id} "
            f"TimeLimit={found.enough // 60}', so that backfill can start it."
        )
        return _Reason(FindingKind.TIME_LIMIT, evidence, advice)

    def _note_start(self, job: Job) -> None:
        if not job.start or job.start <= self._at:
            return
        for partition in job.partition.split(","):
            known = self._next_to_start.setdefault(partition, job)
            if job.start < (known.start or 0):
                self._next_to_start[partition] = job

    def _request_of(self, job: Job) -> _Request | None:
        """Return None if no node of its partitions has a GPU that it could use."""
        partitions = frozenset(job.partition.split(","))
        largest = Counter[str]()
        for partition in partitions:
            largest |= self._largest.get(partition, Counter())
        tres = job.tres
        models = tres.models or tuple(sorted(largest))
        most_on_a_node = max((largest[model] for model in models), default=0)
        if not most_on_a_node:
            return None
        nodes = max(tres.nodes, math.ceil(tres.gpus / most_on_a_node))
        share = _Share(math.ceil(tres.gpus / nodes), tres.cpus / nodes, tres.memory / nodes)
        return _Request(partitions, models, nodes, tres.gpus, share)

    def _finding(self, waiting: WaitingJob, gpus: Counter[str], reason: _Reason) -> Finding:
        job = waiting.job
        waited = max(0, self._at - (job.eligible or job.submit or self._at))
        each = " a task" if job.tasks > 1 else ""
        wait = f"It has waited {show_duration(waited)} for {count_of(job.tres.gpus, 'GPU')}{each}."
        evidence = f"{wait} {reason.evidence}"
        return Finding(reason.kind, job.id, waiting.team, sizes_of(gpus), evidence, reason.advice)


def _tasks_that_may_run(job: Job) -> int:
    """An array such as `7_[1-99%4]` may run only so many tasks at once."""
    throttle = job.id.partition("%")[2].rstrip("]")
    return min(job.tasks, int(throttle)) if throttle.isdecimal() and int(throttle) else job.tasks


def _enough(rooms: list[_Room], test: Callable[[_Room], bool], request: _Request) -> list[_Room]:
    """Return as many rooms that pass the test as the job needs, or none."""
    passing = list(itertools.islice(filter(test, rooms), request.nodes))
    return passing if len(passing) == request.nodes else []


def _would_fit_if_empty(node: Node, request: _Request) -> bool:
    gpus = sum(node.gpus.get(model, 0) for model in request.models)
    share = request.share
    return gpus >= share.gpus and node.cpus >= share.cpus and node.memory >= share.memory


def _take(rooms: list[_Room], request: _Request, share: _Share) -> Counter[str]:
    taken = Counter[str]()
    for room in rooms:
        if missing := request.gpus - taken.total():
            taken += room.take(share._replace(gpus=min(share.gpus, missing)), request.models)
    return taken


def _stranded(rooms: list[_Room], request: _Request) -> _Reason:
    share = request.share
    room = next(room for room in rooms if room.cpus < share.cpus or room.memory < share.memory)
    if room.cpus < share.cpus:
        lack = f"{count_of(max(0, room.cpus), 'CPU')} left, and it needs {share.cpus:g}"
        settings = "DefCpuPerGPU, or limit jobs without GPUs with MaxCPUsPerNode"
    else:
        left, needed = (show_memory(int(max(0, mib))) for mib in (room.memory, share.memory))
        lack = f"{left} of memory left, and it needs {needed}"
        settings = "DefMemPerGPU, and have jobs ask with --mem-per-gpu"
    evidence = f"They are free on {_names(rooms)}, but {room.node.name} has {lack}."
    advice = f"Keep a part of each node for each GPU: set the partition's {settings}."
    return _Reason(FindingKind.STRANDED, evidence, advice)


def _elsewhere(job: Job, partition: str, rooms: list[_Room]) -> _Reason:
    evidence = f"It waits in {job.partition}, and would fit on {_names(rooms)} in {partition}."
    advice = (
        f"Submit with --partition={job.partition},{partition}. If those nodes have an owner, put "
        "them in a second partition too, with a lower PriorityTier and PreemptMode=REQUEUE."
    )
    return _Reason(FindingKind.OTHER_PARTITION, evidence, advice)


def _fragmented(rooms: list[_Room], request: _Request) -> _Reason:
    free = sum(room.free(request.models) for room in rooms)
    evidence = (
        f"{free} are free on {count_of(len(rooms), 'node')}, but it needs "
        f"{request.share.gpus} on {'one node' if request.nodes == 1 else 'each of its nodes'}."
    )
    advice = (
        "Have small jobs fill nodes in turn: give the nodes different Weights, and do not set LLN "
        "or CR_LLN."
    )
    return _Reason(FindingKind.FRAGMENTED, evidence, advice)


def _names(rooms: list[_Room]) -> str:
    return first_few(room.node.name for room in rooms)
