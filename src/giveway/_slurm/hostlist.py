"""This module expands Slurm's host lists, such as `gpu[01-03,7],login`."""

import itertools
import math
import re
from typing import NamedTuple

from giveway._protocol.quoting import quoted
from giveway._protocol.units import MAX_NODE_NAME_LENGTH, MAX_NODES

TOO_MANY_NODES = f"there are more than {MAX_NODES:,} nodes."
_RANGE = re.compile("([0-9]{1,18})(?:-([0-9]{1,18}))?")
_ONE_NAME = re.compile(rf"[^,[]{{1,{MAX_NODE_NAME_LENGTH}}}")


class _Range(NamedTuple):
    """This is one range of numbers within brackets, such as 01-03."""

    numbers: range
    width: int
    """How many digits each number is padded to with zeros."""

    @property
    def max_digits(self) -> int:
        return max(self.width, len(str(self.numbers[-1])))


def expand_hostlist(hostlist: str) -> list[str]:
    """Return each name. Raises ValueError, before making them, if they would be too many."""
    if _ONE_NAME.fullmatch(hostlist):
        return [hostlist]  # Most jobs are on one node, and a poll has thousands.
    names: list[str] = []
    for pattern in re.findall(r"(?:[^,[]+|\[[^]]*\]?)+", hostlist):
        # Plain text and the contents of brackets alternate.
        parts = re.split(r"\[([0-9,-]+)\]", pattern)
        if "[" in "".join(parts):
            raise ValueError(f"the list of nodes {quoted(pattern)} is cut short.")
        brackets = [list(map(_parse_range, part.split(","))) for part in parts[1::2]]

        digits = sum(max(span.max_digits for span in bracket) for bracket in brackets)
        if sum(map(len, parts[::2])) + digits > MAX_NODE_NAME_LENGTH:
            raise ValueError(f"{quoted(pattern)} is longer than {MAX_NODE_NAME_LENGTH} characters.")
        count = math.prod(sum(len(span.numbers) for span in bracket) for bracket in brackets)
        if len(names) + count > MAX_NODES:
            raise ValueError(TOO_MANY_NODES)

        choices = [[part] for part in parts]
        choices[1::2] = map(_padded_numbers, brackets)
        names += map("".join, itertools.product(*choices))
    return names


def _parse_range(text: str) -> _Range:
    if match := _RANGE.fullmatch(text):
        first, last = match.groups()
        if numbers := range(int(first), int(last or first) + 1):
            return _Range(numbers, len(first))
    raise ValueError(f"{quoted(text)} is not a range of nodes, such as 01-08.")


def _padded_numbers(bracket: list[_Range]) -> list[str]:
    return [str(number).zfill(span.width) for span in bracket for number in span.numbers]
