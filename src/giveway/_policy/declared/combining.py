"""This module adds to a policy file the teams and reservations that are declared outside it.

Each declaration is judged by the file's rules, but by itself, so that a wrong one harms no other:

- A name that the file has is the file's.
- A change that is wrong, or does not go with the rest, is refused. What was last accepted stays.
- A team that was accepted may cease to go with the rest, as when its parent is deleted. It then
  does without the key at fault, and keeps its guarantee.
"""

import contextlib
from collections.abc import Callable, Mapping, Sequence
from enum import StrEnum
from functools import lru_cache
from typing import Any, Generic, NamedTuple, TypeVar

import msgspec
from msgspec.structs import replace

from giveway._model.resources import WHOLE, Node
from giveway._policy.calendar_advice import past_warnings, unknown_team_warnings
from giveway._policy.clashes import new_clash
from giveway._policy.document import Value, YamlInteger, normalise_key
from giveway._policy.load import Fields, parse_document, read_section, with_defaults
from giveway._policy.reservations import complete_reservation
from giveway._policy.schema import (
    MAX_RESERVATIONS,
    MAX_TEAMS,
    CalendarEntry,
    Policy,
    Team,
    TeamDefaults,
)
from giveway._policy.team_faults import TeamFault, team_faults
from giveway._protocol.errors import UserError
from giveway._protocol.quoting import with_full_stop

MAX_SPEC_BYTES = 100_000
_MAX_PROBLEM_LENGTH = 800

T = TypeVar("T")

Spec = dict[str, Any]
"""The keys of a team or of a reservation, as they would be written in the file."""


class Declaration(NamedTuple):
    """A declaration is one team or one reservation that is not in the file."""

    name: str
    spec: Spec
    accepted: Spec | None = None
    """The spec that was last accepted under this name."""


class Outcome(StrEnum):
    """An outcome says whether a spec is in force, and if not, why. Users see these words."""

    ACCEPTED = "Accepted"
    INVALID = "Invalid"
    CONFLICT = "Conflict"
    IN_POLICY_FILE = "InPolicyFile"


class Verdict(NamedTuple):
    """A verdict says what has become of a declaration."""

    outcome: Outcome
    message: str
    accepted: Spec | None
    """What to pass as `accepted` the next time."""
    in_force: Spec | None


class Combined(NamedTuple):
    """This is the policy that a file and some declarations amount to, with the verdicts by name."""

    policy: Policy
    file_text: str
    teams: dict[str, Verdict]
    reservations: dict[str, Verdict]

    def refusals(self) -> list[str]:
        """Return a sentence on each declaration that is not in force as it is written."""
        return [
            f"{kind} '{name}' is refused: {verdict.message}"
            for kind, verdicts in (("Team", self.teams), ("Reservation", self.reservations))
            for name, verdict in verdicts.items()
            if verdict.outcome is not Outcome.ACCEPTED
        ]


def combine(
    policy: Policy,
    file_text: str,
    teams: Sequence[Declaration],
    reservations: Sequence[Declaration],
    nodes: Sequence[Node],
    now: float,
) -> Combined:
    """Add declarations, which come oldest first, to the `policy` that `file_text` states."""
    team_trials = {each.name: _Trial(each, _read_team) for each in teams}
    entry_trials = {each.name: _Trial(each, _read_reservation) for each in reservations}
    if team_trials:
        policy = _with_teams(policy, _teams_in(file_text), team_trials)
    if entry_trials:
        policy = _with_reservations(policy, entry_trials, nodes, now)
        _remark_on_slips(policy, entry_trials, now)
    return Combined(
        policy,
        file_text,
        {name: trial.verdict() for name, trial in team_trials.items()},
        {name: trial.verdict() for name, trial in entry_trials.items()},
    )


def accepted_reservations(reservations: Sequence[Declaration]) -> dict[str, CalendarEntry]:
    """Return the reservations as they were last accepted, which a changed file must respect."""
    return _in_force(
        {
            name: _Trial(Declaration(name, accepted), _read_reservation)
            for name, _, accepted in reservations
            if accepted is not None
        }
    )


