"""Placing a job on GPUs that are free."""

from collections.abc import Callable, Iterable, Iterator
from typing import NamedTuple

from giveway.engine.cluster import Cluster, Host, Profile
from giveway.engine.company import Company, in_some_domain, placing_order
from giveway.engine.packing import Packing
from giveway.engine.room import Room, adjusted, lacking, pick_cards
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
    def attempt(company: Company) -> Fit | None:
        return _Trial(cluster, packing, demand, models, less_keeps, company).run()

    books = (cluster.on_paper, cluster.held)
    return in_some_domain(cluster, demand, books, lambda host: host.gpus_free, attempt)


class _Trial:
    def __init__(
        self,
        cluster: Cluster,
        packing: Packing,
        demand: Demand,
        models: frozenset[str],
        less_keeps: LessKeeps,
        company: Company,
    ) -> None:
        self._cluster, self._packing, self._company = cluster, packing, company
        self._demand, self._models = demand, models
        # Hosts whose room differs from what the index says: kept ones, and those used so far.
        self._special = {host: less_keeps(host, host.free) for host in cluster.kept_hosts}
        self._used: set[Host] = set()

    def run(self) -> Fit | None:
        spots, total = [], 0.0
        for part in placing_order(self._demand):
            best = self._best_host(part)
            if best is None:
                return None
            loss, host = best
            room = self._special.pop(host, host.free)
            cards = pick_cards(room, host.open_models, part, self._models)
            assert cards is not None
            spots.append(Spot(host.node.name, cards, part))
            total += loss
            self._used.add(host)
            self._company.place(host, part)
            if not self._demand.parts_apart:
                self._special[host] = adjusted(room, spots[-1], -1)
        return Fit(total, tuple(spots))

    def _best_host(self, part: Part) -> tuple[float, Host] | None:
        """The one that the part likes most; then one in use; then the one that packs best."""
        best: tuple[tuple[int, bool, float], Host] | None = None
        shape, compared = part.shape(), 0
        for profile, hosts in self._groups(part):
            loss = self._packing.loss(profile, shape, self._models)
            if loss is None:
                continue
            if best and best[0] <= (0, profile.untouched, loss):
                compared += 1
            elif liked := self._most_liked(hosts, part):
                score = (liked[0], profile.untouched, loss)
                if best is None or score < best[0]:
                    best = (score, liked[1])
                compared += not liked[0]
            if compared == _PROFILES_COMPARED:
                break
        return best and (best[0][-1], best[1])

    def _groups(self, part: Part) -> Iterator[tuple[Profile, Iterable[Host]]]:
        for host, room in self._special.items():
            yield host.profile_of(room), (host,)
        for profile, hosts in self._cluster.profiles_with(part.cards * (part.share == WHOLE)):
            yield profile, (h for h in hosts if h not in self._used) if self._used else hosts

    def _most_liked(self, hosts: Iterable[Host], part: Part) -> tuple[int, Host] | None:
        best = None
        for host in hosts:
            if (
                host.suits.objection(part)
                or lacking(self._special.get(host, host.free), part)
                or self._company.objection(host, part)
            ):
                continue
            dislike = host.suits.dislike(part) + self._company.dislike(host, part)
            if not dislike:
                return 0, host
            if best is None or dislike < best[0]:
                best = (dislike, host)
        return best
