"""The one order that governs both admission and eviction.

Every displacement that `ground` allows makes the running set strictly better in one fixed sense:
more protected work, else a better set under some guarantee (nearest first), else more borrowers
of a higher tier, else more even shares. That is why evictions come to an end. An overdue job is
the one exception, so it may displace its equals once between two arrivals or departures. A move
or a resize stops no job for good, and lets one more run.
"""

import operator
from functools import lru_cache

from msgspec import Struct

from giveway._engine.entry import RUNNING, SPARE_RANK, JobInfo, Rank, rank_of
from giveway._engine.guarantees import covers
from giveway._engine.offers import Offer
from giveway._engine.teams import TeamBooks
from giveway._model.reasons import PreemptionReason
from giveway._model.resources import Request

AMONG_EQUALS = (
    PreemptionReason.FAIR_SHARE,
    PreemptionReason.STARVATION,
    PreemptionReason.CONSOLIDATION,
)


class Bid(Struct, frozen=True):
    """A waiting job, with the standing that it would have if it ran on the GPUs offered."""

    entry: JobInfo
    offer: Offer
    protected: bool
    guarantor: TeamBooks | None
    rank: Rank
    overdue: bool


def make_bid(entry: JobInfo, offer: Offer, protected: bool, overdue: bool) -> Bid:
    if entry.spare:
        return Bid(entry, offer, False, None, SPARE_RANK, overdue=False)
    order = (not protected, entry.tier, entry.age)
    guarantor = None
    for team in entry.team.lineage:
        if team.guarantee and team.grants.would_cover(order, offer.usage):
            guarantor = team
            break
    rank = rank_of(entry.team, entry.tier, protected, guarantor)
    return Bid(entry, offer, protected, guarantor, rank, overdue)


def ground(bid: Bid, victim: JobInfo, may_undo_overtaking: bool) -> PreemptionReason | None:
    """The rule by which the bid may displace a job. Fair share has to be checked in sum."""
    claimant = bid.entry
    if victim.immovable or not claimant.job.may_preempt or claimant.spare:
        return None
    if victim.spare:
        return PreemptionReason.ELASTIC
    if bid.protected:
        others_guarantee = victim.guarantor is not None and victim.team is not claimant.team
        return PreemptionReason.LAST_RESORT if others_guarantee else PreemptionReason.PROTECTED
    if victim.started_overdue and yields_within_team(claimant, victim):
        return None
    if outranking := _ground_by_rank(bid, victim):
        return outranking
    if victim.rank != bid.rank or victim.started_overdue or victim.phase is not RUNNING:
        return None
    if may_undo_overtaking and overtook(victim, claimant):
        return PreemptionReason.STARVATION
    if bid.guarantor is None and victim.team is not claimant.team and claimant.gpus and victim.gpus:
        return PreemptionReason.FAIR_SHARE
    return None


def _ground_by_rank(bid: Bid, victim: JobInfo) -> PreemptionReason | None:
    lower_tier = victim.tier > bid.entry.tier
    if bid.guarantor is None:
        return PreemptionReason.TIER if victim.guarantor is None and lower_tier else None
    if victim.guarantor is None:
        return PreemptionReason.GUARANTEE
    if victim.guarantor is not bid.guarantor:
        # Not even the team's own lower tiers give way from under a nearer guarantee: that
        # guarantee would let them take the place straight back.
        return PreemptionReason.GUARANTEE if victim.guarantor in bid.guarantor.lineage else None
    crowded = not covers(bid.guarantor.grants.left, bid.offer.usage)
    return (
        PreemptionReason.TIER if lower_tier and (victim.team is bid.entry.team or crowded) else None
    )


def may_move(bid: Bid, job: JobInfo) -> bool:
    """Consolidation moves no job for one that could displace it, or of a lower standing."""
    if bid.protected or job.guarantor is None:
        return bid.protected or bid.guarantor is not None or job.tier >= bid.entry.tier
    own_higher_tier = job.team is bid.entry.team and job.tier < bid.entry.tier
    return bid.guarantor is not None and not own_higher_tier


def yields_within_team(job: JobInfo, overdue: JobInfo) -> bool:
    """Whether a job is one of an overdue job's "team's later jobs of no higher tier"."""
    return job.team is overdue.team and job.age > overdue.age and job.tier >= overdue.tier


def is_smaller(job: JobInfo, than: JobInfo) -> bool:
    """Whether a job can fill a gap that the other cannot."""
    return job.gpus < than.gpus or any(map(operator.lt, _extent(job.demand), _extent(than.demand)))


@lru_cache(maxsize=4096)
def _extent(demand: Request) -> tuple[int, int, int]:
    parts = demand.tasks
    return max(p.gpus for p in parts), max(p.cpu for p in parts), max(p.memory for p in parts)


def overtook(job: JobInfo, waiting: JobInfo) -> bool:
    since = waiting.passed_since
    if since is None or job.started_at < since:
        return False
    came_after = job.started_at > waiting.waiting_since or job.age > waiting.age
    return came_after and is_smaller(job, waiting)
