"""This module says how many GPUs pods have, and which devices, as far as the pods show it."""

from collections.abc import Iterable, Sequence

from giveway._kube.objects.core import Pod
from giveway._kube.stored.binding_record import RECORD, BindingRecord, peek
from giveway._kube.translate.devices import WHOLE_GPU_RESOURCES
from giveway._kube.translate.resources import gpus_in, requests_of
from giveway._kube.translate.share_keys import DEVICE_KEYS, SHARING_KEYS
from giveway._model.resources import WHOLE
from giveway._protocol.status import JobStatus

_KEYS_OF_A_PART = (*SHARING_KEYS, *DEVICE_KEYS)


def gpus_of(pods: Sequence[Pod], listed: Sequence[JobStatus] = ()) -> float:
    """Count some pods' GPUs. `listed` are the scheduler's jobs that those pods make up.

    Only the scheduler knows what a claim or a part comes to. Once a pod is bound, its record says.
    """
    is_unknown = any(is_sized_by_scheduler(pod) and not _record_of(pod) for pod in pods)
    if is_unknown and listed:
        gpus = sum(job["gpus"] for job in listed)
    else:
        gpus = sum(map(_thousandths_of, pods)) / WHOLE
    return int(gpus) if gpus == int(gpus) else round(gpus, 3)


def is_sized_by_scheduler(pod: Pod) -> bool:
    """Say whether a pod's GPUs may amount to something else than the number that it requests."""
    if pod.spec.resource_claims or not pod.metadata.keys.keys().isdisjoint(_KEYS_OF_A_PART):
        return True
    if any(name not in WHOLE_GPU_RESOURCES for name in gpus_in(requests_of(pod))):
        return True
    record = _record_of(pod)  # A tier or a node selector may have got it a part.
    return bool(record and (record.claimed_gpus or record.shared_gpus))


def devices_of(pods: Iterable[Pod]) -> list[str]:
    records = filter(None, map(_record_of, pods))
    return sorted({device for record in records for device in record.devices})


def _thousandths_of(pod: Pod) -> int:
    """A pod that has GPUs by a claim has no others, though its containers may ask for them."""
    record = _record_of(pod)
    if record and (charged := record.claimed_gpus or record.shared_gpus):
        return charged
    return sum(gpus_in(requests_of(pod)).values()) * WHOLE


def _record_of(pod: Pod) -> BindingRecord | None:
    return peek(pod.metadata.annotations.get(RECORD, "")) if pod.spec.node_name else None
