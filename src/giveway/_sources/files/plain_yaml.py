"""YAML as programs write it, read quickly.

A general loader takes seconds for each megabyte. This one builds plain data from the C parser's
events, with no tags and no aliases, a few of which can stand for more than fits in memory.
"""

import re
from collections.abc import Iterator
from typing import Any

from ruamel.yaml import YAML, events

DEEPEST = 200
_WORDS = {"": None, "~": None, "null": None, "true": True, "false": False}
_NUMBER = re.compile(r"-?(0|[1-9][0-9]{0,30})(\.[0-9]+)?")


class AliasError(ValueError):
    pass


def documents_of(text: str) -> Iterator[Any]:
    """Too deep a one is a `RecursionError`, as in `json`."""
    open_ones: list[list[Any]] = [[]]
    for event in YAML(typ="safe").parse(text):
        kind = type(event)
        if kind is events.ScalarEvent:
            open_ones[-1].append(event.value if event.style else _plain(event.value))
        elif kind in (events.MappingStartEvent, events.SequenceStartEvent):
            open_ones.append([])
            if len(open_ones) > DEEPEST + 1:
                raise RecursionError
        elif kind is events.MappingEndEvent:
            items = open_ones.pop()
            open_ones[-1].append(dict(zip(map(_key, items[::2]), items[1::2], strict=True)))
        elif kind is events.SequenceEndEvent:
            items = open_ones.pop()
            open_ones[-1].append(items)
        elif kind is events.DocumentEndEvent:
            yield open_ones[0].pop()
        elif kind is events.AliasEvent:
            raise AliasError


def _key(raw: object) -> str:
    """As text, keys within keys would double in length at each level."""
    if isinstance(raw, dict | list):
        raise ValueError("a key is not a word")
    return str(raw)


def _plain(text: str) -> object:
    if number := _NUMBER.fullmatch(text):
        return float(text) if number[2] else int(text)
    return _WORDS.get(text, text)
