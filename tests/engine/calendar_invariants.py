"""This module checks the calendar's promises after every step, from the engine's views alone."""

from giveway._engine import Phase
from giveway._model import decisions, reasons
from giveway._model.job import QuotaClass


def is_on(booking, placement):
    return any(set(each.devices) & set(booking.devices.get(each.node, ())) for each in placement)


def is_within(booking, placement):
    return all(set(each.devices) <= set(booking.devices.get(each.node, ())) for each in placement)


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
                and booking.period.team not in policy.ancestors(views[notice.job_id].job.team)
            ]
            assert any(is_within(booking, preemptor.placement) for booking in own)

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

    def _check_promotion(self, now, promotion, view, policy, bookings):
        assert promotion.job_id not in self._promoted, "promoted twice"
        self._promoted.add(promotion.job_id)
        assert now <= promotion.reason.deadline, "promoted after its deadline"
        longest_margin = 450
        slack = promotion.reason.deadline - now - view.job.time_limit
        assert bookings or slack <= longest_margin + 61, "promoted while it had slack"
        assert policy.team(view.job.team).protected != 0 or promotion.reason.tier != "critical"
