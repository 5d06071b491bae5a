"""This module chooses the devices of one node that meet some tasks' claims.

It searches depth first, one device at a time, and tries the best candidate first: one that is free
already, then one near those chosen so far, and then one that leaves the most room for later jobs.
"""

import itertools
from collections import Counter
from collections.abc import Container, Generator, Hashable, Iterable, Iterator, Mapping, Sequence
from typing import NamedTuple

from giveway._engine.cluster.identities import part_taken
from giveway._engine.cluster.resources import DeviceTypes, Resources
from giveway._model.claims import AttributeRule, ClaimedDevice, DeviceOffer, DeviceSize
from giveway._model.resources import Node, Task

_MOST_STEPS = 4000
_MOST_DEVICES = 256
"""The search makes one nested call for each device, and Python allows about a thousand."""
_MOST_SOLUTIONS_COMPARED = 8


class _Candidate(NamedTuple):
    """A _Candidate is an offer that could be taken if nothing else were."""

    offer: DeviceOffer
    number: int | None
    """That of its GPU among the node's devices."""


class _Need(NamedTuple):
    """A _Need is the devices of one size that one request of one task wants."""

    task: int
    choice: str
    devices: int
    candidates: list[_Candidate]
    rules: list[AttributeRule]


_Location = tuple[str, ...]
_Chosen = list[tuple[_Need, _Candidate]]


