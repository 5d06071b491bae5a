"""What an adapter finds out."""

from typing import TypeVar
from urllib.parse import quote

from msgspec import Struct

from giveway._kube.client.informer import Lister
from giveway._kube.objects.core import Pod
from giveway._kube.objects.kinds import Kind
from giveway._kube.objects.meta import Object
from giveway._kube.translate.not_schedulable import NotSchedulable, PendingReason

T = TypeVar("T", bound=Object)

LARGEST_GANG = 10_000


class Role(Struct, frozen=True):
    """Pods of a role with a `late` template are made only once others of the gang are running."""

    count: int
    deferred_template: Pod | None = None


class Gang(Struct, frozen=True):
    """`role` is the pod's own. Unless `net`, the counts include pods that have succeeded."""

    id: str
    roles: dict[str, Role]
    role: str = ""
    owner_uid: str = ""
    excludes_succeeded: bool = False


class Workload(Struct, frozen=True, kw_only=True):
    """`keys` are its owners' labels and annotations, which the pod's own override.

    A pod has its `lineage` in common with the pod that would replace it. With none, nothing will.
    If it `fails_others`, its eviction can fail an owner that has other pods running.
    """

    gang: Gang | None = None
    keys: dict[str, str] = {}
    owner_key: str | None = None
    serving: bool = False
    backs_off: bool = False
    fails_others: bool = False
    queue: str = ""
    warning: str | None = None


def gang_id(pod: Pod, kind: str, name: str) -> str:
    """Quoted, so that no name that a user picks can be taken for another job's id."""
    return quote(f"{pod.metadata.namespace}/{kind}/{name}")


def needed(lookup: Lister, kind: Kind[T], pod: Pod, name: str) -> T:
    found = lookup.get(kind, pod.metadata.namespace, name)
    if found is None:
        cause = lookup.error(kind) or "it does not exist, or cannot be read"
        raise NotSchedulable(
            PendingReason.WAITING_FOR_OWNER,
            f"the pod belongs to {name} of {kind}, but {cause.rstrip('.')}.",
        )
    return found
