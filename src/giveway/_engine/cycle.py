"""This module holds the scheduling cycle, which runs after every batch of events.

`Cycle.run` lists its steps, and docs/cycle.md explains them.
"""

from giveway._engine.admission.attempts import attempts_if_any
from giveway._engine.admission.backfill import BackfillTracker
from giveway._engine.admission.backoff import CycleBudget
from giveway._engine.admission.planner import Planner
from giveway._engine.admission.queue_order import nominated_in_order
from giveway._engine.base.job_info import PENDING, JobInfo, Phase
from giveway._engine.base.reservation import Reservation
from giveway._engine.lifecycle import nominations, stopping
from giveway._engine.lifecycle.cancel_eviction import cancel_unneeded_evictions
from giveway._engine.loop_guard import LoopGuard
from giveway._engine.rules.preemption_policy import PreemptionPolicy
from giveway._engine.scheduling_pass import SchedulingPass
from giveway._engine.state import State
from giveway._engine.views import reason_for
from giveway._model.decisions import Protect, Wait


class Cycle:
    """The Cycle makes every decision that the present state calls for, until none is left."""

    def __init__(self, state: State, preemption_policy: PreemptionPolicy) -> None:
        self._state = state
        self.budget = CycleBudget(state)
        self._guard = LoopGuard(state)
        self._planner = Planner(state, preemption_policy, self.budget)
        self._evictions_in_doubt = False
        """Whether GPUs have come free since notices were last checked for being needless."""

    def run(self) -> None:
        """Go through the steps. When one changes anything, start again from the top."""
        self._begin()
        while True:
            self._guard.count()

            # 1. Act on time limits, and on graces and reservations that have ended.
            self._fire_timers()

            # 2. Protect the jobs for which their team's cap has come to have room.
            self._protect_within_caps()

            # 3. Try the waiting jobs that a change could have helped, and nominate those that fit.
            if self._schedule_waiting_jobs():
                continue

            # 4. Withdraw the notices that no nominated job needs any longer.
            if self._cancel_unneeded_evictions():
                continue

            # 5. Start the nominated jobs whose places are free. This comes after all planning, so
            #    that no job is started and preempted in one cycle.
            if not self._start_nominated_jobs():
                break

        # 6. Tell the driver why each job that has been tried is waiting.
        self._announce_waits()

    def _begin(self) -> None:
        state = self._state
        self.budget.reset()
        self._guard.reset()
        state.pinned.clear()
        # This comes before the timers, which might stop a job whose preemptor has just left.
        if state.freed:
            cancel_unneeded_evictions(state, preemptors_have_tried=False)

    def _fire_timers(self) -> None:
        state = self._state
        for due in state.timers.pop_due(state.now):
            if isinstance(due, Reservation):
                state.release(due)
                continue
            stopping.fire_timer(state, due)
            if due.phase is Phase.STUCK:
                nominations.release_broken_reservations(state)

    def _protect_within_caps(self) -> None:
        state = self._state
        quotas = state.quotas
        if not quotas.teams_over_cap:
            return

        def fits_cap(job: JobInfo) -> bool:
            return quotas.cap_in_the_way(job.team, job.gpus) is None

        eligible: list[JobInfo] = []
        for team in quotas.teams_over_cap:
            usage = quotas.usage[team]
            if usage.caps_checked_at_version != quotas.tree_version(team):
                usage.caps_checked_at_version = quotas.tree_version(team)
                eligible += filter(fits_cap, usage.over_cap)
        for job in sorted(eligible, key=lambda job: (job.tier, job.age)):
            if fits_cap(job):
                state.update(job, job.spec, protected=True)
                if job.phase is Phase.RUNNING:
                    state.decisions.append(Protect(job.id, state.admitted(job)))

    def _schedule_waiting_jobs(self) -> bool:
        """Make one pass over the queue. Return False if there was no cause for one."""
        state = self._state
        state.quotas.refresh_quota_classes(state.now)
        state.queue.activate_due(state.now, state.version)
        self._activate_newly_guaranteed()
        active = list(state.queue.active)

        gpus_came_free = state.freed
        if gpus_came_free:
            # Nominated jobs and their victims have first call on them.
            state.freed = False
            for job in nominated_in_order(state):
                nominations.move_to_free_gpus(state, job)
            cancel_unneeded_evictions(state, preemptors_have_tried=False)
            self._evictions_in_doubt = True
            state.quotas.refresh_quota_classes(state.now)

        if active or (gpus_came_free and state.queue.team_queues):
            scheduling_pass = SchedulingPass(state, self._planner, self.budget, self._guard)
            scheduling_pass.run(active, gpus_came_free=gpus_came_free)
        return gpus_came_free or bool(active)

    def _activate_newly_guaranteed(self) -> None:
        """End the long back-off of each borrower that its team's guarantee has come to cover."""
        state = self._state
        teams = state.quotas.teams_with_guarantee_freed
        for team in teams:
            for tier in range(len(state.policy.tiers)):
                for job_class in state.queue.classes_in(team, tier):
                    if not job_class.in_long_backoff:
                        continue
                    if any(attempt.guarantor for attempt in attempts_if_any(state, job_class.head)):
                        state.queue.activate(job_class)
        teams.clear()

    def _cancel_unneeded_evictions(self) -> bool:
        if not self._evictions_in_doubt:
            return False
        self._evictions_in_doubt = False
        return cancel_unneeded_evictions(self._state, preemptors_have_tried=True)

    def _start_nominated_jobs(self) -> bool:
        state = self._state
        if not state.nominated:
            return False
        backfill = BackfillTracker(state)
        started_any = False
        for job in nominated_in_order(state):
            if nominations.can_start(state, job):
                nominations.start(state, job)
                backfill.note_start(job)
                started_any = True
        return started_any

    def _announce_waits(self) -> None:
        state = self._state
        for job in state.unannounced:
            if job.phase not in PENDING:
                continue
            reason = reason_for(state, job)
            if reason.kind != job.announced_kind:
                job.announced_kind = reason.kind
                state.decisions.append(Wait(job.id, reason))
        state.unannounced.clear()
