"""This module holds the model's two schedulers, which follow job_scheduler.c and backfill.c."""

import itertools
import math
from collections.abc import Iterable
from functools import lru_cache, partial

from giveway._engine.base.timers import Timers, earliest
from giveway._engine.partition import Partition
from giveway._engine.slurm import defaults
from giveway._engine.slurm.backfill import Plan
from giveway._engine.slurm.jobs import ALL_NODES, NodeSet, Notice, SlurmJob, shape_of
from giveway._engine.slurm.limits import Limits
from giveway._engine.slurm.nodes import Nodes
from giveway._engine.slurm.preemption import by_qos_and_size, by_youngest, find_victims
from giveway._engine.slurm.queue import Queue
from giveway._model import events
from giveway._model.decisions import Decision, Finish, GiveNotice, Start
from giveway._model.job import Job, Outcome, QuotaClass
from giveway._model.reasons import Admitted, Exited, Preempted, PreemptionReason, TimeLimitReached
from giveway._policy import slurm
from giveway._policy.schema import Policy

_MOST_SHAPES_KEPT = 4096


class SlurmScheduler:
    """A SlurmScheduler decides as Slurm would, with the settings that come nearest to a policy.

    Whenever a job arrives or ends, the main scheduler starts jobs in order of priority, until one
    has to wait. Every so often the backfill scheduler starts later ones that delay none before
    them. Either may preempt. It knows no guarantees, deadlines or reservations.
    """

    def __init__(self, policy: Policy, *, youngest_first: bool) -> None:
        self._policy = policy
        self._victim_order = by_youngest if youngest_first else by_qos_and_size
        self._exempt_time = slurm.exempt_time(policy)
        self._preempts = {
            tier.name: frozenset(lower.name for lower in slurm.preempted_by(policy, tier))
            for tier in policy.tiers
        }
        self._fleet = Nodes()
        self._empty_fleet = Partition()
        self._shape_of = lru_cache(_MOST_SHAPES_KEPT)(
            partial(shape_of, empty_fleet=self._empty_fleet)
        )
        self._queue = Queue(policy)
        self._limits = Limits(policy)
        self._running: dict[str, SlurmJob] = {}
        self._numbers = itertools.count()

        self._time_limits: Timers[SlurmJob] = Timers()
        self._exemptions: Timers[SlurmJob] = Timers()
        self._requeued: Timers[SlurmJob] = Timers()
        self._now = -math.inf
        self._last_event = -math.inf
        self._last_backfill = -math.inf
        self._next_backfill: float | None = None
        """None if nothing has changed since the last pass, which would only be repeated."""
        self._decisions: list[Decision] = []

    def next_wake(self) -> float | None:
        return earliest(
            self._time_limits.earliest(),
            self._exemptions.earliest(),
            self._requeued.earliest(),
            self._next_backfill,
            self._next_reordering(),
        )

    def handle(self, now: float, batch: Iterable[events.Event] = ()) -> list[Decision]:
        self._now = now
        has_events = False
        for event in batch:
            self._apply(event)
            has_events = True
            self._last_event = now
        # What falls due does not wake the main scheduler, and so waits for the next pass.
        has_changed = self._apply_timers() | self._queue.update(now)
        if has_events:
            self._start_in_order()
        if has_events or has_changed:
            self._ask_for_backfill()
        if self._next_backfill is not None and now >= self._next_backfill:
            self._next_backfill = None
            self._last_backfill = now
            self._backfill()
        decisions, self._decisions = self._decisions, []
        return decisions

    def _next_reordering(self) -> float | None:
        """New priorities may let a job start. Once every age counts in full, they have settled."""
        due = self._queue.next_calculation
        is_settled = due > self._last_event + defaults.MAX_AGE
        return due if len(self._queue.jobs) > 1 and not is_settled else None

    def _ask_for_backfill(self) -> None:
        """Any change brings a pass, as soon as the last one is long enough ago."""
        if self._next_backfill is None:
            self._next_backfill = max(self._now, self._last_backfill + defaults.BACKFILL_INTERVAL)

    # What happens to jobs.

    def _apply(self, event: events.Event) -> None:
        if isinstance(event, events.NodeChanged):
            self._fleet.add(event.node)
            self._empty_fleet.add_node(event.node)
        elif isinstance(event, events.Submitted):
            self._submit(event.job)
        elif isinstance(event, events.RunEnded):
            self._end_run(self._running.pop(event.job_id), was_stopped=event.interrupted)

    def _submit(self, spec: Job) -> None:
        """A job that Slurm would refuse is left out, so that it blocks nobody."""
        if not (tier := self._limits.tier_for(spec)):
            return
        job = SlurmJob(
            spec,
            number=next(self._numbers),
            qos=tier.name,
            qos_priority=slurm.qos_priority(self._policy, tier),
            shape=self._shape_of(spec.request, self._preempts[tier.name]),
            submitted_at=self._now,
            eligible_at=self._now,
        )
        if self._limits.admit(job):
            self._queue.add(job, self._now)

    def _end_run(self, job: SlurmJob, *, was_stopped: bool) -> None:
        self._fleet.release(job)
        self._count(job, -1)
        self._time_limits.set(job, None)
        self._exemptions.set(job, None)
        if was_stopped and job.notice is Notice.PREEMPTED:
            job.submitted_at = self._now
            job.eligible_at = self._now + defaults.REQUEUE_DELAY
            self._requeued.set(job, job.eligible_at)
            return
        self._limits.forget(job)
        if was_stopped:
            self._decisions.append(Finish(job.spec.id, _limit_of(job), Outcome.TIMED_OUT))
        else:
            self._decisions.append(Finish(job.spec.id, Exited(), Outcome.FINISHED))

    def _apply_timers(self) -> bool:
        """Return whether anything was due."""
        now = self._now
        at_limit = list(self._time_limits.pop_due(now))
        for job in at_limit:
            self._give_notice(job, Notice.TIME_LIMIT, ends_by=now + defaults.KILL_WAIT)
            self._decisions.append(GiveNotice(job.spec.id, _limit_of(job), now))
        exposed = list(self._exemptions.pop_due(now))
        for job in exposed:
            job.is_exempt = False
            self._fleet.note_change(job)
        eligible = list(self._requeued.pop_due(now))
        for job in eligible:
            self._queue.add(job, now)
        return bool(at_limit or exposed or eligible)

    def _give_notice(self, job: SlurmJob, notice: Notice, ends_by: float) -> None:
        job.notice = notice
        job.ends_by = ends_by
        self._time_limits.set(job, None)
        self._fleet.note_change(job)

    def _count(self, job: SlurmJob, change: int) -> None:
        self._limits.count(job, change)
        self._queue.fair_tree.count(job.spec, change, self._now)

    # The two schedulers.

    def _start_in_order(self) -> None:
        """A job that is at a limit is passed over. One that lacks nodes stops all behind it."""
        jobs = self._queue.jobs
        passed_over = 0
        while passed_over < min(len(jobs), defaults.QUEUE_DEPTH):
            job = jobs[passed_over]
            if not self._limits.allow(job):
                passed_over += 1
            elif not self._start(job, ALL_NODES):
                usable = [outlook.now for outlook in self._fleet.outlooks(job.shape)]
                if self._fleet.select(job.shape, usable, ALL_NODES):
                    self._preempt_for(job, ALL_NODES)
                return

    def _backfill(self) -> None:
        now, plan = self._now, Plan(self._fleet, self._now)
        within_limits = filter(self._limits.allow, self._queue.jobs)
        untried = list(itertools.islice(within_limits, defaults.BACKFILL_DEPTH))[::-1]
        hopeless = 0
        while True:
            # Planning matters only while some job further down could still start.
            while hopeless < len(untried) and not plan.could_start(untried[hopeless]):
                hopeless += 1
            if hopeless >= len(untried):
                return
            job = untried.pop()
            if not self._limits.allow(job):
                continue
            if not plan.could_start(job):
                plan.keep_earliest(job)
            elif not self._start(job, allowed := plan.open_to(job, now)):
                self._preempt_for(job, allowed)
                plan.keep(job, job.awaited_nodes, now)
                self._ask_for_backfill()

    def _start(self, job: SlurmJob, allowed: NodeSet) -> bool:
        """Start a job if the allowed nodes have room for it, and return whether they had."""
        usable = [outlook.free for outlook in self._fleet.outlooks(job.shape)]
        if not (chosen := self._fleet.select(job.shape, usable, allowed)):
            return False
        now, limit = self._now, job.spec.time_limit
        job.attempt += 1
        job.started_at = now
        job.notice = None
        job.ends_by = now + job.planned_time if limit else math.inf
        job.is_exempt = self._exempt_time > 0
        self._time_limits.set(job, now + limit if limit else None)
        self._exemptions.set(job, now + self._exempt_time if job.is_exempt else None)
        self._queue.jobs.remove(job)
        self._running[job.spec.id] = job
        self._fleet.allocate(job, chosen)
        self._count(job, 1)
        reason = Admitted(QuotaClass.BORROWING)
        self._decisions.append(Start(job.spec.id, reason, job.attempt, job.placement))
        return True

    def _preempt_for(self, job: SlurmJob, allowed: NodeSet) -> None:
        """Give notice to make room. The job is promised nothing, and starts when it is next tried.

        A notice is never withdrawn, even if the job finds room elsewhere.
        """
        now = self._now
        if now < job.last_preempted_others + defaults.PREEMPTION_PAUSE:
            return
        job.last_preempted_others = now
        job.awaited_nodes, victims = find_victims(
            self._fleet, job.shape, allowed, self._victim_order
        )
        reason = Preempted(job.spec.id, PreemptionReason.TIER)
        for victim in victims:
            if not victim.notice:
                ends_by = min(victim.ends_by, now + self._policy.preemption.grace)
                self._give_notice(victim, Notice.PREEMPTED, ends_by)
                self._decisions.append(GiveNotice(victim.spec.id, reason, ends_by))


def _limit_of(job: SlurmJob) -> TimeLimitReached:
    return TimeLimitReached(job.spec.time_limit or 0)
