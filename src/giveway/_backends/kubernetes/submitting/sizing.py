"""This module divides a job's GPUs among pods, and chooses the resource that those ask for.

It goes by the status that the scheduler publishes, since few users may list a cluster's nodes.
"""

import math
from collections import Counter
from collections.abc import Sequence
from typing import NamedTuple

from giveway._backends.job_options import MOST_NODES
from giveway._backends.job_spec import JobSpec
from giveway._backends.kubernetes.submitting.pod_template import PodTemplate
from giveway._kube.translate import devices
from giveway._model import mig
from giveway._model.gpu_models import models_named
from giveway._protocol.errors import UserError, suggest
from giveway._protocol.status import ModelStatus
from giveway._protocol.units import count_of, show_memory

_USUAL_NODE_SIZE = 8


class Size(NamedTuple):
    """A Size is so many pods, each with so many `gpus` of one resource."""

    pods: int
    gpus: int
    resource: str

    def __str__(self) -> str:
        each = f"{self.gpus} {self.resource}" if self.gpus else "no GPU"
        return f"{count_of(self.pods, 'pod')} with {each}{' each' if self.pods > 1 else ''}"


def size_of(
    spec: JobSpec, template: PodTemplate, supply: Sequence[ModelStatus], warnings: list[str]
) -> Size:
    """Return the fewest equal pods that the cluster's nodes can hold, unless the job says."""
    named = models_named(spec.gpu_models, [entry["model"] or "" for entry in supply])
    usable = [entry for entry in supply if (entry["model"] or "") in named]
    stated_resource, stated_gpus = _gpus_in(template)
    resource = stated_resource or _resource_for(spec, usable)
    nodes: Counter[int] = Counter()
    for entry in usable:
        if entry.get("resource") == resource and (wants_a_part(spec) or not entry["slice"]):
            nodes.update({each["devices"]: each["nodes"] for each in entry["node_sizes"]})

    pods = spec.nodes or 1
    if spec.gpus is None:
        size = Size(pods, stated_gpus, resource)
    elif spec.gpus > 1 and not spec.nodes:
        size = _divide(spec.gpus, nodes, resource, warnings)
    elif spec.gpus % pods:
        gpus = count_of(spec.gpus, "GPU")
        raise UserError(f"{gpus} cannot be divided equally among {pods} nodes.")
    else:
        size = Size(pods, spec.gpus // pods, resource)
    if size.pods > MOST_NODES:
        raise UserError(f"that would be {size}, and a gang has {MOST_NODES:,} pods at most.")
    if nodes and not _fits(size, nodes):
        warnings.append(f"the cluster is too small for {size}, so the job waits until it grows.")
    if size.gpus and (lack := _lack_in(supply, usable, spec)):
        warnings.append(f"the job waits for as long as the cluster has {lack}")
    return size


def wants_a_part(spec: JobSpec) -> bool:
    """Return whether a slice or a replica would do. Several isolated GPUs are whole ones."""
    if spec.isolated and max(spec.gpus or 0, spec.nodes or 0) > 1:
        return False
    return bool(spec.mig or spec.isolated or spec.gpu_memory)


def _lack_in(
    supply: Sequence[ModelStatus], usable: Sequence[ModelStatus], spec: JobSpec
) -> str | None:
    """Say what the job asks for and no device is. It may be a slip, or a pool that has no nodes."""
    if not supply:
        return None
    if not usable:
        models = [model for entry in supply if (model := entry["model"])]
        advice = suggest(spec.gpu_models[0], models) if models else "Its nodes name no model."
        return f"no GPU of the model {' or '.join(spec.gpu_models)}. {advice}"
    if spec.mig:
        wanted = f"MIG {mig.parse_profile(spec.mig)}"
        is_offered = any((entry["slice"] or "").partition(",")[0] == wanted for entry in usable)
        return None if is_offered else f"no slice that is {wanted}."
    # An older server does not report the memory.
    if all(entry.get("memory_mib", spec.gpu_memory) < spec.gpu_memory for entry in usable):
        return f"no GPU that is known to have {show_memory(spec.gpu_memory)}."
    return None


def _divide(gpus: int, nodes: Counter[int], resource: str, warnings: list[str]) -> Size:
    """`nodes` counts the nodes of each size."""
    largest = max(nodes, default=_USUAL_NODE_SIZE)
    sizes = [
        Size(gpus // each, each, resource) for each in range(largest, 0, -1) if not gpus % each
    ]
    if not nodes:
        if sizes[0].pods > 1:
            warnings.append(
                f"the size of the nodes is not known, so it is taken to be {largest} GPUs: "
                f"the job is {sizes[0]}. --nodes says otherwise."
            )
        return sizes[0]
    size = next((each for each in sizes if _fits(each, nodes)), sizes[0])
    if size.pods > math.ceil(gpus / largest):
        warnings.append(f"a gang's pods are equal and have to fit, so the job is {size}.")
    return size


def _fits(size: Size, nodes: Counter[int]) -> bool:
    """Return whether the nodes could hold these pods, if they were empty."""
    return not size.gpus or sum(n * (has // size.gpus) for has, n in nodes.items()) >= size.pods


def _gpus_in(template: PodTemplate) -> tuple[str | None, int]:
    """Return the GPU resource of the template's container, and how many. By default it is one."""
    resources = template.container.get("resources", {})
    for resource, amount in (resources.get("requests", {}) | resources.get("limits", {})).items():
        if devices.is_gpu(resource):
            if not (str(amount).isascii() and str(amount).isdecimal()):
                raise UserError(f"in the pod template, {resource} is not a whole number.")
            return resource, int(amount)
    return None, 1


def _resource_for(spec: JobSpec, supply: Sequence[ModelStatus]) -> str:
    """Return the name under which this cluster offers what the job needs."""
    offered = {entry["resource"] for entry in supply if "resource" in entry}
    whole = devices.NVIDIA_GPU
    if devices.AMD_GPU in offered and whole not in offered:
        whole = devices.AMD_GPU
    if not wants_a_part(spec):
        return whole
    if spec.mig:
        profile = mig.parse_profile(spec.mig)
        return min((each for each in offered if devices.profile_in(each) == profile), default=whole)

    # A pod can name only one resource, so it is that of the smallest part with enough memory.
    parts = [
        (entry["gpus"] / entry["devices"], entry["resource"])
        for entry in supply
        if entry["slice"] and "resource" in entry
        if entry["memory_mib"] >= spec.gpu_memory and (entry["isolated"] or not spec.isolated)
    ]
    return min(parts)[1] if parts else whole
