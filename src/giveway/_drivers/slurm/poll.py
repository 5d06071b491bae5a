"""A poll is one squeue and one sinfo. It runs off the event loop, and sums up the waiting jobs."""

import heapq
import time
from collections import Counter, defaultdict
from functools import cache, partial
from typing import NamedTuple

from giveway._drivers.slurm.translate import node_of, tier_of
from giveway._model.events import Demand
from giveway._model.resources import WHOLE, Node
from giveway._policy.schema import Policy
from giveway._policy.slurm import team_of_account, team_of_job
from giveway._service.monitoring import OtherQueue, WaitingGroup, WaitingJob
from giveway._slurm.cluster import Cluster
from giveway._slurm.commands import SlurmError
from giveway._slurm.jobs import Job
from giveway._slurm.reasons import reason_of

_WAITING_SHOWN = 100
_HOLDING = frozenset(["RUNNING", "SUSPENDED", "STOPPED", "SIGNALING", "RESIZING", "CONFIGURING"])
"""A job that is COMPLETING has ended, as far as Slurm's accounts go."""
_AT_A_TEAM_LIMIT = ("AssocGrpGRES", "MaxGRESPerAccount")
_AT_A_USER_LIMIT = ("QOSMaxGRESPerUser",)


class Poll(NamedTuple):
    """This is the cluster at one moment. Jobs without GPUs are left out."""

    at: float
    """When it was asked, so each running job has run until then at least."""
    nodes: dict[str, Node]
    free_indexes: dict[str, list[int]]
    """On each node that is partly used, the GPUs that no job has."""
    running: dict[str, Job]
    others: dict[str, Job]
    """The jobs that wait, are completing or have ended. Both go by id."""
    queue: OtherQueue
    demands: tuple[Demand, ...]


def read_poll(cluster: Cluster, policy: Policy) -> Poll:
    """Raises SlurmError, and never returns a part of the cluster for the whole."""
    at = time.time()
    jobs = cluster.jobs()
    nodes = cluster.nodes()
    if not nodes:
        raise SlurmError("sinfo lists no node.")
    running = {}
    others = {}
    waiting = []
    for job in jobs:
        if not job.tres.gpus:
            continue
        if job.state in _HOLDING:
            running[job.id] = job
        else:
            others[job.id] = job
            if job.is_pending:
                waiting.append(job)
    nodes_of_partition = defaultdict(set)
    for node in nodes:
        for partition in node.partitions if node.is_available else ():
            nodes_of_partition[partition].add(node.name)
    return Poll(
        at=at,
        nodes={node.name: node_of(node) for node in nodes if node.gpus},
        free_indexes={
            node.name: sorted(set(range(size)).difference(node.used_indexes))
            for node in nodes
            if 0 < len(node.used_indexes) < (size := sum(node.gpus.values()))
        },
        running=running,
        others=others,
        queue=_queue(waiting, policy, at),
        demands=_demands(waiting, policy, nodes_of_partition),
    )


def _queue(waiting: list[Job], policy: Policy, now: float) -> OtherQueue:
    team = cache(partial(team_of_job, policy))
    tier = cache(partial(tier_of, policy))
    members = defaultdict(list)
    for job in waiting:
        members[team(job.account, job.user), tier(job.qos, job.partition)].append(job)
    groups = []
    for (team_name, tier_name), jobs in members.items():
        counts = [_tasks(job) for job in jobs]
        gpus = sum(count * job.tres.gpus for count, job in zip(counts, jobs, strict=True))
        # A job that is held, or waits for another, has not begun to wait for GPUs.
        since = min(min(job.eligible or now for job in jobs), now)
        groups.append(WaitingGroup(team_name, tier_name, sum(counts), gpus * WHOLE, since))
    first = [
        WaitingJob(
            name=f"{job.id} {job.name}",
            team=team(job.account, job.user),
            user=job.user,
            tier=tier(job.qos, job.partition),
            gpus=job.tres.gpus * WHOLE,
            since=job.submit or now,
            reason=reason_of(job)["text"],
        )
        for job in heapq.nsmallest(
            _WAITING_SHOWN, waiting, key=lambda job: (-job.priority, job.submit or 0)
        )
    ]
    return OtherQueue(first, groups)


def _demands(
    waiting: list[Job], policy: Policy, nodes_of_partition: dict[str, set[str]]
) -> tuple[Demand, ...]:
    """Sum up the jobs for which a reclaim could make room."""
    by_partition: Counter[tuple[str, tuple[str, ...]]] = Counter()
    by_team: Counter[str] = Counter()
    by_user: Counter[str] = Counter()
    for job in waiting:
        if job.waits_for_room:
            by_partition[job.partition, job.tres.models] += _tasks(job) * job.tres.gpus
        elif job.reason in _AT_A_TEAM_LIMIT:
            by_team[job.account] += _tasks(job) * job.tres.gpus
        elif job.reason in _AT_A_USER_LIMIT:
            by_user[job.user] += _tasks(job) * job.tres.gpus

    @cache
    def nodes_of(partitions: str) -> frozenset[str]:
        return frozenset().union(*(nodes_of_partition.get(p, ()) for p in partitions.split(",")))

    nowhere: frozenset[str] = frozenset()
    return (
        *(
            Demand(gpus * WHOLE, nodes_of(partitions), models)
            for (partitions, models), gpus in by_partition.items()
        ),
        *(
            Demand(gpus * WHOLE, nowhere, team=team_of_account(policy, account))
            for account, gpus in by_team.items()
        ),
        *(Demand(gpus * WHOLE, nowhere, user=user) for user, gpus in by_user.items()),
    )


def _tasks(job: Job) -> int:
    return job.tasks if "[" in job.id else 1
