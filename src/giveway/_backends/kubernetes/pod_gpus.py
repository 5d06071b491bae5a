"""This module says how many GPUs pods have, and which devices, as far as the pods show it."""

from collections.abc import Iterable, Sequence

from giveway._kube.objects.core import Pod
from giveway._kube.stored.binding_record import RECORD, BindingRecord, peek
from giveway._kube.translate.resources import gpus_in, requests_of
from giveway._model.resources import WHOLE
from giveway._protocol.status import JobStatus


def gpus_of(pods: Sequence[Pod], listed: Sequence[JobStatus] = ()) -> float:
    """Count some pods' GPUs. `listed` are the scheduler's jobs that those pods make up.

    Only the scheduler knows what a claim asks for. Once its pod is bound, the record says.
    """
    is_unknown = any(pod.spec.resource_claims and not _record_of(pod) for pod in pods)
    if is_unknown and listed:
        gpus = sum(job["gpus"] for job in listed)
    else:
        gpus = sum(map(_thousandths_of, pods)) / WHOLE
    return int(gpus) if gpus == int(gpus) else round(gpus, 3)


def devices_of(pods: Iterable[Pod]) -> list[str]:
    records = filter(None, map(_record_of, pods))
    return sorted({device for record in records for device in record.devices})


def _thousandths_of(pod: Pod) -> int:
    """A pod that has GPUs by a claim has no others, though its containers may ask for them."""
    record = _record_of(pod)
    if record and record.claimed_gpus:
        return record.claimed_gpus
    return sum(gpus_in(requests_of(pod)).values()) * WHOLE


def _record_of(pod: Pod) -> BindingRecord | None:
    if not (pod.spec.resource_claims or pod.status.extended_resource_claim_status):
        return None
    return peek(pod.metadata.annotations.get(RECORD, "")) if pod.spec.node_name else None