class _Trial(Generic[T]):
    """A trial follows one declaration down from its spec to what can be in force of it."""

    def __init__(self, declaration: Declaration, read: Callable[[str, Value], T]) -> None:
        self.name, self._declared, self.accepted = declaration
        self.spec: Spec | None = None
        """What is being tried."""
        self.value: T | None = None
        """What that reads as."""
        self._read = read
        self._outcome = Outcome.ACCEPTED
        self._problem = ""
        self._remarks: list[str] = []
        self._exceptions: list[str] = []
        try:
            self._try(self._declared)
        except UserError as error:
            self.refuse(Outcome.INVALID, str(error))

    @property
    def is_new(self) -> bool:
        """Whether what is being tried has not been accepted before."""
        return self._outcome is Outcome.ACCEPTED and self._declared != self.accepted

    def refuse(self, outcome: Outcome, problem: str) -> None:
        """Go back to what was last accepted."""
        self._note(outcome, problem)
        self._go_back_to(self.accepted)

    def leave_out(self, outcome: Outcome, problem: str, accepted: Spec | None = None) -> None:
        self._note(outcome, problem)
        self.accepted = accepted
        self._try(None)

    def override(self, problem: str, key: str, value: object, exception: str) -> None:
        """Replace one key of what is being tried."""
        self._note(Outcome.CONFLICT, problem)
        self._exceptions.append(exception)
        spec = {each: old for each, old in (self.spec or {}).items() if normalise_key(each) != key}
        self._go_back_to(spec if value is None else spec | {key: value})

    def remark(self, text: str) -> None:
        self._remarks.append(text)

    def verdict(self) -> Verdict:
        if self._outcome is Outcome.ACCEPTED:
            message = " ".join(["It is in force.", *self._remarks])
            return Verdict(self._outcome, _abridged(message), self._declared, self.spec)
        effect = "It is not in force."
        if self.spec is not None:
            but = f", but {' and '.join(self._exceptions)}" if self._exceptions else ""
            effect = f"What was last accepted stays in force{but}."
        message = f"{with_full_stop(_abridged(self._problem))} {effect}"
        return Verdict(self._outcome, message, self.accepted, self.spec)

    def _note(self, outcome: Outcome, problem: str) -> None:
        # The first problem is that of the spec as it is written.
        if self._outcome is Outcome.ACCEPTED:
            self._outcome, self._problem = outcome, problem

    def _go_back_to(self, spec: Spec | None) -> None:
        # If even this cannot be read, nothing is in force, and the verdict says so.
        with contextlib.suppress(UserError):
            self._try(spec)

    def _try(self, spec: Spec | None) -> None:
        self.spec = self.value = None
        if spec is not None:
            document = Value(spec, "", path="spec", remarks=self._remarks)
            if len(msgspec.json.encode(spec)) > MAX_SPEC_BYTES:
                document.fail(f"it is larger than {MAX_SPEC_BYTES:,} bytes. Shorten it.")
            self.value = self._read(self.name, document)
            self.spec = spec


def _abridged(text: str) -> str:
    return text if len(text) <= _MAX_PROBLEM_LENGTH else f"{text[:_MAX_PROBLEM_LENGTH]}..."


def _in_force(trials: Mapping[str, _Trial[T]]) -> dict[str, T]:
    return {name: trial.value for name, trial in trials.items() if trial.value is not None}


def _keep_to(room: int, trials: Mapping[str, _Trial[T]], problem: str) -> None:
    """Leave out the declarations for which there is no room, and first those that are new."""
    tried = [trial for trial in trials.values() if trial.spec is not None]
    for trial in sorted(tried, key=lambda trial: trial.accepted is None)[room:]:
        trial.leave_out(Outcome.CONFLICT, problem, trial.accepted)


# Teams.


class _FileTeams(NamedTuple):
    """These are a file's teams before they get its defaults, which depends on who is a parent."""

    specs: dict[str, Value]
    stated: dict[str, Fields]
    defaults: Fields


@lru_cache(maxsize=1)
def _teams_in(file_text: str) -> _FileTeams:
    document = parse_document(file_text, "policy")
    specs = dict(document.get("teams").items())
    stated = {name: read_section(spec, Team) for name, spec in specs.items()}
    return _FileTeams(specs, stated, read_section(document.get("team_defaults"), TeamDefaults))


def _read_team(_name: str, spec: Value) -> Fields:
    return read_section(spec, Team)


