"""This module decides which running jobs each guarantee covers.

A team's jobs are taken by tier, then those that would lose the most work first, and then by age.
Each is granted if it fits what is left of the guarantee. Those that do not fit are passed on to the
parent's guarantee, and so on up the tree. A job that no guarantee covers is borrowing. When a job
comes or goes, only the grants that this can affect are made again.
"""

from __future__ import annotations

import heapq
from bisect import bisect_left, insort

from giveway._engine.base.job_info import Age, JobInfo
from giveway._engine.base.team import Team
from giveway._engine.quota.lending import withheld_part
from giveway._model.resources import ALL_MODELS, Amounts, add_amounts, sum_amounts

GrantOrder = tuple[bool, int, int, Age]
"""Whether a job can be preempted, its tier, how well it saves, and its age. The least is first."""

_NEVER, _AT_INTERVALS, _ON_NOTICE, _AFTER_ALL = range(4)


def _saving_of(job: JobInfo) -> int:
    if job.loses_no_work:
        return _ON_NOTICE
    return _AT_INTERVALS if job.spec.checkpointing.interval and job.spec.comes_back else _NEVER


def covers(left: Amounts, usage: Amounts) -> bool:
    """Say whether a job fits what is left of a guarantee.

    A job with no GPUs is covered by no guarantee, since it would otherwise be by every one.
    """
    gpus = usage[ALL_MODELS]
    if ALL_MODELS in left:
        return 0 < gpus <= left[ALL_MODELS]
    covered = sum(min(usage.get(model, 0), max(0, amount)) for model, amount in left.items())
    return 0 < gpus == covered


