"""What one waiting job can do right now: a plan, or the reason that there is none."""

from typing import NamedTuple

from msgspec.structs import replace

from giveway._engine import overtaking
from giveway._engine.clearing import search, search_despite_budgets
from giveway._engine.company import Company
from giveway._engine.costs import Price, may_displace_from
from giveway._engine.diagnosis import tally
from giveway._engine.entry import JobInfo, job_ids, standing_of
from giveway._engine.host import grip_of
from giveway._engine.market import open_market
from giveway._engine.order import AMONG_EQUALS, Bid, make_bid
from giveway._engine.placement import Fit, PlacementRequest, place_on_free
from giveway._engine.state import State
from giveway._engine.timers import earliest
from giveway._engine.victims import Clearance
from giveway._model import reasons
from giveway._model.reasons import Reason
from giveway._model.resources import UNPARTITIONED, Placement, Request, SharingMode

_HOSTS_TALLIED_IN_A_STEP = 4
_MANY_TEAMS = 32


class Plan(NamedTuple):
    bid: Bid
    placement: Placement
    victims: dict[JobInfo, Price]


class Refusal(NamedTuple):
    reason: Reason
    look_again: float | None = None
    keep: overtaking.Keep | None = None
    aside: bool = False


class Planner:
    def __init__(self, state: State) -> None:
        self._state = state
        self.steps = 0

    def bids(self, entry: JobInfo) -> list[Bid] | Reason:
        """The job's standing on each kind of GPU that it could use, best first."""
        state = self._state
        offers = state.offers.of(entry.job.request, entry.team)
        if isinstance(offers, Reason):
            return offers
        if entry.demand is not offers[0].demand:
            entry.size_as(offers[0].demand)
        if entry.job.replica_of:
            until = state.calm.ends_at(entry.job.replica_of, state.policy.preemption)
            if until is not None and state.now < until:
                return reasons.JustShrunk(until)
        protects = state.policy.tiers[entry.tier].protected and not entry.spare
        overdue = overtaking.is_overdue(state, entry)
        bids, capped = [], None
        for offer in offers:
            capped = entry.team.cap_in_the_way(offer.gpus) if protects else None
            if not (capped and entry.job.serving):
                bids.append(make_bid(entry, offer, protects and not capped, overdue))
        if capped and not bids:
            return reasons.AtProtectedCap(capped.name, capped.rules.protected or 0)
        spent = state.spending.exhausted and state.spending.in_the_way(state.policy, entry.job.team)
        if spent and not entry.job.completes_gang:
            bids = [bid for bid in bids if bid.protected or bid.guarantor or not bid.offer.gpus]
            if not bids:
                return reasons.OverBudget(spent)
        return sorted(bids, key=lambda bid: bid.rank)

    def on_free_gpus(self, bids: list[Bid]) -> Plan | None:
        state = self._state
        best: tuple[Bid, Fit] | None = None
        for bid in bids:
            if best and bid.rank != best[0].rank:
                break
            if overtaking.held_back_for(state, bid):
                continue
            fit = self.fit(bid, overtaking.keeps_against(state, bid))
            if fit and (best is None or _demerit(bid, fit) < _demerit(*best)):
                usage = state.cluster.usage_of(fit.placement)
                if state.quota_trial(bid.entry, usage).obstacle() is None:
                    best = (bid, fit)
        return Plan(best[0], best[1].placement, {}) if best else None

    def fit(self, bid: Bid, keeps: list[overtaking.Keep]) -> Fit | None:
        state, offer = self._state, bid.offer
        if not state.cluster.might_fit(offer.demand, offer.gpus):
            return None
        grip = grip_of(bid.entry.job, bid.protected)
        request = PlacementRequest(offer.demand, offer.models, grip, overtaking.less(keeps))
        return place_on_free(state.cluster, state.packing, request)

    def _would_fit(self, bid: Bid, demand: Request) -> bool:
        changed = replace(bid, offer=bid.offer._replace(demand=demand))
        return demand != bid.offer.demand and self.fit(changed, []) is not None

    def by_displacing(self, bids: list[Bid]) -> Plan | Refusal:
        """For a job that found no free GPUs."""
        state = self._state
        if bids[0].entry.spare:
            quota = state.quota_trial(bids[0].entry, bids[0].offer.usage).obstacle()
            return Refusal(quota or reasons.AwaitingIdleGpus(), aside=True)
        holders = [overtaking.held_back_for(state, bid) for bid in bids]
        bids = [bid for bid, holder in zip(bids, holders, strict=True) if holder is None]
        if not bids:
            return Refusal(reasons.HeldBack(next(filter(None, holders)).job.id))
        if state.now < (until := may_displace_from(bids[0].entry)):
            return Refusal(reasons.NominationFailed(until), until)
        plans: list[tuple[int, int, Plan]] = []
        refusals = []
        for bid in bids:
            found = self._clear(bid)
            if isinstance(found, Clearance):
                plans.append((found.cost, len(plans), Plan(bid, *found)))
            elif found:
                refusals.append(found)
        if plans:
            return min(plans)[2]
        look_again = earliest(*(refusal.look_again for refusal in refusals))
        reason = refusals[0].reason if refusals else None
        keep, overdue_reason = self._keep(bids) if bids[0].overdue else (None, None)
        return Refusal(reason or overdue_reason or self._obstacle(bids[0]), look_again, keep)

    def _clear(self, bid: Bid, *, with_equals: bool = True) -> Clearance | Refusal | None:
        state = self._state
        market = open_market(state, bid, with_equals=with_equals)
        self.steps += len(state.teams.active) // _MANY_TEAMS * _MANY_TEAMS // 2
        if market is None:
            return None
        less_keeps = overtaking.less(overtaking.keeps_against(state, bid))
        found = search(state, bid, market, less_keeps, state.budgets)
        if found.clearance is None and (budget := found.budget):
            self.steps += found.steps
            found = search_despite_budgets(state, bid, market, less_keeps)
            overrides = bid.protected and state.policy.tiers[bid.entry.tier].overrides_budgets
            if found.clearance and not overrides:
                return Refusal(reasons.DisruptionBudgetForbids(budget))
        self.steps += found.steps
        if (clearance := found.clearance) is None:
            return None
        refusal = self._too_soon(bid, clearance, found.first_to_come_of_age)
        if refusal is None:
            return clearance
        # The cheapest victims may include equals, against which patience does not count.
        if any(price.ground in AMONG_EQUALS for price in clearance.victims.values()):
            other = self._clear(bid, with_equals=False)
            if isinstance(other, Refusal):
                return other._replace(look_again=earliest(other.look_again, refusal.look_again))
            return other or refusal
        return refusal

    def _too_soon(self, bid: Bid, clearance: Clearance, of_age_at: float | None) -> Refusal | None:
        state, victims = self._state, clearance.victims
        young = {v: p.safe_until for v, p in victims.items() if p.safe_until is not None}
        if young:
            until = max(young.values())
            reason = reasons.WithinMinRuntime(job_ids(list(young)), until)
            return Refusal(reason, earliest(of_age_at, until))
        verdict = state.judge.weigh(bid, victims, state.now, state.policy)
        if verdict.pays:
            return None
        return Refusal(
            reasons.NotYetWorthIt(job_ids(list(victims)), verdict.at_the_latest),
            earliest(verdict.look_again, of_age_at),
        )

    def _keep(self, bids: list[Bid]) -> tuple[overtaking.Keep | None, Reason | None]:
        blocked = None
        for bid in bids:
            keep, reason, steps = overtaking.plan_keep(self._state, bid)
            self.steps += steps
            if keep:
                return keep, reason
            blocked = blocked or reason
        return None, blocked

    def _obstacle(self, bid: Bid) -> Reason:
        state, entry = self._state, bid.entry
        if quota := state.quota_trial(entry, bid.offer.usage).obstacle():
            return quota
        keeps = overtaking.keeps_against(state, bid)
        fit = self.fit(bid, [])
        if fit:
            nodes = {spot.node for spot in fit.placement}
            for keep in keeps:
                if any(spot.node in nodes for spot in keep.placement):
                    return reasons.ReservedForAnother(keep.entry.job.id)
            if quota := state.quota_trial(entry, state.cluster.usage_of(fit.placement)).obstacle():
                return quota
        demand, cluster, models = bid.offer.demand, state.cluster, bid.offer.models
        free = cluster.gpus_free_of(models, {part.slice for part in demand.tasks if part.devices})
        if free < demand.gpus:
            if wish := next(
                (part.device_request for part in demand.tasks if part.slice != UNPARTITIONED), None
            ):
                ways = tuple(way for way in wish.modes if way is not SharingMode.WHOLE)
                return reasons.NoSliceFree(str(replace(wish, modes=ways)))
            return reasons.InsufficientGpus(demand.gpus, free, standing_of(bid.rank))
        label = demand.topology and demand.topology.required
        if label and self._would_fit(bid, replace(demand, topology=None)):
            return reasons.NoDomainFree(label)
        if demand.tasks[0].constraints:
            company = Company(cluster, demand, (cluster.on_paper, cluster.held))
            self.steps += len(cluster.hosts) // _HOSTS_TALLIED_IN_A_STEP
            return reasons.NoNodeTakesIt(tally(cluster, demand, models, lambda h: h.free, company))
        if self._would_fit(bid, demand.devices_only()):
            return reasons.ShortOfCpuOrMemory()
        return reasons.Fragmented()


def _demerit(bid: Bid, fit: Fit) -> tuple[int, int, float]:
    """The smallest slice comes first."""
    return bid.offer.gpus, fit.looseness, fit.loss
