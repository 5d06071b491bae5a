"""These structs are common to all Kubernetes objects: metadata, owners and label selectors."""

from datetime import datetime

from msgspec import Struct, field

from giveway._model.constraints import Op

LAST_APPLIED = "kubectl.kubernetes.io/last-applied-configuration"
"""In this annotation, `kubectl apply` keeps the manifest as it was written."""


class ApiStruct(Struct, rename="camel", gc=False):
    """This is the base of the API's structs, whose keys are in camel case."""


class OwnerReference(ApiStruct):
    """An owner reference names an object that this one belongs to."""

    kind: str
    name: str
    uid: str
    api_version: str = ""
    controller: bool = False


class ObjectMeta(ApiStruct):
    """This is the metadata that every object has."""

    name: str = ""
    namespace: str = ""
    uid: str = ""
    resource_version: str = ""
    generation: int = 0
    creation_timestamp: datetime | None = None
    deletion_timestamp: datetime | None = None
    deletion_grace_period_seconds: int = 0
    labels: dict[str, str] = {}
    annotations: dict[str, str] = {}
    owner_references: tuple[OwnerReference, ...] = ()

    @property
    def created_at(self) -> float:
        return self.creation_timestamp.timestamp() if self.creation_timestamp else 0.0

    @property
    def controller(self) -> OwnerReference | None:
        return next((owner for owner in self.owner_references if owner.controller), None)

    @property
    def keys(self) -> dict[str, str]:
        """The labels and annotations together, since users put a key in either."""
        return self.annotations | self.labels


class Object(ApiStruct):
    """This is an object of any kind, of which only the metadata is read."""

    metadata: ObjectMeta = field(default_factory=ObjectMeta)


class SelectorRequirement(ApiStruct):
    """This is one expression of a label selector or a node selector, as in `zone In (a, b)`."""

    key: str
    operator: Op
    values: tuple[str, ...] = ()


class LabelSelector(ApiStruct):
    """A label selector selects the objects that match all of its labels and expressions."""

    match_labels: dict[str, str] = {}
    match_expressions: tuple[SelectorRequirement, ...] = ()
