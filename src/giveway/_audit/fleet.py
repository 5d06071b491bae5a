"""This module describes a fleet at one moment, whatever it was read from.

Throughout the audit, an amount called `gpus` is in thousandths of a GPU, and one called `devices`
counts whole GPUs and slices alike.
"""

from collections import Counter
from dataclasses import dataclass, field
from typing import NamedTuple

from giveway._engine import NodeFilter, Resources
from giveway._model.doubts import Doubt
from giveway._model.resources import Binding, Node, Task
from giveway._slurm.jobs import Job
from giveway._slurm.nodes import Node as SlurmNode
from giveway._slurm.runs import Run
from giveway._sources.telemetry.attribution import SpanUsage
from giveway._sources.telemetry.series import Span

SETTLING_TIME = 300
"""The seconds for which a pod may be starting or terminating before it counts as waste."""


class Rank(NamedTuple):
    """A rank says how important a job is. A lower rank is more important."""

    tier_index: int = 0
    negated_priority: int = 0
    """This orders only the pods that have no tier."""


class Allocation(NamedTuple):
    """An allocation is the GPUs of one pod, or one device of a job on this machine."""

    model: str
    devices: int
    gpus: int
    memory: int = 0
    """The memory of each device in MiB, or 0 if it is not known."""
    node: str = ""
    resource: str = ""
    """The Kubernetes resource by which the pod has its devices."""
    task: Task = Task(0)
    """Everything that the pod requests."""


@dataclass(eq=False, kw_only=True)
class RunningJob:
    """A running job holds GPUs. It is a pod, a whole gang, or a job or process on this machine."""

    id: str
    team: str
    started_at: float
    allocations: list[Allocation] = field(default_factory=list)
    usage: list[SpanUsage | None] = field(default_factory=list)
    """What was measured in each of the fleet's spans."""
    tier: str = ""
    rank: Rank = field(default_factory=Rank)
    interactive: bool = False
    serving: bool = False
    not_running_reason: str | None = None
    """Why none of its containers can be using its GPUs, if none can."""
    missing_pods: int = 0
    """How many more of its pods must be bound before it can work."""
    has_pods: bool = True
    """If not, it is a ResourceClaim that holds its GPUs by itself."""
    idle_for: float = 0
    """The seconds for which a Giveway server has seen it idle."""

    @property
    def gpus(self) -> int:
        return sum(allocation.gpus for allocation in self.allocations)


@dataclass(eq=False, kw_only=True)
class PendingJob:
    """A pending job is a pod, a gang or a Job that waits for GPUs."""

    id: str
    team: str
    submitted_at: float
    tasks: list[Task]
    """One for each waiting pod. Each names its GPU resource among its extended resources."""
    tier: str
    rank: Rank
    models: tuple[str, ...]
    """The GPU models that it accepts. With none, it accepts any."""
    blocked_by: str | None
    """The quota that keeps it from being scheduled, in words, if one does."""
    is_gang: bool = True
    """Whether its tasks must all start together. If not, each is of use by itself."""
    by_claim: bool = False
    """Whether it asks through ResourceClaims. With no tasks, it is not known what those need."""


@dataclass(eq=False)
class FleetNode:
    """This is a node, with what is free on it."""

    node: Node
    free: Resources
    device_sizes: dict[str, int]
    """The size of one device of each GPU resource, in thousandths of a GPU."""
    is_down: bool = False
    """Whether its free GPUs cannot be counted on, as when it is not ready."""
    serves_claims: bool = False
    """Whether its GPUs are those of a DRA driver."""
    serves_resources: bool = True
    """Whether a container can ask for its GPUs among its resources."""
    node_filter: NodeFilter = field(init=False)

    def __post_init__(self) -> None:
        self.node_filter = NodeFilter(self.node)

    @property
    def name(self) -> str:
        return self.node.name

    @property
    def model(self) -> str:
        return self.node.devices[0].model if self.node.devices else ""

    @property
    def free_gpus(self) -> int:
        return sum(self.free_devices(name) * size for name, size in self.device_sizes.items())

    def free_devices(self, resource: str) -> int:
        return max(0, self.free.extended.get(resource, 0))

    def serves(self, job: PendingJob) -> bool:
        return self.serves_claims if job.by_claim else self.serves_resources

    def refusal(self, task: Task) -> str | None:
        """Return which of a task's selectors or of the node's taints keeps them apart, if any."""
        return self.node_filter.filter(task)

    def allocate(self, task: Task) -> None:
        self.free = self.free.sub(binding_of(task))


def binding_of(task: Task) -> Binding:
    """Return a binding to no particular devices, which an audit only counts."""
    return Binding("", (), task)


class Quota(NamedTuple):
    """This is a team's quota of GPUs, and how much of it is in use."""

    team: str
    limit: int
    used: int

    @property
    def unused(self) -> int:
        return self.limit - self.used


class ServerPrices(NamedTuple):
    """These are the prices in the policy of a Giveway server on this machine."""

    by_model: dict[str, float]
    currency: str


class WaitingJob(NamedTuple):
    """This is a job, or the pending part of an array, that waits in Slurm's queue."""

    job: Job
    team: str


class PastRun(NamedTuple):
    """This is the part of a run that lies in an audit's past period."""

    run: Run
    team: str
    gpus: Counter[str]
    seconds: float
    usage: list[tuple[float, SpanUsage | None]]
    """The length of each span of telemetry that lies wholly within it, and what was measured."""


class Past(NamedTuple):
    """This is a period that ends at the audit, with the runs that held GPUs in it."""

    since: float
    until: float
    runs: list[PastRun]


class SlurmFleet(NamedTuple):
    """This takes the place of a fleet's `nodes` and `pending` for a Slurm cluster."""

    nodes: list[SlurmNode]
    of_unknown_use: frozenset[str]
    """The names of the nodes of which it is not known what is free."""
    running: list[Job]
    waiting: list[WaitingJob]
    past: Past | None
    """None if the accounts could not be read."""


@dataclass(kw_only=True)
class Fleet:
    """A fleet is everything that an audit knows about some GPUs and the jobs that want them."""

    title: str
    at: float
    """The time that it describes."""
    gpus: dict[str, int]
    """Its size, by model."""
    running: list[RunningJob]
    pending: list[PendingJob] = field(default_factory=list)
    spans: list[Span] = field(default_factory=list)
    """The spans of time that telemetry covers, oldest first. A snapshot's has no length."""
    nodes: list[FleetNode] = field(default_factory=list)
    quotas: list[Quota] = field(default_factory=list)
    notes: list[str] = field(default_factory=list)
    """Warnings about what it was read from."""
    doubts: list[Doubt] = field(default_factory=list)
    """What could not be seen, so that sums may be wrong."""
    prices: ServerPrices | None = None
    slurm: SlurmFleet | None = None


def is_snapshot(spans: list[Span]) -> bool:
    """Return whether telemetry has no history."""
    return all(since == until for since, until in spans)
