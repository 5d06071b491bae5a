"""What is written to the ledger."""

from msgspec import Struct

UNSEEN = "unseen"
"""The ending of a run that was gone when a scheduler next looked."""


class Run(Struct, kw_only=True):
    """One attempt of a job on one machine, or one pod. `gpus` are thousandths, by model.

    A run has its `kin` in common with whatever would take its place.
    """

    key: str
    job: str
    kin: str
    team: str
    user: str
    tier: str
    gpus: dict[str, int]
    node: str
    attempt: int
    checkpoint: str
    submitted_at: float
    waited: float | None
    started_at: float


class Ending(Struct, frozen=True):
    """`redone` and `idle` are seconds: of work that was lost, and before a reclaim."""

    kind: str
    reason: str
    redone: float = 0
    idle: float = 0


class UsageInterval(Struct):
    """A part of a run that one scheduler has watched. The amounts are seconds of it."""

    run: Run
    since: float
    until: float
    borrowed: float = 0
    measured: float = 0
    used: float = 0
    ending: Ending | None = None


class DecisionRow(Struct, frozen=True):
    at: float
    job: str
    team: str
    action: str
    kind: str
    reason: str


class Batch(Struct):
    """`source` names the machine or cluster, which has been watched from `began`.

    With `is_complete`, the source has no other run than those of `stretches`.
    """

    source: str
    began: float
    intervals: list[UsageInterval] = []
    decisions: list[DecisionRow] = []
    facts: dict[str, object] = {}
    is_complete: bool = False