class ClaimSearch:
    """A ClaimSearch is made for one question about one node. It gives up after many steps."""

    def __init__(
        self,
        node: Node,
        numbers: Mapping[str, int],
        types: DeviceTypes,
        free: Resources,
        models: Container[str],
        free_sooner: Resources | None = None,
    ) -> None:
        """`numbers` has the node's GPUs by id. Only those with a type of these `models` serve."""
        self._node = node
        self._numbers = numbers
        self._types = types
        self._free = free
        self._models = models
        self._free_sooner = free_sooner
        self._needs: list[_Need] = []
        self._chosen: _Chosen = []
        self._gpus_left = list(free.devices)
        self._consumed: dict[str, int] = {}
        self._free_at: Counter[_Location] = Counter()
        """How many candidates there are at each location."""
        self._uses: dict[str, Hashable] = {}
        """A cache of `_uses_of`."""
        self._steps_left = _MOST_STEPS

    @property
    def has_given_up(self) -> bool:
        """Whether it has stopped at its bound, so that it may have missed a valid choice."""
        return self._steps_left <= 0

    def devices_for(
        self, tasks: Sequence[Task], *, best: bool
    ) -> list[tuple[ClaimedDevice, ...]] | None:
        """Return each task's devices, or None. Without `best`, any valid choice will do."""
        for position, task in enumerate(tasks):
            if task.claims and not self._add_needs(position, task):
                return None
        if not self._needs:
            return [() for _ in tasks]
        if len(self._needs) > 1 and self._is_plainly_too_much():
            return None
        if sum(need.devices for need in self._needs) > _MOST_DEVICES:
            self._steps_left = 0
            return None
        # The request with the least to choose from goes first, so that dead ends show early.
        self._needs.sort(key=lambda need: len(need.candidates) - need.devices)
        offers = {each.offer.device: each.offer for need in self._needs for each in need.candidates}
        self._free_at.update(offer.location for offer in offers.values() if offer.location)

        has_a_choice = best and self._free_at and sum(need.devices for need in self._needs) > 1
        solutions = itertools.islice(
            self._solutions(), _MOST_SOLUTIONS_COMPARED if has_a_choice else 1
        )
        found = list(solutions)
        if not found:
            return None
        claimed: list[list[ClaimedDevice]] = [[] for _ in tasks]
        for need, (offer, _) in min(found, key=self._demerit) if len(found) > 1 else found[0]:
            device = ClaimedDevice(
                need.choice, offer.device, offer.gpu, offer.share, offer.consumes, offer.profile
            )
            claimed[need.task].append(device)
        return [tuple(devices) for devices in claimed]

    # What there is to choose from.

    def _add_needs(self, position: int, task: Task) -> bool:
        """Add a task's requests, and say whether each has enough candidates."""
        claims = task.claims
        assert claims is not None
        for choice, resolution in zip(claims.choices, claims.resolved, strict=True):
            offers = self._node.offers.get(choice.key, ())
            rules = [rule for rule in claims.rules if choice.name in rule.choices]
            by_size: dict[DeviceSize | None, list[DeviceOffer]] = {}
            for offer in offers:
                by_size.setdefault(self._size_of(offer), []).append(offer)
            wanted: Counter[DeviceSize | None] = Counter(resolution.sizes)
            if others := (choice.count or len(offers)) - len(resolution.sizes):
                wanted[None] = others
            if not offers or others < 0:
                return False
            for size, count in wanted.items():
                alike = by_size.get(size, ())
                candidates = [each for offer in alike if (each := self._candidate(offer, rules))]
                if len(candidates) < count:
                    return False
                self._needs.append(_Need(position, choice.name, count, candidates, rules))
        return True

    def _size_of(self, offer: DeviceOffer) -> DeviceSize | None:
        if not offer.gpu:
            return None
        return part_taken(self._node.devices[self._numbers[offer.gpu]], offer).size

    def _is_plainly_too_much(self) -> bool:
        """Count what the needs want together, since the search would try every way to fail."""
        needs = self._needs
        wanted = sum(need.devices * need.candidates[0].offer.share for need in needs)
        gpus = {each.number for need in needs for each in need.candidates}
        if wanted > sum(self._gpus_left[number] for number in gpus if number is not None):
            return True
        for task, rule in {(need.task, rule) for need in needs for rule in need.rules}:
            bound = [need for need in needs if need.task == task and rule in need.rules]
            values = [_values(rule, need.candidates) for need in bound]
            if rule.distinct:
                if len(set.union(*values)) < sum(need.devices for need in bound):
                    return True
            elif not set.intersection(*values):
                return True
        return False

    def _candidate(self, offer: DeviceOffer, rules: list[AttributeRule]) -> _Candidate | None:
        number = self._numbers[offer.gpu] if offer.gpu else None
        if number is not None:
            kind = self._types[number]
            if kind is None or kind.model not in self._models:
                return None
        if rules and any(rule.attribute not in offer.attributes for rule in rules):
            return None
        candidate = _Candidate(offer, number)
        return candidate if self._has_room_for(candidate) else None

    def _has_room_for(self, candidate: _Candidate) -> bool:
        offer, number = candidate
        if number is not None and self._gpus_left[number] < offer.share:
            return False
        for name, amount in offer.consumes:
            if amount > self._free.extended.get(name, 0) - self._consumed.get(name, 0):
                return False
        return True

    # The search.

    def _solutions(self) -> Iterator[_Chosen]:
        """Yield one solution for each different first device that has any."""
        first = self._needs[0]
        for others in self._take_each(first, first.devices, first.candidates):
            if solution := self._complete(0, first.devices - 1, others):
                yield solution

    def _complete(self, at: int, missing: int, candidates: list[_Candidate]) -> _Chosen | None:
        """Choose `missing` more of these candidates for the need `at`, and meet all later needs."""
        if not missing:
            at += 1
            if at == len(self._needs):
                return list(self._chosen)
            missing = self._needs[at].devices
            candidates = self._needs[at].candidates
        solution = None
        choices = self._take_each(self._needs[at], missing, candidates)
        for others in choices:
            if solution := self._complete(at, missing - 1, others):
                break
        choices.close()
        return solution

    def _take_each(
        self, need: _Need, missing: int, candidates: list[_Candidate]
    ) -> Generator[list[_Candidate], None, None]:
        """Take each candidate in turn, and yield those that have not been tried yet."""
        usable = [each for each in candidates if self._may_take(need, each)]
        if any(len(_values(rule, usable)) < missing for rule in need.rules if rule.distinct):
            return
        so_far = Counter(each.offer.location for _, each in self._chosen)
        usable.sort(key=lambda candidate: self._order(candidate, so_far))
        tried: set[Hashable] = set()
        for position, candidate in enumerate(usable[: max(0, len(usable) - missing + 1)]):
            if self.has_given_up:
                return
            if tried and self._look_of(candidate) in tried:
                continue
            self._steps_left -= 1
            self._count(candidate, +1)
            self._chosen.append((need, candidate))
            try:
                yield usable[position + 1 :]
            finally:
                self._chosen.pop()
                self._count(candidate, -1)
            tried.add(self._look_of(candidate))

    def _may_take(self, need: _Need, candidate: _Candidate) -> bool:
        if self._chosen and not self._has_room_for(candidate):
            return False
        for rule in need.rules:
            value = candidate.offer.attributes[rule.attribute]
            for other_need, other in self._chosen:
                is_bound = other_need.task == need.task and other_need.choice in rule.choices
                if is_bound and (other.offer.attributes[rule.attribute] == value) == rule.distinct:
                    return False
        return True

    def _count(self, candidate: _Candidate, change: int) -> None:
        offer, number = candidate
        if number is not None:
            self._gpus_left[number] -= change * offer.share
        for name, amount in offer.consumes:
            self._consumed[name] = self._consumed.get(name, 0) + change * amount

    def _look_of(self, candidate: _Candidate) -> Hashable:
        """Return what tells a candidate from one that would lead to the same dead ends."""
        offer, number = candidate
        if offer.device not in self._uses:
            self._uses[offer.device] = self._uses_of(candidate)
        left = None if number is None else self._gpus_left[number]
        return offer.location, left, self._is_busy(candidate), self._uses[offer.device]

    def _uses_of(self, candidate: _Candidate) -> Hashable:
        """Describe how it could serve each need. One that is tied to others is like no other."""
        offer, number = candidate
        uses = []
        for position, need in enumerate(self._needs):
            for other, other_number in need.candidates:
                if other.device == offer.device:
                    if other.consumes not in ((), ((offer.device, 1),)):
                        return offer.device
                    values = [other.attributes[rule.attribute] for rule in need.rules]
                    uses.append((position, other.share, len(other.consumes), *values))
                elif number is not None and other_number == number:
                    return offer.device
        return tuple(uses)

    # Which is better.

    def _order(
        self, candidate: _Candidate, so_far: Mapping[_Location, int]
    ) -> tuple[bool, int, int, int, _Location]:
        """`so_far` says how many of the devices that have been chosen are at each location."""
        offer, number = candidate
        location = offer.location
        nearness = sum(count * _nearness(location, other) for other, count in so_far.items())
        left = 0 if number is None else self._gpus_left[number]
        return self._is_busy(candidate), -nearness, left, self._free_at.get(location, 0), location

    def _is_busy(self, candidate: _Candidate) -> bool:
        """Say whether a job that is stopping still has it."""
        sooner = self._free_sooner
        if sooner is None:
            return False
        offer, number = candidate
        if number is not None and sooner.devices[number] < offer.share:
            return True
        return any(amount > sooner.extended.get(name, 0) for name, amount in offer.consumes)

    def _demerit(self, solution: _Chosen) -> tuple[int, int, int, int]:
        locations = [candidate.offer.location for _, candidate in solution]
        links = list(itertools.starmap(_nearness, itertools.combinations(locations, 2)))
        busy = sum(self._is_busy(candidate) for _, candidate in solution)
        room = sum(self._free_at[location] for location in set(locations))
        # The worst link sets the pace of a ring, so it counts before the others.
        return busy, -min(links), -sum(links), room


def _values(rule: AttributeRule, candidates: Iterable[_Candidate]) -> set[str]:
    return {candidate.offer.attributes[rule.attribute] for candidate in candidates}


def _nearness(one: _Location, other: _Location) -> int:
    """Count the levels of the node that two devices share."""
    return sum(own == theirs != "" for own, theirs in zip(one, other, strict=False))
