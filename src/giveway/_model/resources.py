"""This module describes what a fleet has, what a job requests, and where a job is placed.

Amounts are integers: thousandths of a GPU, thousandths of a CPU, and MiB.
"""

from collections.abc import Iterable, Mapping
from enum import StrEnum
from functools import lru_cache

from msgspec import Struct, field
from msgspec.structs import replace

from giveway._model.claims import ClaimedDevice, Claims, DeviceOffer, ExtendedResources
from giveway._model.constraints import Constraints, Labels, Taint
from giveway._protocol.units import count_of, show_memory

WHOLE = 1000
UNLIMITED = 1 << 60
ALL_MODELS = "*"
LEVELS = ("clique", "rack", "block")
"""The levels of topology that have names, narrowest first."""
_MOST_REQUESTS_CACHED = 1024

Amounts = dict[str, int]
"""Thousandths of a GPU by model. The key ALL_MODELS holds an amount over all of them."""

# A limit may be on these too. They stand where a GPU model would, in amounts of their own units.
CPUS = "cpus"
MEMORY = "memory"
JOBS = "jobs"
MIG_SLICES = "MIG "
"""Followed by a profile, this is the key of a number of slices."""


class DeviceState(StrEnum):
    """Only an open device takes new work."""

    OPEN = "open"
    DRAINED = "drained"
    FAILED = "failed"


class Slice(Struct, frozen=True, cache_hash=True, order=True, omit_defaults=True):
    """A slice says how much of a GPU a device is: all, a MIG instance, or a time-sliced replica."""

    size: int = WHOLE
    """The thousandths of a GPU that it is charged as."""
    profile: str = ""
    """Its MIG profile, if it has one."""
    replicas: int = 1
    resource: str = ""
    """The extended resource by which a job has to ask for it, if there is one."""
    one_each: bool = False
    """Whether a task may have only one."""

    def __str__(self) -> str:
        words = []
        if self.profile:
            words.append(f"MIG {self.profile}")
        if self.replicas > 1:
            words.append(f"1 of {self.replicas} time-slices")
        return ", ".join(words)


UNPARTITIONED = Slice()


class Device(Struct, frozen=True):
    """A device is anything that is handed to a job as one unit: a whole GPU, or a slice of one."""

    model: str = ""
    state: DeviceState = DeviceState.OPEN
    memory: int = 0
    """0 means that it is unknown."""
    slice: Slice = UNPARTITIONED
    id: str = ""
    """Its identity, if its driver knows which jobs are on it. It then keeps its index for good."""
    part_of: int | None = None
    """For a MIG slice, the index of its card, if its node lists that as a device of no size."""


Links = tuple[tuple[int, ...], ...]
"""How well each of a node's devices is connected to each other. More is better."""


class Node(Struct, frozen=True):
    """A node is one machine. Its devices are known by their index."""

    name: str
    devices: tuple[Device, ...]
    cpu: int = UNLIMITED
    memory: int = UNLIMITED
    extended: ExtendedResources = ()
    labels: Labels = ()
    taints: tuple[Taint, ...] = ()
    unschedulable: str | None = None
    """If the node takes no new work, the words that say why."""
    links: Links = ()
    offers: Mapping[str, tuple[DeviceOffer, ...]] = {}
    """The devices that would serve each kind of claim, by its key. The best to use come first."""


class SharingMode(StrEnum):
    """A sharing mode is one way to give a job a device."""

    SHARE = "share"
    REPLICA = "replica"
    MIG = "mig"
    WHOLE = "whole"


_MODE_NAMES = {
    SharingMode.SHARE: "shared card",
    SharingMode.REPLICA: "time-slice",
    SharingMode.MIG: "MIG slice",
    SharingMode.WHOLE: "whole card",
}


