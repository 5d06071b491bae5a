"""This module has sets of a sweep's task numbers, which people write as in `1-40,50,60-70:2`."""

from __future__ import annotations

import re
from collections.abc import Collection, Iterable, Iterator

from giveway._protocol.quoting import quoted

MOST_TASKS = 100_000
HIGHEST_TASK = 1_000_000

_FEWEST_FOR_A_STEP = 5
_RANGE = r"([0-9]{1,18})(?:-([0-9]{1,18})(?::([0-9]{1,18}))?)?"


class TaskNumbers:
    """TaskNumbers is a set that does not change. It takes a bit for each number, not an object."""

    __slots__ = ("_bits",)

    def __init__(self, bits: int = 0) -> None:
        self._bits = bits

    @classmethod
    def of(cls, numbers: Collection[int]) -> TaskNumbers:
        bits = bytearray((max(numbers, default=0) >> 3) + 1)
        for number in numbers:
            bits[number >> 3] |= 1 << (number & 7)
        return cls(int.from_bytes(bits, "little"))

    @classmethod
    def parse(cls, text: str) -> TaskNumbers:
        """Read numbers and ranges, with commas between them. An empty text is the empty set."""
        ranges = [_parse_range(part.strip()) for part in text.split(",")] if text else []
        if sum(map(len, ranges)) > HIGHEST_TASK + 1:
            raise ValueError(f"{quoted(text)} names the same tasks again and again")
        digits = bytearray(b"0" * max((each.stop for each in ranges), default=1))
        for each in ranges:
            digits[each.start : each.stop : each.step] = b"1" * len(each)
        return cls(int(digits[::-1], 2))

    @classmethod
    def union(cls, sets: Iterable[TaskNumbers]) -> TaskNumbers:
        bits = 0
        for each in sets:
            bits |= each._bits
        return cls(bits)

    @property
    def first(self) -> int:
        return (self._bits & -self._bits).bit_length() - 1

    def adding(self, number: int) -> TaskNumbers:
        return TaskNumbers(self._bits | 1 << number)

    def without(self, number: int) -> TaskNumbers:
        return TaskNumbers(self._bits & ~(1 << number))

    def _runs(self) -> Iterator[range]:
        """Yield each run of numbers that follow each other."""
        for match in re.finditer("1+", f"{self._bits:b}"[::-1]):
            yield range(*match.span())

    def __iter__(self) -> Iterator[int]:
        for run in self._runs():
            yield from run

    def __str__(self) -> str:
        ranges: list[range] = []
        for run in self._runs():
            last = ranges[-1] if ranges else None
            if last and len(run) == 1 and len(last) == 1:
                ranges[-1] = range(last.start, run.stop, run.start - last.start)
            elif last and len(run) == 1 and run.start == last[-1] + last.step:
                ranges[-1] = range(last.start, run.stop, last.step)
            else:
                ranges.append(run)
        return ",".join(map(_show_range, ranges))

    def __repr__(self) -> str:
        return f"<tasks {self}>"

    def __len__(self) -> int:
        return self._bits.bit_count()

    def __bool__(self) -> bool:
        return bool(self._bits)

    def __contains__(self, number: int) -> bool:
        return bool(self._bits >> number & 1)

    def __and__(self, other: TaskNumbers) -> TaskNumbers:
        return TaskNumbers(self._bits & other._bits)

    def __or__(self, other: TaskNumbers) -> TaskNumbers:
        return TaskNumbers(self._bits | other._bits)

    def __sub__(self, other: TaskNumbers) -> TaskNumbers:
        return TaskNumbers(self._bits & ~other._bits)


def task_id(sweep_id: str, numbers: int | TaskNumbers) -> str:
    """Return the id of a task, as in `7.3`, or of several, as in `7.3-10`."""
    return f"{sweep_id}.{numbers}"


def split_task_id(job_id: str) -> tuple[str, str]:
    """Return the two parts of an id such as `7.3`. For a job or a sweep, the second is empty."""
    sweep_id, _, numbers = job_id.partition(".")
    return sweep_id, numbers


def _show_range(numbers: range) -> str:
    if numbers.step == 1 and len(numbers) > 1:
        return f"{numbers[0]}-{numbers[-1]}"
    if len(numbers) >= _FEWEST_FOR_A_STEP:
        return f"{numbers[0]}-{numbers[-1]}:{numbers.step}"
    return ",".join(map(str, numbers))


def _parse_range(text: str) -> range:
    match = re.fullmatch(_RANGE, text)
    if not match:
        raise ValueError(f"{quoted(text)} is not a task's number, or a range such as 1-40")
    first = int(match[1])
    last = int(match[2] or first)
    step = int(match[3] or 1)
    if last < first or not step:
        raise ValueError(f"the range {quoted(text)} is empty")
    numbers = range(first, last + 1, step)
    if last > HIGHEST_TASK:
        raise ValueError(
            f"a sweep has at most {MOST_TASKS:,} tasks, with numbers up to {HIGHEST_TASK:,}, "
            f"and {quoted(text)} goes past that"
        )
    return numbers
