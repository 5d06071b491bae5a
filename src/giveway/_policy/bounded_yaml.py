"""This module loads YAML that people wrote, after checking that it is not too large.

A few aliases can expand to more than fits in memory, and the loader is slow on a large file. So the
parser's events are counted before anything is built from them.
"""

import warnings
from collections.abc import Iterable
from typing import Any, NamedTuple

from ruamel.yaml import YAML, events
from ruamel.yaml.error import YAMLError

_MAX_VALUES = 200_000
_MAX_DEPTH = 50


class YamlLimitError(Exception):
    """A document exceeds a limit. The message quotes none of it, since it may hold secrets."""

    def __init__(self, problem: str, event: events.Event) -> None:
        super().__init__(problem)
        self.line: int = event.start_mark.line + 1


class _OpenCollection(NamedTuple):
    """This is a list or a mapping whose end the parser has not reached."""

    anchor: str | None
    values_before: int


def load_yaml(text: str, loader: YAML, max_value_length: int) -> Any:
    """Return the document. Raises YamlLimitError or YAMLError."""
    try:
        with warnings.catch_warnings(action="ignore"):
            try:
                _check_limits(YAML(typ="safe").parse(text), max_value_length)
            except YAMLError:
                # The C parser refuses some of YAML 1.2, which the loader accepts.
                _check_limits(YAML(typ="safe", pure=True).parse(text), max_value_length)
            return loader.load(text)
    except (YamlLimitError, YAMLError):
        raise
    except Exception as error:
        # On a wrong tag, date or directive, the loader may raise almost any exception.
        raise YAMLError("a tag, a date or a directive is wrong") from error


def _check_limits(stream: Iterable[events.Event], max_value_length: int) -> None:
    """Count the document's values, where an alias counts as all that it stands for."""
    stack: list[_OpenCollection] = []
    size_by_anchor: dict[str | None, int] = {}
    values = 0
    for event in stream:
        if isinstance(event, events.AliasEvent):
            if any(collection.anchor == event.anchor for collection in stack):
                problem = "an alias refers to something that contains it."
                raise YamlLimitError(f"{problem} Remove it.", event)
            values += size_by_anchor.get(event.anchor, 1)
        elif isinstance(event, events.ScalarEvent):
            if len(event.value) > max_value_length:
                problem = f"a value is longer than {max_value_length:,} characters."
                raise YamlLimitError(f"{problem} Check the quotes.", event)
            values += 1
            size_by_anchor[event.anchor] = 1
        elif isinstance(event, events.CollectionStartEvent):
            stack.append(_OpenCollection(event.anchor, values))
            values += 1
        elif isinstance(event, events.CollectionEndEvent):
            collection = stack.pop()
            size_by_anchor[collection.anchor] = values - collection.values_before

        if len(stack) > _MAX_DEPTH:
            problem = f"it nests more than {_MAX_DEPTH} deep."
            raise YamlLimitError(f"{problem} Check the brackets.", event)
        if values > _MAX_VALUES:
            problem = f"it has more than {_MAX_VALUES:,} keys and values, with aliases written out."
            raise YamlLimitError(f"{problem} Shorten it.", event)
