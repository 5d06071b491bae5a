"""This module says what waiting jobs want of the cards: slices of some profile, or whole ones."""

from collections.abc import Callable, Iterator, Sequence
from functools import lru_cache
from typing import NamedTuple

from msgspec.structs import replace

from giveway._engine.base.job_info import JobInfo
from giveway._engine.mig_layouts import room_for
from giveway._engine.mig_plan import MigCard, MigNeed, MigNode, profiles_for
from giveway._engine.queue import JobClass
from giveway._engine.state import State
from giveway._model.gpu_models import models_named
from giveway._model.mig import MigProfile, slice_of
from giveway._model.mig_changes import Cut, MigChange
from giveway._model.reasons import HELD_BY_POLICY
from giveway._model.resources import UNPARTITIONED, WHOLE, Device, Request, SharingMode, Task

Restrict = Callable[[MigNeed, Task], MigNeed]
"""With this a driver adds to a need which nodes could serve its task, once they have been cut."""


def unrestricted(need: MigNeed, task: Task) -> MigNeed:
    return need


@lru_cache(maxsize=1024)
def _size_of(model: str, profile: str) -> int:
    return slice_of(model, profile).size


class Target(NamedTuple):
    """A Target is the kind of device that one node would make for a job."""

    model: str
    profile: MigProfile | None
    """None stands for a whole card."""

    @property
    def size(self) -> int:
        return _size_of(self.model, self.profile.name) if self.profile else WHOLE

    def count_on(self, card: MigCard) -> int:
        """Return how many of these a card has."""
        if self.profile is None:
            return int(card.slices is None)
        return (card.slices or ()).count(self.profile.name)

    def room_on(self, card: MigCard, kept: Sequence[Cut] = ()) -> int:
        """Return how many of these a card could be given, beside the slices that it keeps."""
        if self.profile is None:
            return int(not kept)
        assert card.family is not None
        return room_for(card.family, self.profile, tuple(kept))

    def __str__(self) -> str:
        return f"a MIG slice {self.profile.name}" if self.profile else "a whole card"


class Want(NamedTuple):
    """A Want is what one request asks of cards. A gang is judged by its largest task."""

    task: Task
    tasks: int
    need: MigNeed

    @classmethod
    def of(cls, request: Request, restrict: Restrict) -> "Want | None":
        """Return None for a request that no one change of layout could be made for."""
        tasks = [task for task in request.tasks if task.devices]
        kinds = {task.device_request for task in tasks}
        if len(kinds) != 1 or any(task.claims for task in tasks):
            return None
        task = max(tasks, key=lambda task: (task.devices, task.cpu, task.memory))
        need = MigNeed(models=request.models)
        if wanted := task.device_request:
            need = replace(need, profile=wanted.profile, memory=wanted.memory)
        return cls(task, len(tasks), restrict(need, task))

    def _accepts(self, *modes: SharingMode) -> bool:
        wanted = self.task.device_request
        return bool({*modes} & {*(wanted.modes if wanted else (SharingMode.WHOLE,))})

    def profiles_on(self, card: MigCard, node: MigNode) -> list[MigProfile]:
        """Return the profiles that would serve it, the smallest first."""
        wanted = self.task.device_request
        if wanted is None or SharingMode.MIG not in wanted.modes:
            return []
        profiles = profiles_for(self.need, card, node)
        return [each for each in profiles if wanted.is_met_by(_size_of(card.model, each.name))]

    def target_on(self, card: MigCard, node: MigNode) -> Target | None:
        if profiles := self.profiles_on(card, node):
            return Target(card.model, profiles[0])
        need = self.need
        family = card.family
        if family is None or node.name in need.not_on:
            return None
        suits = models_named(need.models, [card.model]) and need.memory <= family.memory
        is_accepted = self._accepts(SharingMode.WHOLE, SharingMode.SHARE)
        return Target(card.model, None) if suits and is_accepted else None

    def is_served_by(self, device: Device, target: Target) -> bool:
        """Say whether a device that exists is as good as the target."""
        if device.model != target.model:
            return False
        if target.profile is None:
            return device.slice == UNPARTITIONED
        if self.need.profile or self.task.devices > 1:
            return device.slice.profile == target.profile.name
        is_large_enough = device.memory >= self.need.memory and device.slice.size >= target.size
        return bool(device.slice.profile) and is_large_enough

    def gains_from(self, change: MigChange, node: MigNode) -> bool:
        """Say whether a change makes a device that would serve it."""
        for each in change.cards:
            if each.before == each.after or each.number >= len(node.cards):
                continue
            card = node.cards[each.number]
            if each.after is None:
                target = self.target_on(card, node)
                if target and target.profile is None:
                    return True
            else:
                made = {cut.profile for cut in each.after if cut not in each.kept}
                if any(profile.name in made for profile in self.profiles_on(card, node)):
                    return True
        return False


class Demand(NamedTuple):
    """A Demand is a class of waiting jobs, with what they want. Its oldest job speaks for it."""

    job_class: JobClass
    job: JobInfo
    want: Want

    @property
    def is_held_by_policy(self) -> bool:
        return isinstance(self.job_class.refusal.reason, HELD_BY_POLICY)


def demands(state: State, restrict: Restrict) -> Iterator[Demand]:
    """Yield the waiting classes. No card is cut for an elastic job's extra workers."""
    wants: dict[Request, Want | None] = {}
    for job_class in state.queue.classes():
        job = next(iter(job_class))
        if job.is_internal or job.is_replica:
            continue
        if job_class.request not in wants:
            wants[job_class.request] = Want.of(job_class.request, restrict)
        if want := wants[job_class.request]:
            yield Demand(job_class, job, want)
