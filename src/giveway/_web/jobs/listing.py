"""This module searches, sorts and folds a copy of all jobs. It runs off the scheduler's loop."""

import math
import re
from collections import Counter
from collections.abc import Callable
from functools import cached_property
from operator import attrgetter
from typing import Any, NamedTuple

from giveway._policy.schema import Policy
from giveway._service.job_source import LIVE, RUNNING, STOPPING, WAITING, ListedJob

ENDED = "ended"
_UNSUCCESSFUL = ("failed", "timed-out", "preempted", "reclaimed", "cancelled")
STATES = (*LIVE, ENDED, "done", *_UNSUCCESSFUL)
"""These are what the list can be filtered by. ENDED takes in all that follow it."""
SORTS = ("place", "job", "user", "team", "tier", "state", "gpus", "since")

_SEARCHES_KEPT = 64
_STATES_IN_ORDER = {WAITING: 0, STOPPING: 1, RUNNING: 2}
_SWEEP_STATES_IN_ORDER = (RUNNING, STOPPING, WAITING, *_UNSUCCESSFUL, ENDED, "done")
_NUMBER = re.compile(r"[0-9]+")


class Search(NamedTuple):
    """A Search chooses the jobs that meet all of its conditions, and their order."""

    words: tuple[str, ...] = ()
    """Each is to be found in a job's id, name, user, team or tier. They are case-folded."""
    user: str = ""
    team: str = ""
    """This takes in its sub-teams."""
    tier: str = ""
    state: str = ""
    sweep: str = ""
    sort: str = "place"
    descending: bool = False


class Fold:
    """A fold is those tasks of one sweep that a search has found, in its order."""

    def __init__(self, sweep_id: str, position: int, places: dict[str, int]) -> None:
        self.id = sweep_id
        self.position = position
        """Its index among the search's entries."""
        self.tasks: list[ListedJob] = []
        self._places = places

    @cached_property
    def counts(self) -> Counter[str]:
        """How many of the tasks are in each state."""
        counts = Counter[str]()
        for task in self.tasks:
            counts[task.state] += task.count
        return counts

    @cached_property
    def representative(self) -> ListedJob:
        """The first task in the one state that stands for them all."""
        state = next(state for state in _SWEEP_STATES_IN_ORDER if state in self.counts)
        return next(task for task in self.tasks if task.state == state)

    @cached_property
    def since(self) -> float:
        """When the sweep came into that state. It has ended only when its last task has."""
        if self.representative.state in LIVE:
            return self.representative.since
        return max(task.since for task in self.tasks)

    @cached_property
    def next_to_start(self) -> ListedJob | None:
        waiting = (task for task in self.tasks if task.state == WAITING)
        return min(waiting, key=lambda task: self._places.get(task.id, math.inf), default=None)


class Found(NamedTuple):
    """This is the result of a search. Each task counts as a job in `counts`."""

    entries: list[ListedJob | Fold]
    folds: dict[str, Fold]
    counts: dict[str, int]
    """How many wait, run and have ended."""

    def unfolded(self, sweep_ids: list[str]) -> list[ListedJob | Fold]:
        """Return the entries, with the tasks of these sweeps after their folds."""
        folds = [self.folds[each] for each in self.folds.keys() & sweep_ids]
        entries = list(self.entries) if folds else self.entries
        for fold in sorted(folds, key=attrgetter("position"), reverse=True):
            entries[fold.position + 1 : fold.position + 1] = fold.tasks
        return entries


