"""Keeping a job within one rack, block or NVLink clique."""

from collections.abc import Callable, Collection, Iterable, Iterator

from giveway._engine.cluster import Cluster
from giveway._engine.host import NodeInfo
from giveway._model.resources import Request

Region = Collection[NodeInfo] | None
"""The hosts that parts with GPUs may use. None is all of them."""
Supply = Callable[[NodeInfo], int]


def regions_to_try(
    cluster: Cluster, demand: Request, models: frozenset[str], supply: Supply
) -> Iterator[tuple[int, Region]]:
    """Best first, each with the count of preferences that it misses."""
    topology = demand.topology
    if topology is None:
        yield 0, None
        return
    supply = of_models(supply, models)
    allowed = required_regions(cluster, demand, supply)
    for missed, label in enumerate(topology.preferred):
        pieces = [_pieces(cluster, region, label, supply) for region in allowed]
        home = _home(cluster, demand, label)
        enough = [
            (total, hosts)
            for each in pieces
            for value, (total, hosts) in each.items()
            if total >= demand.gpus and home in (None, value)
        ]
        # The tightest fit leaves larger domains to larger jobs.
        yield from ((missed, hosts) for _, hosts in sorted(enough, key=lambda piece: piece[0]))
        if label == topology.preferred[-1]:
            for each in pieces:
                yield from ((missed + 1, hosts) for hosts in _fewest(each.values(), demand.gpus))
    yield from ((len(topology.preferred), region) for region in allowed)


def required_regions(cluster: Cluster, demand: Request, supply: Supply) -> list[Region]:
    """Those whose supply is enough, tightest first."""
    label = demand.topology and demand.topology.required
    if not label:
        return [None]
    home = _home(cluster, demand, label)
    enough = [
        piece
        for value, piece in _pieces(cluster, None, label, supply).items()
        if piece[0] >= demand.gpus and home in (None, value)
    ]
    return [hosts for _, hosts in sorted(enough, key=lambda piece: piece[0])]


def of_models(supply: Supply, models: Collection[str]) -> Supply:
    return lambda host: 0 if host.models.isdisjoint(models) else supply(host)


def _home(cluster: Cluster, demand: Request, label: str) -> str | None:
    beside = cluster.hosts.get(demand.topology.beside or "") if demand.topology else None
    return beside.suits.labels.get(label) if beside else None


def _pieces(
    cluster: Cluster, region: Region, label: str, supply: Supply
) -> dict[str, tuple[int, dict[NodeInfo, None]]]:
    """A region's domains, each with its supply."""
    domains = cluster.domains(label)
    if region is not None:
        domains = {}
        for host in region:
            if label in host.suits.labels:
                domains.setdefault(host.suits.labels[label], []).append(host)
    return {
        value: (sum(map(supply, hosts)), dict.fromkeys(hosts)) for value, hosts in domains.items()
    }


def _fewest(pieces: Iterable[tuple[int, dict[NodeInfo, None]]], gpus: int) -> Iterator[Region]:
    """Ever more domains together, those with the most to offer first."""
    together: dict[NodeInfo, None] = {}
    total = 0
    for supply, hosts in sorted(pieces, key=lambda piece: -piece[0]):
        together, total = together | hosts, total + supply
        if supply and total >= gpus and len(together) > len(hosts):
            yield together
