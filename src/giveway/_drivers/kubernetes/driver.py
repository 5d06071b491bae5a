"""The loop: changes in the cluster to the engine, and its decisions to the pods."""

import logging
from collections.abc import Sequence
from typing import Protocol

from msgspec.structs import replace

from giveway._drivers.kubernetes.sync.checkpoint_stats import outcome_of_notice
from giveway._drivers.kubernetes.sync.desired_jobs import DesiredJob, Running
from giveway._drivers.kubernetes.sync.fleet import Fleet, was_rejected
from giveway._drivers.kubernetes.sync.gangs import Divider
from giveway._drivers.kubernetes.sync.job_sync import JobSync
from giveway._drivers.kubernetes.sync.pod_cache import PodCache
from giveway._drivers.kubernetes.sync.pod_info import PodGroup, PodInfo
from giveway._drivers.kubernetes.sync.pod_parser import PodParser
from giveway._drivers.kubernetes.sync.restart_history import RestartHistory
from giveway._engine import earliest
from giveway._kube.client.informer import InformerCache
from giveway._kube.objects import kinds, storage
from giveway._kube.objects.core import Pod
from giveway._kube.objects.policy import DISRUPTION_BUDGETS
from giveway._kube.stored.binding_record import BindingRecord, Signer
from giveway._kube.translate.workloads import find
from giveway._model import decisions
from giveway._model.events import Event, PersistentState, Stopping
from giveway._model.job import QuotaClass
from giveway._model.reasons import Preempted
from giveway._model.resources import Binding, Task
from giveway._policy.schema import Policy
from giveway._protocol.units import count_of
from giveway._service.clock import Clock
from giveway._service.loop import LiveLoop
from giveway._service.policy_file import PolicyFile

log = logging.getLogger(__name__)

WATCHED = (
    kinds.PODS,
    kinds.NODES,
    kinds.NAMESPACES,
    DISRUPTION_BUDGETS,
    *storage.KINDS,
    *find.KINDS,
)


class Actor(Protocol):
    """Carries decisions out, or only reports them. Records are up to date when it is called."""

    def pod_changed(self, member: PodInfo, before: Pod | None) -> None: ...

    def decided(self, decision: decisions.Decision, picture: DesiredJob) -> None: ...

    def stepped(self, groups: Sequence[PodGroup]) -> None: ...


class Together:
    def __init__(self, *actors: Actor) -> None:
        self._actors = actors

    def pod_changed(self, member: PodInfo, before: Pod | None) -> None:
        for actor in self._actors:
            actor.pod_changed(member, before)

    def decided(self, decision: decisions.Decision, picture: DesiredJob) -> None:
        for actor in self._actors:
            actor.decided(decision, picture)

    def stepped(self, groups: Sequence[PodGroup]) -> None:
        for actor in self._actors:
            actor.stepped(groups)


