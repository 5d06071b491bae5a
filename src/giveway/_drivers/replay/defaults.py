"""Giving jobs the teams, tiers and checkpoint habits that a history lacks, and saying so."""

import hashlib
from collections import Counter
from collections.abc import Mapping
from typing import Generic, NamedTuple, TypeVar

from giveway._model.job import Checkpointing
from giveway._policy.admission import teams_of_namespace
from giveway._policy.schema import Policy
from giveway._protocol.errors import UserError, suggest
from giveway._protocol.units import count_of, show_duration
from giveway._sources.records import HistoryRecord, JobMetadata

T = TypeVar("T")

_NEVER = Checkpointing()
_CLASSES_NAMED = 8


class JobOverrides(NamedTuple):
    """`tiers` and `checkpoints` are per cents of the jobs, and replace the history's own."""

    tier_of: Mapping[str, str] = {}
    tiers: Mapping[str, float] = {}
    checkpoints: Mapping[str, float] = {}
    seed: int = 0


class _Mix(Generic[T]):
    """A job's lot depends on its name alone, so that it is the same in every replay."""

    def __init__(self, flag: str, shares: list[tuple[T, float]], rest: T, seed: int) -> None:
        total = sum(share for _, share in shares)
        if not total <= 100.001 or any(share < 0 for _, share in shares):
            raise UserError(f"{flag} adds up to {total:g}%. Give per cents that make 100 at most.")
        if shares and total <= 1 and all(0 < share < 1 for _, share in shares):
            raise UserError(f"{flag} is in per cent, and adds up to {total:g}. Write 40, not 0.4.")
        self._salt, self._shares, self._rest = f"{flag}:{seed}:", shares, rest

    def draw(self, job_id: str) -> T:
        digest = hashlib.sha256((self._salt + job_id).encode(errors="replace")).digest()
        lot = 100 * int.from_bytes(digest[:6]) / (1 << 48)
        for value, share in self._shares:
            if (lot := lot - share) < 0:
                return value
        return self._rest


