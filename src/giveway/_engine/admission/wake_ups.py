"""This module works out which of the sleeping job classes a set of changes could help."""

import math
from collections.abc import Mapping

from msgspec import Struct

from giveway._engine.admission.attempts import attempts_if_any, limits_reached
from giveway._engine.admission.queue_order import head_of
from giveway._engine.base.calendar import Booking
from giveway._engine.base.team import Team
from giveway._engine.preemption.candidates import gpus_within_reach
from giveway._engine.queue import Group, JobClass, TeamQueue
from giveway._engine.state import State
from giveway._model.reasons import AtProtectedCap, Booked, OverBudget


class Offer(Struct, frozen=True):
    """An Offer is of free GPUs to some sleeping classes, or of those that they outrank."""

    group: Group
    classes: Mapping[JobClass, Team]
    of_free_gpus: bool


def wake_classes(state: State) -> list[Offer | JobClass]:
    """Activate the classes whose refusals the changes have undone, and make offers to others.

    A class by itself is offered the room under a limit. One that is ahead of it may take that
    first, so it is activated only if the room is still there at its turn.
    """
    changes = state.changes
    queue = state.queue
    queue.note_change(state.now, changes.obstacles)
    for root in changes.trees:
        for team_queue in queue.by_tree.get(root, {}).values():
            _activate_if_ranked_better(state, team_queue)
    if queue.behind_deadlines:
        queue.activate_behind_deadlines()
    for booking in state.calendar.bookings:
        _activate_owners(state, booking)

    free = state.cluster.free
    offers: list[Offer | JobClass] = [
        Offer(group, classes, of_free_gpus=True)
        for group, classes in (queue.asleep if changes.freed else queue.with_affinity).items()
        if free.gpus >= (gpus := group.request.gpus) and free.might_fit(group.request, gpus)
    ]
    within_reach: dict[int, int] = {}
    for group, classes in queue.short_of_gpus.items():
        if (tier := group.rank.tier) not in within_reach:
            within_reach[tier] = gpus_within_reach(state, tier)
        if group.request.gpus <= within_reach[tier]:
            offers.append(Offer(group, classes, of_free_gpus=False))
    if queue.by_limit:
        under_limits = (each for limit in changes.limits for each in queue.by_limit.get(limit, ()))
        offers += [each for each in dict.fromkeys(under_limits) if limits_differ(state, each)]
    return offers


def limits_differ(state: State, job_class: JobClass) -> bool:
    """Say whether other limits stop a class now than its refusal names."""
    attempts = attempts_if_any(state, head_of(state, job_class))
    return limits_reached(state, attempts) != job_class.refusal.limits_reached


def _activate_owners(state: State, booking: Booking) -> None:
    """A team's right to its booked GPUs has no place in the order, so it is never left to sleep."""
    if not (booking.period.team and booking.period.has_begun(state.now)):
        return
    root = state.quotas.team(booking.period.team).root
    booked = sum(each.gpus for each in state.calendar.bookings if each.period.has_begun(state.now))
    for team_queue in state.queue.by_tree.get(root, {}).values():
        for job_class in team_queue.classes.values() if booking.is_for(team_queue.team) else ():
            if not job_class.refusal.inadmissible and 0 < job_class.head.gpus <= booked:
                state.queue.activate(job_class)


def _activate_if_ranked_better(state: State, team_queue: TeamQueue) -> None:
    """Wake the classes for which a guarantee, or a cap on protected GPUs, has come to have room."""
    if not (team_queue.team.under_a_guarantee or state.policy.tiers[team_queue.tier].protected):
        return
    smallest_unchanged: dict[object, float] = {}
    for job_class in team_queue.classes.values():
        refusal = job_class.refusal
        if refusal.inadmissible and not isinstance(
            refusal.reason, AtProtectedCap | OverBudget | Booked
        ):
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
