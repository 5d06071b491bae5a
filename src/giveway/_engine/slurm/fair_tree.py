"""This module ranks users by their past use of GPUs, as Slurm's Fair Tree algorithm does.

Of two accounts with one parent, every user of the one that has used less for its share ranks above
every user of the other.
"""

import itertools
import math
from dataclasses import dataclass, field
from operator import itemgetter

from giveway._engine.slurm.defaults import PRIORITY_PERIOD
from giveway._model.job import Job
from giveway._policy.schema import Policy
from giveway._policy.slurm import share_weight


@dataclass(eq=False, slots=True)
class _Association:
    """An _Association is an account, or one user within an account."""

    parent: "_Association | None"
    shares: float
    children: list["_Association"] = field(default_factory=list)
    gpus_held: int = 0
    usage: float = 0
    """Its decayed use of GPUs, up to `charged_until`."""
    charged_until: float = -math.inf
    sampled_usage: float = 0
    """Its usage when priorities were last calculated, by which it is ranked."""
    factor: float = 1


class FairTree:
    """A FairTree holds the accounts and users that have submitted a job, with their usage."""

    def __init__(self, policy: Policy) -> None:
        self._policy = policy
        self._decay_rate = math.log(2) / policy.fair_share.half_life
        self._root = _Association(None, 1)
        self._accounts: dict[str, _Association] = {}
        self._users: dict[tuple[str, str], _Association] = {}
        self.sampled_at = -math.inf

    def enrol(self, job: Job) -> bool:
        """Add a job's user to its account, and return whether they are new to it."""
        if (job.team, job.user) in self._users:
            return False
        account = self._root
        for team in reversed(self._policy.ancestors(job.team)):
            if team not in self._accounts:
                self._accounts[team] = _add_child(account, share_weight(self._policy.team(team)))
            account = self._accounts[team]
        self._users[job.team, job.user] = _add_child(account, 1)
        return True

    def count(self, job: Job, change: int, now: float) -> None:
        """Note that a job has started, with a change of 1, or has ended, with -1."""
        self.sample(now)
        association: _Association | None = self._users[job.team, job.user]
        while association:
            self._charge(association, now)
            association.gpus_held += change * job.request.gpus
            association = association.parent

    def sample(self, now: float) -> None:
        """Take the usage as it stood at Slurm's latest calculation, unless that has been done.

        Slurm calculates once in each period, whether or not any job waits. The model may catch up
        later, so long as no job has started or ended since.
        """
        latest = now - now % PRIORITY_PERIOD
        if latest == self.sampled_at:
            return
        self.sampled_at = latest
        for association in (self._root, *self._accounts.values(), *self._users.values()):
            self._charge(association, latest)
            association.sampled_usage = association.usage

    def rank(self) -> None:
        """Give each user a factor, from 1 for the first down, by the usage that was sampled."""
        unranked = len(self._users)
        # Each entry is some associations that tie. The children of tied accounts are merged.
        stack = [[self._root]]
        while stack:
            tied = stack.pop()
            users = [each for each in tied if not each.children]
            for user in users:
                user.factor = unranked / len(self._users)
            unranked -= len(users)
            levels = sorted(itertools.chain(*map(_levels_of_children, tied)), key=itemgetter(0))
            for _, group in itertools.groupby(levels, key=itemgetter(0)):
                stack.append([child for _, child in group])

    def factor(self, job: Job) -> float:
        return self._users[job.team, job.user].factor

    def _charge(self, association: _Association, now: float) -> None:
        """Usage tends towards the level at which its decay matches the GPUs that are held."""
        gone = -math.expm1(-self._decay_rate * (now - association.charged_until))
        level = association.gpus_held / self._decay_rate
        association.usage += (level - association.usage) * gone
        association.charged_until = now


def _add_child(parent: _Association, shares: float) -> _Association:
    parent.children.append(_Association(parent, shares))
    return parent.children[-1]


def _levels_of_children(parent: _Association) -> list[tuple[float, _Association]]:
    """Return each child with its LevelFS: its part of the shares, over its part of the usage."""
    shares = sum(child.shares for child in parent.children)
    return [
        (child.shares / shares * (parent.sampled_usage / child.sampled_usage), child)
        if child.sampled_usage
        else (math.inf, child)
        for child in parent.children
    ]
