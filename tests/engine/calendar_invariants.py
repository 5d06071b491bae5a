"""This module checks the calendar's promises after every step, from the engine's views alone."""

from collections import Counter

from giveway._engine import Phase
from giveway._engine.base.reservation import STARVATION
from giveway._model import decisions, reasons
from giveway._model.job import QuotaClass
from giveway._model.resources import WHOLE, Task


def is_on(booking, placement):
    return any(set(each.devices) & set(booking.devices.get(each.node, ())) for each in placement)


def devices_of(bookings):
    return {
        (node, n) for each in bookings for node, numbers in each.devices.items() for n in numbers
    }


def is_within(bookings, placement):
    return {(each.node, n) for each in placement for n in each.devices} <= devices_of(bookings)


class CalendarAuditor:
    """A CalendarAuditor checks who is on booked GPUs, and what is decided on deadlines."""

    def __init__(self):
        self._promoted = set()
        self._flags = set()
        self._told = set()

    def check(self, now, made, views, engine):
        bookings = engine.bookings()
        for decision in made:
            view = views.get(decision.job_id)
            if isinstance(decision, decisions.Start):
                self._check_start(now, decision, view, bookings, engine)
            elif isinstance(decision, decisions.Promote):
                self._check_promotion(now, decision, view, engine.policy, bookings)
            elif isinstance(decision, decisions.FlagDeadline):
                flag = decision.job_id, decision.reason.kind
                assert flag not in self._flags, "flagged twice"
                self._flags.add(flag)
            elif isinstance(decision, decisions.GiveNotice):
                self._check_notice(now, decision, views, bookings, engine.policy)
        self._told = {each for each, view in views.items() if view.phase is Phase.STOPPING}
        for booking in bookings:
            if booking.period.has_begun(now):
                self._check_is_cleared(booking, views, engine.policy)
                self._check_is_served(now, booking, views, bookings, engine)

    def _check_start(self, now, start, view, bookings, engine):
        job = view.job
        teams = engine.policy.ancestors(job.team)
        saves = job.checkpointing.on_notice and job.comes_back and job.preemptible
        can_leave = saves and start.reason.quota_class is not QuotaClass.PROTECTED
        has_own = any(each.period.team in teams and each.period.has_begun(now) for each in bookings)
        entries = engine.policy.reservations | engine._state.calendar.drains
        for booking in bookings:
            period = booking.period
            entry = entries[period.name]
            if period.team in teams or not is_on(booking, start.placement):
                continue
            if period.has_begun(now):
                assert period.team, "started during maintenance"
                assert entry.lend, "started on GPUs that are not lent"
                assert can_leave, "borrowed reserved GPUs, and cannot give way"
            elif not has_own and (
                entry.lead_time is None or now > period.starts_at - entry.lead_time
            ):
                limit = job.time_limit and job.time_limit - view.progress.time_used
                ends_in_time = limit is not None and now + limit <= period.starts_at
                assert can_leave or ends_in_time, "started where it could not leave in time"

    def _check_notice(self, now, notice, views, bookings, policy):
        """A reservation lets a job preempt only other teams, and only for a place within it."""
        reason = notice.reason
        is_for_a_reservation = (
            isinstance(reason, reasons.Preempted) and reason.cause == "reservation"
        )
        if is_for_a_reservation and notice.job_id not in self._told:
            preemptor = views[reason.preemptor]
            own = [
                booking
                for booking in bookings
                if booking.period.has_begun(now)
                and booking.period.team in policy.ancestors(preemptor.job.team)
            ]
            victims_teams = policy.ancestors(views[notice.job_id].job.team)
            assert any(booking.period.team not in victims_teams for booking in own)
            assert is_within(own, preemptor.placement)

    def _check_is_cleared(self, booking, views, policy):
        """Whoever still runs there is of the team, may borrow, or has been reported."""
        team = booking.period.team
        for view in views.values():
            if view.phase is not Phase.RUNNING or not is_on(booking, view.placement):
                continue
            is_safe = view.quota_class is QuotaClass.PROTECTED or view.external
            cannot_be_stopped = is_safe or not view.job.preemptible
            if view.job.disruption_budgets and view.job.id in booking.in_the_way:
                continue
            if team in policy.ancestors(view.job.team) or (view.external and not view.gpus):
                continue
            if cannot_be_stopped or (team and not policy.preemption.enabled):
                assert view.job.id in booking.in_the_way, "in the way, and not reported"
            else:
                assert team, f"{view.job.id} runs during maintenance"
                assert view.job.checkpointing.on_notice, "stays on reserved GPUs, and cannot save"

    def _check_is_served(self, now, booking, views, bookings, engine):
        """No plain job of the team waits, while enough of its GPUs on a node are free or lent."""
        state = engine._state
        rivals = [each for each in bookings if each is not booking and each.period.team is None]
        rivals += [
            each
            for each in bookings
            if each.period.team != booking.period.team and each.period.starts_at < now + 1500
        ]
        has_stand_ins = len(state.nominated) < sum(
            each.is_firm for each in state.all_reservations()
        )
        if has_stand_ins or state.queue.urgent_teams or state.reservations[STARVATION]:
            return
        open_to_it = devices_of([booking]) - devices_of(rivals)
        for view in views.values():
            is_borrower = view.phase is Phase.RUNNING and view.job.id not in booking.in_the_way
            is_plain = (
                view.job.request.tasks[0].constraints is None and not view.job.disruption_budgets
            )
            is_own = booking.period.team in engine.policy.ancestors(view.job.team)
            if view.phase is not Phase.STOPPING and (
                is_own
                or not (is_borrower and is_plain and engine.policy.preemption.victims == "any")
            ):
                open_to_it -= {(each.node, n) for each in view.placement for n in each.devices}
        free = Counter(
            (node, kind.model)
            for node, number in open_to_it
            if (kind := state.cluster.nodes[node].open_types[number]) and kind.slice.size == WHOLE
        )
        for view in views.values():
            job = view.job
            [task, *more] = job.request.tasks
            is_plain = task == Task(task.devices) and not (
                more or job.request.models or job.request.topology
            )
            is_free_to_go = job.may_preempt and not (
                job.replica_of or job.serving or view.progress.failed_nominations
            )
            is_own = booking.period.team in engine.policy.ancestors(job.team)
            if (
                view.phase is Phase.WAITING
                and is_own
                and is_plain
                and is_free_to_go
                and task.devices
            ):
                is_limited = state.quotas.is_limited(state.jobs[job.id])
                assert is_limited or task.devices > max(free.values(), default=0), (
                    f"{job.id} is kept out"
                )

    def _check_promotion(self, now, promotion, view, policy, bookings):
        assert promotion.job_id not in self._promoted, "promoted twice"
        self._promoted.add(promotion.job_id)
        assert now <= promotion.reason.deadline, "promoted after its deadline"
        longest_margin = 930
        slack = promotion.reason.deadline - now - view.job.time_limit - view.job.return_delay
        assert bookings or slack <= longest_margin + 61, "promoted while it had slack"
        assert policy.team(view.job.team).protected != 0 or promotion.reason.tier != "critical"
