"""This module fills in what a history does not say of its jobs: teams, tiers and checkpoint modes.

It counts where each value came from, so that a report can list its assumptions.
"""

import hashlib
from collections import Counter, defaultdict
from collections.abc import Mapping
from typing import Generic, NamedTuple, TypeVar

from giveway._model.job import Checkpointing
from giveway._policy.admission import teams_of_namespace
from giveway._policy.schema import Policy
from giveway._protocol.errors import UserError, suggest
from giveway._protocol.units import count_of, show_duration
from giveway._sources.records import HistoryRecord, JobMetadata

T = TypeVar("T")

_NEVER_SAVES = Checkpointing()
_MAX_NAMES_LISTED = 8
_MAX_MODES_LISTED = 5

# Where a value came from, in the words of the report.
_FROM_HISTORY = "from the history"
_FROM_POLICY = "from their QOS, partition or priority class, by the policy"
_MAPPED = "mapped as you asked"
_DRAWN = "assigned at random, as you asked"
_ASSUMED = "assumed, since the history does not say"


class JobOverrides(NamedTuple):
    """These are the user's choices of tiers and checkpoint modes, which replace the history's."""

    tier_of: Mapping[str, str] = {}
    """The tier for a QOS, partition, priority class or team."""
    tiers: Mapping[str, float] = {}
    """The percentage of the jobs to put in each tier, at random."""
    checkpoints: Mapping[str, float] = {}
    """The percentage of the jobs to give each checkpoint mode, at random."""
    seed: int = 0


class _RandomMix(Generic[T]):
    """This assigns values to jobs in given percentages, and `default` to the rest.

    A job's value depends only on its id and the seed, so it is the same in every replay.
    """

    def __init__(self, flag: str, shares: list[tuple[T, float]], default: T, seed: int) -> None:
        total = sum(share for _, share in shares)
        if not total <= 100.001 or any(share < 0 for _, share in shares):
            raise UserError(f"{flag} adds up to {total:g}%. Give percentages of up to 100 in all.")
        if shares and total <= 1 and all(0 < share < 1 for _, share in shares):
            raise UserError(f"{flag} is in per cent, and adds up to {total:g}. Write 40, not 0.4.")
        self._salt = f"{flag}:{seed}:"
        self._shares = shares
        self._default = default

    def draw(self, job_id: str) -> T:
        digest = hashlib.sha256((self._salt + job_id).encode(errors="replace")).digest()
        percentile = 100 * int.from_bytes(digest[:6]) / (1 << 48)
        for value, share in self._shares:
            percentile -= share
            if percentile < 0:
                return value
        return self._default


