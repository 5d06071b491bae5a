"""The MIG slices that jobs ask for, as the planner takes them."""

from collections import Counter
from collections.abc import Callable, Iterator

from giveway.engine.engine import Engine
from giveway.engine.mig_plan import Need, Strategy
from giveway.engine.views import HELD_BY_POLICY
from giveway.model.resources import Demand, Part, Way

StrategyOf = Callable[[Part], Strategy | None]

_MOST_KINDS = 200


def needs_of(part: Part, demand: Demand, strategy_of: StrategyOf) -> Iterator[Need]:
    if (wish := part.wish) and Way.MIG in wish.ways:
        yield from [Need(wish.profile, wish.memory, demand.models, strategy_of(part))] * part.cards


def waiting_needs(engine: Engine, strategy_of: StrategyOf) -> tuple[tuple[Need, int], ...]:
    """More slices would not help a job that its team's limit holds."""
    needs: Counter[Need] = Counter()
    for bucket in engine.state.queue.buckets():
        if not isinstance(bucket.reason, HELD_BY_POLICY):
            for part in bucket.demand.parts:
                for need in needs_of(part, bucket.demand, strategy_of):
                    needs[need] += len(bucket.entries)
    return tuple(needs.most_common(_MOST_KINDS))
