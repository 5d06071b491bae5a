"""This module finds a workload, such as a Job, and its pods by the name that a user gave it."""

from typing import Any, NamedTuple
from urllib.parse import quote

import msgspec

from giveway._kube.client.api import Api, ApiError
from giveway._kube.client.informer import list_pages
from giveway._kube.objects.core import Pod
from giveway._kube.objects.meta import Object, OwnerReference
from giveway._protocol.errors import UserError

# An owner that has no pods is looked for among these, by the API version that serves each.
_KINDS = {
    "TrainJob": "trainer.kubeflow.org/v1alpha1",
    "JobSet": "jobset.x-k8s.io/v1alpha2",
    "Job": "batch/v1",
    "CronJob": "batch/v1",
    "LeaderWorkerSet": "leaderworkerset.x-k8s.io/v1",
    "Deployment": "apps/v1",
    "StatefulSet": "apps/v1",
    "RayJob": "ray.io/v1",
    "RayCluster": "ray.io/v1",
    "MPIJob": "kubeflow.org/v2beta1",
    **dict.fromkeys(
        ("PyTorchJob", "TFJob", "JAXJob", "XGBoostJob", "PaddleJob"), "kubeflow.org/v1"
    ),
}
_LONGEST_CHAIN = 5

SUCCESS = ("Complete", "Completed", "Succeeded")
"""These are the conditions by which the kinds of workload say that they have succeeded."""


class FoundOwner(NamedTuple):
    """This is a workload with its pods. If it has none, `document` is the object itself."""

    reference: OwnerReference
    pods: list[Pod]
    document: dict[str, Any] | None = None


def is_kind(word: str) -> bool:
    return any(word == kind.lower() for kind in _KINDS)


def kind_named(word: str) -> str | None:
    """Return the kind, in lower case, that kubectl would take a word such as "jobs" for."""
    singular = word.lower().removesuffix("s")
    return singular if singular == "pod" or is_kind(singular) else None


async def find_owner(api: Api, namespace: str, name: str, kind: str = "") -> FoundOwner | None:
    """Return the workload of this name and, if that is given, of this kind in lower case."""
    owners: dict[str, FoundOwner] = {}
    for controller, pods in await _pods_by_controller(api, namespace):
        chain = await _chain_from(api, namespace, controller, name)
        matching = [each for each in chain if each.name == name and kind in ("", each.kind.lower())]
        if matching:
            owners.setdefault(matching[-1].uid, FoundOwner(matching[-1], [])).pods.extend(pods)
    kinds = sorted({owner.reference.kind.lower() for owner in owners.values()})
    if len(kinds) > 1:
        choices = " or ".join(f"{namespace}/{each}/{name}" for each in kinds)
        raise UserError(f"several workloads are named {name}. Write {choices}.")
    if owners:
        # The pods of a deleted owner may outlast it, beside those of a new one of its name.
        return max(owners.values(), key=lambda each: max(p.metadata.created_at for p in each.pods))
    for each, api_version in _KINDS.items():
        if kind in ("", each.lower()):
            reference = OwnerReference(each, name, "", api_version)
            if document := await _read(api, namespace, reference):
                reference.uid = document["metadata"]["uid"]
                return FoundOwner(reference, [], document)
    return None


def final_condition(status: dict[str, Any]) -> dict[str, Any] | None:
    if status.get("jobDeploymentStatus") in ("Complete", "Failed"):  # A RayJob has no conditions.
        outcome = "Complete" if status.get("jobStatus") == "SUCCEEDED" else "Failed"
        return {"type": outcome, "lastTransitionTime": status.get("endTime"), **status}
    for condition in status.get("conditions") or ():
        if condition.get("type") in (*SUCCESS, "Failed") and condition.get("status") == "True":
            return dict(condition)
    return None


def is_suspended(spec: dict[str, Any]) -> bool:
    return bool(spec.get("suspend") or spec.get("runPolicy", {}).get("suspend"))


def state_without_pods(document: dict[str, Any]) -> tuple[str, str]:
    """Return the state of a workload that has no pods, and the reason for it."""
    if condition := final_condition(document.get("status", {})):
        return "done", f"its condition is {condition['type']}, and its pods are gone"
    if is_suspended(document.get("spec", {})):
        return "waiting", "it is suspended, so it has no pods"
    return "waiting", "it has no pods. 'kubectl describe' shows what its controller says"


async def _pods_by_controller(api: Api, namespace: str) -> list[tuple[OwnerReference, list[Pod]]]:
    found: dict[str, tuple[OwnerReference, list[Pod]]] = {}
    try:
        async for page in list_pages(api, f"/api/v1/namespaces/{quote(namespace, safe='')}/pods"):
            for raw in page.items or ():
                pod = msgspec.json.decode(raw, type=Pod)
                if controller := pod.metadata.controller:
                    found.setdefault(controller.uid, (controller, []))[1].append(pod)
    except ApiError as error:
        if error.status != 403:
            raise
        raise UserError(
            f"there is no pod of that name in {namespace}, and to find a workload's pods you need "
            "the right to list them."
        ) from None
    return list(found.values())


async def _chain_from(
    api: Api, namespace: str, controller: OwnerReference, name: str
) -> list[OwnerReference]:
    """Return a controller and those above it, for as long as one might have this name.

    An owner's children have names that begin with its own.
    """
    chain = [controller]
    while len(chain) < _LONGEST_CHAIN and chain[-1].name.startswith(name):
        document = await _read(api, namespace, chain[-1])
        above = msgspec.convert(document, Object).metadata.controller if document else None
        if above is None:
            break
        chain.append(above)
    return chain


def path_of(namespace: str, owner: OwnerReference) -> str | None:
    """Return None if a pod's author has written what would lead to another path of the API."""
    root = "apis" if "/" in owner.api_version else "api"
    words = (*owner.api_version.split("/"), "namespaces", namespace, f"{owner.kind.lower()}s")
    words += (owner.name,)
    if not all(word.strip(".") for word in words):
        return None
    return f"/{root}/" + "/".join(quote(word, safe="") for word in words)


async def _read(api: Api, namespace: str, owner: OwnerReference) -> dict[str, Any] | None:
    """Return an owner, unless it does not exist or this user may not read it."""
    path = path_of(namespace, owner)
    try:
        return await api.find(path) if path else None
    except ApiError as error:
        if error.status != 403:
            raise
        return None
