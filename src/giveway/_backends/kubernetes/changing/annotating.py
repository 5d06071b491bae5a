"""This module writes the annotations that steer workloads, on those that can be steered."""

import asyncio
from collections.abc import Awaitable, Callable, Mapping, Sequence
from typing import Any

from giveway._backends.kubernetes.admission import admitted_as
from giveway._backends.kubernetes.cluster import Cluster
from giveway._backends.kubernetes.published import Published
from giveway._backends.kubernetes.targets import larger_workload_of
from giveway._backends.kubernetes.workloads import WorkloadWithPods
from giveway._kube.client.api import ApiError
from giveway._kube.translate import steering
from giveway._protocol.errors import UserError
from giveway._protocol.units import count_of

Annotations = Mapping[str, str | None]
"""These are keys to set. One with None is removed."""

_AT_ONCE = 8


def check_is_whole(work: WorkloadWithPods, action: str) -> None:
    """Refuse a workload on whose annotations the scheduler would not act."""
    problem = None
    if larger := larger_workload_of(work):
        problem = f"it is a part of {larger}, which would replace it. Name that instead"
    elif work.is_endless:
        problem = f"it is a {work.kind}, which never ends. Scale it, or change it, with kubectl"
    elif not work.is_ours:
        problem = f"its scheduler is {work.template.spec.scheduler_name}. Use kubectl"
    if problem:
        raise UserError(f"cannot {action} {work.id}: {problem}.")


async def annotate(cluster: Cluster, work: WorkloadWithPods, annotations: Annotations) -> None:
    """Patch this very object, and not another that has taken its name."""
    metadata: dict[str, Any] = {"uid": work.metadata.uid}
    metadata["annotations"] = {**work.attempts_note(), **annotations}
    # A label would win over the annotation.
    metadata["labels"] = {key: None for key in annotations if key in work.metadata.labels}
    await cluster.session.api.patch(work.path, {"metadata": metadata})


async def for_all(
    works: Sequence[WorkloadWithPods], act: Callable[[WorkloadWithPods], Awaitable[None]]
) -> None:
    """Act on several at once, in their order. At an error, stop, and say how far it got."""
    left = iter(works)
    errors: list[Exception] = []
    done = 0

    async def act_on_some() -> None:
        nonlocal done
        while not errors and (work := next(left, None)):
            try:
                await act(work)
                done += 1
            except Exception as error:
                errors.append(error)

    await asyncio.gather(*(act_on_some() for _ in range(_AT_ONCE)), return_exceptions=True)
    for error in errors:
        how_far = f"changed {done:,} of {count_of(len(works), 'task')}: " if len(works) > 1 else ""
        if isinstance(error, ApiError):
            raise ApiError(error.status, f"{how_far}{error}")
        raise error


def release_of(work: WorkloadWithPods) -> dict[str, str | None]:
    """Return what lifts a hold. One in a pod template cannot be removed, but only overridden."""
    is_in_template = work.kind != "Pod" and steering.HOLD in work.template.metadata.keys
    return {steering.HOLD: steering.NOT_ASKED if is_in_template else None}


async def check_changes(
    published: Published, work: WorkloadWithPods, annotations: Annotations
) -> None:
    """Refuse what the policy would, for a Job with no pod on which the scheduler could say so."""
    changes = {key: value for key, value in annotations.items() if value}
    if work.kind == "Job":
        admitted_as(work.document, await published.read_rules(), changes)
