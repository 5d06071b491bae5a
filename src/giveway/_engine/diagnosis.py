"""Counting the nodes by what rules each one out."""

from collections import Counter
from collections.abc import Callable, Container

from giveway._engine.cluster import Cluster
from giveway._engine.company import Company, placing_order
from giveway._engine.host import NodeInfo
from giveway._engine.room import Resources, lacking, pick_cards
from giveway._model.reasons import NodeCounts
from giveway._model.resources import Request, Task

_OBJECTIONS_NAMED = 6
_ALL_CUT = "only time-slices or MIG slices, which it does not ask for"
_NO_OBJECTION = "room for only part of the gang"


def tally(
    cluster: Cluster,
    demand: Request,
    models: Container[str],
    room_of: Callable[[NodeInfo], Resources],
    company: Company | None = None,
) -> NodeCounts:
    """For the part that the fewest nodes take."""

    def objection(host: NodeInfo, part: Task) -> str:
        room = room_of(host)
        if found := host.suits.filter(part):
            return found
        if short := lacking(room, part):
            return f"not enough {short}"
        if (
            part.devices
            and host.node.devices
            and all(c.slice != part.slice for c in host.node.devices)
        ):
            return "its GPUs are not cut as it asks" if part.device_request else _ALL_CUT
        if pick_cards(room, host.models_for(part), part, models) is None:
            return "not enough GPUs"
        return (company and company.objection(host, part)) or _NO_OBJECTION

    tallies = (
        Counter(objection(host, part) for host in cluster.hosts.values())
        for part in dict.fromkeys(placing_order(demand))
    )
    worst = min(tallies, key=lambda counts: counts[_NO_OBJECTION])
    return tuple(worst.most_common(_OBJECTIONS_NAMED))
