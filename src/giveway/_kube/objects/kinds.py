"""The kinds of object that are watched."""

from dataclasses import dataclass
from typing import Generic, TypeVar

from giveway._kube.objects.core import KubeNode, Pod
from giveway._kube.objects.meta import Object

T_co = TypeVar("T_co", bound=Object, covariant=True)


@dataclass(frozen=True, eq=False)
class Kind(Generic[T_co]):
    """A cluster need not serve an `optional` kind. The first of `versions` that it does is used."""

    plural: str
    type: type[T_co]
    group: str = ""
    versions: tuple[str, ...] = ("v1",)
    optional: bool = False

    def paths(self) -> list[str]:
        root = f"/apis/{self.group}" if self.group else "/api"
        return [f"{root}/{version}/{self.plural}" for version in self.versions]

    def __str__(self) -> str:
        return f"{self.plural}.{self.group}".rstrip(".")


PODS = Kind("pods", Pod)
NODES = Kind("nodes", KubeNode)
NAMESPACES = Kind("namespaces", Object)
