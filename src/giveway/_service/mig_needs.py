"""The MIG slices that jobs ask for, as the planner takes them."""

from collections import Counter
from collections.abc import Callable

from giveway._engine import Engine, MigNeed
from giveway._model.resources import SharingMode, Task

_MOST_KINDS = 50


def waiting_needs(
    engine: Engine, limit: Callable[[MigNeed, Task], MigNeed] = lambda need, part: need
) -> tuple[tuple[MigNeed, int], ...]:
    """`limit` says which nodes could serve. More slices would not help a job held by policy."""
    needs: Counter[MigNeed] = Counter()
    for demand, jobs in engine.unmet_requests().items():
        for part, copies in Counter(demand.tasks).items():
            if (wish := part.device_request) and SharingMode.MIG in wish.modes:
                need = limit(MigNeed(wish.profile, wish.memory, demand.models), part)
                needs[need] += jobs * copies * part.devices
    return tuple(needs.most_common(_MOST_KINDS))