class GuaranteeAllocator:
    """A GuaranteeAllocator shares out one team's guarantee over the jobs of its subtree."""

    def __init__(
        self,
        team: Team,
        parent: GuaranteeAllocator | None,
        guarantors: dict[JobInfo, Team | None],
        *,
        unsaved_first: bool,
    ) -> None:
        self._unsaved_first = unsaved_first
        self._team = team
        self._parent = parent
        self._guarantors = guarantors
        """All allocators write here whose guarantee they have found to cover a job."""
        self.left = dict(team.guarantee)
        """What is neither granted here nor spent below. It is only ever changed in place."""
        self._orders: dict[JobInfo, GrantOrder] = {}
        """The place of each job in the two lists, which are kept in grant order."""
        self._order_of = self._orders.__getitem__
        self._granted: list[JobInfo] = []
        self._passed_on: list[JobInfo] = []
        self._used: Amounts = {}
        """The usage of the jobs that are granted here."""
        self._spent_below: Amounts = {}
        """What the descendants' own guarantees have granted, or withhold from lending."""
        self._reported: Amounts = {}
        """What the parent was last told that this subtree has spent."""
        self._report_to_parent()

    def is_owed(self, job: JobInfo, usage: Amounts) -> bool:
        """Say whether a waiting job has a claim on the guarantee.

        It has if it fits beside all that the team runs in its tier and above, covered or not. So a
        team that has what it is owed gains nothing by a job that would take another's cover.
        """
        if not self._unsaved_first:
            return self._would_cover((True, job.tier, _NEVER, job.age), usage)
        order = (True, job.tier, _AFTER_ALL, job.age)
        for other in self._passed_on:
            if self._orders[other] > order:
                break
            if ALL_MODELS in self.left or not other.models.isdisjoint(usage):
                return False
        return self._would_cover(order, usage)

    def _would_cover(self, order: GrantOrder, usage: Amounts) -> bool:
        """Say whether a job would be granted, if it ran and took its place in the order."""
        if covers(self.left, usage):
            return True
        left = dict(self.left)
        for later in reversed(self._granted):
            if self._orders[later] < order:
                break
            for model in left:
                left[model] += later.usage.get(model, 0)
            if covers(left, usage):
                return True
        return False

    def add(self, job: JobInfo) -> None:
        saving = _saving_of(job) if self._unsaved_first else _NEVER
        order = self._orders[job] = (not (job.protected or job.external), job.tier, saving, job.age)
        if self._would_cover(order, job.usage):
            insort(self._granted, job, key=self._order_of)
            self._count(job, +1)
            self._guarantors[job] = self._team
            self._revoke_excess()
            self._report_to_parent()
        else:
            self._pass_on(job)

    def remove(self, job: JobInfo) -> None:
        if self._remove_from(self._granted, job):
            self._count(job, -1)
            if self._passed_on:
                self._reconsider_from(self._position(self._passed_on, job))
            self._report_to_parent()
        else:
            self._take_back(job)
        del self._orders[job]

    def _count(self, job: JobInfo, change: int) -> None:
        add_amounts(self._used, job.usage, change)
        for model in self.left:
            self.left[model] -= change * job.usage.get(model, 0)

    def _pass_on(self, job: JobInfo) -> None:
        insort(self._passed_on, job, key=self._order_of)
        if self._parent:
            self._parent.add(job)
        else:
            self._guarantors[job] = None

    def _take_back(self, job: JobInfo) -> None:
        self._remove_from(self._passed_on, job)
        if self._parent:
            self._parent.remove(job)

    def _revoke_excess(self) -> None:
        """Revoke grants from the last, until those that remain fit."""
        revoked: list[JobInfo] = []
        while self._is_overdrawn():
            job = self._granted.pop()
            self._count(job, -1)
            revoked.append(job)
        if revoked:
            revoked.reverse()
            self._grant_again(revoked, self._position(self._passed_on, revoked[0]))

    def _is_overdrawn(self) -> bool:
        for model, left in self.left.items():  # noqa: SIM110
            if left < 0 and self._used.get(model):
                return True
        return False

    def _reconsider_from(self, position: int) -> None:
        """Grant again from this passed-on job onwards, now that more is left."""
        if position >= len(self._passed_on):
            return
        first_revoked = self._position(self._granted, self._passed_on[position])
        revoked = self._granted[first_revoked:]
        del self._granted[first_revoked:]
        for job in revoked:
            self._count(job, -1)
        self._grant_again(revoked, position)

    def _grant_again(self, revoked: list[JobInfo], start: int) -> None:
        """Give the revoked jobs, and those passed on from `start` onwards, another turn."""
        passed_on = self._passed_on
        # The loop mostly ends early, so the list is not copied.
        later = map(passed_on.__getitem__, range(start, len(passed_on)))
        losers = dict.fromkeys(revoked)
        winners = []
        for job in heapq.merge(revoked, later, key=self._order_of):
            if max(self.left.values(), default=0) <= 0:
                break
            if covers(self.left, job.usage):
                self._granted.append(job)
                self._count(job, +1)
                if job in losers:
                    del losers[job]
                else:
                    winners.append(job)
        for job in winners:
            self._take_back(job)
            self._guarantors[job] = self._team
        for job in losers:
            self._pass_on(job)

    def _report_to_parent(self) -> None:
        """Tell the parent what it cannot grant to others: what this subtree uses or withholds."""
        if self._parent is None:
            return
        withheld = withheld_part(self.left, self._team.rules.lending_limit, lent={})
        spent = sum_amounts([self._spent_below, self._used, withheld])
        change = dict(spent)
        add_amounts(change, self._reported, -1)
        self._reported = spent
        if any(change.values()):
            self._parent._note_spent_below(change)

    def _note_spent_below(self, change: Amounts) -> None:
        add_amounts(self._spent_below, change)
        for model in self.left:
            self.left[model] -= change.get(model, 0)
        self._revoke_excess()
        if any(amount < 0 for amount in change.values()):
            self._reconsider_from(0)
        self._report_to_parent()

    def _position(self, jobs: list[JobInfo], job: JobInfo) -> int:
        return bisect_left(jobs, self._orders[job], key=self._order_of)

    def _remove_from(self, jobs: list[JobInfo], job: JobInfo) -> bool:
        """Remove a job from one of the two lists, and say whether it was there."""
        position = self._position(jobs, job)
        if position == len(jobs) or jobs[position] is not job:
            return False
        del jobs[position]
        return True
