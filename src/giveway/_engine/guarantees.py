"""Which jobs a guarantee covers."""

from __future__ import annotations

import heapq
from bisect import bisect_left, insort
from collections.abc import Callable

from giveway._engine.entry import JobInfo
from giveway._model.resources import ALL_MODELS, Amounts, add_amounts, quota_total, sum_amounts

ClaimOrder = tuple[bool, int, tuple[float, int]]


def claim_order(entry: JobInfo) -> ClaimOrder:
    """By tier, then age. Jobs that cannot be displaced use the guarantee up first."""
    return (not (entry.protected or entry.outside), entry.tier, entry.age)


def covers(left: Amounts, usage: Amounts) -> bool:
    """A job with no GPUs is covered by no guarantee; it would otherwise be covered by every one."""
    gpus = usage[ALL_MODELS]
    if ALL_MODELS in left:
        return 0 < gpus <= left[ALL_MODELS]
    return 0 < gpus == sum(min(usage.get(model, 0), max(0, n)) for model, n in left.items())


def closed_part(unused: Amounts, lending_limit: Amounts) -> Amounts:
    """How much of an unused guarantee is above the lending limit."""
    return {
        model: max(0, (quota_total(unused) if model == ALL_MODELS else unused[model]) - lendable)
        for model, lendable in lending_limit.items()
    }


class Grants:
    """One team's guarantee, shared out over its own jobs and those that its children pass on.

    Each job in turn is granted if it fits what is left. A change redoes only the turns that it can
    affect, and tells `on_change` of each job that is granted here, or passed on by a root.
    """

    def __init__(
        self,
        guarantee: Amounts,
        lending_limit: Amounts,
        parent: Grants | None,
        on_change: Callable[[JobInfo, bool], None],
    ) -> None:
        self._lending_limit, self._parent, self._on_change = lending_limit, parent, on_change
        self.left = dict(guarantee)
        self._granted: list[JobInfo] = []
        self._passed_on: list[JobInfo] = []
        self._used: Amounts = {}
        self._spent_below: Amounts = {}
        self._reported: Amounts = {}
        self._report()

    def would_cover(self, order: ClaimOrder, usage: Amounts) -> bool:
        """Whether a job would be granted, if it ran and took its place in the order."""
        left = dict(self.left)
        for later in reversed(self._granted):
            if covers(left, usage) or claim_order(later) < order:
                break
            for model in left:
                left[model] += later.usage.get(model, 0)
        return covers(left, usage)

    def offer(self, entry: JobInfo) -> None:
        if self.would_cover(claim_order(entry), entry.usage):
            insort(self._granted, entry, key=claim_order)
            self._count(entry, +1)
            self._on_change(entry, True)
            self._shed()
            self._report()
        else:
            self._pass_on(entry)

    def retract(self, entry: JobInfo) -> None:
        if _remove(self._granted, entry):
            self._count(entry, -1)
            self._reconsider(bisect_left(self._passed_on, claim_order(entry), key=claim_order))
            self._report()
        else:
            self._take_back(entry)

    def _count(self, entry: JobInfo, sign: int) -> None:
        add_amounts(self._used, entry.usage, sign)
        for model in self.left:
            self.left[model] -= sign * entry.usage.get(model, 0)

    def _pass_on(self, entry: JobInfo) -> None:
        insort(self._passed_on, entry, key=claim_order)
        if self._parent:
            self._parent.offer(entry)
        else:
            self._on_change(entry, False)

    def _take_back(self, entry: JobInfo) -> None:
        _remove(self._passed_on, entry)
        if self._parent:
            self._parent.retract(entry)

    def _shed(self) -> None:
        """Take grants back from the last, until what is granted fits."""
        undone: list[JobInfo] = []
        while any(left < 0 and self._used.get(model) for model, left in self.left.items()):
            undone.append(self._granted.pop())
            self._count(undone[-1], -1)
        if undone:
            self._redo(undone[::-1], claim_order(undone[-1]))

    def _reconsider(self, first_passed_on: int) -> None:
        """More is left, so jobs from this one on may fare differently."""
        if first_passed_on < len(self._passed_on):
            start = claim_order(self._passed_on[first_passed_on])
            at = bisect_left(self._granted, start, key=claim_order)
            undone = self._granted[at:]
            del self._granted[at:]
            for entry in undone:
                self._count(entry, -1)
            self._redo(undone, start)

    def _redo(self, undone: list[JobInfo], start: ClaimOrder) -> None:
        passed = self._passed_on
        later = map(
            passed.__getitem__, range(bisect_left(passed, start, key=claim_order), len(passed))
        )
        losers, winners = dict.fromkeys(undone), []
        for entry in heapq.merge(undone, later, key=claim_order):
            if all(left <= 0 for left in self.left.values()):
                break
            if covers(self.left, entry.usage):
                self._granted.append(entry)
                self._count(entry, +1)
                if entry in losers:
                    del losers[entry]
                else:
                    winners.append(entry)
        for entry in winners:
            self._take_back(entry)
            self._on_change(entry, True)
        for entry in losers:
            self._pass_on(entry)

    def _report(self) -> None:
        """The parent cannot offer others what is granted in this subtree, or is not lent."""
        if self._parent is None:
            return
        closed = closed_part(self.left, self._lending_limit)
        spent = sum_amounts(
            [self._spent_below, self._used, {**closed, ALL_MODELS: quota_total(closed)}]
        )
        change = dict(spent)
        add_amounts(change, self._reported, -1)
        self._reported = spent
        if any(change.values()):
            self._parent._child_spends(change)

    def _child_spends(self, change: Amounts) -> None:
        add_amounts(self._spent_below, change)
        for model in self.left:
            self.left[model] -= change.get(model, 0)
        self._shed()
        if any(amount < 0 for amount in change.values()):
            self._reconsider(0)
        self._report()


def _remove(entries: list[JobInfo], entry: JobInfo) -> bool:
    at = bisect_left(entries, claim_order(entry), key=claim_order)
    found = at < len(entries) and entries[at] is entry
    if found:
        del entries[at]
    return found
