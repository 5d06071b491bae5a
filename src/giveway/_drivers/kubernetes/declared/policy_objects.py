"""This module keeps the policy in force up to date with the Team and Reservation objects."""

import logging
import time
from collections.abc import Callable, Mapping, Sequence
from typing import NamedTuple

from giveway._drivers.kubernetes.declared.listing import declarations_of, list_nodes, list_objects
from giveway._kube.client.api import Api
from giveway._kube.client.informer import InformerCache
from giveway._kube.objects.kinds import Kind
from giveway._kube.objects.teams import RESERVATIONS, TEAMS, Declared
from giveway._model.resources import Node
from giveway._policy.declared.combining import (
    Declaration,
    Outcome,
    Verdict,
    accepted_reservations,
    combine,
)
from giveway._policy.schema import CalendarEntry, Policy
from giveway._service.policy_file import PolicyFile

log = logging.getLogger(__name__)

_KINDS = (TEAMS, RESERVATIONS)
_RECHECK_CONFLICTS_EVERY = 10.0
"""A reservation that did not fit may do so later, or on a larger fleet."""
_PAUSE_PER_SECOND_OF_WORK = 10
_MAX_PROBLEMS = 10


class Judged(NamedTuple):
    """This is the verdict on one generation of an object."""

    kind: Kind[Declared]
    name: str
    generation: int
    verdict: Verdict


class PolicyObjects:
    """These are the live loop's additions to the policy file. They are only read here.

    While the objects cannot be read, those that were last seen stay in force.
    """

    def __init__(self, api: Api, policy_file: PolicyFile) -> None:
        self.policy_file = policy_file
        self.informers = InformerCache(api, _KINDS)
        self.policy = policy_file.policy
        self.reservations: Mapping[str, CalendarEntry] = {}
        self.judged: dict[str, Judged] = {}
        """The verdicts, by uid."""
        self.refusals: list[str] = []
        self._file_policy = policy_file.policy
        self._is_stale = False
        self._not_before = 0.0
        self._recheck_at: float | None = None

    @classmethod
    async def load(cls, api: Api, policy_file: PolicyFile, *, checks_file: bool) -> "PolicyObjects":
        """Settle which policy is in force, since even the first step may evict pods for it.

        With `checks_file`, the file has a last good policy to go back to, if its own clashes.
        """
        objects = cls(api, policy_file)
        for kind in _KINDS:
            for each in await list_objects(api, kind):
                objects.informers.store(kind, each, gone=False)
        reservations = objects._declarations(RESERVATIONS)
        nodes = await list_nodes(api) if reservations or policy_file.has_new_counts() else []
        if checks_file:
            policy_file.check_reservations(nodes, accepted_reservations(reservations))
        objects._judge(nodes, time.time())
        return objects

    def poll(self, nodes: Callable[[], Sequence[Node]], date: float) -> Policy | None:
        for (kind, _, name), before in self.informers.take_changes().items():
            self._note_change(kind, name, before)
        now = time.monotonic()
        is_due = self._is_stale or (self._recheck_at is not None and self._recheck_at <= now)
        if self._file_policy is self.policy_file.policy and not (
            is_due and now >= self._not_before
        ):
            return None
        old = self.policy
        self._judge(nodes(), date)
        return None if self.policy == old else self.policy

    def problems(self) -> list[str]:
        problems = self.refusals[:_MAX_PROBLEMS]
        if more := len(self.refusals) - len(problems):
            problems.append(f"{more} more are refused. See: kubectl get teams,reservations")
        return [*problems, *self.informers.errors.values()]

    def _note_change(self, kind: Kind[Declared], name: str, before: object) -> None:
        found = self.informers.by_name(kind).get(name)
        if found is None:
            self._is_stale = True
            if before:
                log.info("%s %s has been deleted, so it leaves the policy", kind, name)
            return
        # Our own writes of a status come back as changes too.
        self._is_stale |= not isinstance(before, Declared) or _input_of(before) != _input_of(found)

    def _declarations(self, kind: Kind[Declared]) -> list[Declaration]:
        accepted = {uid: judged.verdict.accepted for uid, judged in self.judged.items()}
        return declarations_of(self.informers.all(kind), accepted)

    def _judge(self, nodes: Sequence[Node], date: float) -> None:
        began_at = time.monotonic()
        self._file_policy = self.policy_file.policy
        teams, reservations = map(self._declarations, _KINDS)
        text = self.policy_file.text
        combined = combine(self._file_policy, text, teams, reservations, nodes, date)
        self.policy = combined.policy
        self.reservations = {
            name: entry
            for name, entry in combined.policy.reservations.items()
            if name not in self._file_policy.reservations
        }
        self.judged = {
            each.metadata.uid: Judged(kind, name, each.metadata.generation, verdicts[name])
            for kind, verdicts in ((TEAMS, combined.teams), (RESERVATIONS, combined.reservations))
            for name, each in self.informers.by_name(kind).items()
        }
        logged = set(self.refusals)
        self.refusals = combined.refusals()
        for refusal in self.refusals:
            if refusal not in logged:
                log.warning("%s", refusal)

        now = time.monotonic()
        outcomes = {judged.verdict.outcome for judged in self.judged.values()}
        self._is_stale = False
        self._recheck_at = now + _RECHECK_CONFLICTS_EVERY if Outcome.CONFLICT in outcomes else None
        # Thousands of objects may be applied one by one, and scheduling has to go on meanwhile.
        self._not_before = now + (now - began_at) * _PAUSE_PER_SECOND_OF_WORK


def _input_of(declared: Declared) -> object:
    """Return all of an object that its verdict depends on."""
    return declared.metadata.uid, declared.metadata.generation, declared.spec_as_written()
