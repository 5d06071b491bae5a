"""This module wraps the values of a YAML document, so that an error can name the line and key."""

import math
import re
from collections.abc import Callable, Iterator, Mapping
from typing import Any, NoReturn

from giveway._protocol.errors import UserError, suggest
from giveway._protocol.quoting import one_line
from giveway._protocol.units import parse_duration, unit_remark

MAX_NUMBER = 1e9
_INT32_LIMIT = 2**31
_TRUE_WORDS = ("true", "yes", "1")
_FALSE_WORDS = ("false", "no", "0")

Readers = Mapping[str, Callable[["Value"], Any]]
"""The keys that a mapping may have, each with the function that reads its value."""


class YamlMapping(dict[Any, Any]):
    """This is a mapping that knows how it was written."""

    lines: dict[Any, int]
    """The line of each key, but for those that came from a YAML merge."""
    is_in_braces: bool


class YamlInteger(int):
    """This is an integer that knows how it was written, since 007 and 2024_1 may be names."""

    written: str


class Value:
    """A Value is a part of a document. Its methods convert it to a type, or raise a UserError."""

    raw: Any
    """What the YAML loader made of it. This is None if it is empty or absent."""
    source: str
    """What messages call the file. This is empty for a value that came from none."""
    line: int
    path: str
    """The keys that lead to it, as in teams.fraud.limit."""
    remarks: list[str]
    """What may not have been meant as it is read. A document's values all add to one list."""

    def __init__(
        self, raw: Any, source: str, line: int = 1, path: str = "", remarks: list[str] | None = None
    ) -> None:
        self.raw = raw
        self.source = source
        self.line = line
        self.path = path
        self.remarks = [] if remarks is None else remarks

    def fail(self, problem: str) -> NoReturn:
        """Raise a UserError that names this value's place."""
        path = f"{self.path}: " if self.path else ""
        place = f"{self.source}, line {self.line}: " if self.source else ""
        raise UserError(place + one_line(path + problem)) from None

    def with_raw(self, raw: Any) -> "Value":
        """Return another value at the same place."""
        return Value(raw, self.source, self.line, self.path, self.remarks)

    @property
    def is_mapping(self) -> bool:
        return isinstance(self.raw, Mapping)

    def items(self) -> Iterator[tuple[str, "Value"]]:
        """Yield a mapping's keys, as they are written, and their values."""
        if self.raw is None:
            return
        if not self.is_mapping:
            self._expected("keys and values, as in 'key: value'")
        # A mapping with a tag, such as !!omap, is of another class.
        lines = self.raw.lines if isinstance(self.raw, YamlMapping) else {}
        is_in_braces = isinstance(self.raw, YamlMapping) and self.raw.is_in_braces
        names = set()
        for key, raw in self.raw.items():
            at_key = Value(key, self.source, lines.get(key, self.line), self.path)
            if raw is None and is_in_braces:
                # YAML reads {default: 2,50} as a price of 2, and a key 50 with no value.
                if isinstance(key, int | float):
                    problem = f"a comma splits a number here, before {key}."
                    self.fail(f"{problem} Write thousands as in 10000, and decimals as in 2.5.")
                # The library takes the colons in {a:, b:} for parts of the keys.
                at_key.raw = key.removesuffix(":") if isinstance(key, str) else key
            name = at_key.name()
            if name in names:
                at_key.fail(f"the key '{name}' is there twice. Keep one of them.")
            names.add(name)
            path = f"{self.path}.{name}".lstrip(".")
            yield name, Value(raw, self.source, at_key.line, path, self.remarks)

    def get(self, key: str) -> "Value":
        """Return the value under a key. An absent one is empty, and has this value's place."""
        by_written_key = dict(self.items())
        if key in by_written_key:
            return by_written_key[key]
        by_key = {normalise_key(written): value for written, value in by_written_key.items()}
        return by_key.get(key) or self.with_raw(None)

    def fields(self, readers: Readers) -> dict[str, Any]:
        """Read each key's value with its reader. A key with no value counts as absent."""
        fields = {}
        for written, value in self.items():
            key = normalise_key(written)
            at_key = Value(None, self.source, value.line, self.path)
            if key not in readers:
                advice = "Put a space after the colon." if ":" in key else suggest(key, readers)
                at_key.fail(f"unknown key '{written}'. {advice}")
            if key in fields:
                at_key.fail(f"the key '{key}' is there twice. Keep one of them.")
            if value.raw is not None:
                fields[key] = readers[key](value)
        return fields

    def name(self) -> str:
        if isinstance(self.raw, bool) or not isinstance(self.raw, str | int):
            self._expected("a name (put it in quotes if it is one)")
        name = self.raw.written if isinstance(self.raw, YamlInteger) else str(self.raw).strip()
        if not name or not name.isprintable():
            self.fail(f"{name!r} is not a usable name. Use printable characters.")
        return name

    def names(self) -> tuple[str, ...]:
        if not isinstance(self.raw, list):
            self._expected("a list, as in [one, two]")
        return tuple(self.with_raw(raw).name() for raw in self.raw)

    def flag(self) -> bool:
        word = str(self.raw).lower() if isinstance(self.raw, str | int) else ""
        if word not in _TRUE_WORDS + _FALSE_WORDS:
            self._expected("true or false")
        return word in _TRUE_WORDS

    def number(self) -> float:
        """Return a number that is not negative. It may have a decimal comma, as in 2,50."""
        raw = self.raw
        if isinstance(raw, str) and re.fullmatch(r"[0-9]+,[0-9]{1,2}", raw):
            raw = raw.replace(",", ".")
        try:
            number = math.nan if isinstance(raw, bool) else float(raw)
        except (TypeError, ValueError, OverflowError):
            number = math.nan
        if not 0 <= number <= MAX_NUMBER:
            self._expected("a number from 0 to 1,000,000,000")
        return number

    def integer(self) -> int:
        if isinstance(self.raw, bool) or not isinstance(self.raw, int):
            self._expected("a whole number")
        if not -_INT32_LIMIT <= self.raw < _INT32_LIMIT:
            self._expected("a whole number that fits in 32 bits")
        return int(self.raw)

    def duration(self) -> float:
        """Return a duration in seconds."""
        if isinstance(self.raw, Mapping | list):
            self._expected("a duration such as 30m")
        if remark := unit_remark(str(self.raw)):
            self.remarks.append(f"{self.path}: {remark}")
        try:
            return parse_duration(str(self.raw))
        except ValueError as error:
            self.fail(str(error))

    def _expected(self, what: str) -> NoReturn:
        if isinstance(self.raw, list):
            found = "a list"
        elif self.is_mapping:
            found = "keys and values"
        else:
            found = f"'{str(self.raw)[:60]}'"
        self.fail(f"expected {what}, but found {found}.")


def normalise_key(written: str) -> str:
    """Turn `maxGrace`, `Max-Grace` and `MAX_GRACE` all into `max_grace`."""
    return re.sub(r"(?<=[a-z])(?=[A-Z])|-", "_", written).lower()