class Listing:
    """A Listing never changes, so it remembers its searches, and several threads may use it."""

    def __init__(self, jobs: list[ListedJob], places: dict[str, int], policy: Policy) -> None:
        self._jobs = jobs
        self._places = places
        self._policy = policy
        self._found: dict[Search, Found] = {}

    @cached_property
    def choices(self) -> dict[str, list[str]]:
        """The users, teams and tiers that the filters offer."""
        users = {job.user for job in self._jobs}
        teams = {job.team for job in self._jobs}
        tiers = {job.tier for job in self._jobs}
        parents = {each for team in teams - {""} for each in self._policy.ancestors(team)}
        named = [tier.name for tier in self._policy.tiers]
        return {
            "user": sorted(users - {""}),
            "team": sorted(parents),
            "tier": [*named, *sorted(tiers - {"", *named})],
        }

    def find(self, search: Search) -> Found:
        found = self._found.get(search)
        if found is None:
            if len(self._found) >= _SEARCHES_KEPT:
                self._found = {}
            jobs = self._in_order(self._chosen(search), search)
            found = self._found[search] = _folded(jobs, self._places)
        return found

    def _chosen(self, search: Search) -> list[ListedJob]:
        jobs = self._jobs
        if search.words:
            first, *others = search.words
            jobs = [
                job
                for job, text in zip(jobs, self._texts, strict=True)
                if first in text and (not others or all(word in text for word in others))
            ]
        for key in ("sweep", "user", "tier"):
            if wanted := getattr(search, key):
                value_of = attrgetter(key)
                jobs = [job for job in jobs if value_of(job) == wanted]
        if search.team:
            ancestors = self._policy.ancestors
            teams = {team for team in self.choices["team"] if search.team in ancestors(team)}
            jobs = [job for job in jobs if job.team in teams]
        if search.state == ENDED:
            return [job for job in jobs if job.state not in LIVE]
        if search.state:
            states = (RUNNING, STOPPING) if search.state == RUNNING else (search.state,)
            return [job for job in jobs if job.state in states]
        return jobs

    @cached_property
    def _texts(self) -> list[str]:
        """For each job, the text that words are sought in."""
        return [
            f"{job.id}\n{job.name or ''}\n{job.user}\n{job.team}\n{job.tier}".casefold()
            for job in self._jobs
        ]

    def _in_order(self, jobs: list[ListedJob], search: Search) -> list[ListedJob]:
        jobs = self._by_place(jobs)
        if search.sort != "place":
            jobs.sort(key=self._key_for(search.sort), reverse=search.descending)
        elif search.descending:
            jobs.reverse()
        return jobs

    def _by_place(self, jobs: list[ListedJob]) -> list[ListedJob]:
        """Put the waiting jobs in line, then the running and the ended ones, the latest first."""
        groups: list[list[ListedJob]] = [[], [], [], []]
        for job in jobs:
            groups[_STATES_IN_ORDER.get(job.state, -1)].append(job)
        waiting, *others = groups
        place_of = self._places.get
        waiting.sort(key=lambda job: place_of(job.id, math.inf))
        for group in others:
            waiting += sorted(group, key=attrgetter("since"), reverse=True)
        return waiting

    def _key_for(self, sort: str) -> Callable[[ListedJob], Any]:
        if sort == "job":
            return lambda job: _with_padded_numbers(job.id)
        if sort == "tier":
            ranks = {tier: rank for rank, tier in enumerate(self.choices["tier"])}
            return lambda job: ranks.get(job.tier, len(ranks))
        if sort == "state":
            return lambda job: STATES.index(job.state)
        return attrgetter(sort)


def _with_padded_numbers(job_id: str) -> str:
    """Make job 9 sort before job 10."""
    return _NUMBER.sub(_padded, job_id)


def _padded(number: re.Match[str]) -> str:
    return number[0].zfill(12)


def _folded(jobs: list[ListedJob], places: dict[str, int]) -> Found:
    """Put each sweep where its first task is."""
    entries: list[ListedJob | Fold] = []
    folds: dict[str, Fold] = {}
    states = Counter(map(attrgetter("state"), jobs))
    for job in jobs:
        if job.sweep is None:
            entries.append(job)
            continue
        fold = folds.get(job.sweep)
        if fold is None:
            fold = folds[job.sweep] = Fold(job.sweep, len(entries), places)
            entries.append(fold)
        fold.tasks.append(job)
        if job.count > 1:
            states[job.state] += job.count - 1
    waiting, running = states[WAITING], states[RUNNING] + states[STOPPING]
    counts = {WAITING: waiting, RUNNING: running, ENDED: states.total() - waiting - running}
    return Found(entries, folds, counts)
