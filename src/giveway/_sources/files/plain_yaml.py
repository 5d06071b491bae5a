"""This module is a fast reader of YAML that programs wrote, such as kubectl's.

The library's safe load takes four times as long, and five times the memory. This one builds plain
data from the C parser's events. It ignores tags and refuses aliases, which kubectl never writes.
"""

import re
from collections.abc import Iterator
from typing import Any, NamedTuple

from ruamel.yaml import YAML, events
from ruamel.yaml.error import MarkedYAMLError, YAMLError

from giveway._protocol.quoting import quoted

MAX_DEPTH = 200
_CONSTANTS = {"": None, "~": None, "null": None, "true": True, "false": False}
_NUMBER = re.compile(r"-?(0|[1-9][0-9]{0,30})(\.[0-9]+)?")


class YamlError(Exception):
    """The text cannot be read. The message says why."""

    def __init__(self, problem: str, mark: Any = None) -> None:
        super().__init__(problem)
        self.line: int | None = mark.line + 1 if mark else None


class _OpenCollection(NamedTuple):
    """This is a list or a mapping whose end the parser has not reached."""

    items: list[Any]
    """Its items so far. A mapping's keys and values alternate."""
    marks: list[Any]
    """Where each item starts."""


def parse_documents(text: str) -> Iterator[Any]:
    """Yield each document. One that nests too deeply raises RecursionError, as in `json`."""
    try:
        yield from _build(YAML(typ="safe").parse(text))
    except MarkedYAMLError as error:
        mark = error.problem_mark
        is_at_tab = text[mark.index : mark.index + 1] == "\t"
        cause = "it is indented with a tab" if is_at_tab else error.problem
        raise YamlError(f"this is neither JSON nor YAML, or is cut short ({cause})", mark) from None
    except (YAMLError, ValueError):
        raise YamlError("this is neither JSON nor YAML (it has a forbidden character)") from None


def _build(stream: Iterator[events.Event]) -> Iterator[Any]:
    stack = [_OpenCollection([], [])]
    for event in stream:
        items, marks = stack[-1]
        if isinstance(event, events.ScalarEvent):
            items.append(event.value if event.style else _parse_unquoted(event.value))
            marks.append(event.start_mark)
        elif isinstance(event, events.CollectionStartEvent):
            marks.append(event.start_mark)
            stack.append(_OpenCollection([], []))
            if len(stack) > MAX_DEPTH + 1:
                raise RecursionError
        elif isinstance(event, events.CollectionEndEvent):
            stack.pop()
            is_mapping = isinstance(event, events.MappingEndEvent)
            stack[-1].items.append(_as_mapping(items, marks) if is_mapping else items)
        elif isinstance(event, events.DocumentEndEvent):
            marks.pop()
            yield items.pop()
        elif isinstance(event, events.AliasEvent):
            raise YamlError("it has YAML aliases", event.start_mark)


def _as_mapping(items: list[Any], marks: list[Any]) -> dict[str, Any]:
    mapping: dict[str, Any] = {}
    for key, value, mark in zip(items[::2], items[1::2], marks[::2], strict=True):
        # Turned into text, collections nested as keys would double in length at each level.
        if isinstance(key, (dict, list)):
            raise YamlError("this is neither JSON nor YAML (a key is not a word)", mark)
        if mapping.setdefault(str(key), value) is not value and mapping[str(key)] != value:
            problem = f"the key {quoted(str(key))} is there twice."
            raise YamlError(f"{problem} If two outputs were joined, put --- between them", mark)
    return mapping


def _parse_unquoted(text: str) -> object:
    if number := _NUMBER.fullmatch(text):
        return float(text) if number[2] else int(text)
    return _CONSTANTS.get(text, text)
