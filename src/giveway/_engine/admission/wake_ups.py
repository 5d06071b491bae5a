"""This module works out which of the sleeping job classes a set of changes could help."""

import math
from collections.abc import Iterable

from msgspec import Struct

from giveway._engine.admission.attempts import attempts_if_any
from giveway._engine.admission.queue_order import head_of
from giveway._engine.base.rank import Rank
from giveway._engine.preemption.candidates import gpus_within_reach
from giveway._engine.queue import JobClass, TeamQueue
from giveway._engine.state import State
from giveway._model.reasons import AtProtectedCap, OverBudget
from giveway._model.resources import Request


class Offer(Struct, frozen=True):
    """An Offer is of free GPUs to some sleeping classes, or of those that they outrank."""

    request: Request
    rank: Rank
    classes: Iterable[JobClass]
    of_free_gpus: bool

    def stands(self, state: State) -> bool:
        if self.of_free_gpus:
            return state.cluster.free.might_fit(self.request, self.request.gpus)
        return self.request.gpus <= gpus_within_reach(state, self.rank.tier)


def wake_classes(state: State) -> list[Offer]:
    """Activate the classes whose refusals the changes have undone, and make offers to others."""
    changes = state.changes
    queue = state.queue
    queue.note_change(state.now, changes.obstacles)
    for root in changes.trees:
        for team_queue in queue.by_tree.get(root, {}).values():
            _activate_if_ranked_better(state, team_queue)

    free = state.cluster.free
    offers = [
        Offer(request, rank, classes, of_free_gpus=True)
        for (request, rank), classes in (
            queue.asleep if changes.freed else queue.with_affinity
        ).items()
        if request.gpus <= free.gpus and free.might_fit(request, request.gpus)
    ]
    within_reach: dict[int, int] = {}
    for (request, rank), classes in queue.short_of_gpus.items():
        if rank.tier not in within_reach:
            within_reach[rank.tier] = gpus_within_reach(state, rank.tier)
        if request.gpus <= within_reach[rank.tier]:
            offers.append(Offer(request, rank, classes, of_free_gpus=False))
    return offers


def _activate_if_ranked_better(state: State, team_queue: TeamQueue) -> None:
    """Wake the classes for which a guarantee, or a cap on protected GPUs, has come to have room."""
    if not (team_queue.team.under_a_guarantee or state.policy.tiers[team_queue.tier].protected):
        return
    smallest_unchanged: dict[object, float] = {}
    for job_class in team_queue.classes.values():
        refusal = job_class.refusal
        if refusal.inadmissible and not isinstance(refusal.reason, AtProtectedCap | OverBudget):
            continue
        # Where there is no room for one job, there is none for a larger one.
        kind = (job_class.rank, job_class.models)
        gpus = job_class.head.gpus
        if job_class in state.queue.active or gpus >= smallest_unchanged.get(kind, math.inf):
            continue
        attempts = attempts_if_any(state, head_of(state, job_class))
        if attempts and attempts[0].rank < job_class.rank:
            job_class.failures = 0
            state.queue.activate(job_class)
        elif attempts and gpus and state.quotas.covers_unsaved_first:
            smallest_unchanged[kind] = gpus
