"""A claim asks for particular devices of a node: GPUs, parts of them, or others such as NICs.

This follows Kubernetes' Dynamic Resource Allocation, without its objects or its expressions. The
driver works out which devices match a request, and lists them on each node as offers under a key.
The engine chooses among the offers.

    task's request:  2 devices of those under "large"
    node's offers:   "large": gpu-0, gpu-1, gpu-4, gpu-5
"""

from collections.abc import Mapping

from msgspec import Struct

ExtendedResources = tuple[tuple[str, int], ...]
"""Any other resources that a node counts, by name. A node has none of one that it omits."""

IDENTITY = ":id"
"""This made-up attribute has another value on each device."""

MOST_VARIANTS = 64
"""How many combinations of a task's alternatives, and of sizes of device, are tried."""


class DeviceOffer(Struct, frozen=True, gc=False):
    """An offer says that a device would serve a request, and what it would take of its node."""

    device: str
    """Its identity, which no other device in the fleet has."""
    gpu: str = ""
    """The id of the node's Device that it is, or is a part of. Empty, it is charged to no quota."""
    share: int = 0
    """The thousandths of a GPU that it takes of that Device."""
    consumes: ExtendedResources = ()
    """What it takes of the node's extended resources, such as the counters of a partitioned card.

    A device that is not a whole Device, and serves one claim at a time, takes 1 of its own id.
    """
    attributes: Mapping[str, str] = {}
    """Values are equal only if their types are."""
    location: tuple[str, ...] = ()
    """Where it is in the node, widest first, such as its NUMA node and then its PCIe root."""
    profile: str = ""
    """Its MIG profile, whether it has been cut already or would be on demand."""


class DeviceChoice(Struct, frozen=True):
    """A choice is one way to meet a request: some of the devices that are offered under a key."""

    name: str
    """No other choice of the task has it, and equal pods use the same."""
    key: str
    count: int | None = 1
    """None stands for all that the node offers, which has to be at least one."""

    @property
    def title(self) -> str:
        """What a message calls it. A name with a colon first is the scheduler's, and no user's."""
        return "resources.limits" if self.name.startswith(":") else self.name


class AttributeRule(Struct, frozen=True):
    """This rule makes the devices of some choices have the same value of an attribute."""

    attribute: str
    choices: tuple[str, ...]
    distinct: bool = False
    """Whether each is to have another value instead."""


class DeviceSize(Struct, frozen=True, order=True, gc=False):
    """This is all about a claimed GPU, or part of one, that decides what it is charged as."""

    share: int
    """The thousandths of a GPU that it takes."""
    is_exclusive: bool
    """Whether it has one of the node's Devices to itself."""
    profile: str = ""


class Resolution(Struct, frozen=True):
    """A resolution settles how a request is met, so that it is known what it is charged as."""

    choice: int
    """Its index among the request's choices."""
    sizes: tuple[DeviceSize, ...] = ()
    """One for each of its devices that is a GPU, in order. Any other devices are not GPUs."""


class Claims(Struct, frozen=True, cache_hash=True):
    """Claims are all that one task asks for in this way."""

    requests: tuple[tuple[DeviceChoice, ...], ...]
    """Each request is a list of choices, with the one that is liked best first."""
    rules: tuple[AttributeRule, ...] = ()
    gpu_count: int = 0
    """How many GPUs it is shown as asking for while it has no size.

    With 0 it claims no GPU, and only then may its task ask for GPUs in the ordinary way.
    """
    may_do_without: bool = False
    """Whether other devices than GPUs might meet every request, though GPUs could too."""
    resolved: tuple[Resolution, ...] = ()
    """The engine sets this, with one for each request, before it places the task."""

    @property
    def choices(self) -> list[DeviceChoice]:
        """The choice by which each request has been resolved."""
        pairs = zip(self.requests, self.resolved, strict=True)
        return [choices[resolution.choice] for choices, resolution in pairs]


class ClaimedDevice(Struct, frozen=True, gc=False):
    """This is a device that a task has been given. The last five fields are those of its offer."""

    choice: str
    device: str
    gpu: str = ""
    share: int = 0
    consumes: ExtendedResources = ()
    profile: str = ""
