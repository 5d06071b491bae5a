"""This module is a fast reader of YAML that programs wrote, such as kubectl's.

A general loader takes seconds for each megabyte. This one builds plain data from the C parser's
events. It ignores tags and refuses aliases, a few of which can expand to more than fits in memory.
"""

import re
from collections.abc import Iterator
from typing import Any

from ruamel.yaml import YAML, events

MAX_DEPTH = 200
_CONSTANTS = {"": None, "~": None, "null": None, "true": True, "false": False}
_NUMBER = re.compile(r"-?(0|[1-9][0-9]{0,30})(\.[0-9]+)?")


class AliasError(ValueError):
    """The text has a YAML alias."""


def parse_documents(text: str) -> Iterator[Any]:
    """Yield each document. One that nests too deeply raises RecursionError, as in `json`."""
    # The items so far of each collection that is open. A mapping's keys and values alternate.
    stack: list[list[Any]] = [[]]
    for event in YAML(typ="safe").parse(text):
        kind = type(event)
        if kind is events.ScalarEvent:
            stack[-1].append(event.value if event.style else _parse_unquoted(event.value))
        elif kind in (events.MappingStartEvent, events.SequenceStartEvent):
            stack.append([])
            if len(stack) > MAX_DEPTH + 1:
                raise RecursionError
        elif kind is events.MappingEndEvent:
            items = stack.pop()
            stack[-1].append(dict(zip(map(_as_key, items[::2]), items[1::2], strict=True)))
        elif kind is events.SequenceEndEvent:
            items = stack.pop()
            stack[-1].append(items)
        elif kind is events.DocumentEndEvent:
            yield stack[0].pop()
        elif kind is events.AliasEvent:
            raise AliasError


def _as_key(raw: object) -> str:
    # Turned into text, collections nested as keys would double in length at each level.
    if isinstance(raw, dict | list):
        raise ValueError("a key is not a word")
    return str(raw)


def _parse_unquoted(text: str) -> object:
    if number := _NUMBER.fullmatch(text):
        return float(text) if number[2] else int(text)
    return _CONSTANTS.get(text, text)
