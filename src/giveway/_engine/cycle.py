"""This module holds the scheduling cycle, which runs after every batch of events.

`Cycle.run` lists its steps, and docs/cycle.md explains them.
"""

from giveway._engine.admission.backfill import mark_overtaken_jobs
from giveway._engine.admission.planner import Planner
from giveway._engine.admission.queue_order import nominated_in_order
from giveway._engine.admission.wake_ups import Offer, wake_classes
from giveway._engine.base.job_info import PENDING, JobInfo, Phase
from giveway._engine.base.reservation import NOMINATION, Reservation
from giveway._engine.job_views import reason_for
from giveway._engine.lifecycle import deadlines, gates, nominations, stopping
from giveway._engine.lifecycle.cancel_eviction import cancel_unneeded_evictions
from giveway._engine.loop_guard import LoopGuard
from giveway._engine.queue import JobClass
from giveway._engine.rules.calendar import may_start_there
from giveway._engine.rules.clearing import may_become_protected
from giveway._engine.rules.preemption_policy import PreemptionPolicy
from giveway._engine.scheduling_pass import SchedulingPass
from giveway._engine.state import State
from giveway._model.decisions import Protect, Wait


class Cycle:
    """The Cycle makes every decision that the present state calls for, until none is left."""

    def __init__(self, state: State, preemption_policy: PreemptionPolicy) -> None:
        self._state = state
        self._guard = LoopGuard(state)
        self._planner = Planner(state, preemption_policy)
        self._pass = SchedulingPass(state, self._planner, self._guard)
        self._evictions_in_doubt = False
        """Whether GPUs have come free since notices were last checked for being needless."""

    def run(self) -> None:
        """Go through the steps. When one changes anything, start again from the top."""
        state = self._state
        self._begin()
        while True:
            self._guard.count()

            # 1. Give the notices that are due, and act on graces and reservations that have ended.
            #    Let jobs whose gates have opened join the queue, and look at their deadlines.
            self._fire_timers()
            if state.gated.jobs:
                gates.advance(state)
            if state.deadlines.to_review:
                deadlines.review_changed_jobs(state)

            # 2. Act on what has changed, and wake the waiting jobs that it could help.
            offers = self._take_changes()
            state.queue.activate_due(state.now)

            # 3. Try those jobs, and nominate the ones that fit.
            if offers or state.queue.active:
                self._pass.run(offers)
                continue

            # 4. Withdraw the notices that no nominated job needs any longer.
            if self._evictions_in_doubt:
                self._evictions_in_doubt = False
                if cancel_unneeded_evictions(state, preemptors_have_tried=True):
                    continue

            # 5. Start the nominated jobs whose places are free. This comes after all planning, so
            #    that no job is started and preempted in one cycle.
            if not (state.deadlines.to_review or self._start_nominated_jobs()):
                break

        # 6. Tell the driver why each job that has been tried is waiting.
        self._announce_waits()
        state.gated.ended.clear()  # With no job gated, nobody waits for these.

    def _begin(self) -> None:
        state = self._state
        self._guard.reset()
        self._planner.failed_searches = 0
        if state.pinned:
            state.pinned.clear()
            state.changes.other = True
        for job in state.deadlines.timers.pop_due(state.now):
            state.note_deadline(job)
        # This comes before the timers, which might stop a job whose preemptor has just left.
        if state.changes.freed and state.stopping:
            cancel_unneeded_evictions(state, preemptors_have_tried=False)

    def _fire_timers(self) -> None:
        state = self._state
        for due in state.timers.pop_due(state.now):
            if isinstance(due, Reservation):
                state.release(due)
            elif due.phase is Phase.GATED:
                state.gated.changed_jobs[due] = None
            else:
                stopping.fire_timer(state, due)
                if due.phase is Phase.STUCK:
                    nominations.release_broken_reservations(state)

    def _take_changes(self) -> list[Offer | JobClass]:
        """Act on `State.changes`, and return the offers of GPUs to classes that stay asleep."""
        state = self._state
        changes = state.changes
        if not (changes.freed or changes.other):
            return []
        if state.quotas.over_cap:
            self._protect_within_caps()
        state.quotas.refresh_quota_classes(state.now)
        if changes.freed and (state.stopping or state.reservations[NOMINATION]):
            # Nominated jobs and their victims have first call on GPUs that come free.
            for job in nominated_in_order(state):
                nominations.move_to_free_gpus(state, job)
            cancel_unneeded_evictions(state, preemptors_have_tried=False)
            self._evictions_in_doubt = True
            state.quotas.refresh_quota_classes(state.now)
        offers = wake_classes(state) if state.queue.asleep or state.queue.by_limit else []
        changes.clear()
        return offers

    def _protect_within_caps(self) -> None:
        state = self._state
        quotas = state.quotas

        def fits_cap(job: JobInfo) -> bool:
            has_room = quotas.cap_in_the_way(job.team, job.gpus) is None
            return has_room and may_become_protected(state, job)

        over_cap = [job for root in state.changes.trees for job in quotas.over_cap.get(root, ())]
        for job in sorted(filter(fits_cap, over_cap), key=lambda job: (job.tier, job.age)):
            if fits_cap(job):
                state.update(job, job.spec, protected=True)
                if job.phase is Phase.RUNNING:
                    state.decisions.append(Protect(job.id, state.admitted(job)))

    def _start_nominated_jobs(self) -> bool:
        state = self._state
        if not state.reservations[NOMINATION]:
            return False
        if state.calendar.bookings:
            # A job that has waited for its victims may have come too close to a booking.
            too_late = [job for job in state.nominated if not may_start_there(state, job)]
            for job in too_late:
                state.release(state.reservation_of(job))
            if too_late:
                return True
        started = []
        for job in nominated_in_order(state):
            if nominations.can_start(state, job):
                nominations.start(state, job)
                started.append(job)
        mark_overtaken_jobs(state, started)
        return bool(started)

    def _announce_waits(self) -> None:
        state = self._state
        for job in state.unannounced:
            if job.phase not in PENDING or job.is_internal:
                continue
            reason = reason_for(state, job)
            if reason.kind != job.announced_kind:
                job.announced_kind = reason.kind
                state.decisions.append(Wait(job.id, reason))
        state.unannounced.clear()
