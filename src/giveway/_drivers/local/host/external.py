"""This module finds processes that use a GPU which Giveway did not give them."""

import math
from collections.abc import Mapping
from typing import NamedTuple

import psutil

from giveway._drivers.local.host.machine import NODE, Machine, Slot
from giveway._drivers.local.host.occupancy import BUSY_FROM, holds_unlisted_memory, taking_pids
from giveway._drivers.local.host.users import User
from giveway._model.events import Adopted, Event, RunEnded
from giveway._model.job import Job
from giveway._model.resources import Binding, Request, Slice, Task
from giveway._policy.schema import OutsideRules, Policy

UNKNOWN_USER = User(-1, -1, "unknown")
_PIDS_NAMED = 4
_FIGURES_LAG = 5.0
_STAYS_BUSY_FOR = 10.0
"""How long a device still counts as busy, so that a pause in the work frees nothing."""


class ExternalUse(NamedTuple):
    """This is one user's use of one device. Several users are charged equal shares of it."""

    slot_number: int
    user: str
    team: str
    share: int
    slice: Slice

    @property
    def job_id(self) -> str:
        return f"outside:{self.user}@gpu{self.slot_number}"


def describe_uses(uses: Mapping[ExternalUse, list[int]]) -> list[str]:
    """Return a clause for each user, as in "GPU 0 is held by ada outside Giveway (pid 77)"."""
    clauses = []
    for user in dict.fromkeys(use.user for use in uses):
        own = [use for use in uses if use.user == user]
        numbers = ", ".join(str(use.slot_number) for use in own)
        subject = f"GPUs {numbers} are" if len(own) > 1 else f"GPU {numbers} is"
        holder = "an unknown user" if user == UNKNOWN_USER.name else user
        pids = list(dict.fromkeys(pid for use in own for pid in uses[use]))
        clauses.append(f"{subject} held by {holder} outside Giveway{_show_pids(pids)}")
    return clauses


def _show_pids(pids: list[int]) -> str:
    more = f" and {len(pids) - _PIDS_NAMED} more" if len(pids) > _PIDS_NAMED else ""
    return f" (pid {', '.join(map(str, pids[:_PIDS_NAMED]))}{more})" if pids else ""


class ExternalProcesses:
    """This tells the engine of each external use of a device, as a job that it cannot stop."""

    def __init__(self, machine: Machine) -> None:
        self._machine = machine
        self.pids: dict[ExternalUse, list[int]] = {}
        """The processes behind each use, at the last update."""
        self._held_at: dict[Slot, float] = {}
        """When a job last held each device."""
        self._busy_at: dict[Slot, float] = {}
        """When each device was last busy with something other than a job."""
        self._last_takers: dict[Slot, tuple[float, list[User]]] = {}
        """When outside processes were last seen to take each device, and whose they were."""

    def update(
        self, supervisors: Mapping[int, set[int]], policy: Policy, now: float
    ) -> list[Event]:
        """Return events for the uses that have begun or ended since the last update.

        `supervisors` has a key for each slot that a job held while NVML was read. Its value is the
        process ids of those jobs' supervisors.
        """
        found: dict[ExternalUse, list[int]] = {}
        for number, slot in enumerate(self._machine.slots):
            pids_by_user = self._takers(slot, supervisors.get(number), policy.outside, now)
            for user, pids in pids_by_user.items():
                team = user.name if user is UNKNOWN_USER else user.teams(policy)[0]
                share = math.ceil(slot.slice.size / len(pids_by_user))
                found[ExternalUse(number, user.name, team, share, slot.slice)] = pids
        events: list[Event] = [RunEnded(use.job_id) for use in self.pids if use not in found]
        events += [_as_job(use, policy, now) for use in found if use not in self.pids]
        self.pids = found
        return events

    def _takers(
        self, slot: Slot, supervisors: set[int] | None, rules: OutsideRules, now: float
    ) -> dict[User, list[int]]:
        """Return the users who take a device, with their processes on it."""
        reading = slot.reading
        # A GPU with MIG on lists its slices' processes, which are counted on the slices.
        if reading is None or not slot.capacity.size:
            return {}
        if supervisors is not None:
            self._held_at[slot] = now
        # A device's own figures are a job's while it runs, and for a moment afterwards.
        is_vacant = now - self._held_at.get(slot, -math.inf) > _FIGURES_LAG
        if is_vacant and (reading.utilisation or 0) >= BUSY_FROM:
            self._busy_at[slot] = now
        is_busy = now - self._busy_at.get(slot, -math.inf) < _STAYS_BUSY_FOR

        listed = {**reading.processes, **reading.graphics}
        users = {pid: user for pid in listed if (user := _external_user(pid, supervisors))}
        pids_by_user: dict[User, list[int]] = {}
        for pid in taking_pids(reading, users, rules, is_vacant=is_vacant, is_busy=is_busy):
            pids_by_user.setdefault(users[pid], []).append(pid)
        if pids_by_user:
            self._last_takers[slot] = now, list(pids_by_user)
        if pids_by_user or rules.compute_only or slot.parent or not is_vacant:
            return pids_by_user
        if holds_unlisted_memory(reading, rules):
            return {UNKNOWN_USER: []}
        return {user: [] for user in self._who_made_busy(slot)} if is_busy else {}

    def _who_made_busy(self, slot: Slot) -> list[User]:
        """A device stays busy for a while after its processes have gone, and is still theirs."""
        seen_at, users = self._last_takers.get(slot, (-math.inf, []))
        return users if self._busy_at[slot] - seen_at <= _FIGURES_LAG else [UNKNOWN_USER]


def _external_user(pid: int, supervisors: set[int] | None) -> User | None:
    """Return the user of a process, or None if it belongs to a job that holds the device."""
    try:
        process = psutil.Process(pid)
        if supervisors and any(parent.pid in supervisors for parent in process.parents()):
            return None
        return User.look_up(process.uids().real, process.gids().real)
    except (psutil.Error, ValueError):
        # It has just ended, or is in another PID namespace. If a job holds the device, it is that.
        return UNKNOWN_USER if supervisors is None else None


def _as_job(use: ExternalUse, policy: Policy, now: float) -> Adopted:
    task = Task(1, use.share, slice=use.slice)
    job = Job(
        id=use.job_id,
        team=use.team,
        user=use.user,
        tier=policy.default_tier,
        request=Request((task,)),
        submitted_at=now,
    )
    return Adopted(job, (Binding(NODE, (use.slot_number,), task),), now, external=True)