class Imputer:
    """An Imputer chooses each job's team, tier and checkpoint mode, under one policy."""

    def __init__(self, overrides: JobOverrides, policy: Policy, source: str) -> None:
        self._overrides = overrides
        self._policy = policy
        self._source = source

        self._tier_by_spelling = {tier.name.lower(): tier.name for tier in policy.tiers}
        self._tier_by_spelling |= {tier.name: tier.name for tier in policy.tiers}
        self._mapped_tiers = {
            name.casefold(): self._tier_named(tier, "--tier-of")
            for name, tier in overrides.tier_of.items()
        }
        tiers = [
            (self._tier_named(name, "--tiers"), share) for name, share in overrides.tiers.items()
        ]
        modes = [(_parse_mode(text), share) for text, share in overrides.checkpoints.items()]
        self._tier_mix = _RandomMix("--tiers", tiers, policy.default_tier, overrides.seed)
        self._mode_mix = _RandomMix("--checkpoints", modes, _NEVER_SAVES, overrides.seed)

        self._team_by_spelling = {name.casefold(): name for name in policy.teams}
        self._respelt_teams: dict[str, str] = {}
        self._tier_cache: dict[JobMetadata, tuple[str | None, str]] = {}
        # How many jobs were given each value, by where the value came from. A Counter is slower.
        self._tier_counts: dict[str, dict[str, int]] = defaultdict(lambda: defaultdict(int))
        self._mode_counts: dict[str, dict[Checkpointing, int]] = defaultdict(
            lambda: defaultdict(int)
        )

    def team(self, metadata: JobMetadata) -> str:
        if metadata.queue is not None:
            return self._team_on_kubernetes(namespace=metadata.team, queue=metadata.queue)
        # A spreadsheet may have one team as both Vision and vision.
        written = metadata.team
        team = self._team_by_spelling.setdefault(written.casefold(), written)
        if team == written or written in self._policy.teams:
            return written
        self._respelt_teams[written] = team
        return team

    def tier(self, record: HistoryRecord) -> str:
        found = self._tier_cache.get(record.metadata)
        if found is None:
            found = self._tier_from_metadata(record)
            self._tier_cache[record.metadata] = found
        tier, origin = found
        if tier is None:
            tier = self._tier_mix.draw(record.id)
        self._tier_counts[origin][tier] += 1
        return tier

    def tier_to_escalate_to(self, record: HistoryRecord) -> str | None:
        if not (name := record.escalate_to):
            return None
        place = f"{self._place_of(record)}, escalate"
        return self._mapped_tiers.get(name.casefold()) or self._tier_named(name, place)

    def checkpointing(self, record: HistoryRecord) -> Checkpointing:
        if self._overrides.checkpoints:
            mode = self._mode_mix.draw(record.id)
            origin = _DRAWN
        elif record.metadata.checkpointing is None:
            mode = _NEVER_SAVES
            origin = _ASSUMED
        else:
            mode = record.metadata.checkpointing
            origin = _FROM_HISTORY
        self._mode_counts[origin][mode] += 1
        return mode

    def assumptions(self) -> list[str]:
        """Say which tiers and checkpoint modes the jobs so far were given, and why."""
        return [self._describe_tiers(), self._describe_modes()]

    def notes(self) -> list[str]:
        """Point out the names in --tier-of that match no job, and the teams that were merged."""
        notes = []
        names = {name for metadata in self._tier_cache for name in _mappable_names(metadata)}
        unused = [name for name in self._mapped_tiers if name not in names]
        if unused:
            notes.append(
                f"--tier-of has {count_of(len(unused), 'name')} that no job has: "
                f"{', '.join(unused)}. {suggest(unused[0], sorted(names)[:200])}"
            )
        for written, team in list(self._respelt_teams.items())[:_MAX_NAMES_LISTED]:
            notes.append(f"team {written} is taken to be {team}.")
        return notes

    def _team_on_kubernetes(self, namespace: str, queue: str) -> str:
        if queue in self._policy.teams and not self._policy.children(queue):
            return queue
        return teams_of_namespace(self._policy, namespace)[0]

    def _tier_from_metadata(self, record: HistoryRecord) -> tuple[str | None, str]:
        """Return a job's tier and where it came from. The tier is None if it is to be drawn."""
        metadata = record.metadata
        for name in _mappable_names(metadata):
            if name in self._mapped_tiers:
                return self._mapped_tiers[name], _MAPPED
        if self._overrides.tiers:
            return None, _DRAWN
        if metadata.tier:
            advice = f" Or give --tier-of {metadata.tier[:40]!r}=TIER."
            tier = self._tier_named(metadata.tier, self._place_of(record), advice)
            return tier, _FROM_HISTORY
        if by_policy := _tier_by_policy(self._policy, metadata):
            return by_policy, _FROM_POLICY
        return self._policy.default_tier, _ASSUMED

    def _place_of(self, record: HistoryRecord) -> str:
        place = f"line {record.line}" if record.line else f"job {record.id}"
        return f"{self._source}, {place}"

    def _tier_named(self, name: str, place: str, advice: str = "") -> str:
        """Return the policy's spelling of a tier. An error begins with `place`."""
        if tier := self._tier_by_spelling.get(name) or self._tier_by_spelling.get(name.lower()):
            return tier
        suggestion = suggest(name, (tier.name for tier in self._policy.tiers))
        raise UserError(f"{place}: the policy has no tier {name[:40]!r}. {suggestion}{advice}")

    def _describe_tiers(self) -> str:
        groups = []
        for origin, counts in self._tier_counts.items():
            used = [tier.name for tier in self._policy.tiers if counts[tier.name]]
            listed = ", ".join(f"{counts[name]:,} {name}" for name in used)
            groups.append(f"{listed} ({origin})")
        advice = "Change them with --tiers"
        classes = sorted({name for metadata in self._tier_cache for name in metadata.classes})
        if classes:
            advice += f", or with --tier-of for {list_some(classes, _MAX_NAMES_LISTED)}"
        return f"Tiers of the jobs: {'; '.join(groups)}. {advice}."

    def _describe_modes(self) -> str:
        groups = []
        for origin, counts in self._mode_counts.items():
            commonest = Counter(counts).most_common(_MAX_MODES_LISTED)
            listed = ", ".join(f"{count:,} {_when_it_saves(mode)}" for mode, count in commonest)
            groups.append(f"{listed} ({origin})")
        listed = "; ".join(groups)
        return f"When the jobs save their work: {listed}. Change that with --checkpoints."


def list_some(names: list[str], limit: int) -> str:
    """Join up to `limit` names, as in "a, b and 3 more"."""
    listed = ", ".join(names[:limit])
    return f"{listed} and {len(names) - limit} more" if len(names) > limit else listed


def _tier_by_policy(policy: Policy, metadata: JobMetadata) -> str | None:
    """Return the tier that the policy gives a job's class, by its name or else by its priority."""
    for name in metadata.classes:
        for tier in policy.tiers:
            aliases = (tier.name, f"giveway-{tier.name}", *tier.priority_classes)
            if name.casefold() in map(str.casefold, aliases):
                return tier.name
    if metadata.priority is not None:
        for tier in policy.tiers:
            if tier.min_priority is not None and metadata.priority >= tier.min_priority:
                return tier.name
    return None


def _mappable_names(metadata: JobMetadata) -> list[str]:
    """Return the names by which --tier-of can select a job, in the order that they are tried."""
    return [name.casefold() for name in (metadata.tier, *metadata.classes, metadata.team) if name]


def _parse_mode(text: str) -> Checkpointing:
    try:
        return Checkpointing.parse(text)
    except ValueError as error:
        raise UserError(f"--checkpoints: {error}") from None


def _when_it_saves(mode: Checkpointing) -> str:
    if mode.interval:
        return f"every {show_duration(mode.interval)}"
    return "when told to stop" if mode.on_notice else "never"
