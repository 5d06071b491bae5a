"""These reasons say why a job can never run as things are."""

from msgspec import field

from giveway._model.reasons.base import NodeCounts, Reason, describe_nodes
from giveway._model.resources import (
    ALL_MODELS,
    CPUS,
    JOBS,
    WHOLE,
    Task,
    is_of_gpus,
    show_amount,
    show_gpus,
)
from giveway._protocol.units import count_of, show_memory


class TooLarge(Reason, frozen=True, tag="too-large"):
    """The job needs more GPUs than the fleet has."""

    needed: int
    total: int

    def describe(self, now: float) -> str:
        return f"needs {show_gpus(self.needed)}, and there are {self.total / WHOLE:g} in all"


class FitsNoNode(Reason, frozen=True, tag="fits-no-node"):
    """Even on an empty fleet, too few nodes fit the job's `count` tasks. `task` is the largest."""

    task: Task = field(name="part")
    count: int
    models: tuple[str, ...] = ()
    nodes: NodeCounts = ()

    def describe(self, now: float) -> str:
        task = self.task
        needs = []
        if str(task.slice):
            needs.append(f"{count_of(task.devices, 'slice')} ({task.slice})")
        elif task.devices:
            needs.append(show_gpus(task.gpus, " or ".join(self.models)))
        if task.cpu:
            needs.append(count_of(task.cpu / WHOLE, "CPU"))
        if task.memory:
            needs.append(f"{show_memory(task.memory)} of memory")
        wanted = " with ".join(needs) or "a node"
        detail = f" ({describe_nodes(self.nodes)})" if self.nodes else ""
        if self.count > 1:
            return f"needs {self.count} parts of up to {wanted}, and too few nodes fit them{detail}"
        return f"needs {wanted}, which fits no node{detail}"


class NoSuchDevice(Reason, frozen=True, tag="no-such-device"):
    """The fleet has no device of the kind that the job asks for."""

    wanted: str
    there_are: tuple[str, ...]
    profile: str = ""
    profiles: tuple[str, ...] = ()
    """If it named a MIG profile that is not there, those that the GPUs could be partitioned in."""

    def describe(self, now: float) -> str:
        text = f"needs {self.wanted}, and there is none"
        if self.there_are:
            text += f" (there are: {'; '.join(self.there_are)})"
        if self.profile in self.profiles:
            command = f"giveway mig-plan --want {self.profile} (on a cluster, add --kubernetes)"
            return f"{text}. An administrator can make some: {command}"
        if self.profiles:
            return f"{text}. These cards' profiles are: {', '.join(self.profiles)}"
        return text


class DomainTooSmall(Reason, frozen=True, tag="domain-too-small"):
    """No rack, or other domain that the job must stay within, could hold it."""

    label: str
    needed: int
    largest: int | None
    """None if no node has the label."""

    def describe(self, now: float) -> str:
        needs = f"needs {show_gpus(self.needed)} within one {self.label}"
        if self.largest is None:
            return f"{needs}, and no node that it could use has a {self.label}"
        if self.largest >= self.needed:
            return f"{needs}, and none has enough nodes that fit its parts"
        return f"{needs}, and the largest has {self.largest / WHOLE:g}"


class LargerThanLimit(Reason, frozen=True, tag="larger-than-limit"):
    """The job alone is larger than a team's limit."""

    team: str
    limit: int
    needed: int
    resource: str = field(default=ALL_MODELS, name="model")
    """A GPU model, or ALL_MODELS, CPUS or MEMORY."""

    def describe(self, now: float) -> str:
        limit = show_amount(self.limit, self.resource)
        return f"{_needs(self.needed, self.resource)}, and team {self.team} is limited to {limit}"


class LargerThanUserLimit(Reason, frozen=True, tag="larger-than-user-limit"):
    """The job alone is larger than its user's limit."""

    user: str
    limit: int
    needed: int
    resource: str = ALL_MODELS

    def describe(self, now: float) -> str:
        limit = show_amount(self.limit, self.resource)
        return f"{_needs(self.needed, self.resource)}, and user {self.user} is limited to {limit}"


class RequestUnstated(Reason, frozen=True, tag="request-unstated"):
    """A new job asks for no CPUs, or no memory, which would be a way round a limit on them."""

    holder: str
    """Whose limit it is, as in "team fraud"."""
    resources: tuple[str, ...]

    def describe(self, now: float) -> str:
        what = " and ".join("CPUs" if each == CPUS else each for each in self.resources)
        return f"does not state its {what}, on which {self.holder} has a limit"


def _needs(needed: int, resource: str) -> str:
    if resource == JOBS:
        return "would be a running job"
    return f"needs {show_amount(needed, ALL_MODELS if is_of_gpus(resource) else resource)}"