class Imputer:
    def __init__(self, assumed: JobOverrides, policy: Policy, source: str) -> None:
        self._assumed, self._policy, self._source = assumed, policy, source
        self._names = {tier.name.lower(): tier.name for tier in policy.tiers}
        self._names |= {tier.name: tier.name for tier in policy.tiers}
        self._mapped = {
            k.casefold(): self._tier_named(v, "--tier-of") for k, v in assumed.tier_of.items()
        }
        tiers = [(self._tier_named(name, "--tiers"), n) for name, n in assumed.tiers.items()]
        try:
            habits = [(Checkpointing.parse(text), n) for text, n in assumed.checkpoints.items()]
        except ValueError as error:
            raise UserError(f"--checkpoints: {error}") from None
        self._tier_mix = _Mix("--tiers", tiers, policy.default_tier, assumed.seed)
        self._habit_mix = _Mix("--checkpoints", habits, _NEVER, assumed.seed)
        self._spellings = {name.casefold(): name for name in policy.teams}
        self._respelt: dict[str, str] = {}
        self._known: dict[JobMetadata, tuple[str | None, str]] = {}
        self._tiers: dict[str, Counter[str]] = {}
        self._habits: dict[str, Counter[Checkpointing]] = {}

    def team(self, marks: JobMetadata) -> str:
        if marks.queue is None:
            # A spreadsheet has one team as Vision and as vision.
            team = self._spellings.setdefault(marks.team.casefold(), marks.team)
            team = marks.team if marks.team in self._policy.teams else team
            self._respelt |= {marks.team: team} if team != marks.team else {}
            return team
        is_team = marks.queue in self._policy.teams and not self._policy.children(marks.queue)
        return marks.queue if is_team else teams_of_namespace(self._policy, marks.team)[0]

    def tier(self, record: HistoryRecord) -> str:
        if record.metadata not in self._known:
            self._known[record.metadata] = self._tier_by_marks(record)
        tier, how = self._known[record.metadata]
        tier = tier or self._tier_mix.draw(record.id)
        self._tiers.setdefault(how, Counter())[tier] += 1
        return tier

    def habit(self, record: HistoryRecord) -> Checkpointing:
        habit, how = record.metadata.checkpointing, "as the history has it"
        if self._assumed.checkpoints:
            habit, how = self._habit_mix.draw(record.id), "drawn at random, as asked"
        elif habit is None:
            habit, how = _NEVER, "assumed, since the history does not say"
        self._habits.setdefault(how, Counter())[habit] += 1
        return habit

    def assumptions(self) -> list[str]:
        """Of the jobs that have been asked about."""
        order = [tier.name for tier in self._policy.tiers]
        tiers = "; ".join(
            ", ".join(f"{counts[name]:,} {name}" for name in order if counts[name]) + f" ({how})"
            for how, counts in self._tiers.items()
        )
        habits = "; ".join(
            ", ".join(f"{n:,} {_saves(habit)}" for habit, n in counts.most_common(5)) + f" ({how})"
            for how, counts in self._habits.items()
        )
        seen = sorted({name for marks in self._known for name in marks.classes})
        more = f" and {len(seen) - _CLASSES_NAMED} more" * (len(seen) > _CLASSES_NAMED)
        by_class = f", or --tier-of for {', '.join(seen[:_CLASSES_NAMED])}{more}" * bool(seen)
        return [
            f"Tiers of the jobs: {tiers}. Vary them with --tiers{by_class}.",
            f"When the jobs save their work: {habits}. Vary that with --checkpoints.",
        ]

    def notes(self) -> list[str]:
        seen = {name for marks in self._known for name in _names_of(marks)}
        unused = [name for name in self._mapped if name not in seen]
        mend = suggest(unused[0], sorted(seen)[:200]) if unused else ""
        said = f"--tier-of has {count_of(len(unused), 'name')} of no job: {', '.join(unused)}."
        respelt = [f"team {a} is taken to be {b}." for a, b in self._respelt.items()]
        return [f"{said} {mend}"] * bool(unused) + respelt[:_CLASSES_NAMED]

    def _tier_by_marks(self, record: HistoryRecord) -> tuple[str | None, str]:
        marks, tiers = record.metadata, self._policy.tiers
        if mapped := next(filter(None, map(self._mapped.get, _names_of(marks))), None):
            return mapped, "mapped as asked"
        if self._assumed.tiers:
            return None, "drawn at random, as asked"
        if marks.tier:
            place = f"line {record.line}" if record.line else f"job {record.id}"
            more = f" Or give --tier-of {marks.tier[:40]!r}=TIER."
            tier = self._tier_named(marks.tier, f"{self._source}, {place}", more)
            return tier, "as the history has it"
        by_name = (
            tier.name
            for name in marks.classes
            for tier in tiers
            for own in (tier.name, f"giveway-{tier.name}", *tier.priority_classes)
            if name.casefold() == own.casefold()
        )
        by_value = (
            tier.name
            for tier in tiers
            if marks.priority is not None
            and tier.min_priority is not None
            and marks.priority >= tier.min_priority
        )
        if found := next(by_name, None) or next(by_value, None):
            return found, "by the policy, from their QOS, partition or priority class"
        return self._policy.default_tier, "assumed, since the history does not say"

    def _tier_named(self, name: str, place: str, more: str = "") -> str:
        if found := self._names.get(name) or self._names.get(name.lower()):
            return found
        mend = suggest(name, (tier.name for tier in self._policy.tiers))
        raise UserError(f"{place}: the policy has no tier {name[:40]!r}. {mend}{more}")


def _names_of(marks: JobMetadata) -> list[str]:
    return [name.casefold() for name in (marks.tier, *marks.classes, marks.team) if name]


def _saves(habit: Checkpointing) -> str:
    if habit.interval:
        return f"every {show_duration(habit.interval)}"
    return "when told to stop" if habit.on_notice else "never"
