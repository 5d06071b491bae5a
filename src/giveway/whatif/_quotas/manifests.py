"""This module holds the Kubernetes objects in the user's files, and reads values from them."""

from collections import defaultdict
from typing import Any, NamedTuple, TypeVar

from giveway._kube.objects.meta import Object
from giveway._kube.objects.quantity import thousandths
from giveway._model.resources import WHOLE
from giveway._sources.files.documents import dig
from giveway._sources.files.kubectl import convert_object, kind_of

T = TypeVar("T", bound=Object)


class Manifest(NamedTuple):
    """This is an object as it was written, so that fields which Giveway ignores can be listed."""

    raw: dict[str, Any]
    source: str
    """The name of its file."""

    @property
    def name(self) -> str:
        return str(dig(self.raw, "metadata", "name"))

    @property
    def spec(self) -> Any:
        return self.raw.get("spec")

    def decode(self, struct: type[T]) -> T:
        """Return its name and spec as a struct. The rest has no bearing on quotas."""
        fields = {"metadata": {"name": self.name}, "spec": self.spec}
        return convert_object(fields, struct, self.source, kind_of(self.raw))


class Manifests:
    """This holds manifests by their kind and API group."""

    def __init__(self) -> None:
        self._by_kind: dict[str, list[Manifest]] = defaultdict(list)

    def add(self, manifest: Manifest) -> None:
        self._by_kind[kind_of(manifest.raw)].append(manifest)

    def of_kind(self, kind: str, group: str = "") -> list[Manifest]:
        """Return the manifests of a kind, in any version."""
        return self._by_kind[kind_of({"kind": kind, "apiVersion": f"{group}/v1"})]


def name_at(raw: Any, key: str) -> str | None:
    """Return the name under a key, if there is one. Raise ValueError for a list or a mapping."""
    value = dig(raw, key)
    if isinstance(value, dict | list):
        raise ValueError(f"{key} is not a name")
    return str(value) if value else None


def parse_amount(raw: Any) -> float:
    """Parse a Kubernetes quantity, such as `8` or `500m`. Raise ValueError for anything else."""
    if isinstance(raw, bool) or not isinstance(raw, str | int | float):
        raise ValueError(f"{str(raw)[:40]!r} is not an amount")
    return thousandths(raw) / WHOLE
