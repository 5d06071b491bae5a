"""This module decides what one waiting job can do now: take free GPUs, preempt, or wait."""

from typing import NamedTuple

from giveway._engine.admission.attempts import fit_on_free_gpus
from giveway._engine.admission.backoff import CycleBudget, may_preempt_from
from giveway._engine.admission.explanations import explain_wait
from giveway._engine.admission.starvation import plan_reservation
from giveway._engine.base.job_info import JobInfo, job_ids
from giveway._engine.base.reservation import Reservation
from giveway._engine.base.timers import earliest
from giveway._engine.preemption.candidates import find_candidates
from giveway._engine.preemption.scenario import SearchRequest
from giveway._engine.preemption.search import (
    PreemptionPlan,
    find_victims,
    find_victims_despite_budgets,
)
from giveway._engine.rules.cost import VictimCost
from giveway._engine.rules.order import AMONG_EQUALS, Attempt
from giveway._engine.rules.preemption_policy import PreemptionPolicy
from giveway._engine.rules.reservations import held_back_for, reservations_against
from giveway._engine.state import State
from giveway._model import reasons
from giveway._model.reasons import Reason
from giveway._model.resources import Placement

# These turn work that is not a search into steps of the cycle's budget.
_TEAMS_COUNTED_TOGETHER = 32
_TEAMS_PER_STEP = 2
_NODES_EXPLAINED_PER_STEP = 4


class Plan(NamedTuple):
    """A Plan says where a job will run, and who must leave for it."""

    attempt: Attempt
    placement: Placement
    victims: dict[JobInfo, VictimCost]


class Refusal(NamedTuple):
    """A Refusal says why a job has to wait."""

    reason: Reason
    try_again_at: float | None = None
    """When time alone could change the answer."""
    reservation: Reservation | None = None
    """What is to be reserved for it meanwhile, if it is starving."""
    inadmissible: bool = False


class Planner:
    """The Planner makes a Plan or a Refusal out of a job's attempts. It changes no job's phase."""

    def __init__(
        self, state: State, preemption_policy: PreemptionPolicy, budget: CycleBudget
    ) -> None:
        self._state = state
        self._preemption_policy = preemption_policy
        self._budget = budget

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
        self._budget.steps += 1

        # 1. Some jobs may not preempt at all, or not now.
        if job.is_replica:
            obstacle = state.quota_scenario(job, attempts[0].flavor.usage).obstacle()
            return Refusal(obstacle or reasons.AwaitingIdleGpus(), inadmissible=True)
        holders = [held_back_for(state, attempt) for attempt in attempts]
        if holders[0] and all(holders):
            return Refusal(reasons.HeldBack(holders[0].id))
        attempts = [
            attempt for attempt, holder in zip(attempts, holders, strict=True) if not holder
        ]
        backoff_ends = may_preempt_from(job)
        if state.now < backoff_ends:
            return Refusal(reasons.NominationFailed(backoff_ends), backoff_ends)

        # 2. Search on each flavor, and take the cheapest plan.
        plans: list[tuple[Attempt, PreemptionPlan]] = []
        refusals: list[Refusal] = []
        for attempt in attempts:
            found = self._search(attempt, with_equals=True)
            if isinstance(found, PreemptionPlan):
                plans.append((attempt, found))
            elif found:
                refusals.append(found)
        if plans:
            attempt, cheapest = min(plans, key=lambda pair: pair[1].cost)
            return Plan(attempt, cheapest.placement, cheapest.victims)

        # 3. It has to wait. If it is starving, reserve GPUs for it as they come free.
        reservation = None
        reason = None
        if attempts[0].starving:
            reservation, reason = self._reserve(attempts)
        if refusals:
            reason = refusals[0].reason
        try_again_at = earliest(*(refusal.try_again_at for refusal in refusals))
        return Refusal(reason or self._explain(attempts[0]), try_again_at, reservation)

    def _search(self, attempt: Attempt, *, with_equals: bool) -> PreemptionPlan | Refusal | None:
        """Return a Refusal if there are victims that may not go yet, and None if there are none."""
        state = self._state

        # 1. Gather the jobs that the attempt may preempt.
        candidates = find_candidates(
            state, attempt, self._preemption_policy, with_equals=with_equals
        )
        teams = len(state.quotas.active_teams)
        self._budget.steps += (teams - teams % _TEAMS_COUNTED_TOGETHER) // _TEAMS_PER_STEP
        if candidates is None:
            return None

        # 2. Find the cheapest of them. Break a disruption budget only if nothing else will do.
        reservations = reservations_against(state, attempt)
        search = SearchRequest(attempt, candidates, reservations, state.disruption_budgets)
        result = find_victims(state, search)
        if result.plan is None and (budget := result.budget_in_the_way):
            self._budget.steps += result.steps
            result = find_victims_despite_budgets(state, search)
            tier = state.policy.tiers[attempt.job.tier]
            if result.plan and not (attempt.protected and tier.overrides_budgets):
                return Refusal(reasons.DisruptionBudgetForbids(budget))
        self._budget.steps += result.steps
        plan = result.plan
        if plan is None:
            return None

        # 3. Check that they have run for long enough, and that preempting them is worthwhile.
        refusal = self._why_not_yet(attempt, plan, result.next_min_runtime_end)
        if refusal is None:
            return plan

        # 4. Patience does not count against equals, so a plan without them may go ahead sooner.
        if all(cost.reason not in AMONG_EQUALS for cost in plan.victims.values()):
            return refusal
        other = self._search(attempt, with_equals=False)
        if isinstance(other, Refusal):
            return other._replace(try_again_at=earliest(other.try_again_at, refusal.try_again_at))
        return other or refusal

    def _why_not_yet(
        self, attempt: Attempt, plan: PreemptionPlan, next_min_runtime_end: float | None
    ) -> Refusal | None:
        shielded_until = {
            victim: cost.min_runtime_ends
            for victim, cost in plan.victims.items()
            if cost.min_runtime_ends is not None
        }
        if shielded_until:
            until = max(shielded_until.values())
            reason = reasons.WithinMinRuntime(job_ids(shielded_until), until)
            return Refusal(reason, earliest(next_min_runtime_end, until))
        verdict = self._preemption_policy.weigh(self._state, attempt, plan.victims)
        if verdict.is_worthwhile:
            return None
        return Refusal(
            reasons.NotYetWorthIt(job_ids(plan.victims), verdict.worthwhile_by),
            earliest(verdict.ask_again_at, next_min_runtime_end),
        )

    def _reserve(self, attempts: list[Attempt]) -> tuple[Reservation | None, Reason | None]:
        """Plan a reservation on the first flavor that allows one."""
        first_reason = None
        for attempt in attempts:
            result = plan_reservation(self._state, attempt)
            self._budget.steps += result.steps
            if result.reservation:
                return result.reservation, result.reason
            first_reason = first_reason or result.reason
        return None, first_reason

    def _explain(self, attempt: Attempt) -> Reason:
        reason = explain_wait(self._state, attempt)
        if isinstance(reason, reasons.NoNodeTakesIt):
            self._budget.steps += len(self._state.cluster.nodes) // _NODES_EXPLAINED_PER_STEP
        return reason
