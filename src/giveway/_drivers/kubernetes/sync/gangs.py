"""Dividing a group's pods into jobs.

A gang's *core* is the least that is of use, and is one job. While it runs short of pods, the *rest*
is a second job that joins it once bound. Room is held for pods that do not exist yet, so a leader
never starts where its workers could not follow. Pods beyond the core are *extras*, a job each,
which take idle GPUs and give way to any other job.
"""

import logging
from collections import Counter
from dataclasses import dataclass, field
from functools import cache

from msgspec.structs import replace

from giveway._drivers.kubernetes.sync.desired_jobs import (
    DesiredJob,
    Running,
    joining,
    return_delay,
    waiting,
    with_defaults,
)
from giveway._drivers.kubernetes.sync.pod_info import PodGroup, PodInfo, lineage_of
from giveway._drivers.kubernetes.sync.restart_history import Past, RestartHistory
from giveway._kube.translate.attributes import JobAttributes
from giveway._kube.translate.not_schedulable import NotSchedulable, PendingReason
from giveway._model.events import Submitted
from giveway._model.resources import Task, Topology
from giveway._policy.schema import Policy

log = logging.getLogger(__name__)

REST = ":rest"

_RECLAIMED = (
    "it replaces a pod that was reclaimed as idle, and would only idle again. "
    "To start it, delete it or run: giveway snooze --kubernetes {} 8h"
)


@dataclass
class Division:
    """`broken` are the jobs to stop for want of the rest of their gang."""

    pictures: list[DesiredJob] = field(default_factory=list)
    broken: list[str] = field(default_factory=list)
    look_again: list[float] = field(default_factory=list)


