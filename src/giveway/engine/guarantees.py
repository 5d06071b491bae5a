"""Which jobs a guarantee covers."""

from __future__ import annotations

import itertools
from bisect import bisect_left

from giveway.engine.entry import Entry
from giveway.model.resources import ALL_MODELS, Amounts, add_amounts, quota_total
from giveway.policy.schema import Team

ClaimOrder = tuple[bool, int, tuple[float, int]]


def claim_order(entry: Entry) -> ClaimOrder:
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
    """One team's guarantee, shared out over its own jobs and those that its children pass on."""

    def __init__(self, guarantee: Amounts) -> None:
        self._guarantee = guarantee
        self._left_before = [guarantee]
        self.granted: list[Entry] = []
        self.passed_on: list[Entry] = []
        self.spent: Amounts = {}
        """What the parent cannot offer to others: granted in this subtree, or not lent."""

    @property
    def left(self) -> Amounts:
        return self._left_before[-1]

    def left_for(self, order: ClaimOrder) -> Amounts:
        """What a job would find left, if it ran and took its place in the order."""
        return self._left_before[bisect_left(self.granted, order, key=claim_order)]

    def share_out(self, own: list[Entry], children: list[Grants], rules: Team) -> None:
        spent: Amounts = {}
        for child in children:
            add_amounts(spent, child.spent)
        left = {model: amount - spent.get(model, 0) for model, amount in self._guarantee.items()}
        offered = own
        if children:
            offered = sorted(
                itertools.chain(own, *(c.passed_on for c in children)), key=claim_order
            )
        self._left_before, self.granted, self.passed_on = [left], [], []
        for entry in offered:
            if covers(left, entry.usage):
                left = {model: amount - entry.usage.get(model, 0) for model, amount in left.items()}
                self._left_before.append(left)
                self.granted.append(entry)
            else:
                self.passed_on.append(entry)
        if rules.parent is None:
            return
        for entry in self.granted:
            add_amounts(spent, entry.usage)
        closed = closed_part(left, rules.lending_limit)
        self.spent = spent
        add_amounts(spent, {**closed, ALL_MODELS: quota_total(closed)})
