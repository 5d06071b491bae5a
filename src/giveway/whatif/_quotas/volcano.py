"""This module turns Volcano's Queues into teams."""

from giveway._kube.translate.devices import WHOLE_GPU_RESOURCES
from giveway._sources.files.documents import dig
from giveway.whatif._quotas.draft import NO_NAMESPACES, Draft, Settings, cap_guarantee
from giveway.whatif._quotas.manifests import Manifest, Manifests, name_at, parse_amount

_ROOT = "root"
_FALSE_WORDS = ("false", "no", "n", "off")
"""kubectl reads YAML 1.1, in which each of these is false."""
_CARRIED_KEYS = ("guarantee", "deserved", "capability", "weight", "parent", "reclaimable")


def add_volcano(manifests: Manifests, draft: Draft) -> None:
    queues = manifests.of_kind("Queue", "scheduling.volcano.sh")
    if not queues:
        return
    draft.sources.append("Volcano's Queues")
    draft.comments.append(NO_NAMESPACES)
    for queue in queues:
        if queue.name != _ROOT:
            draft.teams[queue.name] = _team_of(queue, draft)


def _team_of(queue: Manifest, draft: Draft) -> Settings:
    # What Volcano calls a guarantee is never lent. What it calls deserved is lent and taken back.
    reserved = _gpus_at(queue, ("guarantee", "resource"), draft)
    deserved = _gpus_at(queue, ("deserved",), draft)
    limit = _gpus_at(queue, ("capability",), draft)
    guarantee = cap_guarantee(max(reserved or 0, deserved or 0), limit, queue.name, draft)

    draft.drop_other_keys(queue.spec, _CARRIED_KEYS, queue.name, prefix="spec.")
    if str(dig(queue.spec, "reclaimable")).lower() in _FALSE_WORDS:
        draft.drop("reclaimable: false, since borrowed GPUs can always be reclaimed", queue.name)
    weight = parse_amount(dig(queue.spec, "weight") or 1)
    parent = name_at(queue.spec, "parent")
    return {
        "parent": None if parent == _ROOT else parent,
        "guarantee": guarantee or None,
        "limit": limit,
        "lending_limit": max(0, guarantee - reserved) if reserved and guarantee else None,
        "weight": None if weight == 1 else weight,
    }


def _gpus_at(queue: Manifest, path: tuple[str, ...], draft: Draft) -> float | None:
    """Return the GPUs in one of the spec's lists of resources, if any, and drop the others."""
    resources = dig(queue.spec, *path)
    prefix = f"spec.{'.'.join(path)}."
    draft.drop_other_keys(resources, WHOLE_GPU_RESOURCES, queue.name, prefix)
    quantities = [dig(resources, name) for name in WHOLE_GPU_RESOURCES]
    amounts = [parse_amount(quantity) for quantity in quantities if quantity is not None]
    return sum(amounts) if amounts else None
