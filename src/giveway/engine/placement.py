"""Placing a job on GPUs that are free."""

from collections.abc import Callable, Iterator
from typing import NamedTuple

from giveway.engine.cluster import Cluster, Host, Profile
from giveway.engine.packing import Packing
from giveway.engine.room import Room, accepts, adjusted, largest_first, pick_cards
from giveway.model.resources import WHOLE, Demand, Part, Placement, Spot

_PROFILES_COMPARED = 64

LessKeeps = Callable[[Host, Room], Room]
"""Takes from a host's room what is kept there for other jobs."""


class Fit(NamedTuple):
    loss: float
    placement: Placement


def place_on_free(
    cluster: Cluster,
    packing: Packing,
    demand: Demand,
    models: frozenset[str],
    less_keeps: LessKeeps,
) -> Fit | None:
    # Hosts whose room differs from what the index says: kept ones, and those used so far.
    special = {host: less_keeps(host, host.free) for host in cluster.kept_hosts}
    used: set[Host] = set()
    spots, total = [], 0.0

    def choices(part: Part) -> Iterator[tuple[Profile, Host]]:
        for host, room in special.items():
            if not (demand.parts_apart and host in used) and accepts(host.node, demand):
                yield host.profile_of(room), host
        for profile, hosts in cluster.profiles_with(part.cards if part.share == WHOLE else 0):
            for host in hosts:
                if host not in used and accepts(host.node, demand):
                    yield profile, host
                    break

    for part in largest_first(demand):
        best: tuple[tuple[bool, float], Host] | None = None
        compared = 0
        for profile, host in choices(part):
            loss = packing.loss(profile, part, models)
            if loss is None:
                continue
            if best is None or (profile.untouched, loss) < best[0]:
                best = ((profile.untouched, loss), host)
            if (compared := compared + 1) == _PROFILES_COMPARED:
                break
        if best is None:
            return None
        (_, loss), host = best
        room = special.get(host, host.free)
        cards = pick_cards(room, host.open_models, part, models)
        assert cards is not None
        spots.append(Spot(host.node.name, cards, part))
        total += loss
        used.add(host)
        if not demand.parts_apart:
            special[host] = adjusted(room, spots[-1], -1)
    return Fit(total, tuple(spots))
