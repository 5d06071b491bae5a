"""This module decides what one waiting job can do now: take free GPUs, preempt, or wait."""

from typing import NamedTuple

from msgspec.structs import replace

from giveway._engine.admission.attempts import fit_on_free_gpus, with_its_wait
from giveway._engine.admission.explanations import explain_wait
from giveway._engine.admission.starvation import plan_reservation
from giveway._engine.base.backoff import AFTER_A_FAILED_NOMINATION
from giveway._engine.base.changes import Refusal
from giveway._engine.base.job_info import JobInfo, job_ids
from giveway._engine.base.timers import earliest
from giveway._engine.preemption.candidates import Candidates, gpus_within_reach, widening_candidates
from giveway._engine.preemption.scenario import SearchRequest
from giveway._engine.preemption.search import (
    PreemptionPlan,
    find_victims,
    find_victims_despite_budgets,
)
from giveway._engine.rules.cost import VictimCost
from giveway._engine.rules.equals import Equals
from giveway._engine.rules.order import Attempt
from giveway._engine.rules.preemption_policy import PreemptionPolicy
from giveway._engine.rules.reservations import held_back_for, reservations_against
from giveway._engine.state import State
from giveway._model import reasons
from giveway._model.resources import Placement


class Plan(NamedTuple):
    """A Plan says where a job will run, and who must leave for it."""

    attempt: Attempt
    placement: Placement
    victims: dict[JobInfo, VictimCost]


class Planner:
    """The Planner makes a Plan or a Refusal out of a job's attempts. It changes no job's phase."""

    def __init__(self, state: State, preemption_policy: PreemptionPolicy) -> None:
        self._state = state
        self._preemption_policy = preemption_policy

    def plan_on_free_gpus(self, attempts: list[Attempt]) -> Plan | None:
        """Take the best rank that fits. Among its flavors, take the smallest and best placed."""
        state = self._state
        best: Plan | None = None
        best_score = (0, 0, 0.0)
        for attempt in attempts:
            if best and attempt.rank != best.attempt.rank:
                break
            if held_back_for(state, attempt):
                continue
            fit = fit_on_free_gpus(state, attempt, reservations_against(state, attempt))
            if fit is None:
                continue
            score = (attempt.flavor.gpus, fit.missed_levels, fit.fragmentation)
            if best and score >= best_score:
                continue
            usage = state.cluster.usage_of(fit.placement)
            if state.quota_scenario(attempt.job, usage).obstacle() is None:
                best = Plan(attempt, fit.placement, {})
                best_score = score
        return best

    def plan_preemption(self, attempts: list[Attempt]) -> Plan | Refusal:
        """Find victims for a job that free GPUs do not fit, or else say why it has to wait."""
        state = self._state
        job = attempts[0].job

        # 1. Some jobs may not preempt at all, or not now.
        if job.is_replica:
            obstacle = state.quota_scenario(job, attempts[0].flavor.usage).obstacle()
            return Refusal(obstacle or reasons.AwaitingIdleGpus(), inadmissible=True)
        holders = [held_back_for(state, attempt) for attempt in attempts]
        if holders[0] and all(holders):
            return Refusal(reasons.HeldBack(holders[0].id))
        unheld = (each for each, holder in zip(attempts, holders, strict=True) if not holder)
        attempts = [with_its_wait(state, each) for each in unheld]
        if failures := job.progress.failed_nominations:
            until = job.progress.nomination_failed_at + AFTER_A_FAILED_NOMINATION.after(failures)
            if state.now < until:
                return Refusal(reasons.NominationFailed(until), until)

        # 2. Search on each flavor, and take the cheapest plan.
        plans: list[tuple[Attempt, PreemptionPlan]] = []
        refusals: list[Refusal] = []
        moments: list[float | None] = []
        for attempt in attempts:
            equals = Equals(state, attempt)
            moments.append(equals.next_change)
            found = self._search(attempt, equals)
            if isinstance(found, PreemptionPlan):
                plans.append((attempt, found))
            elif found:
                refusals.append(found)
        if plans:
            attempt, cheapest = min(plans, key=lambda pair: pair[1].cost)
            return Plan(attempt, cheapest.placement, cheapest.victims)

        # 3. It has to wait. If it is starving, reserve GPUs for it as they come free.
        best = attempts[0]
        reserved = plan_reservation(state, attempts) if best.starving else None
        refusals += [reserved] if reserved else []
        return Refusal(
            reason=refusals[0].reason if refusals else explain_wait(state, best),
            try_again_at=earliest(*moments, *(each.try_again_at for each in refusals)),
            obstacles=[obstacle for each in refusals for obstacle in each.obstacles],
            short_of_gpus=best.rank.is_borrowing and job.gpus > gpus_within_reach(state, job.tier),
            victim_ready_at=earliest(*(each.victim_ready_at for each in refusals)),
            reservation=reserved.reservation if reserved else None,
        )

    def _search(self, attempt: Attempt, equals: Equals) -> PreemptionPlan | Refusal | None:
        """Return a Refusal if there are victims that may not go yet, and None if there are none."""
        forbidden = None
        for candidates in widening_candidates(self._state, equals):
            found = self._search_among(attempt, candidates)
            if isinstance(found, Refusal) and isinstance(
                found.reason, reasons.DisruptionBudgetForbids
            ):
                forbidden = candidates, found
            elif found:
                return found
        if forbidden is None:
            return None
        # Break a disruption budget only if nothing else will do.
        candidates, refusal = forbidden
        plan = find_victims_despite_budgets(self._state, self._request(attempt, candidates))
        may_break = self._state.policy.tiers[attempt.job.tier].overrides_budgets
        return refusal if plan and not (attempt.protected and may_break) else plan

    def _request(self, attempt: Attempt, candidates: Candidates) -> SearchRequest:
        reservations = reservations_against(self._state, attempt)
        return SearchRequest(attempt, candidates, reservations, self._state.disruption_budgets)

    def _search_among(
        self, attempt: Attempt, candidates: Candidates
    ) -> PreemptionPlan | Refusal | None:
        state = self._state
        plan, budget = find_victims(state, self._request(attempt, candidates))
        if plan is None:
            if budget is None:
                return None
            return Refusal(reasons.DisruptionBudgetForbids(budget), obstacles=[budget])
        refusal = self._why_not_yet(attempt, plan)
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
                if isinstance(other, PreemptionPlan):
                    return other
                try_again_at = earliest(refusal.try_again_at, other.try_again_at)
                refusal = replace(refusal, try_again_at=try_again_at)
        return replace(refusal, victim_ready_at=candidates.bounds.first_ready_at)

    def _why_not_yet(self, attempt: Attempt, plan: PreemptionPlan) -> Refusal | None:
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
        verdict = self._preemption_policy.weigh(self._state, attempt, plan.victims)
        if verdict.is_worthwhile:
            return None
        not_yet = reasons.NotYetWorthIt(job_ids(plan.victims), verdict.worthwhile_by)
        return Refusal(not_yet, verdict.ask_again_at, list(plan.victims))
