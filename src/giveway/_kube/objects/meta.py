"""These structs are common to all Kubernetes objects."""

from datetime import datetime

from msgspec import Struct, field

from giveway._model.constraints import Op


class ApiStruct(Struct, rename="camel", gc=False):
    pass


class Owner(ApiStruct):
    kind: str
    name: str
    uid: str
    api_version: str = ""
    controller: bool = False


class ObjectMeta(ApiStruct):
    name: str = ""
    namespace: str = ""
    uid: str = ""
    resource_version: str = ""
    generation: int = 0
    creation_timestamp: datetime | None = None
    deletion_timestamp: datetime | None = None
    labels: dict[str, str] = {}
    annotations: dict[str, str] = {}
    owner_references: tuple[Owner, ...] = ()

    @property
    def controller(self) -> Owner | None:
        return next((owner for owner in self.owner_references if owner.controller), None)

    @property
    def keys(self) -> dict[str, str]:
        """Labels and annotations together, since users put a key in either."""
        return self.annotations | self.labels


class Object(ApiStruct):
    metadata: ObjectMeta = field(default_factory=ObjectMeta)


class Expression(ApiStruct):
    key: str
    operator: Op
    values: tuple[str, ...] = ()


class LabelSelector(ApiStruct):
    match_labels: dict[str, str] = {}
    match_expressions: tuple[Expression, ...] = ()
