"""What a pod asks of its GPUs, beyond how many: sharing, memory, models and topology."""

from collections.abc import Iterator, Mapping
from difflib import get_close_matches

from giveway._kube.translate import devices
from giveway._kube.translate.keys import PREFIX, parse_bool, read_key
from giveway._kube.translate.not_schedulable import NotSchedulable, PendingReason
from giveway._model import mig
from giveway._model.constraints import NodeRequirements, Op
from giveway._model.resources import LEVELS, DeviceRequest, SharingMode, Topology
from giveway._policy.schema import Policy
from giveway._protocol.units import parse_memory

Keys = Mapping[str, str]

_LEVEL_LABELS = {level: f"{PREFIX}{level}" for level in LEVELS} | {
    "clique": "nvidia.com/gpu.clique"
}
_KUEUE = "kueue.x-k8s.io/podset-{}-topology"
_SHARING_STRATEGY = "nvidia.com/gpu.sharing-strategy"


def device_request_of(
    gpus: Mapping[str, int], keys: Keys, nodes: NodeRequirements, tier_share: int | None
) -> DeviceRequest | None:
    """`gpus` are the pod's requests of GPU resources."""
    shared = read_key(keys, "shared-gpus", parse_bool, None)
    isolated = read_key(keys, "isolated", parse_bool, False)
    memory = read_key(keys, "gpu-memory", parse_memory, 0)
    profile = read_key(keys, "mig", mig.parse_profile, "")
    if len(gpus) > 1:
        kinds = " and ".join(sorted(gpus))
        raise NotSchedulable(
            PendingReason.UNSUPPORTED, f"the pod asks for {kinds}. Ask for one kind of GPU."
        )
    if shared and isolated:
        raise NotSchedulable(
            PendingReason.INVALID, f"{PREFIX}shared-gpus and {PREFIX}isolated clash. Drop one."
        )
    if not gpus:
        return None
    [resource] = gpus
    named, renamed = devices.profile_in(resource), resource.endswith(devices.SHARED_SUFFIX)
    if named and profile not in ("", named):
        raise NotSchedulable(
            PendingReason.INVALID, f"{PREFIX}mig names another profile than {resource}. Drop it."
        )
    if renamed and isolated:
        raise NotSchedulable(
            PendingReason.INVALID, f"{resource} is time-sliced, so it cannot be {PREFIX}isolated."
        )
    ways = (
        {SharingMode.REPLICA, SharingMode.MIG} if shared or renamed else set(_ways_selected(nodes))
    )
    if isolated:
        ways = {SharingMode.MIG}
    if named or profile:
        return DeviceRequest(
            tuple(sorted({*ways, SharingMode.MIG})), memory, profile=named or profile
        )
    size = 0
    if not ways and shared is None and tier_share and gpus[resource] == 1:
        ways, size = {SharingMode.REPLICA, SharingMode.MIG}, tier_share
    if not ways and not memory:
        return None
    return DeviceRequest((*sorted(ways), *[SharingMode.WHOLE] * (not renamed)), memory, size)


def _ways_selected(nodes: NodeRequirements) -> Iterator[SharingMode]:
    """To select nodes by a label that says that they share is to ask for that."""
    checks = (check for _, selector in nodes.selectors for each in selector for check in each)
    for check in checks:
        if check.op not in (Op.IN, Op.EXISTS):
            continue
        products = check.values if check.key == devices.PRODUCT_LABEL else ()
        strategies = set(check.values) - {"none"} if check.key == _SHARING_STRATEGY else ()
        if strategies or check.key == devices.GKE_SHARING or any("-SHARED" in p for p in products):
            yield SharingMode.REPLICA
        if check.key == devices.GKE_PARTITION or any("-MIG-" in p for p in products):
            yield SharingMode.MIG


def models_of(keys: Keys) -> tuple[str, ...]:
    return read_key(keys, "gpu-model", _names, ())


def topology_of(keys: Keys, policy: Policy) -> Topology | None:
    """To prefer a level that has a name is to prefer each wider one next."""
    labels = _LEVEL_LABELS | policy.kubernetes.topology

    def level(how: str) -> str | None:
        return read_key(keys, f"topology-{how}", _level, keys.get(_KUEUE.format(how)) or None)

    required, preferred = level("required"), level("preferred")
    if not required and not preferred:
        return None
    levels = LEVELS[LEVELS.index(preferred) :] if preferred in LEVELS else filter(None, [preferred])
    return Topology(
        required and labels.get(required, required), tuple(labels.get(n, n) for n in levels)
    )


def _names(text: str) -> tuple[str, ...]:
    names = [name.strip() for name in text.replace("|", ",").split(",")]
    if not all(names):
        raise ValueError("a name is empty. Write it like H100 or H100,A100.")
    return tuple(sorted(set(names)))


def _level(text: str) -> str:
    misspelt = text not in LEVELS and get_close_matches(text.lower(), LEVELS, cutoff=0.75)
    if not text or " " in text or misspelt:
        raise ValueError(f"write {', '.join(LEVELS)}, or the key of a node label.")
    return text