def _with_teams(policy: Policy, file: _FileTeams, trials: dict[str, _Trial[Fields]]) -> Policy:
    for name in trials.keys() & file.specs.keys():
        # If the team then leaves the file while its declaration is wrong, it stays as it was.
        as_in_file = _plain(file.specs[name]) or {}
        problem = "the policy file has a team of this name. Remove it there, or delete this."
        trials[name].leave_out(Outcome.IN_POLICY_FILE, problem, as_in_file)
    _keep_to(MAX_TEAMS - len(file.specs), trials, f"there are {MAX_TEAMS:,} teams. Merge some.")
    while True:
        stated = with_defaults(file.stated | _in_force(trials), file.defaults)
        combined = replace(policy, teams=msgspec.convert(stated, dict[str, Team]))
        mended: set[str] = set()
        for fault in team_faults(combined):
            if mended.isdisjoint((fault.team, *fault.others)):
                mended.add(_mend(fault, combined, trials))
        if not mended:
            return combined


def _mend(fault: TeamFault, policy: Policy, trials: dict[str, _Trial[Fields]]) -> str:
    """Take one declaration that has a part in a fault a step down, and return its name."""
    parties = [
        trials[name]
        for name in (*fault.others, fault.team)
        if name in trials and trials[name].spec is not None
    ]
    # The file is valid by itself, so every fault has a party.
    trial = next((each for each in reversed(parties) if each.is_new), parties[-1])
    path = "spec" if trial.name == fault.team else f"with it, teams.{fault.team}"
    problem = f"{path}.{fault.key}: {fault.problem}"
    if trial.is_new:
        trial.refuse(Outcome.CONFLICT, problem)
    elif fault.key == "parent" or trial.name != fault.team:
        trial.override(problem, "parent", None, "with no parent")
    elif fault.key == "limit":
        guaranteed = sum((policy.team(trial.name).guarantee or {}).values()) / WHOLE
        trial.override(problem, "limit", guaranteed, "with its guarantee as its limit")
    else:
        # An empty value, unlike none, is not filled in from `team_defaults`.
        empty: object = [] if fault.key == "queues" else {}
        trial.override(problem, fault.key, empty, f"with no {fault.key}")
    return trial.name


def _plain(value: Value) -> Any:
    """Return a part of the file as JSON would have it."""
    if value.is_mapping:
        return {key: _plain(each) for key, each in value.items()}
    if isinstance(value.raw, list):
        return [_plain(value.with_raw(each)) for each in value.raw]
    if isinstance(value.raw, YamlInteger):
        is_name = value.raw.written.isdecimal() and value.raw.written.startswith("0")
        return value.raw.written if is_name else int(value.raw)
    return value.raw


# Reservations.


def _read_reservation(name: str, spec: Value) -> CalendarEntry:
    fields = complete_reservation(name, read_section(spec, CalendarEntry), spec)
    if fields.get("on_trace_clock"):
        spec.get("start").fail("only a replay takes a number. Write it like 2027-01-12T14:00Z.")
    return msgspec.convert(fields, CalendarEntry)


def _with_reservations(
    policy: Policy, trials: dict[str, _Trial[CalendarEntry]], nodes: Sequence[Node], now: float
) -> Policy:
    of_file = policy.reservations
    for name in trials.keys() & of_file.keys():
        problem = "the policy file has a reservation of this name. Remove it there, or delete this."
        trials[name].leave_out(Outcome.IN_POLICY_FILE, problem)
    problem = f"there are {MAX_RESERVATIONS} reservations. Delete those that are over."
    _keep_to(MAX_RESERVATIONS - len(of_file), trials, problem)
    while True:
        entries = of_file | _in_force(trials)
        new = {name: trial for name, trial in trials.items() if trial.is_new}
        settled = {name: entry for name, entry in entries.items() if name not in new}
        # A change of words alone brings no clash, even on a fleet that has shrunk since.
        before = accepted_reservations([Declaration(n, {}, t.accepted) for n, t in new.items()])
        clash = new_clash(settled | before, entries, nodes, now)
        if clash is None:
            return replace(policy, reservations=entries)
        youngest = next(name for name in reversed(new) if name in clash.names)
        new[youngest].refuse(Outcome.CONFLICT, str(clash))


def _remark_on_slips(policy: Policy, trials: dict[str, _Trial[CalendarEntry]], now: float) -> None:
    """Tell of a reservation that is valid, but may well keep GPUs for nobody."""
    for name, entry in _in_force(trials).items():
        alone = replace(policy, reservations={name: entry})
        for warning in (*unknown_team_warnings(alone), *past_warnings(alone, now)):
            trials[name].remark(f"But {warning}")
