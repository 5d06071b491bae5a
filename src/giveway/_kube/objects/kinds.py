"""This module says where the API server lists a kind of object, and names the core kinds."""

from dataclasses import dataclass
from typing import Generic, TypeVar

from giveway._kube.objects.core import KubeNode, Pod
from giveway._kube.objects.meta import Object

T_co = TypeVar("T_co", bound=Object, covariant=True)


@dataclass(frozen=True, eq=False)
class Kind(Generic[T_co]):
    """A kind is an API resource, such as `jobs.batch`, with the struct that its objects decode to.

    Kinds are compared by identity, so one resource can be read into two structs.
    """

    plural: str
    type: type[T_co]
    group: str = ""
    versions: tuple[str, ...] = ("v1",)
    """The first of these that the cluster serves is used."""
    optional: bool = False
    """Whether the scheduler can do without it, as with an operator that is not installed."""
    keeps_last_applied: bool = False
    """Whether a cache keeps the annotation LAST_APPLIED, which is as large as the manifest."""

    def paths(self) -> list[str]:
        """Return the path that lists it in all namespaces, for each version."""
        root = f"/apis/{self.group}" if self.group else "/api"
        return [f"{root}/{version}/{self.plural}" for version in self.versions]

    def __str__(self) -> str:
        return f"{self.plural}.{self.group}".rstrip(".")


PODS = Kind("pods", Pod)
NODES = Kind("nodes", KubeNode)
NAMESPACES = Kind("namespaces", Object)
