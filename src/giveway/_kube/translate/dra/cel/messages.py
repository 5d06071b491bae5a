"""These are the messages between the scheduler and its child that evaluates selectors."""

from typing import Literal

from msgspec import Struct

Scalar = str | int | bool
Value = Scalar | tuple[Scalar, ...]
Verdict = bool | str
"""Whether a device matches, or else the error that the selector gave for it."""


class DeviceView(Struct, frozen=True, array_like=True, gc=False, cache_hash=True):
    """This is as much of a device as one selector can read. Names have their domain."""

    driver: str
    is_shared: bool
    attributes: tuple[tuple[str, str, Value], ...]
    """Each has its name, the name of its type, and its value."""
    capacity: tuple[tuple[str, int], ...]
    """In thousandths."""


class Question(Struct):
    """This asks which of some devices match a selector."""

    expression: str
    devices: list[DeviceView]


class Fault(Struct, frozen=True):
    """A fault says why a selector cannot be used on any device."""

    kind: Literal["unsupported", "runaway", "not-run"]
    """The last says nothing of the selector, so it is worth another try."""
    text: str


class Answer(Struct):
    """This has the verdicts on as many of a question's first devices as there was time for."""

    verdicts: list[Verdict] = []
    cpu_seconds: float = 0
    fault: Fault | None = None
