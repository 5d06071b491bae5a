"""A Check is the result of looking at one thing on the machine."""

from enum import StrEnum

from msgspec import Struct


class Outcome(StrEnum):
    """An Outcome says how a check went. Only a failure makes `giveway doctor` fail."""

    OK = "ok"
    SKIPPED = "skipped"
    WARNING = "warning"
    FAILED = "failed"


class Check(Struct, frozen=True):
    """A Check says what was found, and what to do about it."""

    kind: str
    """What was checked, for programs. docs/admin/doctor.md lists the kinds."""
    outcome: Outcome
    found: str
    advice: str | None = None
    gpu: int | None = None
    """The number of the GPU or slice that it is about, as `giveway status` has it."""
