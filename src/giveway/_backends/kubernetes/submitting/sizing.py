"""This module divides a job's GPUs among pods, and chooses the resource that those ask for.

It goes by the status that the scheduler publishes, since few users may list a cluster's nodes.
"""

import math
from collections import Counter
from collections.abc import Collection, Sequence
from typing import NamedTuple

from giveway._backends.job_options import MOST_NODES
from giveway._backends.job_spec import JobSpec
from giveway._backends.kubernetes.submitting.gpus import GpuOrder
from giveway._backends.kubernetes.submitting.pod_template import PodTemplate
from giveway._kube.translate.dra.extended import Choices
from giveway._kube.translate.shares.means import Means
from giveway._model import mig
from giveway._model.gpu_models import models_named
from giveway._model.resources import SharingMode
from giveway._protocol.errors import UserError, suggest
from giveway._protocol.status import ModelStatus
from giveway._protocol.units import count_of, show_memory

_USUAL_NODE_SIZE = 8


class Size(NamedTuple):
    """A Size is so many pods, each with so many `gpus` of one resource, or else by a claim."""

    pods: int
    gpus: int
    resource: str
    choices: Choices = ()
    """What the claim asks for, if the cluster has no resource for these GPUs."""

    def __str__(self) -> str:
        each = f"{self.gpus} {self.resource}" if self.gpus else "no GPU"
        if self.gpus and not self.resource:
            each = f"a claim for {count_of(self.gpus, 'GPU')}"
        return f"{count_of(self.pods, 'pod')} with {each}{' each' if self.pods > 1 else ''}"


def size_of(
    spec: JobSpec,
    template: PodTemplate,
    supply: Sequence[ModelStatus],
    means: Sequence[Means],
    warnings: list[str],
    mixed_models: Collection[str] = (),
) -> Size:
    """Return the fewest equal pods that the cluster's nodes can hold, unless the job says."""
    named = models_named(spec.gpu_models, [entry["model"] or "" for entry in supply])
    usable = [entry for entry in supply if (entry["model"] or "") in named]
    order = GpuOrder(spec, template, means, mixed_models)
    resource, _ = order.how_to_ask(1)
    nodes = _node_sizes(usable, resource, order.best(1))

    pods = spec.nodes or 1
    if spec.gpus is None:
        size = Size(pods, order.stated_count, resource)
    elif spec.gpus > 1 and not spec.nodes:
        size = _divide(spec.gpus, nodes, resource, warnings)
    elif spec.gpus % pods:
        gpus = count_of(spec.gpus, "GPU")
        raise UserError(f"{gpus} cannot be divided equally among {pods} nodes.")
    else:
        size = Size(pods, spec.gpus // pods, resource)
    if size.gpus:
        size = Size(size.pods, size.gpus, *order.how_to_ask(size.gpus))
    if size.pods > MOST_NODES:
        raise UserError(f"that would be {size}, and a gang has {MOST_NODES:,} pods at most.")
    if nodes and not _fits(size, nodes):
        warnings.append(f"the cluster is too small for {size}, so the job waits until it grows.")
    best = order.best(size.gpus)
    if size.gpus and not (usable and best) and (lack := _lack_in(supply, usable, spec)):
        warnings.append(f"the job waits for as long as the cluster has {lack}")
    elif spec.gpu_share and supply and not best:
        warnings.append("the job waits for as long as the cluster has no GPU that large.")
    elif spec.gpu_share and best and best[0].mode is SharingMode.WHOLE:
        warnings.append("the cluster has no such part of a card, so each share is a whole card.")
    if size.choices and spec.gpus is None and template.spec.get("resourceClaims"):
        warnings.append("the job gets a GPU besides its template's claims. For none, add --gpus 0.")
    return size


def _node_sizes(
    supply: Sequence[ModelStatus], resource: str, best: Sequence[Means]
) -> Counter[int]:
    """Count the nodes that have each number of the devices which the job would get."""
    is_part = bool(best) and best[0].mode is not SharingMode.WHOLE
    nodes: Counter[int] = Counter()
    for entry in supply:
        has_it = entry.get("resource") == resource or not resource or (best and best[0].driver)
        if has_it and (is_part or not entry["slice"]):
            nodes.update({each["devices"]: each["nodes"] for each in entry["node_sizes"]})
    return nodes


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
