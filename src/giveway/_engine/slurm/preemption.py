"""This module chooses the jobs to preempt, as preempt/qos and `_run_now` in cons_tres do.

Slurm does not weigh the work that a victim would lose, nor whether it can save.
"""

from collections.abc import Callable
from typing import NamedTuple

from giveway._engine.cluster.resources import Resources
from giveway._engine.slurm.defaults import REORDER_COUNT
from giveway._engine.slurm.jobs import NodeSet, Shape, SlurmJob
from giveway._engine.slurm.nodes import Nodes, positions, union


class Eviction(NamedTuple):
    """An Eviction is the nodes that a job is to get, and the jobs that must leave them."""

    nodes: NodeSet
    victims: list[SlurmJob]


def by_qos_and_size(job: SlurmJob) -> tuple[float, ...]:
    """This is Slurm's usual order of victims. Of jobs that are alike, the oldest goes first."""
    return job.qos_priority, job.nodes.bit_count(), job.number


def by_youngest(job: SlurmJob) -> tuple[float, ...]:
    """This is the order under preempt_youngest_first, in which a job's QOS plays no part."""
    return -job.started_at, job.number


def find_victims(
    fleet: Nodes, shape: Shape, allowed: NodeSet, order: Callable[[SlurmJob], tuple[float, ...]]
) -> Eviction:
    """Find whom to preempt, for a job that is known to fit on the allowed nodes by preempting."""
    allowed &= union(outlook.now for outlook in fleet.outlooks(shape))
    running = {job for position in positions(allowed) for job in fleet.states[position].jobs}
    candidates = sorted((job for job in running if job.gives_way_to(shape.needs[0])), key=order)
    eviction = _remove_until_it_fits(fleet, shape, allowed, candidates)
    for _ in range(REORDER_COUNT + 1):
        eviction = _remove_until_it_fits(fleet, shape, allowed, _reordered(eviction))
    return eviction


def _reordered(eviction: Eviction) -> list[SlurmJob]:
    """The last to go was surely needed. With it gone first, some of the others may stay."""
    *others, last = eviction.victims
    return [last, *sorted(others, key=lambda job: -(job.nodes & eviction.nodes).bit_count())]


def _remove_until_it_fits(
    fleet: Nodes, shape: Shape, allowed: NodeSet, candidates: list[SlurmJob]
) -> Eviction:
    """Every job that was removed from a node which is then chosen is a victim."""
    usable = [outlook.free for outlook in fleet.outlooks(shape)]
    free: dict[int, Resources] = {}
    for removed, job in enumerate(candidates, start=1):
        before = list(usable)
        for position in positions(job.nodes & allowed):
            state = fleet.states[position]
            free[position] = state.without(job, free.get(position, state.free))
            for index, need in enumerate(shape.needs):
                if state.bind(need, free[position]):
                    usable[index] |= 1 << position
        if usable != before and (chosen := fleet.select(shape, usable, allowed)):
            nodes = union(chosen)
            return Eviction(nodes, [each for each in candidates[:removed] if each.nodes & nodes])
    raise AssertionError("the job does not fit even with every candidate gone")
