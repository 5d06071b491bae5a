"""This module decides what one waiting job can do now: take free GPUs, preempt, or wait."""

import math
from collections.abc import Iterable

from msgspec.structs import replace

from giveway._engine.admission.attempts import (
    best_fit_on_free_gpus,
    limit_in_the_way,
    with_its_wait,
)
from giveway._engine.admission.explanations import explain_wait
from giveway._engine.admission.starvation import plan_reservation
from giveway._engine.base.backoff import AFTER_A_FAILED_NOMINATION
from giveway._engine.base.changes import Refusal
from giveway._engine.base.job_info import JobInfo, job_ids
from giveway._engine.base.reservation import STARVATION
from giveway._engine.base.timers import earliest
from giveway._engine.preemption.candidates import (
    Candidates,
    borrowers_of,
    candidates_with_equals,
    gpus_within_reach,
    outranked_candidates,
)
from giveway._engine.preemption.search import Plan, find_victims, find_victims_despite_budgets
from giveway._engine.rules.calendar import devices_open_to, own_bookings
from giveway._engine.rules.equals import Equals, most_gpus_of_equals
from giveway._engine.rules.order import Attempt, may_preempt
from giveway._engine.rules.preemption_policy import PreemptionPolicy
from giveway._engine.rules.reservations import held_back_for
from giveway._engine.state import State
from giveway._model import reasons
from giveway._model.resources import Request

_FAILED_SEARCHES_A_SECOND = 6
_NO_VICTIMS = reasons.AwaitingTurn()
"""This stands in for a reason that is worked out only if there is no better one."""


