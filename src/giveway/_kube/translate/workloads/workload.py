"""This module defines what an adapter finds out about a pod's owners."""

from typing import TypeVar
from urllib.parse import quote

from msgspec import Struct

from giveway._kube.client.informer import Lister
from giveway._kube.objects.core import Pod
from giveway._kube.objects.kinds import Kind
from giveway._kube.objects.meta import Object
from giveway._kube.translate.not_schedulable import NotSchedulable, PendingReason

T = TypeVar("T", bound=Object)

MAX_GANG_SIZE = 10_000


class Role(Struct, frozen=True):
    """A role is the pods of a gang that come from one template, such as its workers."""

    count: int
    """How many of them the gang needs."""
    deferred_template: Pod | None = None
    """Their template, if their owner makes them only once other pods of the gang are running."""


class Gang(Struct, frozen=True):
    """A gang is pods that have to start together, as one of those pods sees it."""

    id: str
    roles: dict[str, Role]
    role: str = ""
    """The role of this pod."""
    owner_uid: str = ""
    excludes_succeeded: bool = False
    """Whether the roles' counts already leave out the pods that have succeeded."""
    lineage: str = ""
    """What it has in common with its next run, if that will have another id."""
    is_all_of_owner: bool = True
    """False if its owner may have other pods running, which a suspension would stop too."""

    @property
    def size(self) -> int:
        return sum(role.count for role in self.roles.values())


class Workload(Struct, frozen=True, kw_only=True):
    """A workload is what a pod's owners mean for how it is scheduled."""

    gang: Gang | None = None
    keys: dict[str, str] = {}
    """The owners' labels and annotations, which the pod's own override."""
    owner_key: str | None = None
    """The pod shares this with the pod that would replace it. With None, nothing will."""
    suspends: bool = False
    """Whether it is the whole of an owner that is suspended to stop it, and not evicted."""
    needs_disruption_condition: bool = False
    """Whether its Job could take the exit that a suspension causes for a fatal error."""
    returns: bool = True
    """False if it has an owner, which a preemption would nevertheless end."""
    serving: bool = False
    backs_off: bool = False
    """Whether the owner waits longer after each failed pod before it makes the next."""
    fails_others: bool = False
    """Whether the pod's eviction can fail an owner that has other pods running."""
    warnings: tuple[str, ...] = ()
    """What the pod or its owners ask for, and do not get."""
    queue: str = ""
    """The queue that the owner names, for another scheduler."""
    eviction_warning: str | None = None
    """What to tell the user, if an eviction can fail the owner or use up its retries."""


def gang_id(pod: Pod, kind: str, name: str) -> str:
    """Return a gang's id. It is quoted, so that no name can be taken for another job's id."""
    return quote(f"{pod.metadata.namespace}/{kind}/{name}")


def deadline_warning(kind: str, field: str = "activeDeadlineSeconds") -> str:
    """Return the warning for an owner whose own deadline runs while it queues."""
    return (
        f"{field} counts the time in the queue, so this {kind} may fail before it has run. "
        "Use giveway.dev/time-limit instead."
    )


def require_owner(lister: Lister, kind: Kind[T], pod: Pod, name: str) -> T:
    """Return an object that a pod belongs to, or raise NotSchedulable until it can be read."""
    owner = lister.get(kind, pod.metadata.namespace, name)
    if owner is None:
        problem = lister.error(kind) or "it does not exist, or cannot be read"
        raise NotSchedulable(
            PendingReason.WAITING_FOR_OWNER,
            f"the pod belongs to {name} of {kind}, but {problem.rstrip('.')}.",
        )
    return owner
