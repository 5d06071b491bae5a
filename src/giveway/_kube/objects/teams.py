"""These are Giveway's own kinds. People declare Teams and Reservations, and read TeamQueues."""

from typing import Annotated, Any

import msgspec
from msgspec import Meta, field

from giveway._kube.objects.kinds import Kind
from giveway._kube.objects.meta import LAST_APPLIED, ApiStruct, Object

GROUP = "giveway.dev"
API_VERSION = f"{GROUP}/v1"
MAX_WORKLOADS_LISTED = 50


class Condition(ApiStruct):
    """This is a condition in the form that Kubernetes' tools expect."""

    type: str = ""
    status: str = ""
    reason: str = ""
    message: str = ""
    observed_generation: int = 0
    last_transition_time: str = ""


class DeclaredStatus(ApiStruct, omit_defaults=True):
    """This says whether the spec is in force."""

    observed_generation: int = 0
    conditions: tuple[Condition, ...] = ()
    accepted: Annotated[
        dict[str, Any] | None,
        Meta(description="The spec that was last accepted. It stands in for one that is refused."),
    ] = None


class Declared(Object):
    """This is a Team or a Reservation. The policy's own reader judges its spec."""

    spec: dict[str, Any] = {}
    status: DeclaredStatus = field(default_factory=DeclaredStatus)

    def spec_as_written(self) -> dict[str, Any]:
        """Return the spec with the keys that were left empty, which `kubectl apply` drops.

        Without its empty `team` or `nodes`, a reservation would be maintenance, perhaps of all.
        """
        try:
            manifest = self.metadata.annotations.get(LAST_APPLIED, "{}")
            applied = msgspec.json.decode(manifest, type=_Manifest).spec
        except msgspec.MsgspecError:
            return self.spec
        return {key: None for key, value in applied.items() if value is None} | self.spec


class _Manifest(ApiStruct):
    """This is what is read of the manifest that was last applied."""

    spec: dict[str, Any] = {}


class WaitingWorkload(ApiStruct, omit_defaults=True):
    """This is the waiting pods of one gang or one controller, told by the first in line."""

    name: str
    pods: int
    gpus: float
    reason: str
    message: Annotated[str, Meta(description="A duration in it counts from updatedAt.")]
    tier: str | None = None
    place: Annotated[int | None, Meta(description="Its place among all teams' jobs.")] = None
    estimated_start: str | None = None
    rough: Annotated[bool, Meta(description="Whether that estimate is only rough.")] = False


class TeamQueueStatus(ApiStruct, omit_defaults=True):
    """This is a team's quotas and use in all of its namespaces, and what waits in this one."""

    team: str
    guarantee: float | dict[str, float]
    used: float
    borrowed: float
    protected: float
    waiting: Annotated[int, Meta(description="How many workloads wait, listed or not.")]
    limit: float | dict[str, float] | None = None
    protected_cap: float | None = None
    workloads: Annotated[tuple[WaitingWorkload, ...], Meta(max_length=MAX_WORKLOADS_LISTED)] = ()
    updated_at: Annotated[str, Meta(description="When this last changed.")] = ""


class TeamQueue(Object):
    """A TeamQueue shows a team to one of its namespaces. Only Giveway writes it."""

    status: TeamQueueStatus | None = None


TEAMS = Kind("teams", Declared, GROUP, optional=True, keeps_last_applied=True)
RESERVATIONS = Kind("reservations", Declared, GROUP, optional=True, keeps_last_applied=True)
TEAM_QUEUES = Kind("teamqueues", TeamQueue, GROUP, optional=True)
