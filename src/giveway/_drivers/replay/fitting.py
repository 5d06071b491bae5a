"""This module turns what each past job had into a request that a fleet's nodes can hold."""

import math
from collections import Counter
from typing import NamedTuple

from msgspec.structs import replace

from giveway._engine import Engine
from giveway._model.events import NodeChanged
from giveway._model.gpu_models import models_like
from giveway._model.job import Job
from giveway._model.resources import WHOLE, Request, Task
from giveway._policy.schema import Policy
from giveway._protocol.errors import UserError, suggest
from giveway._protocol.units import count_of
from giveway._sources.records import FleetSpec, History, HistoryRecord, RecordedRequest

# Reasons to skip a job, which reports print after "because".
_TOO_LARGE = "it is larger than these nodes can hold"
_NO_SUCH_MODEL = "no node has its GPU model"
FITS_NO_NODES = (_TOO_LARGE, _NO_SUCH_MODEL)

# The ways in which a request may be adjusted. The report fills in the number of jobs.
_ANY_MODEL = "No node has the GPU model that {} had. Any model is used instead, at the same speed."
_CUT_DOWN = "The CPUs or memory of {} were cut to what the largest node has."


class _NodeSize(NamedTuple):
    """This is what a node has: its GPUs of one model, its memory and its CPUs."""

    gpus: int
    memory: int
    cpu: int


class _Fit(NamedTuple):
    """This is the result of fitting one recorded request to the fleet."""

    request: Request | None
    """None if no nodes can hold it."""
    adjustments: tuple[str, ...] = ()
    problem: str = ""
    """If no nodes can hold it, the rest of a sentence that begins with the job's name."""
    reason_to_skip: str = _TOO_LARGE


def fit_to_fleet(history: History, fleet: FleetSpec) -> list[tuple[HistoryRecord, Request]]:
    """Return each job with its request, and note any adjustments in the history's assumptions.

    A job that fits no nodes is skipped, with a note, since fleets change.
    """
    fitter = _Fitter(fleet)
    requests = []
    jobs_adjusted: Counter[str] = Counter()
    first_problem = ""
    for record in history.records:
        fit = fitter.fit(record.request, really_ran=record.start is not None)
        if fit.request:
            requests.append((record, fit.request))
            for adjustment in fit.adjustments:
                jobs_adjusted[adjustment] += 1
            continue
        history.skipped.add(fit.reason_to_skip, record.line or record.id)
        if not first_problem:
            place = f"{history.source}, line {record.line}" if record.line else history.source
            first_problem = f"{place}: job {record.id} {fit.problem}"
    if not requests:
        raise UserError(f"{first_problem} No job fits these nodes. Give others with --nodes.")
    if first_problem:
        left_out = count_of(len(history.records) - len(requests), "job")
        history.notes.append(f"left out {left_out} that no nodes can hold. {first_problem}")
    for adjustment, count in jobs_adjusted.items():
        history.assumptions.append(adjustment.format(count_of(count, "job")))
    return requests


