"""A YAML document whose values know their place, so that every error can name it."""

import math
import re
from collections.abc import Callable, Iterator, Mapping
from typing import Any, NoReturn

from ruamel.yaml import YAML
from ruamel.yaml.error import MarkedYAMLError, YAMLError

from giveway._policy.bounded_yaml import YamlLimitError, load_yaml
from giveway._protocol.errors import UserError, suggest
from giveway._protocol.quoting import one_line
from giveway._protocol.units import parse_duration

_LARGEST_NUMBER = 1e9
_LARGEST_INTEGER = 2**31
_LONGEST_VALUE = 1000


def _as_key(written: str) -> str:
    """`maxGrace`, `Max-Grace` and `MAX_GRACE` are all `max_grace`."""
    return re.sub(r"(?<=[a-z])(?=[A-Z])|-", "_", written).lower()


class Value:
    def __init__(self, raw: Any, source: str, line: int = 1, path: str = "") -> None:
        self.raw, self.source, self.line, self.path = raw, source, line, path

    @classmethod
    def parse(cls, text: str, source: str) -> "Value":
        try:
            return cls(load_yaml(text, YAML(), _LONGEST_VALUE), source)
        except YamlLimitError as error:
            cls(None, source, error.line).fail(str(error))
        except MarkedYAMLError as error:
            mark = error.problem_mark or error.context_mark
            problem = str(error.problem).split(" with value ")[0]
            mend = "Keep one of them." if "duplicate" in problem else "Mend the YAML there."
            if "'\\t'" in problem:
                mend = "Indent with spaces, not tabs."
            cls(None, source, mark.line + 1).fail(f"{problem}. {mend}")
        except YAMLError as error:
            cause = str(error).splitlines()[0]
            raise UserError(f"{source}: not valid YAML ({cause}). Mend it.") from None

    def fail(self, problem: str) -> NoReturn:
        path = f"{self.path}: " if self.path else ""
        raise UserError(f"{self.source}, line {self.line}: {one_line(path + problem)}") from None

    def _expected(self, what: str) -> NoReturn:
        if isinstance(self.raw, Mapping | list):
            found = "a list" if isinstance(self.raw, list) else "keys and values"
        else:
            found = f"'{str(self.raw)[:60]}'"
        self.fail(f"expected {what}, but found {found}.")

    @property
    def is_mapping(self) -> bool:
        return isinstance(self.raw, Mapping)

    def items(self) -> Iterator[tuple[str, "Value"]]:
        if self.raw is None:
            return
        if not self.is_mapping:
            self._expected("keys and values, as in 'key: value'")
        # Keys that came from a YAML merge have no line of their own.
        lines = self.raw.lc.data or {}
        for key, raw in self.raw.items():
            line = lines[key][0] + 1 if key in lines else self.line
            if raw is None and isinstance(key, int | float) and self.raw.fa.flow_style():
                self.fail(f"a comma cuts a number here, before {key}. Write it with a point.")
            name = Value(key, self.source, line, self.path).name()
            yield name, Value(raw, self.source, line, f"{self.path}.{name}".lstrip("."))

    def get(self, key: str) -> "Value":
        """The value under a key. An absent one is empty, and has this value's place."""
        found = dict(self.items())
        value = found.get(key) or {_as_key(name): each for name, each in found.items()}.get(key)
        return value or Value(None, self.source, self.line, self.path)

    def fields(self, readers: Mapping[str, Callable[["Value"], Any]]) -> dict[str, Any]:
        """Each key's value through its reader. Keys left empty count as absent."""
        found = {}
        for written, value in self.items():
            key, here = _as_key(written), Value(None, self.source, value.line, self.path)
            if key not in readers:
                mend = "Put a space after the colon." if ":" in key else suggest(key, readers)
                here.fail(f"unknown key '{written}'. {mend}")
            if key in found:
                here.fail(f"the key '{key}' is there twice. Keep one of them.")
            if value.raw is not None:
                found[key] = readers[key](value)
        return found

    def name(self) -> str:
        if isinstance(self.raw, bool) or not isinstance(self.raw, str | int):
            self._expected("a name (put it in quotes if it is one)")
        name = str(self.raw).strip()
        if not name or not name.isprintable():
            self.fail(f"{name!r} is not a usable name. Use printable characters.")
        return name

    def names(self) -> tuple[str, ...]:
        if not isinstance(self.raw, list):
            self._expected("a list, as in [one, two]")
        return tuple(Value(raw, self.source, self.line, self.path).name() for raw in self.raw)

    def flag(self) -> bool:
        word = str(self.raw).lower() if isinstance(self.raw, str | int) else ""
        if word not in ("true", "yes", "1", "false", "no", "0"):
            self._expected("true or false")
        return word in ("true", "yes", "1")

    def number(self) -> float:
        raw = self.raw
        if isinstance(raw, str) and re.fullmatch(r"[0-9]+,[0-9]{1,2}", raw):
            raw = raw.replace(",", ".")
        try:
            number = math.nan if isinstance(raw, bool) else float(raw)
        except (TypeError, ValueError, OverflowError):
            number = math.nan
        if not 0 <= number <= _LARGEST_NUMBER:
            self._expected("a number from 0 to 1,000,000,000")
        return number

    def integer(self) -> int:
        if isinstance(self.raw, bool) or not isinstance(self.raw, int):
            self._expected("a whole number")
        if not -_LARGEST_INTEGER <= self.raw < _LARGEST_INTEGER:
            self._expected("a whole number of 32 bits")
        return int(self.raw)

    def duration(self) -> float:
        if isinstance(self.raw, Mapping | list):
            self._expected("a duration such as 30m")
        try:
            return parse_duration(str(self.raw))
        except ValueError as error:
            self.fail(str(error))
