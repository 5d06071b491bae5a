"""Growing and shrinking a job that has a least and a most, on one node.

A resize is a restart. The job keeps the place of its least meanwhile, and then takes whatever
more is free.
"""

import math

from msgspec.structs import replace

from giveway.engine import stopping
from giveway.engine.costs import grace_at_limit, loss
from giveway.engine.entry import Entry, Phase
from giveway.engine.standby import keep_place
from giveway.engine.state import State
from giveway.model.reasons import Resized
from giveway.model.resources import ALL_MODELS, Demand, Part, Placement, Spot


def whole_placement(entry: Entry) -> Placement:
    """With its workers' cards."""
    if not entry.workers:
        return entry.placement
    [spot] = entry.placement
    cards = sorted([*spot.cards, *(worker.placement[0].cards[0] for worker in entry.workers)])
    return (Spot(spot.node, tuple(cards), replace(spot.part, cards=len(cards))),)


def split_off_workers(entry: Entry, placement: Placement) -> tuple[Placement, tuple[int, ...]]:
    least = entry.job.demand.parts[0].cards
    if not entry.job.most_cards or len(placement[0].cards) <= least:
        return placement, ()
    [spot] = placement
    core = Spot(spot.node, spot.cards[:least], replace(spot.part, cards=least))
    return (core,), spot.cards[least:]


def idle_cards(state: State, entry: Entry) -> tuple[int, ...]:
    """The further cards that a running job could take, of the models that it has."""
    [spot] = entry.placement
    host, models = state.cluster.hosts[spot.node], frozenset(entry.usage) - {ALL_MODELS}
    room_for = (entry.job.most_cards or 0) - len(spot.cards) - len(entry.workers)
    for count in range(min(room_for, host.gpus_free // spot.part.share), 0, -1):
        more = not host.keeps and host.spot_for(host.free, _of_workers(spot.part, count), models)
        if more:
            usage = state.cluster.usage_of((more,))
            if not any(state.quota_trial(entry, usage, held).obstacle() for held in (False, True)):
                return more.cards
    return ()


def _of_workers(part: Part, count: int) -> Part:
    return Part(count, part.share, slice=part.slice)


def add_workers(state: State, entry: Entry, cards: tuple[int, ...]) -> None:
    [spot] = entry.placement
    part = _of_workers(spot.part, 1)
    job = replace(
        entry.job,
        demand=Demand((part,)),
        time_limit=None,
        budgets=(),
        most_cards=None,
        spare_of=entry.job.id,
    )
    entry.workers = [state.make_own(job, entry) for _ in cards]
    for worker, card in zip(entry.workers, cards, strict=True):
        worker.core, worker.started_at = entry, entry.started_at
        state.assign(worker, (Spot(spot.node, (card,), part),), protected=False, overdue=False)
        state.move(worker, Phase.RUNNING)


def resize(state: State, entry: Entry, reason: Resized, grace: float) -> None:
    stopping.give_notice(state, entry, reason, grace)
    keep_place(state, entry, entry.placement)


def grow_into_idle_gpus(state: State) -> bool:
    """True if a job was given notice to."""
    rules = state.policy.preemption
    for entry in sorted(state.elastic, key=lambda entry: (entry.tier, entry.age)):
        host = state.cluster.hosts[entry.placement[0].node]
        # Another job that is about to start again will take them.
        taken = any(other.standby and other.job.most_cards for other in host.tenants)
        closed = any(host.open_kinds[card] is None for card in entry.placement[0].cards)
        cards = () if taken or closed else idle_cards(state, entry)
        if not cards:
            state.elastic[entry] = None
            state.growths.set(entry, None)
            continue
        idle_since = state.elastic[entry]
        idle_since = state.elastic[entry] = state.now if idle_since is None else idle_since
        # The restart must cost no more GPU time than has gone idle.
        least = len(entry.placement[0].cards)
        restart = loss(entry, state.now, rules) * (least + len(entry.workers)) / least
        payback = restart / (len(cards) * entry.placement[0].part.share)
        due = math.ceil(idle_since + max(payback, state.calm.span(entry.job.id, state.now, rules)))
        if due <= state.now:
            resize(state, entry, Resized(), grace_at_limit(entry, rules))
            return True
        state.growths.set(entry, due)
    return False