class _Fitter:
    """This fits requests to one fleet. It caches the results, since many jobs are alike."""

    def __init__(self, fleet: FleetSpec) -> None:
        self._total_gpus = fleet.gpus
        # An engine with no jobs can tell whether a request could ever be placed.
        self._engine = Engine(Policy())
        self._engine.handle(0, map(NodeChanged, fleet.nodes))
        self._sizes_by_model: dict[str, set[_NodeSize]] = {}
        for node in fleet.nodes:
            for model, gpus in Counter(device.model for device in node.devices).items():
                size = _NodeSize(gpus, node.memory, node.cpu)
                self._sizes_by_model.setdefault(model, set()).add(size)
        self._cache: dict[tuple[RecordedRequest, bool], _Fit] = {}

    def fit(self, recorded: RecordedRequest, *, really_ran: bool) -> _Fit:
        key = (recorded, really_ran)
        fit = self._cache.get(key)
        if fit is None:
            fit = self._fit(recorded, really_ran=really_ran)
            self._cache[key] = fit
        return fit

    def _fit(self, recorded: RecordedRequest, *, really_ran: bool) -> _Fit:
        if recorded.gpus > self._total_gpus:
            problem = f"needs {recorded.gpus:g} GPUs, and the nodes have {self._total_gpus} in all."
            return _Fit(None, problem=problem)
        adjustments = []

        # 1. Find the fleet's names for its GPU models. With none, it may use any model.
        models = []
        if recorded.models and recorded.gpus:
            models = models_like(recorded.models, self._sizes_by_model)
            if not models:
                named_models = [model for model in self._sizes_by_model if model]
                if named_models and not really_ran:
                    wanted = recorded.models[0]
                    suggestion = suggest(wanted, named_models)
                    problem = f"needs model '{wanted}', which no node has. {suggestion}"
                    return _Fit(None, problem=problem, reason_to_skip=_NO_SUCH_MODEL)
                adjustments.append(_ANY_MODEL)

        # 2. Split it into tasks, each of which fits on one node.
        usable_models = models or self._sizes_by_model
        sizes = [size for model in usable_models for size in self._sizes_by_model[model]]
        gpus_per_node = max((size.gpus for size in sizes), default=1)
        tasks = []
        for pod in recorded.pods or [recorded]:
            tasks += _split_into_tasks(pod, gpus_per_node)
        if really_ran:
            trimmed = [_trim_to_nodes(task, sizes) for task in tasks]
            if trimmed != tasks:
                tasks = trimmed
                adjustments.append(_CUT_DOWN)

        # 3. Check that the whole job could be placed. A gang's pods may share a node.
        request = Request(
            tasks=tuple(tasks),
            models=tuple(sorted(models)),
            one_per_node=not recorded.pods,
            topology=recorded.topology if recorded.gpus else None,
        )
        job = Job(id="", team="", user="", tier="", request=request, submitted_at=0)
        if reason := self._engine.why_never(job):
            return _Fit(None, problem=f"{reason.describe(0)}.")
        return _Fit(request, tuple(adjustments))


def _split_into_tasks(recorded: RecordedRequest, gpus_per_node: int) -> list[Task]:
    """Return a task for each node, with CPUs and memory in proportion to its GPUs."""
    cpu = round(recorded.cpus * WHOLE)
    gpus = math.ceil(recorded.gpus)
    if not gpus:
        return [Task(0, WHOLE, cpu, math.ceil(recorded.memory))]
    share = max(1, round(min(recorded.gpus, 1) * WHOLE))
    return [
        Task(count, share, math.ceil(cpu * count / gpus), math.ceil(recorded.memory * count / gpus))
        for count in _gpus_on_each_node(gpus, min(recorded.nodes, gpus), gpus_per_node)
    ]


def _gpus_on_each_node(gpus: int, nodes: int, gpus_per_node: int) -> list[int]:
    """Spread GPUs evenly over the nodes that a job had, if they fit. Otherwise fill whole nodes."""
    if gpus <= nodes * gpus_per_node:
        each, extra = divmod(gpus, nodes)
        return [each + 1] * extra + [each] * (nodes - extra)
    whole_nodes, remainder = divmod(gpus, gpus_per_node)
    counts = [gpus_per_node] * whole_nodes
    if remainder:
        counts.append(remainder)
    return counts


def _trim_to_nodes(task: Task, sizes: list[_NodeSize]) -> Task:
    """Cut a task's CPUs and memory to the largest node's, if no node has enough of both."""
    usable = [size for size in sizes if size.gpus >= task.devices]
    if not usable or any(task.cpu <= size.cpu and task.memory <= size.memory for size in usable):
        return task
    largest = max(usable, key=lambda size: (size.memory, size.cpu))
    return replace(task, cpu=min(task.cpu, largest.cpu), memory=min(task.memory, largest.memory))
