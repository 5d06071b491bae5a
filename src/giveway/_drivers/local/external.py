"""Processes that use a card without having been given it."""

import math
from collections.abc import Mapping
from typing import NamedTuple

import psutil

from giveway._drivers.local.callers import Caller
from giveway._drivers.local.machine import NODE, Machine
from giveway._model.events import Adopted, Event, RunEnded
from giveway._model.job import Job
from giveway._model.resources import Binding, Request, Slice, Task
from giveway._policy.schema import Policy

_UNKNOWN = Caller(-1, -1, "unknown")


class Use(NamedTuple):
    card: int
    user: str
    team: str
    share: int
    cut: Slice

    @property
    def job_id(self) -> str:
        return f"outside:{self.user}@gpu{self.card}"


class OutsideUse:
    """Tells the engine of each outside user of a card, as a job that it cannot stop."""

    def __init__(self, machine: Machine) -> None:
        self._machine = machine
        self.pids: dict[Use, list[int]] = {}

    def changes(
        self, supervisors: Mapping[int, set[int]], policy: Policy, now: float
    ) -> list[Event]:
        """`supervisors` has, for each card held while NVML was read, those of its jobs."""
        found: dict[Use, list[int]] = {}
        for card, slot in enumerate(self._machine.slots):
            by_user: dict[Caller, list[int]] = {}
            # A card with MIG on lists its slices' processes as well.
            for pid in slot.reading.processes if slot.reading and slot.cut.size else ():
                if user := _outside_user(pid, supervisors.get(card)):
                    by_user.setdefault(user, []).append(pid)
            for user, pids in by_user.items():
                team = user.name if user is _UNKNOWN else user.teams(policy)[0]
                found[
                    Use(card, user.name, team, math.ceil(slot.cut.size / len(by_user)), slot.cut)
                ] = pids
        events: list[Event] = [RunEnded(use.job_id) for use in self.pids if use not in found]
        events += [_as_job(use, policy, now) for use in found if use not in self.pids]
        self.pids = found
        return events


def _outside_user(pid: int, supervisors: set[int] | None) -> Caller | None:
    try:
        process = psutil.Process(pid)
        if supervisors and any(parent.pid in supervisors for parent in process.parents()):
            return None
        return Caller.of(process.uids().real, process.gids().real)
    except (psutil.Error, ValueError):
        # It has just ended, or is in another PID namespace. On a card of ours, it is our job.
        return _UNKNOWN if supervisors is None else None


def _as_job(use: Use, policy: Policy, now: float) -> Adopted:
    part = Task(1, use.share, slice=use.cut)
    job = Job(
        id=use.job_id,
        team=use.team,
        user=use.user,
        tier=policy.default_tier,
        request=Request((part,)),
        submitted_at=now,
    )
    return Adopted(job, (Binding(NODE, (use.card,), part),), now, external=True)