class Planner:
    """The Planner makes a Plan or a Refusal out of a job's attempts. It changes no job's phase."""

    def __init__(self, state: State, preemption_policy: PreemptionPolicy) -> None:
        self._state = state
        self._preemption_policy = preemption_policy
        self.failed_searches = 0
        """How many borrowers have searched in vain in this cycle."""
        self._last_turn = -math.inf
        self.without_room: set[tuple[int, Request]] = set()
        """The tiers and requests for which a borrower has found no victims of a lower rank.

        Every other team's would fail too, so the pass wakes no more of them.
        """

    def plan_on_free_gpus(self, attempts: list[Attempt]) -> Plan | None:
        """Take the best rank that fits, then the preferred flavor, the smallest and best placed."""
        state = self._state
        best: Plan | None = None
        best_score: tuple[tuple[int, ...], int, int, float] = ((), 0, 0, 0.0)
        for attempt in attempts:
            if best and attempt.rank != best.attempt.rank:
                break
            if held_back_for(state, attempt):
                continue
            fit = best_fit_on_free_gpus(state, attempt)
            if fit is None:
                continue
            flavor = attempt.flavor
            score = (flavor.preference, flavor.gpus, fit.missed_levels, fit.fragmentation)
            if best and score >= best_score:
                continue
            if not limit_in_the_way(state, attempt.job, fit.placement):
                best = Plan(attempt, fit.placement, {})
                best_score = score
        return best

    def plan_preemption(self, attempts: list[Attempt]) -> Plan | Refusal:
        """Find victims for a job that free GPUs do not fit, or else say why it has to wait."""
        state = self._state
        job = attempts[0].job

        # 1. Some jobs may not preempt at all, or not now.
        if job.is_replica:
            obstacle = state.limits_on(job, attempts[0].flavor).obstacle()
            return Refusal(obstacle or reasons.AwaitingIdleGpus(), inadmissible=True)
        holders = [held_back_for(state, attempt) for attempt in attempts]
        if holders[0] and all(holders):
            is_urgent = holders[0].start_by < math.inf
            return Refusal(
                (reasons.BehindDeadline if is_urgent else reasons.HeldBack)(holders[0].id)
            )
        unheld = (each for each, holder in zip(attempts, holders, strict=True) if not holder)
        attempts = [with_its_wait(state, each) for each in unheld]
        if failures := job.progress.failed_nominations:
            pause = AFTER_A_FAILED_NOMINATION.after(failures)
            if state.now < (pause_ends := job.progress.nomination_failed_at + pause):
                return Refusal(reasons.NominationFailed(pause_ends), pause_ends)

        # 2. On the GPUs that its team has booked, no job of another team is a match for it.
        if state.calendar.bookings and (plan := self._plan_on_booked_gpus(attempts)):
            return plan

        # 3. When many borrowers wake together, most would find the victims taken. They take turns.
        best = attempts[0]
        missing = job.gpus - gpus_within_reach(state, job.tier)
        is_short = best.rank.is_borrowing and missing > 0
        has_a_chance = not is_short or missing <= most_gpus_of_equals(state, best)
        if job.limits and all(map(self._is_kept_out_by_its_user, attempts)):
            has_a_chance = False
        is_rationed = best.rank.is_borrowing and has_a_chance and not best.starving
        if is_rationed and (until := self._postponed_until(job)):
            return Refusal(reasons.AwaitingTurn(), short_of_gpus=is_short, postponed_until=until)

        # 4. Search on each flavor, and take the cheapest plan.
        found = [self._search(each, is_short) for each in attempts] if has_a_chance else []
        if plans := [each for each in found if isinstance(each, Plan)]:
            return min(plans, key=lambda plan: (plan.cost, plan.attempt.flavor.preference))
        self.failed_searches += is_rationed

        # 5. It has to wait. If it is starving, reserve GPUs for it as they come free.
        refusals = [each for each in found if isinstance(each, Refusal)]
        reserved = plan_reservation(state, attempts) if best.starving else None
        refusals += [reserved] if reserved else []
        told = (each.reason for each in refusals if each.reason is not _NO_VICTIMS)
        return Refusal(
            reason=next(told, None) or explain_wait(state, best),
            try_again_at=earliest(*[each.try_again_at for each in refusals]),
            obstacles=[obstacle for each in refusals for obstacle in each.obstacles],
            short_of_gpus=is_short,
            victim_ready_at=earliest(*[each.victim_ready_at for each in refusals]),
            reservation=reserved.reservation if reserved else None,
        )

    def _plan_on_booked_gpus(self, attempts: list[Attempt]) -> Plan | None:
        state = self._state
        own = tuple(own_bookings(state, attempts[0].job))
        booked = sum(booking.gpus for booking in own)
        within = (replace(each, within=own) for each in attempts if 0 < each.flavor.gpus <= booked)
        plans = (find_victims(state, each, borrowers_of(state, each)).plan for each in within)
        return min(filter(None, plans), key=lambda plan: plan.cost, default=None)

    def _is_kept_out_by_its_user(self, attempt: Attempt) -> bool:
        """Say quickly whether it is at its user's limit, and may preempt none of their jobs."""
        state = self._state
        job = attempt.job
        for limit, *_ in state.limits_on(job, attempt.flavor).reached():
            if limit.is_of_a_user:
                others = state.quotas.jobs_under[limit]
                return not any(may_preempt(job, other, state.policy) for other in others)
        return False

    def _postponed_until(self, job: JobInfo) -> float | None:
        """Return None if a job may search now, and else its turn, which it keeps until it comes."""
        state = self._state
        until = state.queue.class_of[job].refusal.postponed_until
        if self.failed_searches < _FAILED_SEARCHES_A_SECOND or (until and until <= state.now):
            return None
        if until is None:
            self._last_turn = max(self._last_turn, state.now) + 1 / _FAILED_SEARCHES_A_SECOND
        return until or math.ceil(self._last_turn)

    def _search(self, attempt: Attempt, is_short: bool) -> Plan | Refusal:
        """Look among the jobs that the attempt outranks, and only then among its equals too."""
        state = self._state
        found = None
        if not is_short:
            found = self._first_found(attempt, outranked_candidates(state, attempt))
            if found is None and self._is_same_for_any_team(attempt):
                self.without_room.add((attempt.job.tier, attempt.job.spec.request))
        if isinstance(found, Plan) or (found and not _is_for_a_budget(found)):
            return found
        equals = Equals(state, attempt)
        found = self._first_found(attempt, candidates_with_equals(state, equals)) or found
        if isinstance(found, Plan):
            return found
        found = found or Refusal(_NO_VICTIMS)
        return replace(found, try_again_at=earliest(found.try_again_at, equals.next_change))

    def _is_same_for_any_team(self, attempt: Attempt) -> bool:
        """Say whether another borrower's search by rank would be the same, for the same request."""
        state = self._state
        job = attempt.job
        is_bound = state.quotas.is_limited(job) or state.reservations[STARVATION]
        if is_bound or not attempt.rank.is_borrowing:
            return False
        if devices_open_to(state, job, attempt.protected, preempts=True):
            return False
        flavors = state.flavors.of(job)
        return job.spec.may_preempt and flavors == [attempt.flavor]

    def _first_found(
        self, attempt: Attempt, widening: Iterable[Candidates]
    ) -> Plan | Refusal | None:
        """Return a Refusal if there are victims that may not go yet, and None if there are none."""
        forbidden = None
        for candidates in widening:
            found = self._search_among(attempt, candidates)
            if isinstance(found, Refusal) and _is_for_a_budget(found):
                forbidden = candidates, found
            elif found:
                return found
        if forbidden is None:
            return None
        # Break a disruption budget only if nothing else will do.
        candidates, refusal = forbidden
        plan = find_victims_despite_budgets(self._state, attempt, candidates)
        may_break = self._state.policy.tiers[attempt.job.tier].overrides_budgets
        return refusal if plan and not (attempt.protected and may_break) else plan

    def _search_among(self, attempt: Attempt, candidates: Candidates) -> Plan | Refusal | None:
        state = self._state
        plan, budget = find_victims(state, attempt, candidates)
        if plan is None:
            if budget is None:
                return None
            return Refusal(reasons.DisruptionBudgetForbids(budget), obstacles=[budget])
        refusal = self._why_not_yet(plan)
        if refusal is None:
            return plan

        # Patience does not count against a move, so a plan without one may go ahead sooner.
        patience_ends = attempt.waiting_since + state.policy.preemption.first_patience
        if any(cost.destination for cost in plan.victims.values()):
            if state.now < patience_ends:
                refusal = replace(
                    refusal, try_again_at=earliest(refusal.try_again_at, patience_ends)
                )
            elif other := self._search_among(attempt, candidates._replace(consolidation=None)):
                if isinstance(other, Plan):
                    return other
                try_again_at = earliest(refusal.try_again_at, other.try_again_at)
                refusal = replace(refusal, try_again_at=try_again_at)
        return replace(refusal, victim_ready_at=candidates.bounds.costs.first_ready_at)

    def _why_not_yet(self, plan: Plan) -> Refusal | None:
        """Keep a plan that has to wait, by naming its victims and the time when it can go ahead."""
        shielded_until = {
            victim: cost.min_runtime_ends
            for victim, cost in plan.victims.items()
            if cost.min_runtime_ends is not None
        }
        if shielded_until:
            until = max(shielded_until.values())
            reason = reasons.WithinMinRuntime(job_ids(shielded_until), until)
            return Refusal(reason, until, list(shielded_until))
        return self._preemption_policy.why_wait(self._state, plan.attempt, plan.victims)


def _is_for_a_budget(refusal: Refusal) -> bool:
    return isinstance(refusal.reason, reasons.DisruptionBudgetForbids)
