"""This module loads YAML that people wrote, after checking that it is not too large.

A few aliases can expand to more than fits in memory, and the loader is slow on a large file. So the
parser's events are counted before anything is built from them.
"""

import warnings
from collections.abc import Iterable, Iterator
from typing import Any, NamedTuple

from ruamel.yaml import YAML, events
from ruamel.yaml.constructor import DuplicateKeyError, SafeConstructor
from ruamel.yaml.error import YAMLError
from ruamel.yaml.nodes import MappingNode, ScalarNode

from giveway._policy.document import YamlInteger, YamlMapping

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


def load_yaml(text: str, max_value_length: int) -> Any:
    """Return the one document that is not empty, or None. Raises YamlLimitError or YAMLError."""
    loader = YAML(typ="safe", pure=True)
    loader.Constructor = _Constructor
    try:
        with warnings.catch_warnings(action="ignore"):
            try:
                # The parser in C finds 200,000 values in under a second, the other in ten.
                _check_limits(YAML(typ="safe").parse(text), max_value_length)
            except YAMLError:
                # But it refuses some of YAML 1.2, such as {grace: 1:30:00}.
                _check_limits(YAML(typ="safe", pure=True).parse(text), max_value_length)
            documents = [document for document in loader.load_all(text) if document is not None]
    except (YamlLimitError, YAMLError):
        raise
    except Exception as error:
        # On a wrong tag, date or directive, the loader may raise almost any exception.
        raise YAMLError("a tag, a date or a directive is wrong") from error
    return documents[0] if documents else None


def advice_on_syntax(error: YAMLError) -> str:
    """Say what to do about an error, and quote nothing, since the file may hold secrets."""
    if isinstance(error, DuplicateKeyError):
        return "A key may be there only once. Keep one of them."
    if "'\\t'" in str(getattr(error, "problem", "")):
        return "Indent with spaces, not tabs."
    return "Correct the YAML there."


def _check_limits(stream: Iterable[events.Event], max_value_length: int) -> None:
    """Count the file's values, where an alias counts as all that it stands for."""
    stack: list[_OpenCollection] = []
    size_by_anchor: dict[str | None, int] = {}
    values = 0
    has_document = False
    for event in stream:
        if not stack and isinstance(event, events.NodeEvent) and getattr(event, "value", True):
            if has_document:
                raise YamlLimitError("a second document starts here. Join the two.", event)
            has_document = True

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


class _Constructor(SafeConstructor):
    """This is the safe constructor, which also keeps the lines of keys and the text of integers."""

    def mapping(self, node: MappingNode) -> Iterator[YamlMapping]:
        mapping = YamlMapping()
        yield mapping
        self.flatten_mapping(node)
        # The library looks for duplicate keys only in a mapping that merges no other.
        own_pairs = node.value[len(node.merge or ()) :]
        mapping.update(self.construct_mapping(MappingNode(node.tag, own_pairs)))
        lines = (key.start_mark.line + 1 for key, _ in own_pairs)
        mapping.lines = dict(zip(mapping, lines, strict=True))
        mapping.is_in_braces = bool(node.flow_style)
        if node.merge:
            mapping.update(self.construct_mapping(node))

    def integer(self, node: ScalarNode) -> YamlInteger:
        integer = YamlInteger(self.construct_yaml_int(node))
        integer.written = node.value
        return integer


_Constructor.add_constructor("tag:yaml.org,2002:map", _Constructor.mapping)
_Constructor.add_constructor("tag:yaml.org,2002:int", _Constructor.integer)
# A date stays text. YAML would take one with no zone for UTC, and name no line for a wrong one.
_Constructor.add_constructor("tag:yaml.org,2002:timestamp", _Constructor.construct_yaml_str)
