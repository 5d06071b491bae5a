"""A fleet at one moment, whatever it was read from."""

from dataclasses import dataclass, field
from typing import NamedTuple

from giveway._engine import NodeFilter, Resources
from giveway._model.resources import Node, Task
from giveway._sources.telemetry.attribution import SpanUsage
from giveway._sources.telemetry.series import Span

SETTLES_WITHIN = 300
"""Seconds for which a pod that is coming or going is no waste."""

Importance = tuple[int, int]
"""Lower matters more: the tier's place, and then the priority, negated."""


class Seat(NamedTuple):
    """What one pod, or one job on this machine, holds. `memory` is each device's, in MiB."""

    node: str
    model: str
    devices: int
    gpus: int
    memory: int = 0
    resource: str = ""
    part: Task = Task(0)


@dataclass(eq=False, kw_only=True)
class Holder:
    """A gang is one holder. `steps` go with the fleet's spans.

    `trouble` says why none of its work can be running. `idle_for` is what a scheduler has seen.
    """

    id: str
    team: str
    seats: list[Seat]
    steps: list[SpanUsage | None]
    since: float
    tier: str = ""
    importance: Importance = (0, 0)
    interactive: bool = False
    serving: bool = False
    trouble: str | None = None
    missing_pods: int = 0
    idle_for: float = 0

    @property
    def gpus(self) -> int:
        return sum(seat.gpus for seat in self.seats)


@dataclass(eq=False, kw_only=True)
class Waiter:
    """Each part names its GPUs among its extras. `held_by` says what keeps it from a scheduler.

    Unless it `needs_all`, each part is of use by itself.
    """

    id: str
    team: str
    parts: list[Task]
    since: float
    tier: str = ""
    importance: Importance = (0, 0)
    held_by: str | None = None
    models: tuple[str, ...] = ()
    needs_all: bool = True


@dataclass(eq=False)
class Site:
    """A node. `sizes` has what one of each GPU resource is, in thousandths of a card."""

    node: Node
    room: Resources
    sizes: dict[str, int]
    is_down: bool = False
    suits: NodeFilter = field(init=False)

    def __post_init__(self) -> None:
        self.suits = NodeFilter(self.node)

    @property
    def model(self) -> str:
        return self.node.devices[0].model if self.node.devices else ""

    @property
    def free(self) -> int:
        return sum(
            max(0, self.room.extended.get(name, 0)) * size for name, size in self.sizes.items()
        )


class Quota(NamedTuple):
    """In thousandths of a GPU."""

    team: str
    has: int
    uses: int


@dataclass(kw_only=True)
class Fleet:
    """`gpus` are thousandths by model. `notes` say what could not be seen."""

    title: str
    at: float
    gpus: dict[str, int]
    holders: list[Holder]
    spans: list[Span] = field(default_factory=list)
    waiters: list[Waiter] = field(default_factory=list)
    sites: list[Site] = field(default_factory=list)
    quotas: list[Quota] = field(default_factory=list)
    notes: list[str] = field(default_factory=list)
    prices: tuple[dict[str, float], str] | None = None
    """Those of a running server, and their currency."""
