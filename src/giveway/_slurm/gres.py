"""This module finds the GPUs in lists of generic resources, as in `gpu:a100:2(IDX:0,3),tmp:7T`."""

import re
from collections.abc import Iterator

from giveway._protocol.quoting import quoted
from giveway._protocol.units import MAX_GPUS_PER_NODE

_RESOURCE = re.compile(r"(?:[^,(]|\([^)]*\))+")
# A job's request starts with `gres:` in older releases, and with `gres/` in newer ones.
_GPU = re.compile(
    r"(?:gres[:/])?gpu(?::(?!no_consume)(\(null\)|[^:=(]+?))??(?::no_consume)?"
    r"(?:[:=]([0-9]{1,9}))?(?:\((?!null)([^)]*)\))?"
)


def gpu_counts(gres: str) -> dict[str, int]:
    """Return how many GPUs there are of each model. The model is "" if it has no name."""
    counts: dict[str, int] = {}
    for model, count, _ in _gpus(gres):
        if count:
            counts[model] = counts.get(model, 0) + count
    return counts


def gpu_indexes(gres: str) -> tuple[int, ...]:
    """Return which of a node's GPUs the list names, by their order in gres.conf."""
    indexes: set[int] = set()
    for _, _, detail in _gpus(gres):
        if not detail.startswith("IDX:"):
            continue
        for first, last in re.findall("([0-9]{1,9})(?:-([0-9]{1,9}))?", detail):
            if int(last or first) >= MAX_GPUS_PER_NODE:
                raise ValueError(f"{quoted(gres)} is more than {MAX_GPUS_PER_NODE:,} GPUs.")
            indexes.update(range(int(first), int(last or first) + 1))
    return tuple(sorted(indexes))


def _gpus(gres: str) -> Iterator[tuple[str, int, str]]:
    for resource in _RESOURCE.findall(gres):
        if match := _GPU.fullmatch(resource):
            model, count, detail = match.groups("")
            yield model.replace("(null)", ""), int(count or 1), detail
