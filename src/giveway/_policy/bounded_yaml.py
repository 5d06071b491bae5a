"""YAML as people write it, with anchors and merges, measured before anything is built from it.

A few aliases can stand for more than fits in memory, and the loader is slow on a large file.
"""

import warnings
from collections.abc import Iterable
from typing import Any, NamedTuple

from ruamel.yaml import YAML, events
from ruamel.yaml.error import YAMLError

_MOST_VALUES = 200_000
_DEEPEST = 50


class YamlLimitError(Exception):
    """Its words quote nothing of the file, which may hold secrets."""

    def __init__(self, problem: str, event: events.Event) -> None:
        super().__init__(problem)
        self.line: int = event.start_mark.line + 1


class _Open(NamedTuple):
    anchor: str | None
    values_before: int


def load_yaml(text: str, loader: YAML, longest_value: int) -> Any:
    """Raises PastALimit or YAMLError."""
    try:
        with warnings.catch_warnings(action="ignore"):
            try:
                _measure(YAML(typ="safe").parse(text), longest_value)
            except YAMLError:
                # The quick parser refuses some of YAML 1.2, which the loader takes.
                _measure(YAML(typ="safe", pure=True).parse(text), longest_value)
            return loader.load(text)
    except (YamlLimitError, YAMLError):
        raise
    except Exception as error:
        # On a wrong tag, date or directive, the loader fails in whatever way Python does.
        raise YAMLError("a tag, a date or a directive is wrong") from error


def _measure(stream: Iterable[events.Event], longest_value: int) -> None:
    """An alias counts as all that it stands for."""
    open_ones: list[_Open] = []
    sizes: dict[str | None, int] = {}
    values = 0
    for event in stream:
        if isinstance(event, events.AliasEvent):
            if any(each.anchor == event.anchor for each in open_ones):
                raise YamlLimitError(
                    "an alias stands for something that holds it. Remove it.", event
                )
            values += sizes.get(event.anchor, 1)
        elif isinstance(event, events.ScalarEvent):
            if len(event.value) > longest_value:
                said = f"a value is longer than {longest_value:,} characters. Check the quotes."
                raise YamlLimitError(said, event)
            values, sizes[event.anchor] = values + 1, 1
        elif isinstance(event, events.CollectionStartEvent):
            open_ones.append(_Open(event.anchor, values))
            values += 1
        elif isinstance(event, events.CollectionEndEvent):
            anchor, values_before = open_ones.pop()
            sizes[anchor] = values - values_before
        if len(open_ones) > _DEEPEST:
            raise YamlLimitError(f"it nests more than {_DEEPEST} deep. Check the brackets.", event)
        if values > _MOST_VALUES:
            said = f"it has more than {_MOST_VALUES:,} keys and values, with aliases written out."
            raise YamlLimitError(f"{said} Shorten it.", event)
