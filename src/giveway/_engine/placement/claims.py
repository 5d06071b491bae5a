"""This module resolves a task's claims into each size that they could have on this fleet.

For example, "two H100s, or else four A100s" has two variants, and the first is preferred. "Any two
MIG slices" has one for each pair of profiles, and those of two equal slices are preferred.
"""

import itertools
from collections import Counter
from collections.abc import Collection, Container, Iterator, Sequence

from msgspec.structs import replace

from giveway._engine.cluster.identities import Part, part_taken, resolution_of, sized
from giveway._engine.cluster.node_info import NodeInfo
from giveway._model.claims import MOST_VARIANTS, Claims, DeviceChoice, DeviceOffer
from giveway._model.resources import Device, Request, Task

_Parts = tuple[Part, ...]
"""What one choice takes of GPUs."""
_Way = tuple[tuple[int, _Parts], ...]
"""For each request of a task, the index of a choice and what that takes."""
_Supply = list[tuple[Part | None, int]]
"""How many devices of each size a node offers to one choice. None stands for those not GPUs."""


def variants(
    request: Request, models: Container[str], nodes: Collection[NodeInfo]
) -> list[Request]:
    """Return the request resolved in each way that these models allow. Equal tasks are alike."""
    unresolved = [task for task in dict.fromkeys(request.tasks) if task.claims]
    if not unresolved:
        return [request]
    by_task = [_resolutions(task, models, nodes) for task in unresolved]
    requests = []
    for combination in itertools.islice(itertools.product(*by_task), MOST_VARIANTS):
        resolved = dict(zip(unresolved, combination, strict=True))
        tasks = tuple(resolved.get(task, task) for task in request.tasks)
        requests.append(replace(request, tasks=tasks))
    return requests


def preference_of(request: Request, models: Collection[str]) -> tuple[int, ...]:
    """Rank a resolved request by its choices, and then by how alike its GPUs are. Less is best."""
    claims = [task.claims for task in dict.fromkeys(request.tasks) if task.claims]
    if not claims:
        return ()
    resolutions = [resolution for each in claims for resolution in each.resolved]
    mixed_sizes = sum(len(set(resolution.sizes)) > 1 for resolution in resolutions)
    return *(resolution.choice for resolution in resolutions), len(models) > 1, mixed_sizes


def could_mix_models(request: Request, nodes: Collection[NodeInfo]) -> bool:
    """Say whether a resolved request is one task that claims GPUs on a node of several models."""
    claims = request.tasks[0].claims
    if len(request.tasks) > 1 or not claims or sum(len(r.sizes) for r in claims.resolved) < 2:
        return False
    for node in nodes:
        if len(node.models) > 1:
            offers = (each for c in claims.choices for each in node.spec.offers.get(c.key, ()))
            if len({_device_of(node, offer).model for offer in offers if offer.gpu}) > 1:
                return True
    return False


def unmatched_choices(
    task: Task, models: Container[str], nodes: Collection[NodeInfo]
) -> tuple[DeviceChoice, ...]:
    """Return a request of the task that no device of the fleet is offered to, if there is one."""
    if not task.claims:
        return ()
    for choices in task.claims.requests:
        if not _options(task.claims, choices, models, nodes):
            return choices
    return ()


def has_untried_sizes(claims: Claims, models: Container[str], nodes: Collection[NodeInfo]) -> bool:
    """Say whether claims could be resolved in more ways than are tried."""
    return any(itertools.islice(_ways(claims, models, nodes), MOST_VARIANTS, None))


def _resolutions(task: Task, models: Container[str], nodes: Collection[NodeInfo]) -> list[Task]:
    claims = task.claims
    assert claims is not None
    tasks = []
    for way in itertools.islice(_ways(claims, models, nodes), MOST_VARIANTS):
        resolved = tuple(resolution_of(index, parts) for index, parts in way)
        variant = replace(task, claims=replace(claims, resolved=resolved))
        every_part = [part for _, parts in way for part in parts]
        tasks.append(sized(variant, every_part) if claims.gpu_count else variant)
    return tasks


def _ways(claims: Claims, models: Container[str], nodes: Collection[NodeInfo]) -> Iterator[_Way]:
    """Yield every way to resolve claims. Those that mix sizes within a request come last."""
    options = [_options(claims, choices, models, nodes) for choices in claims.requests]
    even = [[each for each in some if len(set(each[1])) <= 1] for some in options]
    yield from itertools.product(*even)
    for way in itertools.product(*options):
        if any(len(set(parts)) > 1 for _, parts in way):
            yield way


def _options(
    claims: Claims,
    choices: Sequence[DeviceChoice],
    models: Container[str],
    nodes: Collection[NodeInfo],
) -> list[tuple[int, _Parts]]:
    """Return the ways to meet one request. If no node has enough, one is there to explain by."""
    options: list[tuple[int, _Parts]] = []
    too_large: list[tuple[int, _Parts]] = []
    for index, choice in enumerate(choices):
        found: set[_Parts] = set()
        for supply in _supplies(choice, models, nodes):
            count = choice.count or sum(number for _, number in supply)
            # Equal devices are sought apart, since there may be too many selections to list.
            found.update((part,) * count if part else () for part, n in supply if n >= count)
            found.update(itertools.islice(_selections(supply, count), MOST_VARIANTS + 1))
            too_large += ((index, (part,) * count if part else ()) for part, _ in supply)
        options += ((index, parts) for parts in sorted(found))
    if not claims.gpu_count:
        options = [each for each in options if not each[1]]
        too_large = [each for each in too_large if not each[1]]
    return options or sorted(too_large)[:1]


def _supplies(
    choice: DeviceChoice, models: Container[str], nodes: Collection[NodeInfo]
) -> list[_Supply]:
    """Return what nodes offer to a choice, once for all the nodes that are alike."""
    supplies = set()
    for node in nodes:
        offers = node.spec.offers.get(choice.key, ())
        usable = [each for each in offers if not each.gpu or _device_of(node, each).model in models]
        if usable and (choice.count is not None or len(usable) == len(offers)):
            parts = (part_taken(_device_of(node, o), o) if o.gpu else None for o in usable)
            supplies.add(frozenset(Counter(parts).items()))
    return [sorted(supply, key=lambda each: each[0] or ()) for supply in supplies]


def _selections(supply: _Supply, count: int) -> Iterator[_Parts]:
    """Yield the GPUs in each selection of so many devices from a supply."""
    if not count:
        yield ()
    elif count <= sum(number for _, number in supply):
        (part, most), *others = supply
        for taken in range(min(most, count), -1, -1):
            for rest in _selections(others, count - taken):
                yield (part,) * taken + rest if part else rest


def _device_of(node: NodeInfo, offer: DeviceOffer) -> Device:
    return node.spec.devices[node.numbers[offer.gpu]]
