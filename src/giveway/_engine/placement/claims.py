"""This module resolves a task's claims into each size that they could have on this fleet.

For example, "two H100s, or else four A100s" has two variants, and the first is preferred.
"""

import itertools
from collections.abc import Collection, Container, Iterator

from msgspec.structs import replace

from giveway._engine.cluster.identities import Part, resolution_of, sized
from giveway._engine.cluster.node_info import NodeInfo
from giveway._model.claims import MOST_VARIANTS, DeviceChoice, DeviceOffer
from giveway._model.resources import Request, Task


def variants(
    request: Request, models: Container[str], nodes: Collection[NodeInfo]
) -> list[Request]:
    """Return the request resolved in each way that these models allow. Equal tasks are alike."""
    unresolved = [task for task in dict.fromkeys(request.tasks) if task.claims]
    ways = [list(_resolutions(task, models, nodes)) for task in unresolved]
    requests = []
    for way in itertools.islice(itertools.product(*ways), MOST_VARIANTS):
        resolved = dict(zip(unresolved, way, strict=True))
        tasks = tuple(resolved.get(task, task) for task in request.tasks)
        requests.append(replace(request, tasks=tasks))
    return requests if unresolved else [request]


def preference_of(request: Request) -> tuple[int, ...]:
    """Return how far down its lists of choices a resolved request has gone. Less is better."""
    claims = (task.claims for task in dict.fromkeys(request.tasks) if task.claims)
    return tuple(resolution.choice for each in claims for resolution in each.resolved)


def unmatched_choice(task: Task, models: Container[str], nodes: Collection[NodeInfo]) -> str | None:
    """Name a request of the task that no device of the fleet matches."""
    for choices in task.claims.requests if task.claims else ():
        if not any(_sizes_of(choice, models, nodes) for choice in choices):
            return " or ".join(choice.name for choice in choices)
    return None


def _resolutions(task: Task, models: Container[str], nodes: Collection[NodeInfo]) -> Iterator[Task]:
    claims = task.claims
    assert claims is not None
    by_request = [
        [
            (index, parts)
            for index, choice in enumerate(choices)
            for parts in _sizes_of(choice, models, nodes)
            if claims.gpu_count or not parts
        ]
        for choices in claims.requests
    ]
    for way in itertools.islice(itertools.product(*by_request), MOST_VARIANTS):
        resolved = tuple(resolution_of(index, parts) for index, parts in way)
        variant = replace(task, claims=replace(claims, resolved=resolved))
        every_part = [part for _, parts in way for part in parts]
        yield sized(variant, every_part) if claims.gpu_count else variant


def _sizes_of(
    choice: DeviceChoice, models: Container[str], nodes: Collection[NodeInfo]
) -> list[tuple[Part, ...]]:
    """Return what a choice could take of GPUs. A count is of devices that are all one size."""
    sizes: set[tuple[Part, ...]] = set()
    for node in nodes:
        offers = node.spec.offers.get(choice.key, ())
        usable = [each for each in offers if not each.gpu or _model_of(node, each) in models]
        if choice.count is None:
            if offers and len(usable) == len(offers):
                sizes.add(tuple(sorted(_part_of(node, each) for each in offers if each.gpu)))
        else:
            kinds = {(_part_of(node, each),) if each.gpu else () for each in usable}
            sizes.update(kind * choice.count for kind in kinds)
    return sorted(sizes)


def _model_of(node: NodeInfo, offer: DeviceOffer) -> str:
    return node.spec.devices[node.numbers[offer.gpu]].model


def _part_of(node: NodeInfo, offer: DeviceOffer) -> Part:
    return offer.share, node.spec.devices[node.numbers[offer.gpu]].slice
