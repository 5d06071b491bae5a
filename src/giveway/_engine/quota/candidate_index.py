"""This module indexes the jobs that could be preempted, by team, tier and quota class.

A search for victims takes whole pools from here, and so never looks at a job that outranks it.
"""

from collections.abc import Collection

from msgspec import Struct

from giveway._engine.base.job_info import JobInfo
from giveway._engine.base.team import Team
from giveway._engine.quota.fair_share import FairShare, WeightedUse


class VictimPool:
    """A VictimPool holds preemptible jobs of one team, tier and quota class."""

    def __init__(self) -> None:
        self.jobs: dict[JobInfo, None] = {}
        """In the order that they joined, so the latest to start are at the end."""
        self.gpus = 0


class CostCoefficients(Struct, frozen=True, gc=False):
    """CostCoefficients give a lower bound on the cost of preempting a run, at any later moment.

    The bound is `fixed`, and `rate` times `weight` for each second of work that is not saved.
    """

    fixed: int
    weight: int
    rate: int
    since: float
    """When the run started, or last saved."""
    lag: float
    """How long after `since` its work begins."""
    interval: float
    """How often its work is saved."""
    min_runtime_ends: float


class Borrowers:
    """Borrowers sums up one tier's borrowing pools, for all the searches between two changes."""

    def __init__(self, pools: dict[VictimPool, Team], tier: int, fair_share: FairShare) -> None:
        self.pools = pools
        self.gpus = sum([pool.gpus for pool in pools])
        self._tier = tier
        self._fair_share = fair_share
        self._uses: list[tuple[VictimPool, WeightedUse]] | None = None

    def above_share_of(self, team: Team, gain: float) -> dict[VictimPool, int]:
        """Return the most GPUs that fair share could take from each pool, for this team's gain."""
        use_of = self._fair_share.present_use
        if self._uses is None:
            self._uses = [(pool, use_of(owner, self._tier)) for pool, owner in self.pools.items()]
        own = use_of(team, self._tier)
        takeable = {}
        for pool, use in self._uses:
            if use.total > own.total and use.from_tier_up > own.from_tier_up:
                most = min(pool.gpus, int(use.lead_over(own, gain) * use.gpus_per_unit))
                if most > 0:
                    takeable[pool] = most
        return takeable


class CandidateIndex:
    """The CandidateIndex holds every VictimPool, and what is cached about their jobs."""

    def __init__(self, tiers: int, active_teams: Collection[Team], fair_share: FairShare) -> None:
        self._tiers = tiers
        self._active_teams = active_teams
        self._fair_share = fair_share
        self.guaranteed: dict[Team, list[VictimPool]] = {}
        """Each team's pools of guaranteed jobs, by tier."""
        self.borrowing: dict[Team, list[VictimPool]] = {}
        """Each team's pools of borrowing jobs, by tier."""
        self.replicas = VictimPool()
        """The elastic replicas of all teams."""
        self.pool_of: dict[JobInfo, VictimPool] = {}
        self.cost_coefficients: dict[JobInfo, CostCoefficients] = {}
        """A search fills this in. An entry is dropped when its job changes or saves."""
        self._borrowers: dict[int, Borrowers] = {}

    def add_team(self, team: Team) -> None:
        self.guaranteed[team] = [VictimPool() for _ in range(self._tiers)]
        self.borrowing[team] = [VictimPool() for _ in range(self._tiers)]

    def add(self, job: JobInfo) -> None:
        if job.never_a_victim:
            return
        if job.is_replica:
            pool = self.replicas
        elif job.guarantor is None:
            pool = self.borrowing[job.team][job.tier]
        else:
            pool = self.guaranteed[job.team][job.tier]
        pool.jobs[job] = None
        pool.gpus += job.gpus
        self.pool_of[job] = pool

    def remove(self, job: JobInfo) -> None:
        if pool := self.pool_of.pop(job, None):
            del pool.jobs[job]
            pool.gpus -= job.gpus
            self.forget_cost(job)

    def forget_cost(self, job: JobInfo) -> None:
        self.cost_coefficients.pop(job, None)

    def forget_borrowers(self) -> None:
        """Call this at any change to a team's account."""
        self._borrowers.clear()

    def borrowers(self, tier: int) -> Borrowers:
        if tier not in self._borrowers:
            pools = {
                pool: team
                for team in self._active_teams
                if (pool := self.borrowing[team][tier]).jobs
            }
            self._borrowers[tier] = Borrowers(pools, tier, self._fair_share)
        return self._borrowers[tier]
