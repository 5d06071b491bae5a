"""The MIG slices that jobs ask for, as the planner takes them."""

from collections import Counter
from collections.abc import Callable

from giveway._engine.engine import Engine
from giveway._engine.mig_plan import Need
from giveway._model.reasons import HELD_BY_POLICY
from giveway._model.resources import Part, Way

_MOST_KINDS = 50


def waiting_needs(
    engine: Engine, limit: Callable[[Need, Part], Need] = lambda need, part: need
) -> tuple[tuple[Need, int], ...]:
    """`limit` says which nodes could serve. More slices would not help a job held by policy."""
    needs: Counter[Need] = Counter()
    for demand, buckets in engine.state.queue.by_demand.items():
        jobs = sum(len(b.entries) for b in buckets if not isinstance(b.reason, HELD_BY_POLICY))
        for part, copies in Counter(demand.parts).items() if jobs else ():
            if (wish := part.wish) and Way.MIG in wish.ways:
                need = limit(Need(wish.profile, wish.memory, demand.models), part)
                needs[need] += jobs * copies * part.cards
    return tuple(needs.most_common(_MOST_KINDS))
