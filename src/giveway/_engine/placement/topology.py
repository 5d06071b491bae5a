"""This module lists the sets of nodes that would keep a job within one rack, block or clique."""

from collections.abc import Callable, Collection, Iterable, Iterator
from typing import NamedTuple

from giveway._engine.cluster.cluster import Cluster
from giveway._engine.cluster.free_index import Nodes
from giveway._engine.cluster.node_info import NodeInfo
from giveway._engine.placement.affinity import shared_domain_keys
from giveway._model.resources import Request, Topology

Region = Collection[NodeInfo] | None
"""The nodes that a job's tasks with GPUs may use. None is all of them."""
Supply = Callable[[NodeInfo], int]
"""How many thousandths of a GPU a node could give the job, at most."""

_ANYWHERE = Topology()


class _Domain(NamedTuple):
    """A _Domain is the nodes that have one value of a label, such as one rack's."""

    value: str
    nodes: Nodes
    supply: int


def regions_to_try(
    cluster: Cluster, request: Request, models: frozenset[str]
) -> Iterator[tuple[int, Region]]:
    """Yield the regions of free GPUs, best first, each after how many levels it misses."""
    topology = request.topology or _ANYWHERE
    supply = of_models(lambda node: node.gpus_free, models)
    allowed = allowed_regions(cluster, request, supply)
    for missed, label in enumerate(topology.preferred):
        by_region = [_domains_of(cluster, region, label, supply) for region in allowed]
        domains = [domain for in_region in by_region for domain in in_region]
        only = _domain_of_running_gang(cluster, request, label)
        for nodes in _tightest_first(request, domains, only):
            yield missed, nodes
        if label == topology.preferred[-1]:
            # No one domain will do, even at the widest level, so span as few as possible.
            for in_region in by_region:
                for nodes in _growing_unions(in_region, request.gpus):
                    yield missed + 1, nodes
    for region in allowed:
        yield len(topology.preferred), region


def allowed_regions(cluster: Cluster, request: Request, supply: Supply) -> list[Region]:
    """Return the required regions, split into the domains that a gang's affinity keeps it in."""
    regions = required_regions(cluster, request, supply)
    for key in shared_domain_keys(cluster, request):
        domains = (each for region in regions for each in _domains_of(cluster, region, key, supply))
        regions = _tightest_first(request, domains)
    return regions


def required_regions(cluster: Cluster, request: Request, supply: Supply) -> list[Region]:
    """Return the regions that meet the job's required topology, and have supply enough."""
    if request.topology is None or not request.topology.required:
        return [None]
    label = request.topology.required
    domains = _domains_of(cluster, None, label, supply)
    return _tightest_first(request, domains, _domain_of_running_gang(cluster, request, label))


def of_models(supply: Supply, models: Collection[str]) -> Supply:
    """Count only the nodes that have one of these models."""
    return lambda node: 0 if node.models.isdisjoint(models) else supply(node)


def _domains_of(cluster: Cluster, region: Region, label: str, supply: Supply) -> list[_Domain]:
    by_value = cluster.domains(label)
    if region is not None:
        by_value = {}
        for node in region:
            if label in node.labels:
                by_value.setdefault(node.labels[label], []).append(node)
    return [
        _Domain(value, dict.fromkeys(nodes), sum(map(supply, nodes)))
        for value, nodes in by_value.items()
    ]


def _tightest_first(
    request: Request, domains: Iterable[_Domain], only: str | None = None
) -> list[Region]:
    """Keep the domains that could hold the job. The tightest leaves larger ones to larger jobs."""
    gpus = request.gpus
    usable = [
        domain for domain in domains if domain.supply >= gpus and only in (None, domain.value)
    ]
    return [domain.nodes for domain in sorted(usable, key=lambda domain: domain.supply)]


def _domain_of_running_gang(cluster: Cluster, request: Request, label: str) -> str | None:
    if request.topology is None or request.topology.beside is None:
        return None
    node = cluster.nodes.get(request.topology.beside)
    return node.labels.get(label) if node else None


def _growing_unions(domains: Iterable[_Domain], gpus: int) -> Iterator[Region]:
    """Yield ever more domains together, taking first those with the most supply."""
    union: Nodes = {}
    total = 0
    for domain in sorted(domains, key=lambda domain: -domain.supply):
        union = union | domain.nodes
        total += domain.supply
        if domain.supply and total >= gpus and len(union) > len(domain.nodes):
            yield union
