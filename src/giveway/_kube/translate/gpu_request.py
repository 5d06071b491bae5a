"""This module reads what a pod asks of its GPUs: sharing, memory, models and topology."""

from collections.abc import Iterator, Mapping
from difflib import get_close_matches

from giveway._kube.translate import devices
from giveway._kube.translate.keys import PREFIX, Keys, parse_bool, read_key
from giveway._kube.translate.not_schedulable import NotSchedulable, PendingReason
from giveway._kube.translate.share_keys import share_of
from giveway._model import mig
from giveway._model.constraints import NodeRequirements, Op, Requirement
from giveway._model.resources import LEVELS, DeviceRequest, SharingMode, Topology
from giveway._policy.schema import Policy

_LEVEL_LABELS = {level: f"{PREFIX}{level}" for level in LEVELS}
_LEVEL_LABELS["clique"] = "nvidia.com/gpu.clique"
_SHARING_STRATEGY_LABEL = "nvidia.com/gpu.sharing-strategy"
_ANY_SLICE = frozenset({SharingMode.REPLICA, SharingMode.MIG})


def device_request_of(
    gpus: Mapping[str, int], keys: Keys, nodes: NodeRequirements, tier_share: int | None
) -> DeviceRequest | None:
    """Return which slices would serve a pod, or None if it simply wants whole GPUs.

    `gpus` are the pod's requests of GPU resources. `tier_share` is the share of a GPU that its
    tier gives by default, to a pod that asks for one GPU and says nothing of sharing.
    """
    shared = read_key(keys, "shared-gpus", parse_bool, default=None)
    isolated = read_key(keys, "isolated", parse_bool, default=False)
    share = share_of(keys)
    memory, size = (share.memory, share.size) if share else (0, 0)
    is_fraction = size > 0
    profile = read_key(keys, "mig", mig.parse_profile, default="")
    _refuse_conflicts(gpus, profile, shared=bool(shared), isolated=isolated)
    if share and not share.is_only_a_minimum and not isolated:
        if shared is False:
            why = f"{share.key} asks for a part of a card, and {PREFIX}shared-gpus is false."
            raise NotSchedulable(PendingReason.INVALID, f"{why} Drop one.")
        shared = True
    if not gpus:
        return None

    [resource] = gpus
    profile = devices.profile_in(resource) or profile
    is_time_sliced = resource.endswith(devices.SHARED_SUFFIX)
    if isolated:
        modes = frozenset({SharingMode.MIG})
    elif shared or is_time_sliced:
        modes = _ANY_SLICE
    else:
        modes = frozenset(_modes_selected(nodes))
    if profile:
        return DeviceRequest(
            tuple(sorted({*modes, SharingMode.MIG})), memory, size, profile, is_fraction
        )

    if not modes and shared is None and tier_share and gpus[resource] == 1:
        modes = _ANY_SLICE
        size = tier_share
    if not modes and not memory:
        return None
    in_order = sorted(modes)
    if not is_time_sliced:
        in_order.append(SharingMode.WHOLE)
    return DeviceRequest(tuple(in_order), memory, size, is_fraction=is_fraction)


def wish_of(keys: Keys) -> DeviceRequest:
    """Return what a pod's keys alone ask of each GPU, whichever resource it names."""
    wish = device_request_of({devices.NVIDIA_GPU: 1}, keys, NodeRequirements(), None)
    return wish or DeviceRequest((SharingMode.WHOLE,))


def _refuse_conflicts(
    gpus: Mapping[str, int], profile: str, *, shared: bool, isolated: bool
) -> None:
    if len(gpus) > 1:
        kinds = " and ".join(sorted(gpus))
        raise NotSchedulable(
            PendingReason.UNSUPPORTED, f"the pod asks for {kinds}. Ask for one kind of GPU."
        )
    if shared and isolated:
        raise NotSchedulable(
            PendingReason.INVALID, f"{PREFIX}shared-gpus and {PREFIX}isolated clash. Drop one."
        )
    for resource in gpus:
        if profile and devices.profile_in(resource) not in ("", profile):
            raise NotSchedulable(
                PendingReason.INVALID,
                f"{PREFIX}mig names another profile than {resource}. Drop it.",
            )
        if isolated and resource.endswith(devices.SHARED_SUFFIX):
            raise NotSchedulable(
                PendingReason.INVALID,
                f"{resource} is time-sliced, so it cannot be {PREFIX}isolated.",
            )


def _modes_selected(nodes: NodeRequirements) -> Iterator[SharingMode]:
    """Yield the sharing that a pod accepts by selecting nodes whose labels say that they share."""
    for _, selector in nodes.selectors:
        for alternative in selector:
            for requirement in alternative:
                if requirement.op in (Op.IN, Op.EXISTS):
                    yield from _modes_implied(requirement)


def _modes_implied(requirement: Requirement) -> Iterator[SharingMode]:
    if requirement.key == devices.PRODUCT_LABEL:
        if any("-SHARED" in product for product in requirement.values):
            yield SharingMode.REPLICA
        if any("-MIG-" in product for product in requirement.values):
            yield SharingMode.MIG
    elif requirement.key == _SHARING_STRATEGY_LABEL:
        if any(strategy != "none" for strategy in requirement.values):
            yield SharingMode.REPLICA
    elif requirement.key == devices.GKE_SHARING_LABEL:
        yield SharingMode.REPLICA
    elif requirement.key == devices.GKE_PARTITION_LABEL:
        yield SharingMode.MIG


def models_of(keys: Keys) -> tuple[str, ...]:
    """Return the GPU models that a pod accepts. With none, it accepts any."""
    return read_key(keys, "gpu-model", _parse_models, ())


def _parse_models(text: str) -> tuple[str, ...]:
    names = [name.strip() for name in text.replace("|", ",").split(",")]
    if not all(names):
        raise ValueError("a name is empty. Write it like H100 or H100,A100.")
    return tuple(sorted(set(names)))


def topology_of(keys: Keys, policy: Policy) -> Topology | None:
    """Return the topology that a pod asks for, by Giveway's keys or by Kueue's."""
    required = _read_level(keys, "required")
    preferred = _read_level(keys, "preferred")
    if not required and not preferred:
        return None

    preferred_levels: tuple[str, ...] = ()
    if preferred in LEVELS:
        # To prefer a level that has a name is to prefer each wider one next.
        preferred_levels = LEVELS[LEVELS.index(preferred) :]
    elif preferred:
        preferred_levels = (preferred,)
    labels = _LEVEL_LABELS | policy.kubernetes.topology
    return Topology(
        required=labels.get(required, required) if required else None,
        preferred=tuple(labels.get(level, level) for level in preferred_levels),
    )


def _read_level(keys: Keys, strictness: str) -> str | None:
    from_kueue = keys.get(f"kueue.x-k8s.io/podset-{strictness}-topology") or None
    return read_key(keys, f"topology-{strictness}", _parse_level, from_kueue)


def _parse_level(text: str) -> str:
    is_misspelt = text not in LEVELS and get_close_matches(text.lower(), LEVELS, cutoff=0.75)
    if not text or " " in text or is_misspelt:
        raise ValueError(f"write {', '.join(LEVELS)}, or the key of a node label.")
    return text
