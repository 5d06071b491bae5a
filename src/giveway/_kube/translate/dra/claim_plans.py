"""This module says what has to be written to a pod's claims before the pod is bound."""

import secrets
from dataclasses import dataclass
from typing import Any

from giveway._kube.objects.core import Pod

_MAX_NAME_PREFIX = 200


@dataclass(frozen=True, slots=True, eq=False)
class ClaimPlan:
    """A plan is what has been decided for one ResourceClaim of one starting pod."""

    namespace: str
    name: str
    uid: str
    """This is empty if the claim has yet to be made, for the pod's extended resources."""
    devices: frozenset[str]
    """The ids of the devices on which the pod was placed."""
    allocation: dict[str, Any] | None
    """What to write, or None if the claim has those devices already."""
    spec: dict[str, Any] | None = None
    mappings: tuple[dict[str, str], ...] = ()
    """A claim that has to be made has a spec, and says which request serves which container."""


def name_for_extended(pod: Pod) -> str:
    """Return a new name for a pod's claim, since the one of an earlier attempt may still exist."""
    prefix = pod.metadata.name[:_MAX_NAME_PREFIX].rstrip(".-")
    return f"{prefix}-extended-resources-{secrets.token_hex(4)}"
