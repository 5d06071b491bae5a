"""This module compares what Giveway would do with what the real schedulers do.

The real cluster stays the source of truth. A start or a preemption is only pretended, and only for
as long as the cluster leaves room for it, so the engine's view does not drift away.
"""

import logging
from collections import Counter, defaultdict
from collections.abc import Iterable, Iterator, Sequence
from functools import cache
from typing import NamedTuple

from msgspec.structs import replace

from giveway._drivers.kubernetes.driver import KubernetesDriver
from giveway._drivers.kubernetes.metering.holdings import gpus_of
from giveway._drivers.kubernetes.sync.desired_jobs import PodJob
from giveway._drivers.kubernetes.sync.pod_info import PodGroup, PodInfo, owner_key_of
from giveway._engine import ALLOCATED, Phase
from giveway._kube.objects.core import Pod
from giveway._kube.translate.attributes import default_attributes
from giveway._kube.translate.not_schedulable import PendingReason
from giveway._model.checkpoints import NO_CHECKPOINTS
from giveway._model.decisions import (
    ACTIONS,
    CancelEviction,
    Decision,
    FlagDeadline,
    GiveNotice,
    MarkIdle,
    Promote,
    Start,
    Wait,
)
from giveway._model.events import Stopping
from giveway._model.reasons import Cleared, Preempted, Reason, Reclaimed, TimeLimitReached
from giveway._protocol.status import DecisionStatus
from giveway._protocol.units import LONGEST_DURATION, count_of, show_duration
from giveway._service.metering.meter import ending_of
from giveway._service.monitoring import Monitoring
from giveway._service.reports import reason_report
from giveway._service.shadow.recorder import SHORTEST_DIFFERENCE
from giveway._service.shadow.verdicts import IdleRuns, verdict_on
from giveway._store.ledger.rows import Verdict, VerdictKind

log = logging.getLogger(__name__)

_MOST_DECISIONS_OF_A_JOB = 10
_ENDED_BY_A_BIND = (PendingReason.WAITING_FOR_CLAIM, PendingReason.WAITING_FOR_VOLUME)
"""If a pod is bound while it seems to wait for these, one of our watches is merely behind."""


class _Victim(NamedTuple):
    """This is a job that would have been stopped, for as long as the cause of that lasts."""

    reason: Reason
    pods: Sequence[PodInfo]
    gone_at: float
    """When its grace would have ended."""


def subject_of(info: PodInfo) -> str:
    """Name a pod's job so that no other job has the name, and the next server gives the same."""
    if info.gang and info.job_id != info.pod.id:
        return owner_key_of(info.gang)
    return info.pod.metadata.uid


def really_waits(desired: PodJob) -> bool:
    return any(not info.pod.spec.node_name for info in desired.pods)