class Divider:
    def __init__(
        self, policy: Policy, running: Running, histories: RestartHistory, now: float
    ) -> None:
        self._policy, self._running, self._histories, self._now = policy, running, histories, now

    def divide(self, group: PodGroup) -> Division:
        division = Division()
        for member in group.members:
            member.job_id = member.gang_hold = None
            retry_at = member.setback.retry_at if member.setback else 0.0
            division.look_again += (retry_at, member.spared_until)
        if group.is_gang:
            try:
                self._divide_gang(group, division)
            except Exception as error:
                # Whatever one gang says, its pods must count and the others must be scheduled.
                log.exception("cannot make sense of gang %s", group.id)
                _hold(
                    list(group.members),
                    f"Giveway cannot read it: {error}",
                    PendingReason.UNSUPPORTED,
                )
                live = filter(lambda member: member.is_live, group.members)
                division = Division([p for m in live for p in self._running.not_ours_to_stop(m)])
        else:
            for member in group.members:
                division.pictures += self._alone(member)
        division.look_again = [moment for moment in division.look_again if moment > self._now]
        for picture in division.pictures:
            for member in picture.members:
                member.job_id = picture.event.job.id
        if until := max((member.snoozed_until for member in group.members), default=0):
            division.pictures = [each._replace(snoozed_until=until) for each in division.pictures]
        return division

    def _alone(self, member: PodInfo) -> list[DesiredJob]:
        if member.pod.has_ended:
            return []
        if not member.ours or member.is_leaving:
            return self._running.not_ours_to_stop(member)
        if member.node:
            return self._running.ours(member.pod.id, [member])
        if not member.is_pending or member.own_hold(self._now) or not member.traits:
            return []
        past = self._histories.inherit(member)
        if past and past.holds([member]):
            _hold([member], _RECLAIMED.format(member.pod.id), PendingReason.RECLAIMED)
            return []
        return [waiting(member.pod.id, [member], member.traits, past)]

    def _divide_gang(self, group: PodGroup, division: Division) -> None:
        bound = [member for member in group.members if member.node and member.is_live]
        pending = [member for member in group.members if member.is_pending]
        core = [member for member in bound if member.sealed.core]
        extras: list[PodInfo] = []
        stopped = next((member.sealed for member in core if member.sealed.stopping), None)
        if stopped:
            _amend(core, stopping=stopped.stopping, exit_within=stopped.exit_within)
            _hold(pending, "the gang's earlier pods are still stopping.")
            division.broken += [member.pod.id for member in bound if member not in core]
            group.vacancies.clear()
        else:
            needs = _needs(group, core, [*pending, *bound])
            core = _with_extras_promoted(core, bound, needs)
            missing = Counter(needs) - Counter(member.role for member in core)
            if not core or sorted(missing.elements()) != sorted(r for r, _ in group.vacancies):
                group.vacancies.clear()
            if self._is_past_mending(group, core, pending, missing):
                division.broken.append(group.id)
            elif missing:
                self._fill(group, core, pending, missing, needs, division)
            else:
                extras = pending
            if group.broken_since is not None:
                division.look_again.append(self._deadline(group, group.broken_since))
        if core:
            vacancies = [spot for _, spot in group.vacancies]
            division.pictures += self._running.ours(group.id, core, vacancies)
        else:
            group.parts_lost.clear()
        extras = [*(member for member in bound if not member.sealed.core), *extras]
        division.pictures += self._extras(group, core, extras)

    def _extras(
        self, group: PodGroup, core: list[PodInfo], extras: list[PodInfo]
    ) -> list[DesiredJob]:
        """One is spare only while its role has its least without it: others may have succeeded."""
        there = Counter(member.role for member in core)
        beside = next((member.node for member in (*core, *extras) if member.part.devices), None)
        topology = core[0].sealed.traits.topology if core else None

        @cache
        def models_of(role: str) -> tuple[str, ...]:
            return self._running.models_under([member for member in core if member.role == role])

        pictures = []
        for member in sorted(extras, key=lambda member: (not member.node, member.born_at)):
            role = member.gang.roles.get(member.role) if member.gang else None
            spare = member.gang is not None and there[member.role] >= (role.count if role else 0)
            there[member.role] += 1
            models = models_of(member.role) if spare and not member.node else ()
            for picture in self._alone(member):
                picture = with_defaults(picture, models, topology)
                pictures.append(joining(picture, group.id, beside, spare=spare))
        return pictures

    def _fill(
        self,
        group: PodGroup,
        core: list[PodInfo],
        pending: list[PodInfo],
        missing: Counter[str],
        needs: dict[str, int],
        division: Division,
    ) -> None:
        """Ask room for the missing pods, whether that is the whole gang or the rest of it."""
        chosen, lacking = [], missing.copy()
        for member in sorted(pending, key=lambda member: member.born_at):
            if lacking[member.role] and not member.own_hold(self._now):
                chosen.append(member)
                lacking[member.role] -= 1
        _hold(
            [m for m in pending if m not in chosen], "it is beyond the gang's least, and goes next."
        )
        late = next((m.late_parts for m in (*pending, *core) if m.late_parts), {})
        if not core and (not chosen or any(role not in late for role in +lacking)):
            _hold(pending, _incomplete(missing.total(), pending, self._now))
        elif problem := _disagreement(chosen):
            _hold(pending, problem, PendingReason.INVALID)
        elif not core and (past := self._past_of(chosen)) and past.holds(pending):
            _hold(pending, _RECLAIMED.format(pending[0].pod.id), PendingReason.RECLAIMED)
        elif not core:
            absent = [(role, late[role]) for role in lacking.elements()]
            division.pictures.append(
                waiting(group.id, chosen, _traits(chosen), past, absent, needs)
            )
        elif chosen or not group.vacancies:
            group.vacancies.clear()
            sizes = {m.role: m.part for m in core} | late | group.parts_lost
            sizes |= {member.role: member.part for member in pending if not member.hold}
            absent = [(role, sizes[role]) for role in lacking.elements() if role in sizes]
            if chosen or absent:
                division.pictures.append(self._rest(group, core, chosen, absent, needs))

    def _past_of(self, members: list[PodInfo]) -> Past | None:
        gang = members[0].gang if members else None
        return self._histories.of_gang(lineage_of(gang)) if gang else None

    def _rest(
        self,
        group: PodGroup,
        core: list[PodInfo],
        chosen: list[PodInfo],
        absent: list[tuple[str, Task]],
        needs: dict[str, int],
    ) -> DesiredJob:
        first = min((member.sealed for member in core), key=lambda record: record.started_at)
        past = self._past_of(chosen) or Past("", 0, 0, 0)
        past = replace(
            past,
            submitted_at=first.submitted_at,
            attempts=first.attempt - 1,
            preemptions=first.preemptions,
        )
        # A pod that asks for another tier or team gets it, and so will the gang once all have.
        own = _traits(chosen) if chosen else first.traits
        alike = own.team == first.traits.team and not own.has_explicit_tier
        traits = _with_wishes_of([own, first.traits], first.traits if alike else own)
        picture = waiting(group.id + REST, chosen, traits, past, absent, needs)
        # Nobody is evicted for a pod that may never come.
        displaces = traits.may_preempt and not absent
        job = replace(picture.event.job, completes_gang=True, may_preempt=displaces)
        picture = picture._replace(event=Submitted(job, picture.event.progress))
        beside = next((member.node for member in core if member.part.devices), None)
        return joining(picture, group.id, beside, spare=False)

    def _is_past_mending(
        self, group: PodGroup, core: list[PodInfo], pending: list[PodInfo], missing: Counter[str]
    ) -> bool:
        begun = {member.role for member in (*core, *pending)} | group.parts_lost.keys()
        not_due = {role for member in core for role in member.late_parts or ()} - begun
        if not core or missing.keys() <= not_due:
            # A bind that is under way may fail again, so it does not stop the clock.
            if not any(member.assumed_on for member in core):
                group.broken_since, group.extra_time = None, 0.0
            return False
        if group.broken_since is None:
            group.broken_since = self._now
        if missing.total() > len(pending):
            record = core[0].sealed
            delay = return_delay(record.traits, missing.total(), record.attempt)
            group.extra_time = max(group.extra_time, delay)
        return self._now >= self._deadline(group, group.broken_since)

    def _deadline(self, group: PodGroup, broken_since: float) -> float:
        return broken_since + self._policy.kubernetes.gang_timeout + group.extra_time


