"""This module holds the Kubernetes objects in the user's files, and reads values from them."""

from collections import defaultdict
from typing import Any, NamedTuple, TypeVar

from giveway._kube.objects.meta import Object
from giveway._kube.objects.quantity import thousandths
from giveway._kube.translate.devices import SHARED_SUFFIX, is_gpu, profile_in
from giveway._model import mig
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


def gpus_in_one(resource: str, model: str = "") -> float | None:
    """Return the GPUs that one unit of a resource counts as, or None if that cannot be told."""
    if not is_gpu(resource) or resource.endswith(SHARED_SUFFIX):
        return None
    profile = profile_in(resource)
    if not profile:
        return 1
    # An A30 has four parts where most cards have seven, and only it has these profiles.
    a30 = mig.family_of("A30")
    if not model and a30 and any(each.name == profile for each in a30.profiles):
        model = a30.name
    return mig.slice_of(model, profile).size / WHOLE
