"""Placing a job on GPUs that are free."""

from collections.abc import Callable, Iterable, Iterator, Mapping
from types import MappingProxyType
from typing import NamedTuple

from giveway._engine.cluster import Cluster
from giveway._engine.company import Company, in_some_domain, placing_order
from giveway._engine.host import Grip, NodeInfo, Profile
from giveway._engine.packing import Packing
from giveway._engine.room import Resources, adjusted, lacking
from giveway._engine.topology import Region, regions_to_try
from giveway._model.resources import Placement, Request, Task

_PROFILES_COMPARED = 64
# A job for a whole node may come though none has yet, so the last few are opened last.
_FEW_EMPTY_HOSTS = 16

LessKeeps = Callable[[NodeInfo, Resources], Resources]
"""Takes from a host's room what is kept there for other jobs."""


class Fit(NamedTuple):
    """`looseness` counts the preferred topologies that it misses."""

    looseness: int
    loss: float
    placement: Placement


class PlacementRequest(NamedTuple):
    """`rooms` stand in for what is free on some hosts."""

    demand: Request
    models: frozenset[str]
    grip: Grip
    less_keeps: LessKeeps
    rooms: Mapping[NodeInfo, Resources] = MappingProxyType({})


def place_on_free(cluster: Cluster, packing: Packing, request: PlacementRequest) -> Fit | None:
    demand = request.demand
    if (demand, request.models) in cluster.no_room_for:
        return None
    books = (cluster.on_paper, cluster.held)

    def supply(host: NodeInfo) -> int:
        return host.gpus_free

    for looseness, region in regions_to_try(cluster, demand, request.models, supply):

        def attempt(company: Company, region: Region = region) -> Fit | None:
            return _Trial(cluster, packing, request, company, region).run()

        if fit := in_some_domain(cluster, demand, books, supply, attempt):
            return fit._replace(looseness=looseness)
    # Only a job that a new neighbour could help is worth trying before something comes free.
    if (
        not (demand.has_pod_affinity or request.rooms or cluster.kept_hosts)
        and len(demand.tasks) == 1
    ):
        cluster.no_room_for.add((demand, request.models))
    return None


class _Trial:
    def __init__(
        self,
        cluster: Cluster,
        packing: Packing,
        request: PlacementRequest,
        company: Company,
        region: Region,
    ) -> None:
        self._cluster, self._packing, self._company = cluster, packing, company
        self._request, self._region = request, region
        # Hosts whose room differs from what the index says, such as those used so far.
        self._special = {host: request.less_keeps(host, host.free) for host in cluster.kept_hosts}
        self._special.update(request.rooms)
        self._unindexed: set[NodeInfo] = set(request.rooms)

    def run(self) -> Fit | None:
        spots, total, demand = [], 0.0, self._request.demand
        for part in placing_order(demand):
            best = self._best_host(part)
            if best is None:
                return None
            loss, host = best
            room = self._special.pop(host, host.free)
            spot = host.spot_for(room, part, self._request.models)
            assert spot is not None
            spots.append(spot)
            total += loss
            self._unindexed.add(host)
            self._company.place(host, part)
            if not demand.one_per_node:
                self._special[host] = adjusted(room, spot, -1)
        return Fit(0, total, tuple(spots))

    def _best_host(self, part: Task) -> tuple[float, NodeInfo] | None:
        """The one that the part likes most; then no scarce empty one; then the best packed."""
        grip, cluster = self._request.grip, self._cluster
        losses = self._packing.losses(part, self._request.models, grip)
        best: tuple[tuple[int, bool, float, int], NodeInfo] | None = None
        compared = 0
        for profile, hosts in self._groups(part):
            loss = losses[profile]
            if loss is None:
                continue
            scarce = profile.empty and cluster.count_alike(profile) <= _FEW_EMPTY_HOSTS
            if best and best[0][:3] < (0, scarce, loss):
                compared += 1
            elif liked := self._most_liked(hosts, part):
                score = (liked[0], scarce, loss, _unlikeness(profile, grip))
                if best is None or score < best[0]:
                    best = (score, liked[1])
                compared += not liked[0]
            if compared == _PROFILES_COMPARED:
                break
        return best and (best[0][2], best[1])

    def _groups(self, part: Task) -> Iterator[tuple[Profile, Iterable[NodeInfo]]]:
        region, special, unindexed = self._region, self._special, self._unindexed
        if region is not None and part.devices:
            for host in region:
                if host in special:
                    yield host.profile_of(special[host]), (host,)
                elif host.profile and host not in unindexed:
                    yield host.profile, (host,)
            return
        for host, room in special.items():
            yield host.profile_of(room), (host,)
        for profile, hosts in self._cluster.profiles_for(part):
            yield profile, (h for h in hosts if h not in unindexed) if unindexed else hosts

    def _most_liked(self, hosts: Iterable[NodeInfo], part: Task) -> tuple[int, NodeInfo] | None:
        best = None
        for host in hosts:
            if (
                host.suits.filter(part)
                or lacking(self._special.get(host, host.free), part)
                or self._company.objection(host, part)
            ):
                continue
            dislike = host.suits.score(part) + self._company.dislike(host, part)
            if not dislike:
                return 0, host
            if best is None or dislike < best[0]:
                best = (dislike, host)
        return best


def _unlikeness(profile: Profile, grip: Grip) -> int:
    """Beside jobs that are hard to stop, a costly one is least likely to be hit."""
    if profile.empty:
        return len(Grip)
    return Grip.FIXED - profile.grip if grip else profile.grip