class Judge:
    """This listener logs each decision, pretends to carry it out, and gives the verdicts."""

    def __init__(self, driver: KubernetesDriver, monitoring: Monitoring) -> None:
        self._driver = driver
        self._started: set[PodInfo] = set()
        """The pods that really wait, and that Giveway would have started at some time."""
        self._pretended: dict[str, set[PodInfo]] = {}
        """By node, the pods that have been started there in pretence. Some may have left."""
        self._victims: dict[str, _Victim] = {}
        self._idle_runs = IdleRuns(monitoring, self._subject_of_job)
        self._kept_waiting: dict[PodInfo, str] = {}
        """The pods that really run, each with why Giveway would not have started it."""
        self._just_kept: dict[str, Verdict] = {}
        """A pod may end before the next look, and must be counted all the same."""
        self.kept_by_last_server: dict[str, str] = {}
        """The reasons of such verdicts from before a restart, by subject."""
        self._just_bound: list[PodInfo] = []
        """The pods that their real schedulers have bound since the last step."""
        self._logged_problems: dict[PodInfo, str] = {}
        self._logged_annotations: dict[str, tuple[str, ...]] = {}
        self.decisions: dict[str, list[DecisionStatus]] = {}
        """The latest decisions about each job, by its id."""
        self._starts = self._stops = self._pods_kept = 0

    def summary(self) -> str:
        """Sum up what this server has logged."""
        return (
            f"in all, Giveway would have started {count_of(self._starts, 'job')} and stopped "
            f"{self._stops}. It would have kept {count_of(self._pods_kept, 'pod')} waiting that "
            "ran. 'giveway report --shadow' has the gains and the costs."
        )

    # The driver calls these.

    def on_pod_changed(self, info: PodInfo, before: Pod | None) -> None:
        was_waiting = before is None or not before.spec.node_name
        if info.deleted or info.pod.has_ended:
            self._started.discard(info)
            self._kept_waiting.pop(info, None)
            self._logged_problems.pop(info, None)
        elif info.pod.spec.node_name and was_waiting and self._driver.loop.steps:
            # Its scheduler may have been quicker than our watch, so it is first judged as waiting.
            info.treat_as_pending = info not in self._started
            self._just_bound.append(info)

    def on_decision(self, decision: Decision, desired: PodJob) -> None:
        job_id = decision.job_id
        now = self._driver.clock.now()
        why = decision.reason.describe(now)
        wants_gpus = desired.job.request.gpus > 0
        match decision:
            case Start():
                is_news = not self._started.issuperset(desired.pods)
                self._pretend_start(desired)
                if wants_gpus and is_news:
                    self._starts += 1
                    nodes = ", ".join(sorted({binding.node for binding in decision.placement}))
                    self._note(decision, f"would start {job_id} on {nodes}: {why}")
            case Wait() if wants_gpus:
                self._note(decision, f"would keep {job_id} waiting: {why}")
            case Promote():
                self._note(decision, f"would promote {job_id}: {why}")
            case MarkIdle() | FlagDeadline():
                self._note(decision, f"would warn {job_id}: {why}")
            case GiveNotice():
                if job_id not in self._victims:
                    self._stops += 1
                    self._note(decision, f"would stop {job_id}: {why}")
                self._pretend_notice(decision, desired, now)
            case CancelEviction():
                self._victims.pop(job_id, None)

    def on_step_finished(self, groups: Sequence[PodGroup]) -> None:
        for group in groups:
            for info in group.pods:
                self._log_if_not_schedulable(info)
        self._log_bad_annotations()
        self._accept_real_binds()
        self._release_victims()

    # Logging.

    def _note(self, decision: Decision, text: str) -> None:
        log.info("%s", text)
        now = self._driver.clock.now()
        made: DecisionStatus = {
            "at": now,
            "action": ACTIONS[type(decision)],
            "reason": reason_report(decision.reason, now),
        }
        earlier = self.decisions.get(decision.job_id, [])
        self.decisions[decision.job_id] = [*earlier, made][-_MOST_DECISIONS_OF_A_JOB:]

    def _log_if_not_schedulable(self, info: PodInfo) -> None:
        if not info.is_pending or not info.not_schedulable:
            return
        problem = str(info.not_schedulable)
        if self._logged_problems.get(info) != problem:
            self._logged_problems[info] = problem
            log.info("would keep %s waiting: %s", info.pod.id, problem)

    def _log_bad_annotations(self) -> None:
        problems = self._driver.nodes.maintenance.problems
        for node, found in problems.items() - self._logged_annotations.items():
            log.warning("on node %s, %s", node, " ".join(found))
        self._logged_annotations = dict(problems)

    # Pretending.

    def _pretend_start(self, desired: PodJob) -> None:
        for info in desired.pods:
            self._started.add(info)
            self._pretended.setdefault(info.assumed_node or "", set()).add(info)

    def _pretend_notice(self, notice: GiveNotice, desired: PodJob, now: float) -> None:
        driver = self._driver
        reason = notice.reason
        earlier = self._victims.get(notice.job_id)
        gone_at = min(notice.deadline, earlier.gone_at) if earlier else notice.deadline
        if isinstance(reason, Preempted | Cleared | Reclaimed):
            # The victim will never really go, so it gets a grace that does not end.
            driver.recorder.update_records(
                desired.pods, stopping=Stopping(reason, now + LONGEST_DURATION)
            )
        else:
            # The job runs on, and must not reach its time limit again at every step.
            driver.recorder.cancel_eviction(desired.pods)
            unlimited = replace(desired.attributes, time_limit=None)
            driver.recorder.update_records(desired.pods, attributes=unlimited)
        if isinstance(reason, Preempted | Cleared | Reclaimed | TimeLimitReached):
            self._victims[notice.job_id] = _Victim(reason, desired.pods, gone_at)
        if isinstance(reason, Reclaimed):
            self._idle_runs.note_reclaim(notice.job_id, reason.describe(now), gone_at)

    def _accept_real_binds(self) -> None:
        """Put each pod that was just bound on its real node, now that it has been judged."""
        if not self._just_bound:
            return
        now = self._driver.clock.now()
        for info in self._just_bound:
            if info.managed and info.task.gpus:
                self._compare_with_real_bind(info, now)
            self._started.discard(info)
            info.treat_as_pending = False
            info.assumed_node = None
            info.claim_plans = ()
            if info.record and now - info.record.started_at >= SHORTEST_DIFFERENCE:
                info.record = replace(info.record, started_at=now)  # It has done no work yet.
        self._driver.pods.mark_stale(self._just_bound)
        self._withdraw_starts({info.pod.spec.node_name for info in self._just_bound})
        self._just_bound = []

    def _withdraw_starts(self, nodes: Iterable[str]) -> None:
        """Queue again the pods that pretend to be on these nodes, whose room may have been taken.

        Otherwise they would be credited with GPUs that a real pod has. If there is room still, they
        start again in the next step.
        """
        for node in nodes:
            pods = [info for info in self._pretended.pop(node, ()) if info.assumed_node == node]
            for info in pods:
                info.assumed_node = None
                info.record = None
                info.claim_plans = ()
            self._driver.pods.mark_stale(info for info in pods if not info.deleted)

    def _compare_with_real_bind(self, info: PodInfo, now: float) -> None:
        bind = f"{info.pod.spec.scheduler_name} bound {info.pod.id}"
        if info in self._started:
            delay = now - info.record.started_at if info.record else 0
            if delay >= SHORTEST_DIFFERENCE:
                log.info("%s %s later than Giveway would have", bind, show_duration(delay))
            return
        view = self._driver.engine.job(info.job_id or "")
        if info.not_schedulable and info.not_schedulable.reason not in _ENDED_BY_A_BIND:
            why = str(info.not_schedulable)
        elif view and view.phase is not Phase.NOMINATED:
            why = view.reason.describe(now)
        else:
            return
        log.info("%s, which Giveway would have kept waiting: %s", bind, why)
        self._pods_kept += 1
        self._kept_waiting[info] = why
        self._just_kept[info.pod.metadata.uid] = self._kept_verdict(info, why)

    def _release_victims(self) -> None:
        """Let the victims run on whose preemptors, periods or idleness have gone."""
        engine = self._driver.engine
        periods = cache(lambda: {booking.period for booking in engine.bookings()})
        for job_id, victim in list(self._victims.items()):
            view = engine.job(job_id)
            if view is None or view.external or view.phase not in ALLOCATED:
                is_needed = False
            elif view.phase is Phase.RUNNING:
                is_needed = isinstance(victim.reason, TimeLimitReached)
            elif isinstance(victim.reason, Cleared):
                is_needed = victim.reason.period in periods()
            elif isinstance(victim.reason, Preempted):
                preemptor = engine.job(victim.reason.preemptor)
                is_needed = preemptor is not None and preemptor.phase is Phase.NOMINATED
            else:
                is_needed = view.idle is not None or isinstance(victim.reason, TimeLimitReached)
            if not is_needed:
                del self._victims[job_id]
                self._driver.recorder.cancel_eviction(victim.pods)

    # The verdicts.

    def verdicts(self, now: float) -> list[Verdict] | None:
        """Return the verdicts that hold now, or None while the cluster cannot be seen."""
        driver = self._driver
        if not (driver.loop.steps and driver.is_ready()):
            return None
        for job_id in self.decisions.keys() - driver.jobs.known.keys():
            del self.decisions[job_id]
        for pods in self._pretended.values():
            pods &= self._started
        return [
            *self._sooner(now),
            *self._gave_way(now),
            *self._kept(),
            *self._idle_runs.verdicts(now),
        ]

    def _subject_of_job(self, job_id: str) -> str | None:
        desired = self._driver.jobs.known.get(job_id)
        return subject_of(desired.pods[0]) if desired and desired.pods else None

    def _sooner(self, now: float) -> Iterator[Verdict]:
        engine = self._driver.engine
        views = engine.jobs()
        leaving: dict[str, set[str]] = defaultdict(set)
        victims_of: dict[str, set[str]] = defaultdict(set)
        for view in views:
            if view.phase not in (Phase.RUNNING, Phase.NOMINATED):
                for binding in view.placement:
                    leaving[binding.node].add(view.job.id)
                if isinstance(view.reason, Preempted):
                    victims_of[view.reason.preemptor].add(view.job.id)
        for view in views:
            desired = self._driver.jobs.known.get(view.job.id)
            if not (desired and view.gpus and really_waits(desired)) or view.external:
                continue
            if view.job.id in self._victims:
                continue
            why = "GPUs were free for it"
            if view.phase is not Phase.RUNNING:
                on_its_nodes = (leaving[binding.node] for binding in view.placement)
                awaited = victims_of[view.job.id].union(*on_its_nodes)
                if view.phase is not Phase.NOMINATED or not self._would_be_gone(awaited, now):
                    continue
                first, *others = sorted(victims_of[view.job.id] or awaited)
                why = f"in place of {first}" + (f" and {len(others):,} more" if others else "")
            yield verdict_on(engine, view, VerdictKind.SOONER, subject_of(desired.pods[0]), why)

    def _would_be_gone(self, job_ids: set[str], now: float) -> bool:
        """A pod that is really terminating is no victim, and would be waited for all the same."""
        victims = [self._victims.get(job_id) for job_id in job_ids]
        return bool(victims) and all(victim and victim.gone_at <= now for victim in victims)

    def _gave_way(self, now: float) -> Iterator[Verdict]:
        engine = self._driver.engine
        for job_id, (reason, pods, gone_at) in self._victims.items():
            view = engine.job(job_id)
            records = [info.record for info in pods if info.record]
            if not (view and view.gpus and records) or now < gone_at:
                continue
            if isinstance(reason, Reclaimed):
                continue
            saves = view.job.checkpointing
            started_at = min(record.started_at for record in records)
            ending = ending_of(reason, started_at, gone_at, saves, NO_CHECKPOINTS)
            kind = VerdictKind.GAVE_WAY
            yield replace(
                verdict_on(engine, view, kind, subject_of(pods[0]), ending.reason),
                cause=self._cause_of(reason),
                checkpoint=str(saves),
                lost=0 if saves.on_notice else ending.redone,
            )

    def _cause_of(self, reason: Reason) -> str:
        if isinstance(reason, Preempted):
            return self._subject_of_job(reason.preemptor) or reason.preemptor
        return reason.period.name if isinstance(reason, Cleared) else reason.kind

    def _kept(self) -> Iterable[Verdict]:
        if self.kept_by_last_server:
            for info in self._driver.pods.by_id.values():
                why = self.kept_by_last_server.get(subject_of(info))
                if why and info.pod.spec.node_name and info.is_live and info.task.gpus:
                    self._kept_waiting[info] = why
            self.kept_by_last_server = {}
        of_pods, self._just_kept = self._just_kept, {}
        for info, why in self._kept_waiting.items():
            of_pods[info.pod.metadata.uid] = self._kept_verdict(info, why)
        by_subject: dict[str, Verdict] = {}
        for verdict in of_pods.values():
            if first := by_subject.get(verdict.subject):
                verdict = replace(first, gpus=dict(Counter(first.gpus) + Counter(verdict.gpus)))
            by_subject[verdict.subject] = verdict
        return by_subject.values()

    def _kept_verdict(self, info: PodInfo, why: str) -> Verdict:
        """The engine may not know such a pod as a job, so this is made from the pod itself."""
        driver = self._driver
        attributes = info.attributes or default_attributes(info.pod, driver.engine.policy)
        node = driver.nodes.by_name.get(info.pod.spec.node_name)
        return Verdict(
            kind=VerdictKind.KEPT_WAITING.value,
            subject=subject_of(info),
            job=info.gang.id if info.gang and info.job_id != info.pod.id else info.pod.id,
            team=attributes.team,
            user=attributes.user,
            tier=attributes.tier,
            gpus=gpus_of(info, node) if node else {},
            reason=why,
        )

    def describe(self, desired: PodJob, now: float) -> str | None:
        """Say what Giveway would have done with a job, if not what has really happened to it."""
        view = self._driver.engine.job(desired.job.id)
        if victim := self._victims.get(desired.job.id):
            when = "have stopped it" if victim.gone_at <= now else "be stopping it"
            return f"Giveway would {when}: {victim.reason.describe(now)}"
        if view and really_waits(desired):
            nodes = ", ".join(sorted({binding.node for binding in view.placement}))
            if view.phase is Phase.RUNNING:
                return f"Giveway would have started it on {nodes}, where GPUs are free"
            if view.phase is Phase.NOMINATED:
                return f"Giveway would start it on {nodes}, in place of jobs that give way"
            return f"Giveway would keep it waiting too: {view.reason.describe(now)}"
        if why := next(filter(None, map(self._kept_waiting.get, desired.pods)), None):
            return f"Giveway would have kept it waiting: {why}"
        return None
