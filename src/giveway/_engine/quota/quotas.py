"""This module keeps the accounts of all teams, as jobs come and go."""

from collections import defaultdict

from giveway._engine.base.changes import Changes
from giveway._engine.base.job_info import JobInfo
from giveway._engine.base.limit import Limit
from giveway._engine.base.team import Team
from giveway._engine.quota.candidate_index import CandidateIndex
from giveway._engine.quota.fair_share import FairShare
from giveway._engine.quota.guarantees import GuaranteeAllocator
from giveway._engine.quota.usage import DecayedUsage, TeamUsage
from giveway._model.resources import ALL_MODELS, Amounts, add_amounts
from giveway._policy.schema import GuaranteeOrder, Policy


class Quotas:
    """Quotas holds the team tree of one policy, and each team's usage."""

    def __init__(self, policy: Policy, changes: Changes) -> None:
        self._policy = policy
        self._changes = changes
        self.covers_unsaved_first = (
            policy.preemption.guarantee_order is GuaranteeOrder.UNSAVED_FIRST
        )
        self.teams: dict[str, Team] = {}
        self.usage: dict[Team, TeamUsage] = {}
        self._user_limits: dict[str, tuple[Limit, ...]] = {}
        self._limits_users = bool(policy.users or policy.user_defaults.all_limits())
        self.jobs_under: dict[Limit, dict[JobInfo, None]] = defaultdict(dict)
        """The planned jobs that count against each limit."""
        self.planned: Amounts = {}
        """What all teams use together. It is counted only if there is a lending limit."""
        self.allocated: Amounts = {}
        self.over_cap: dict[Team, dict[JobInfo, None]] = {}
        """By tree, the jobs of a protected tier that run unprotected, since a cap had no room."""
        self.fair_share = FairShare(self.usage, policy.fair_share)
        self.candidates = CandidateIndex(len(policy.tiers))
        self._new_guarantors: dict[JobInfo, Team | None] = {}
        """What the allocators have decided since `refresh_quota_classes` last ran."""
        for name in policy.teams:
            self.team(name)
        lenders = [team for team in self.teams.values() if team.rules.lending_limit]
        self.roots_with_lending_limits = list(dict.fromkeys(team.root for team in lenders))

    def team(self, name: str) -> Team:
        """Return a team, which is made when it is first named."""
        return self.teams.get(name) or self._add_team(name)

    def _add_team(self, name: str) -> Team:
        policy = self._policy
        parent_name = policy.team(name).parent
        parent = None if parent_name is None else self.team(parent_name)
        team = self.teams[name] = Team(name, len(self.teams), policy, parent)
        above = self.usage[parent].guarantee if parent else None
        self.usage[team] = TeamUsage(
            guarantee=GuaranteeAllocator(
                team, above, self._new_guarantors, unsaved_first=self.covers_unsaved_first
            ),
            borrowed=DecayedUsage(policy.fair_share.half_life),
            borrowed_by_tier=[{} for _ in policy.tiers],
            by_user=DecayedUsage(policy.fair_share.half_life),
        )
        return team

    def cap_in_the_way(self, team: Team, gpus: int) -> Team | None:
        """Return the nearest team whose cap stops so many more GPUs from being protected."""
        for ancestor in team.ancestors:
            cap = ancestor.rules.protected
            # A job with no GPUs counts a little, or a cap of 0 would let it be protected.
            if cap is not None and self.usage[ancestor].protected + max(gpus, 1) > cap:
                return ancestor
        return None

    def guarantor_for(self, job: JobInfo, usage: Amounts) -> Team | None:
        """Return the nearest team on whose guarantee a waiting job has a claim."""
        for team in job.team.ancestors:
            if team.guarantee and self.usage[team].guarantee.is_owed(job, usage):
                return team
        return None

    def limits_on(self, team: Team, user: str) -> tuple[Limit, ...]:
        """Return the limits that a job counts against. A history may not say whose a job was."""
        if not (self._limits_users and user):
            return team.limits
        if user not in self._user_limits:
            most = self._policy.user(user).all_limits()
            self._user_limits[user] = (Limit(user, most, is_of_a_user=True),) if most else ()
        return self._user_limits[user] + team.limits

    def is_limited(self, job: JobInfo) -> bool:
        """Say whether any limit, or any other team's lending limit, could stop a job."""
        return bool(job.limits or self.roots_with_lending_limits)

    def is_over_cap(self, job: JobInfo) -> bool:
        return job in self.over_cap.get(job.team.root, ())

    # Jobs in any phase.

    def count_job(self, team: Team, change: int) -> None:
        usage = self.usage[team]
        usage.own_jobs += change
        for ancestor in team.ancestors:
            self.usage[ancestor].subtree_jobs += change
        if usage.own_jobs in (0, change):
            self.fair_share.forget_weights(team)
            if team.root.children:
                self._changes.other = True  # Its relatives' parts of their parent's weight change.
        elif usage.own_jobs == 2 * change:
            self._changes.other = True  # With a backlog, the team's first job may take turns.

    # Allocated jobs.

    def count_allocated(self, job: JobInfo, change: int) -> None:
        if self.roots_with_lending_limits:
            add_amounts(self.allocated, job.usage, change)
        for ancestor in job.team.ancestors:
            add_amounts(self.usage[ancestor].allocated, job.usage, change)
        for limit in job.limits:
            add_amounts(limit.allocated, job.charge(job.usage), change)

    # Planned jobs. Nothing that ranks a job may change between its addition and its removal.

    def add_planned(self, job: JobInfo, now: float) -> None:
        if job.gpus and job.team.under_a_guarantee and not job.is_replica:
            self.usage[job.team].guarantee.add(job)
        job.set_guarantor(self._new_guarantors.pop(job, None))
        self._count_planned(job, +1, now)
        self.candidates.add(job)
        if self._policy.tiers[job.tier].protected and not (job.never_a_victim or job.is_replica):
            self.over_cap.setdefault(job.team.root, {})[job] = None
            self._changes.trees[job.team.root] = None

    def remove_planned(self, job: JobInfo, now: float) -> None:
        self._count_planned(job, -1, now)
        self.candidates.remove(job)
        self._changes.trees[job.team.root] = None
        if job.gpus and job.team.under_a_guarantee and not job.is_replica:
            self.usage[job.team].guarantee.remove(job)
            self._new_guarantors.pop(job, None)
        self.over_cap.get(job.team.root, {}).pop(job, None)

    def _count_planned(self, job: JobInfo, change: int, now: float) -> None:
        if self.roots_with_lending_limits:
            add_amounts(self.planned, job.usage, change)
        for ancestor in job.team.ancestors:
            usage = self.usage[ancestor]
            add_amounts(usage.planned, job.usage, change)
            if job.protected:
                usage.protected += change * job.gpus
        for limit in job.limits:
            add_amounts(limit.planned, job.charge(job.usage), change)
            self._changes.limits[limit] = None
            if change > 0:
                self.jobs_under[limit][job] = None
            else:
                del self.jobs_under[limit][job]
        own = self.usage[job.team]
        if job.is_replica:
            own.elastic += change * job.gpus
        else:
            own.by_user.add(job.spec.user, change * job.gpus, now)
            self._count_borrowed(job, change, now)

    def _count_borrowed(self, job: JobInfo, change: int, now: float) -> None:
        if job.guarantor is not None:
            return
        self.fair_share.forget_uses(job.team)
        usage = self.usage[job.team]
        if job.protected:
            usage.protected_unguaranteed += change * job.gpus
        in_tier = usage.borrowed_by_tier[job.tier]
        for model, amount in job.usage.items():
            if model != ALL_MODELS:
                in_tier[model] = in_tier.get(model, 0) + change * amount
                usage.borrowed.add(model, change * amount, now)

    def refresh_quota_classes(self, now: float) -> None:
        """Give each planned job the guarantor that the allocators have found for it.

        Other jobs' guarantors change only here, so they hold still while one is removed and added.
        """
        for job, guarantor in self._new_guarantors.items():
            if job.guarantor is not guarantor:
                self._count_borrowed(job, -1, now)
                self.candidates.remove(job)
                job.set_guarantor(guarantor)
                self._count_borrowed(job, +1, now)
                self.candidates.add(job)
                self._changes.trees[job.team.root] = None
        self._new_guarantors.clear()
