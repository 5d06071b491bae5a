"""Growing and shrinking a job that has a least and a most, on one node.

A resize is a restart. The job keeps the place of its least meanwhile, and then takes whatever
more is free.
"""

import math

from msgspec.structs import replace

from giveway._engine import stopping
from giveway._engine.costs import grace_at_limit, loss, saves_in_time
from giveway._engine.entry import JobInfo, Phase
from giveway._engine.room import adjusted
from giveway._engine.standby import keep_place
from giveway._engine.state import State
from giveway._model.reasons import Resized
from giveway._model.resources import ALL_MODELS, Binding, Placement, Request, Task, add_amounts


def whole_placement(entry: JobInfo) -> Placement:
    """With its workers' cards."""
    if not entry.workers:
        return entry.placement
    [spot] = entry.placement
    cards = sorted([*spot.devices, *(worker.placement[0].devices[0] for worker in entry.workers)])
    return (Binding(spot.node, tuple(cards), replace(spot.task, devices=len(cards))),)


def largest_spot(state: State, entry: JobInfo) -> Binding | None:
    """The most cards that a running job could have, of its own models, if more than it has."""
    [own] = whole_placement(entry)
    host, models = state.cluster.hosts[own.node], frozenset(entry.usage) - {ALL_MODELS}
    room = adjusted(host.free, own, +1)
    closed = host.keeps or state.spending.in_the_way(state.policy, entry.job.team)
    most = 0 if closed else min(entry.job.max_devices or 0, len(room.devices))
    for count in range(most, len(own.devices), -1):
        if spot := host.spot_for(room, replace(own.task, devices=count), models):
            more = state.cluster.usage_of((spot,))
            add_amounts(more, state.cluster.usage_of((own,)), -1)
            if not any(state.quota_trial(entry, more, held).obstacle() for held in (False, True)):
                return spot
    return None


def seat(state: State, entry: JobInfo, spot: Binding) -> None:
    """Divide a running job's cards. Its least gets open ones, on which it could start again."""
    host, least = state.cluster.hosts[spot.node], entry.job.request.tasks[0].devices
    cards = sorted(spot.devices, key=lambda card: host.open_kinds[card] is None)
    for worker in entry.workers:
        state.move(worker, Phase.CLOSED)
    own = tuple(sorted(cards[:least]))
    state.relocate(entry, (Binding(spot.node, own, replace(spot.task, devices=len(own))),))
    part = Task(1, spot.task.share, slice=spot.task.slice)
    job = replace(
        entry.job,
        request=Request((part,)),
        time_limit=None,
        disruption_budgets=(),
        max_devices=None,
        replica_of=entry.job.id,
    )
    entry.workers = [state.make_own(job, entry) for _ in cards[least:]]
    for worker, card in zip(entry.workers, cards[least:], strict=True):
        worker.core, worker.started_at = entry, entry.started_at
        state.assign(worker, (Binding(spot.node, (card,), part),), protected=False, overdue=False)
        state.move(worker, Phase.RUNNING)


def resize(state: State, entry: JobInfo, reason: Resized, grace: float) -> None:
    stopping.give_notice(state, entry, reason, grace)
    keep_place(state, entry, entry.placement)


def grow_into_idle_gpus(state: State) -> bool:
    """True if a job was given notice to."""
    rules = state.policy.preemption
    for entry in sorted(state.elastic, key=lambda entry: (entry.tier, entry.age)):
        host = state.cluster.hosts[entry.placement[0].node]
        # Another job that is about to start again will take them.
        taken = any(other.standby and other.job.max_devices for other in host.tenants)
        intruded = any(host.free.devices[card] < 0 for card in entry.placement[0].devices)
        lost = intruded or not state.cluster.is_open(entry.placement)
        safe = saves_in_time(entry, rules.longest_grace, rules)
        larger = None if taken or lost or not safe else largest_spot(state, entry)
        if larger is None:
            state.elastic[entry] = None
            state.growths.set(entry, None)
            continue
        idle_since = state.elastic[entry]
        idle_since = state.elastic[entry] = state.now if idle_since is None else idle_since
        # The restart must cost no more GPU time than has gone idle.
        gpus = whole_placement(entry)[0].task.gpus
        cost = loss(entry, state.now, rules.longest_grace, rules)
        payback = cost * gpus / entry.gpus / (larger.task.gpus - gpus)
        due = math.ceil(idle_since + max(payback, state.calm.span(entry.job.id, state.now, rules)))
        if due <= state.now:
            resize(state, entry, Resized(), grace_at_limit(entry, rules))
            return True
        state.growths.set(entry, due)
    return False