class Driver:
    def __init__(
        self,
        mirror: InformerCache,
        policy_file: PolicyFile,
        sealer: Signer | None,
        histories: RestartHistory,
    ) -> None:
        self.mirror, self.histories, self.clock = mirror, histories, Clock()
        self.loop = LiveLoop(self, policy_file, self.clock, wakeup=mirror.changed)
        self.engine = self.loop.engine
        describer = PodParser(mirror, policy_file.policy, sealer)
        self.roster, self.fleet = PodCache(mirror, describer), Fleet(mirror, describer)
        self.briefing = JobSync()
        self.actor: Actor = Together()
        self.policy_text = policy_file.text
        self.engine_state: PersistentState | None = None
        self._enforcing = sealer is not None
        self._groups: list[PodGroup] = []

    def is_ready(self) -> bool:
        """Nothing is decided while any watch that matters is behind."""
        return self.mirror.has_synced

    def take_events(self, now: float) -> list[Event]:
        roster = self.roster
        changes = self.mirror.take_changes()
        roster.take(changes, now, self._pod_changed)
        fleet = self.fleet.take(changes, now)
        self.briefing.repeat_for(roster.review_those_on(fleet.remade))
        if fleet.all_stale:
            roster.review(roster.members.values())
        for group in self.briefing.timers.pop_due(now):
            roster.touch(group)
        roster.describe_stale()
        self._groups = roster.take_dirty()
        jobs = self.briefing.news(self._groups, self._divider(now), stop_broken=self._enforcing)
        return [*fleet.first, *jobs, *fleet.last]

    def finish_step(self) -> None:
        if self.loop.steps == 1:
            nodes = count_of(len(self.fleet.nodes), "node")
            pods = count_of(len(self.roster.members), "pod")
            log.info("scheduling, with %s and %s in view", nodes, pods)
            self.loop.log_policy_warnings()
        self.actor.stepped(self._groups)

    def next_wake(self) -> float | None:
        if self.roster.has_news:
            return self.clock.now()
        return earliest(self.briefing.timers.earliest(), *self.fleet.set_aside.values())

    def tiers_in_use(self) -> dict[str, str]:
        members = self.roster.members.values()
        return {m.pod.id: m.record.traits.tier for m in members if m.record and m.is_live}

    def set_policy(self, policy: Policy) -> None:
        self.roster.describer.policy = policy
        self.roster.review(self.roster.members.values())

    def save_policy(self, policy_file: PolicyFile) -> None:
        self.policy_text = policy_file.text

    def save_state(self, state: PersistentState) -> None:
        self.engine_state = state

    def _divider(self, now: float) -> Divider:
        policy = self.engine.policy
        return Divider(policy, Running(policy, self.fleet.nodes, now), self.histories, now)

    def _pod_changed(self, member: PodInfo, before: Pod | None) -> None:
        pod, now = member.pod, self.clock.now()
        if at_notice := outcome_of_notice(member, before):
            self.histories.note_outcome(member, at_notice)
            # Its replacement may be waiting already.
            self.roster.review(self.histories.heirs_of(member))
            self.roster.touch(self.briefing.groups.get(member.sealed.gang or ""))
        if member.gone:
            self.histories.release(member)
        elif before and member.ours:
            if pod.spec.node_name and not before.spec.node_name:
                self.histories.settle(member)
            if member.record and was_rejected(pod) and not before.has_ended:
                self.fleet.note_rejection(pod.spec.node_name, now)
                self.histories.leave(member, now, rejected=True)
        self.actor.pod_changed(member, before)

    def apply_decisions(self, made: Sequence[decisions.Decision], now: float) -> None:
        for decision in made:
            picture = self.briefing.told.get(decision.job_id)
            if picture is None:
                continue
            match decision:
                case decisions.Start():
                    self._start(decision, picture)
                case decisions.Protect():
                    self.amend(picture.members, protected=True)
                case decisions.GiveNotice() if picture.members:
                    self._give_notice(decision, picture.members)
                case decisions.CancelEviction():
                    self.reprieve(picture.members)
            self.actor.decided(decision, picture)

    def amend(self, members: Sequence[PodInfo], **fields: object) -> None:
        for member in members:
            if member.record:
                member.record = replace(member.record, **fields)
                self.roster.touch(member.group)

    def reprieve(self, members: Sequence[PodInfo]) -> None:
        for member in members:
            if member.record and member.record.stopping:
                self.histories.take_back(member)
        self.amend(members, stopping=None, exit_within=None, protected=False, saved_on_notice=False)

    def _give_notice(self, notice: decisions.GiveNotice, members: Sequence[PodInfo]) -> None:
        policy, reason = self.engine.policy, notice.reason
        claimant = self.engine.job(reason.preemptor) if isinstance(reason, Preempted) else None
        tier = policy.tier(claimant.tier) if claimant else None
        first = not members[0].sealed.stopping
        exit_within = policy.grace_cap(tier) if tier else members[0].sealed.exit_within
        if exit_within is None:
            exit_within = policy.preemption.longest_grace
        self.amend(members, stopping=Stopping(reason, notice.deadline), exit_within=exit_within)
        for member in members if first else ():
            member.noticed_at = self.clock.now()
            self.histories.leave(member, member.noticed_at)

    def _start(self, start: decisions.Start, picture: DesiredJob) -> None:
        job, history, now = picture.event.job, picture.event.progress, self.clock.now()
        view = self.engine.job(job.id)
        spots: dict[Task, list[Binding]] = {}
        for spot in reversed(start.placement):
            spots.setdefault(spot.task.as_requested(), []).append(spot)
        record = BindingRecord(
            traits=replace(picture.traits, tier=view.tier) if view else picture.traits,
            submitted_at=job.submitted_at,
            started_at=now,
            attempt=start.attempt,
            preemptions=history.preemptions,
            losses=history.failed_nominations,
            protected=start.reason.quota_class is QuotaClass.PROTECTED,
            overdue=start.reason.starving,
            core=picture.needs is not None,
            needs=picture.needs or {},
            saving=picture.saving,
        )
        for member in picture.members:
            gang, lineage = member.gang, member.lineage(core=record.core)
            if gang:
                member.record = replace(record, lineage=lineage, gang=gang.id, role=gang.role)
            else:
                member.record = replace(record, lineage=lineage)
            member.assumed_on = spots[member.part].pop().node
            self.roster.pending.pop(member, None)
        group = self.briefing.groups[job.id]
        if group.is_gang:
            for role, part in picture.absent:
                group.vacancies.append((role, Binding(spots[part].pop().node, (), part)))
            self.roster.touch(group)
        else:
            [running] = self._divider(now).divide(group).pictures
            if running.event.job == job:
                self.briefing.told[job.id] = running  # The engine need not be told it again.
            else:
                self.roster.touch(group)