class DeviceRequest(Struct, frozen=True, cache_hash=True, omit_defaults=True):
    """This says what each device must offer, for a task whose share depends on the GPU it gets.

    For example, 20 GiB is a quarter of one GPU and half of another. The task gets a whole GPU only
    if no slice in the fleet could ever serve it.
    """

    modes: tuple[SharingMode, ...] = field(name="ways")
    memory: int = 0
    size: int = 0
    profile: str = ""
    is_fraction: bool = False
    """Whether `size` stands for memory as much as for compute, as a fraction that a user writes."""

    def is_met_by(self, size: int) -> bool:
        """A MIG slice with 3/7 of the compute has half of the memory, and a card holds two."""
        is_a_half = self.is_fraction and size == WHOLE * 3 // 7
        return (WHOLE // 2 if is_a_half else size) >= self.size

    def __str__(self) -> str:
        text = "a " + " or ".join(_MODE_NAMES[mode] for mode in self.modes)
        if self.profile:
            text += f" {self.profile}"
        if self.size:
            text += f" of at least {show_gpus(self.size)}"
        if self.memory:
            text += f" with {show_memory(self.memory)} of GPU memory"
        return text


class Task(Struct, frozen=True, cache_hash=True, omit_defaults=True):
    """A task is what a job needs on one node. On Kubernetes, that is one pod."""

    devices: int = field(name="cards")
    share: int = WHOLE
    """How much of each device it takes."""
    cpu: int = 0
    memory: int = 0
    extended: ExtendedResources = field(default=(), name="extras")
    constraints: Constraints | None = field(default=None, name="terms")
    slice: Slice = UNPARTITIONED
    device_request: DeviceRequest | None = field(default=None, name="wish")
    """If this is set, the engine works out `share` and `slice` when it places the task."""
    claims: Claims | None = None
    """If these are for GPUs, the engine works out `devices` too."""
    gpus_in_all: int = 0
    """What it takes, if it claims devices that differ in size or may be parts of one GPU.

    `devices`, `share` and `slice` then describe only one of the smallest.
    """
    claimed_slices: tuple[str, ...] = ()
    """The profile of each MIG slice that its claims get. The engine works this out."""

    @property
    def gpus(self) -> int:
        return self.gpus_in_all or self.devices * self.share

    @property
    def gpu_memory(self) -> int | None:
        """The MiB that it asks for on each device, if it says."""
        return (self.device_request.memory or None) if self.device_request else None

    def as_requested(self) -> "Task":
        """Return the task as its job states it. An unresolved request has the smallest share."""
        task = replace(self, share=1, slice=UNPARTITIONED) if self.device_request else self
        if claims := self.claims:
            task = replace(task, claims=replace(claims, resolved=()), claimed_slices=())
            if claims.gpu_count:
                task = replace(task, devices=claims.gpu_count, slice=UNPARTITIONED, gpus_in_all=0)
                task = replace(task, share=0 if claims.may_do_without else 1)
        return task

    @lru_cache(maxsize=_MOST_REQUESTS_CACHED)  # noqa: B019
    def shape(self) -> "Task":
        """Return its size alone, which is all that packing looks at."""
        return Task(self.devices, self.share, self.cpu, self.memory, slice=self.slice)


class Topology(Struct, frozen=True, cache_hash=True, omit_defaults=True):
    """A topology names node labels of which all of a job's GPUs must or should share one value."""

    required: str | None = None
    preferred: tuple[str, ...] = ()
    """The narrowest comes first."""
    beside: str | None = None
    """A node on which the job's gang runs already."""


class Request(Struct, frozen=True, cache_hash=True, gc=False):
    """A request is all that a job needs at once. More than one task makes the job a gang."""

    tasks: tuple[Task, ...] = field(name="parts")
    models: tuple[str, ...] = ()
    """The GPU models that would do. With none, any would."""
    one_per_node: bool = field(default=True, name="parts_apart")
    topology: Topology | None = None

    # Many jobs share few requests, so these answers are cached. A Struct has no room for them.

    @property
    @lru_cache(maxsize=_MOST_REQUESTS_CACHED)  # noqa: B019
    def gpus(self) -> int:
        return sum(task.gpus for task in self.tasks)

    @property
    @lru_cache(maxsize=_MOST_REQUESTS_CACHED)  # noqa: B019
    def has_device_request(self) -> bool:
        """Whether the engine has to resolve it, since its size depends on the devices it gets."""
        return any(task.device_request or task.claims for task in self.tasks)

    @property
    @lru_cache(maxsize=_MOST_REQUESTS_CACHED)  # noqa: B019
    def has_pod_affinity(self) -> bool:
        """Whether another job's arrival could make a node suit it, by affinity or spread."""
        return any(
            task.constraints and (task.constraints.affinity or task.constraints.spread)
            for task in self.tasks
        )

    @property
    @lru_cache(maxsize=_MOST_REQUESTS_CACHED)  # noqa: B019
    def cpus_and_memory(self) -> Amounts:
        """What all of its tasks ask for together. The caller must not change it."""
        tasks = self.tasks
        return {CPUS: sum(task.cpu for task in tasks), MEMORY: sum(task.memory for task in tasks)}

    @lru_cache(maxsize=_MOST_REQUESTS_CACHED)  # noqa: B019
    def mig_slices(self, *, as_placed: bool) -> Amounts:
        """Count the slices that it asks for by profile, or holds, other than by a claim.

        The caller must not change the result.
        """
        slices: Amounts = {}
        for task in self.tasks:
            source = task.slice if as_placed else task.device_request
            if source and source.profile and not task.claimed_slices:
                add_amounts(slices, {MIG_SLICES + source.profile: task.devices})
        return slices

    def devices_only(self) -> "Request":
        tasks = (Task(task.devices, task.share, slice=task.slice) for task in self.tasks)
        return replace(self, tasks=tuple(tasks))


class Binding(Struct, frozen=True, omit_defaults=True):
    """A binding says on which node, and on which of its devices, one task runs."""

    node: str
    devices: tuple[int, ...] = field(name="cards")
    task: Task = field(name="part")
    claimed: tuple[ClaimedDevice, ...] = ()
    """What its claims get. A driver that adopts it gives these, and the engine finds `devices`."""
    shares: tuple[int, ...] = ()
    """What it takes of each of `devices`, if that is not its task's share."""

    def shares_by_device(self) -> Iterable[tuple[int, int]]:
        shares = self.shares or (self.task.share,) * len(self.devices)
        return zip(self.devices, shares, strict=True)


Placement = tuple[Binding, ...]
"""Where each task of one job runs."""


def share_holding(memory: int, gpu_memory: int) -> int:
    """Return the thousandths of a GPU that have so much of its memory, rounded up."""
    return -(-memory * WHOLE // gpu_memory)


def sum_amounts(many: Iterable[Amounts]) -> Amounts:
    total: Amounts = {}
    for amounts in many:
        add_amounts(total, amounts)
    return total


def add_amounts(total: Amounts, amounts: Amounts, sign: int = 1) -> None:
    for key, amount in amounts.items():
        total[key] = total.get(key, 0) + sign * amount


def quota_total(quota: Amounts) -> int:
    """Return the size of a quota, which is stated either in all or by model."""
    return sum(quota.values())


def is_of_gpus(resource: str) -> bool:
    """Say whether the key of a limit is a GPU model or ALL_MODELS."""
    return resource not in (CPUS, MEMORY, JOBS) and not resource.startswith(MIG_SLICES)


def show_gpus(amount: int, model: str = ALL_MODELS) -> str:
    return count_of(amount / WHOLE, "GPU" if model in (ALL_MODELS, "") else f"{model} GPU")


def show_amount(amount: int, resource: str) -> str:
    """Describe an amount of a GPU model, or of ALL_MODELS, CPUS, MEMORY, JOBS or MIG_SLICES."""
    if resource.startswith(MIG_SLICES):
        return count_of(amount, f"{resource} slice")
    if resource == CPUS:
        return count_of(amount / WHOLE, "CPU")
    if resource == MEMORY:
        return f"{show_memory(amount)} of memory"
    return count_of(amount, "running job") if resource == JOBS else show_gpus(amount, resource)
