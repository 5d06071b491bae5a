"""The scheduler marks an owner in the write that suspends it, and resumes only what is so marked.

Annotations can be edited, and controllers copy them, so the mark is signed for the owner's uid.
The API server's record of who set each field tells whether someone has suspended it since.
"""

import json
from typing import Any

import msgspec
from msgspec import Struct

from giveway._kube.objects.kinds import Kind
from giveway._kube.objects.meta import Object, OwnerReference
from giveway._kube.objects.ray_jobs import FINISHED, RAYJOBS
from giveway._kube.stored.binding_record import Signer
from giveway._kube.stored.ending import ENDED, Ending
from giveway._kube.translate.keys import PREFIX
from giveway._kube.translate.suspension import HAS_FINISHED, MANAGED_BY_KUEUE, Owner

SUSPENDED = f"{PREFIX}suspended"
FIELD_MANAGER = "giveway"

_LAST_APPLIED = "kubectl.kubernetes.io/last-applied-configuration"
_SHUTS_DOWN = "shutdownAfterJobFinishes"

Manifest = dict[str, Any]
"""A whole object, as the API server sends it."""


class SuspensionMark(Struct, frozen=True, omit_defaults=True):
    """This is what a new leader needs in order to resume an owner.

    Later versions read it, so its fields are never renamed, and are only added with defaults.
    """

    api_version: str
    kind: str
    applied_as_suspended: bool = False
    """Whether its last `kubectl apply` said `suspend: true` already, as manifests for Kueue do."""
    keeps_cluster: bool = False
    """Whether it is a RayJob whose `shutdownAfterJobFinishes` has to be set to false again."""


def marked_owner(kind: Kind[Any], found: Object, signer: Signer) -> Owner | None:
    """Return an object as an owner, if it has a genuine mark."""
    metadata = found.metadata
    mark = _read(metadata.uid, metadata.annotations, signer)
    if mark is None:
        return None
    reference = OwnerReference(mark.kind, metadata.name, metadata.uid, mark.api_version)
    return Owner(kind, metadata.namespace, reference)


def why_not_to_suspend(owner: Owner, manifest: Manifest) -> str | None:
    if _at(manifest, ("status", "jobDeploymentStatus")) in FINISHED:
        return HAS_FINISHED  # This RayJob has done so since we last heard.
    managers = (entry.get("manager", "") for entry in manifest["metadata"].get("managedFields", ()))
    return MANAGED_BY_KUEUE if any(name.startswith("kueue") for name in managers) else None


def is_suspended(owner: Owner, manifest: Manifest) -> bool:
    return _at(manifest, owner.suspend_field) is True


def suspending_patch(owner: Owner, manifest: Manifest, signer: Signer) -> Manifest:
    """Return the patch that suspends and marks an owner, unless it has changed meanwhile."""
    mark = SuspensionMark(
        owner.reference.api_version,
        owner.reference.kind,
        applied_as_suspended=_was_applied_as_suspended(owner, manifest),
        keeps_cluster=owner.kind is RAYJOBS and not _at(manifest, ("spec", _SHUTS_DOWN)),
    )
    signed = signer.sign_text(owner.uid, msgspec.json.encode(mark).decode())
    return _marking(manifest, signed) | _setting(owner, mark, suspend=True)


def ending_patch(
    owner: Owner, manifest: Manifest, ending: Ending | None, signer: Signer
) -> Manifest:
    """Return the patch that says how an owner has ended, and suspends it if it is ours to."""
    is_left_alone = (
        is_suspended(owner, manifest) or owner.obstacle or why_not_to_suspend(owner, manifest)
    )
    if ending and not is_left_alone:
        patch = suspending_patch(owner, manifest, signer)
    else:
        version = manifest["metadata"]["resourceVersion"]
        patch = {"metadata": {"resourceVersion": version, "annotations": {}}}
    patch["metadata"]["annotations"][ENDED] = ending.encode() if ending else None
    return patch


def resuming_patch(owner: Owner, manifest: Manifest, signer: Signer) -> tuple[Manifest, bool]:
    """Return the patch that takes our mark off, and whether the owner is then left suspended.

    The patch is empty if there is no such mark.
    """
    metadata = manifest["metadata"]
    mark = _read(metadata["uid"], metadata.get("annotations", {}), signer)
    if mark is None:
        return {}, is_suspended(owner, manifest)
    if is_suspended(owner, manifest) and _someone_else_suspended(owner, manifest, mark):
        return _marking(manifest, None), True
    return _marking(manifest, None) | _setting(owner, mark, suspend=False), False


def _read(uid: str, annotations: dict[str, str], signer: Signer) -> SuspensionMark | None:
    text = signer.verify_text(uid, annotations.get(SUSPENDED, ""))
    return msgspec.json.decode(text, type=SuspensionMark) if text else None


def _marking(manifest: Manifest, signed: str | None) -> Manifest:
    version = manifest["metadata"]["resourceVersion"]
    return {"metadata": {"resourceVersion": version, "annotations": {SUSPENDED: signed}}}


def _setting(owner: Owner, mark: SuspensionMark, *, suspend: bool) -> Manifest:
    *parents, name = owner.suspend_field
    patch: Manifest = {name: suspend}
    if mark.keeps_cluster:
        patch[_SHUTS_DOWN] = suspend  # KubeRay fails a RayJob that is suspended without it.
    for parent in reversed(parents):
        patch = {parent: patch}
    return patch


def _someone_else_suspended(owner: Owner, manifest: Manifest, mark: SuspensionMark) -> bool:
    """Our write made the field ours alone, so any other manager of it has set it since."""
    field = tuple(f"f:{name}" for name in owner.suspend_field)
    if any(
        entry.get("manager") != FIELD_MANAGER and _at(entry.get("fieldsV1"), field) is not None
        for entry in manifest["metadata"].get("managedFields", ())
    ):
        return True
    return _was_applied_as_suspended(owner, manifest) and not mark.applied_as_suspended


def _was_applied_as_suspended(owner: Owner, manifest: Manifest) -> bool:
    try:
        applied = json.loads(_at(manifest, ("metadata", "annotations", _LAST_APPLIED)) or "{}")
    except (ValueError, RecursionError):
        return False
    return is_suspended(owner, applied)


def _at(tree: Any, path: tuple[str, ...]) -> Any:
    for name in path:
        tree = tree.get(name) if isinstance(tree, dict) else None
    return tree
