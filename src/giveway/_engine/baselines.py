"""This module holds the plain schedulers that a replay compares a policy with."""

import heapq
import itertools
from collections import deque
from collections.abc import Iterable, Mapping
from enum import StrEnum

from msgspec.structs import replace

from giveway._engine.base.job_info import JobInfo, Phase
from giveway._engine.base.loss import Loss
from giveway._engine.base.timers import Timers
from giveway._engine.engine import Engine, Scheduler
from giveway._engine.partition import Partition
from giveway._engine.rules.cost import MOST_COST_OF_A_LOSS, size_of
from giveway._engine.rules.preemption_policy import PreemptionPolicy
from giveway._engine.slurm.scheduler import SlurmScheduler
from giveway._model import events
from giveway._model.decisions import Decision, Finish, GiveNotice, Start
from giveway._model.job import Job, Outcome, QuotaClass
from giveway._model.reasons import Admitted, Exited, TimeLimitReached
from giveway._model.resources import Node, Placement, Request
from giveway._policy.schema import GuaranteeOrder, Overdue, Policy, VictimOrder, Victims


class BaselineName(StrEnum):
    """A BaselineName is one of the ways in which clusters are commonly run."""

    FIFO = "fifo"
    """Each team has its own nodes, and a job that does not fit blocks those behind it."""
    PARTITIONED = "partitioned"
    """Each team has its own nodes, and any job that fits starts."""
    POOLED = "pooled"
    """All teams share all nodes, and any job that fits starts."""
    PRIORITY = "priority"
    """The policy's tiers, quotas and reservations apply, but a job preempts at once."""
    SLURM = "slurm"
    """Slurm, with the settings that come nearest to the policy."""
    SLURM_YOUNGEST = "slurm-youngest"
    """The same with preempt_youngest_first, which loses less work, but not by order of tier."""


def baseline(name: BaselineName, policy: Policy, owners: Mapping[str, str]) -> Scheduler:
    """Make a baseline. `owners` gives the team that owns each node, for those that have one."""
    if name in (BaselineName.SLURM, BaselineName.SLURM_YOUNGEST):
        return SlurmScheduler(policy, youngest_first=name is BaselineName.SLURM_YOUNGEST)
    if name is not BaselineName.PRIORITY:
        return ArrivalOrderScheduler(name, owners)
    at_once = PreemptionPolicy(_cost_by_tier_and_age, why_wait=lambda *_: None)
    rules = replace(
        policy.preemption,
        enabled=True,
        victims=Victims.ANY,
        consolidate=False,
        head_start=0,
        victim_order=VictimOrder.BORROWERS_FIRST,
        guarantee_order=GuaranteeOrder.OLDEST_FIRST,
        overdue=Overdue.BEFORE_FAIR_SHARE,
    )
    policy = replace(
        policy, preemption=rules, fair_share=replace(policy.fair_share, over_time=False)
    )
    return _EngineWithoutDeadlines(policy, preemption_policy=at_once)


class _EngineWithoutDeadlines(Engine):
    """This engine is never told of a deadline, so no job goes first for one or is promoted."""

    def handle(self, now: float, batch: Iterable[events.Event] = ()) -> list[Decision]:
        return super().handle(now, map(_without_deadline, batch))


def _without_deadline(event: events.Event) -> events.Event:
    if isinstance(event, events.Submitted) and event.job.deadline is not None:
        return replace(event, job=replace(event.job, deadline=None, escalate_to=None))
    return event


def _cost_by_tier_and_age(job: JobInfo, cap: float, policy: Policy) -> Loss:
    """Make the lowest tier the cheapest, and in it the latest to start."""
    tiers_below = len(policy.tiers) - 1 - job.tier
    rate = size_of(job.gpus) if job.phase is Phase.RUNNING else 0
    return Loss(rate + MOST_COST_OF_A_LOSS * tiers_below // len(policy.tiers), rate, job.started_at)


def nodes_to_hold(nodes: Iterable[Node], requests: Iterable[Request]) -> set[str]:
    """Return a few of the nodes, on which each of the requests fits when it is alone."""
    partition = Partition(nodes)
    return {binding.node for request in requests for binding in partition.place(request) or ()}


class ArrivalOrderScheduler:
    """An ArrivalOrderScheduler starts jobs as they came. It knows no tiers, and preempts nobody.

    Teams that own no node share the nodes that have no owner. It stops a job at its time limit, and
    knows no deadlines or reservations.
    """

    def __init__(self, name: BaselineName, owners: Mapping[str, str]) -> None:
        self._head_blocks = name is BaselineName.FIFO
        self._owners = {} if name is BaselineName.POOLED else owners
        self._partitions = {owner: Partition() for owner in (*self._owners.values(), None)}
        self._running: dict[str, tuple[Job, Partition, Placement]] = {}
        self._time_limits: Timers[str] = Timers()
        self._arrivals = itertools.count()

    def next_wake(self) -> float | None:
        return self._time_limits.earliest()

    def handle(self, now: float, batch: Iterable[events.Event] = ()) -> list[Decision]:
        decisions: list[Decision] = []
        changed: dict[Partition, None] = {}
        for event in batch:
            if isinstance(event, events.NodeChanged):
                self._partitions[self._owners.get(event.node.name)].add_node(event.node)
            elif isinstance(event, events.RunEnded):
                job, partition, placement = self._running.pop(event.job_id)
                self._time_limits.set(job.id, None)
                partition.release(placement)
                changed[partition] = None
                if event.interrupted:
                    decisions.append(Finish(job.id, _limit_of(job), Outcome.TIMED_OUT))
                else:
                    decisions.append(Finish(job.id, Exited(), Outcome.FINISHED))
            elif isinstance(event, events.Submitted):
                job = event.job
                partition = self._partitions.get(job.team) or self._partitions[None]
                # A job that its team's nodes can never hold is left out, so that it blocks nobody.
                if partition.could_ever_run(job.request):
                    alike = partition.waiting.setdefault(job.request, deque())
                    alike.append((next(self._arrivals), job))
                    changed[partition] = None
        for job_id in self._time_limits.pop_due(now):
            job, _, _ = self._running[job_id]
            decisions.append(GiveNotice(job_id, _limit_of(job), now))
        for partition in changed:
            decisions += self._start_what_fits(partition, now)
        return decisions

    def _start_what_fits(self, partition: Partition, now: float) -> list[Decision]:
        decisions: list[Decision] = []
        heads = [alike[0] for alike in partition.waiting.values()]
        heapq.heapify(heads)
        while heads:
            _, job = heapq.heappop(heads)
            request = job.request
            placement = None if request in partition.known_not_to_fit else partition.place(request)
            if placement is None:
                partition.known_not_to_fit.add(request)
                if self._head_blocks:
                    break
                continue
            partition.allocate(placement)
            self._running[job.id] = (job, partition, placement)
            if job.time_limit:
                self._time_limits.set(job.id, now + job.time_limit)
            decisions.append(Start(job.id, Admitted(QuotaClass.BORROWING), 1, placement))
            alike = partition.waiting[request]
            alike.popleft()
            if alike:
                heapq.heappush(heads, alike[0])
            else:
                del partition.waiting[request]
        return decisions


def _limit_of(job: Job) -> TimeLimitReached:
    return TimeLimitReached(job.time_limit or 0)
