"""This module turns Volcano's Queues into teams."""

from giveway._kube.translate.devices import profile_in
from giveway._sources.files.documents import dig
from giveway.whatif._quotas.draft import NO_NAMESPACES, Draft, Settings, cap_guarantee
from giveway.whatif._quotas.manifests import Manifest, Manifests, gpus_in_one, name_at, parse_amount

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
    limit = _gpus_at(queue, ("capability",), draft, also_carried=("cpu", "memory"))
    capability = _amounts_at(queue, ("capability",))
    slices = {
        profile_in(name): int(most)
        for name, most in capability.items()
        if profile_in(name) and gpus_in_one(name)
    }
    if len(slices) == sum(bool(gpus_in_one(name)) for name in capability):
        limit = None  # Volcano does not limit what a capability leaves out, such as whole GPUs.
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
        "mig_limit": slices or None,
        **draft.limits_on(queue.name, cpus=capability.get("cpu"), memory=capability.get("memory")),
    }


def _amounts_at(queue: Manifest, path: tuple[str, ...]) -> dict[str, float]:
    """Return the CPUs, memory and kinds of GPU in one of the spec's lists of resources."""
    resources = dig(queue.spec, *path)
    return {
        name: parse_amount(quantity)
        for name, quantity in (resources.items() if isinstance(resources, dict) else ())
        if quantity is not None and (name in ("cpu", "memory") or gpus_in_one(str(name)))
    }


def _gpus_at(
    queue: Manifest, path: tuple[str, ...], draft: Draft, also_carried: tuple[str, ...] = ()
) -> float | None:
    """Return the GPUs in one of the spec's lists of resources, if any, and drop the others."""
    gpus = {
        name: amount * size
        for name, amount in _amounts_at(queue, path).items()
        if (size := gpus_in_one(name))
    }
    prefix = f"spec.{'.'.join(path)}."
    draft.drop_other_keys(dig(queue.spec, *path), (*gpus, *also_carried), queue.name, prefix)
    return sum(gpus.values()) if gpus else None