def _needs(group: PodGroup, core: list[PodInfo], live: list[PodInfo]) -> dict[str, int]:
    """How many pods of each role make the gang whole. For one that runs, this only ever falls."""
    gang = next((m.gang for m in live if m.gang and m.gang.id == group.id), None)
    stated = {name: role.count for name, role in gang.roles.items()} if gang else {}
    done = Counter(member.role for member in group.members if _succeeded_with(member, live))
    if not core:
        return stated if gang and gang.excludes_succeeded else dict(Counter(stated) - done)
    # Once a pod of a role has succeeded, the others are left to finish.
    needs = {
        role: 0 if done[role] else min(member.sealed.needs.get(role, 0) for member in core)
        for role in core[0].sealed.needs
    }
    _amend(core, needs=needs)
    return (
        {role: min(count, stated.get(role, 0)) for role, count in needs.items()} if gang else needs
    )


def _succeeded_with(member: PodInfo, live: list[PodInfo]) -> bool:
    """Whether a pod succeeded in this run of the gang, and not in an earlier one of that name."""
    record = member.record
    if member.pod.status.phase != "Succeeded" or record is None or record.stopping:
        return False
    owner = member.pod.metadata.controller
    return any(
        (other.record and other.record.submitted_at == record.submitted_at)
        or (other.gang and other.gang.owner_uid and lineage_of(other.gang) == record.lineage)
        or (owner and other.pod.metadata.controller == owner)
        for other in live
    )


def _with_extras_promoted(
    core: list[PodInfo], bound: list[PodInfo], needs: dict[str, int]
) -> list[PodInfo]:
    missing = Counter(needs) - Counter(member.role for member in core)
    for member in bound if missing else ():
        record = member.sealed
        if missing[member.role] > 0 and not record.core and not record.stopping:
            missing[member.role] -= 1
            lineage = lineage_of(member.gang) if member.gang else None
            member.record = replace(record, core=True, needs=needs, lineage=lineage)
    return [member for member in bound if member.sealed.core]


def _amend(members: list[PodInfo], **fields: object) -> None:
    for member in members:
        member.record = replace(member.sealed, **fields)


def _hold(
    members: list[PodInfo], why: str, cause: PendingReason = PendingReason.WAITING_FOR_GANG
) -> None:
    hold = NotSchedulable(cause, why)
    for member in members:
        member.gang_hold = hold


def _incomplete(need: int, pending: list[PodInfo], now: float) -> str:
    held = next((member for member in pending if member.own_hold(now)), None)
    detail = f" Pod {held.pod.metadata.name} is held: {held.own_hold(now)}" if held else ""
    owner = pending[0].pod.metadata.controller if pending else None
    if not held and owner and owner.kind == "StatefulSet":
        detail = " A StatefulSet makes them together only with podManagementPolicy: Parallel."
    return f"the gang starts once all {need} of its pods exist, ungated and valid.{detail}"


def _disagreement(members: list[PodInfo]) -> str | None:
    traits = [member.traits for member in members if member.traits]
    tiers = {each.tier for each in traits if each.has_explicit_tier}
    for what, names in (("teams", {each.team for each in traits}), ("tiers", tiers)):
        if len(names) > 1:
            return f"the gang's pods are in {what} {' and '.join(sorted(names))}. Give them one."
    models = {each.models for each in traits if each.models}
    racks = {each.topology.required for each in traits if each.topology} - {None}
    for what, stated in (("gpu-model", models), ("topology-required", racks)):
        if len(stated) > 1:
            return f"the gang's pods differ in {what}, which holds for all of them. Give them one."
    return None


def _traits(members: list[PodInfo]) -> JobAttributes:
    """Those of a pod that names its tier, and has the most GPUs."""
    ranked = [(m.traits.has_explicit_tier, m.part.gpus, m.traits) for m in members if m.traits]
    lead = max(ranked, key=lambda each: each[:2])[2]
    everyone = [traits for *_, traits in ranked]
    return _with_wishes_of(
        everyone, replace(lead, may_preempt=all(t.may_preempt for t in everyone))
    )


def _with_wishes_of(everyone: list[JobAttributes], traits: JobAttributes) -> JobAttributes:
    """The models or topology that any pod states hold for its whole gang."""
    topologies = [each.topology for each in everyone if each.topology]
    required = next((each.required for each in topologies if each.required), None)
    preferred = next((each.preferred for each in topologies if each.preferred), ())
    return replace(
        traits,
        models=next((each.models for each in everyone if each.models), ()),
        topology=Topology(required, preferred) if topologies else None,
    )
