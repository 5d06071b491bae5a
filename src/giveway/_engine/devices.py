"""From what a job asks of its GPUs to the models, slices and shares that would serve."""

import itertools
from collections.abc import Collection, Iterator, Mapping

from msgspec.structs import replace

from giveway._engine.host import Kind
from giveway._model.resources import UNPARTITIONED, WHOLE, Request, SharingMode, Slice, Task
from giveway._protocol.units import show_memory

Catalogue = Mapping[Kind, int]
"""The fleet's kinds of card, each with the least memory that one of them has."""

_MOST_VARIANTS = 64


def catalogue_of(fitted: Mapping[tuple[Kind, int], int]) -> Catalogue:
    catalogue: dict[Kind, int] = {}
    for (kind, memory), count in fitted.items():
        if count and kind[1].size:
            catalogue[kind] = min(catalogue.get(kind) or memory, memory or catalogue.get(kind, 0))
    return catalogue


def variants(demand: Request, models: Collection[str], catalogue: Catalogue) -> list[Request]:
    """The demand with its wishes met in each way that these models allow, smallest first."""
    asked = list(dict.fromkeys(part for part in demand.tasks if part.device_request))
    if not asked:
        return [demand]
    choices = [list(dict.fromkeys(ways_to_meet(part, models, catalogue))) for part in asked]
    found = []
    for chosen in itertools.islice(itertools.product(*choices), _MOST_VARIANTS):
        met = dict(zip(asked, chosen, strict=True))
        found.append(replace(demand, tasks=tuple(met.get(part, part) for part in demand.tasks)))
    return sorted(found, key=lambda variant: variant.gpus)


def ways_to_meet(part: Task, models: Collection[str], catalogue: Catalogue) -> Iterator[Task]:
    wish = part.device_request
    assert wish is not None
    kinds = [(cut, memory) for (model, cut), memory in catalogue.items() if model in models]
    least_whole = min((memory for cut, memory in kinds if cut == UNPARTITIONED), default=None)
    for cut, memory in sorted(kinds, key=lambda kind: (kind[0].size, kind[1])):
        if cut == UNPARTITIONED or (cut.one_each and part.devices > 1):
            continue
        named = not cut.resource or cut.resource in dict(part.extended)
        enough = memory >= wish.memory and cut.size >= wish.size
        if (
            named
            and enough
            and _ways_of(cut) <= set(wish.modes)
            and wish.profile in ("", cut.profile)
        ):
            yield replace(part, share=cut.size, slice=cut)
    if least_whole is None or least_whole < wish.memory:
        return
    if SharingMode.SHARE in wish.modes:
        by_memory = -(-wish.memory * WHOLE // least_whole) if wish.memory else 0
        yield replace(part, share=max(by_memory, wish.size, 1))
    elif SharingMode.WHOLE in wish.modes:
        yield replace(part, share=WHOLE)


def _ways_of(cut: Slice) -> set[SharingMode]:
    return (
        {SharingMode.MIG}
        if cut.replicas == 1
        else {SharingMode.REPLICA, *[SharingMode.MIG] * bool(cut.profile)}
    )


def falls_back_to_whole(demand: Request) -> bool:
    return any(
        p.device_request
        and SharingMode.WHOLE in p.device_request.modes
        and p.slice == UNPARTITIONED
        for p in demand.tasks
    )


def describe(catalogue: Catalogue) -> tuple[str, ...]:
    return tuple(
        ", ".join(filter(None, [model or "unnamed GPUs", str(cut), _memory(memory)]))
        + (f" as {cut.resource}" if cut.resource else "")
        for (model, cut), memory in sorted(catalogue.items())
    )


def _memory(mib: int) -> str:
    return show_memory(mib) if mib else ""
