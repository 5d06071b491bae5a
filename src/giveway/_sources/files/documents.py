"""The JSON or YAML documents of a file. A long list in JSON is never in memory whole."""

import gc
import json
import re
from collections.abc import Collection, Iterator
from typing import Any, NoReturn

from ruamel.yaml.error import YAMLError

from giveway._sources.files import plain_yaml
from giveway._sources.files.text_file import TextFile

_SPACE = re.compile(r"\s*")
_LONGEST_TOKEN = 64
_LARGEST_ITEM = 64 << 20
_LARGEST_YAML_MIB = 256
_MOST_FIELDS = 1000
_LONG_LISTS = ("items", "jobs", "nodes", "sinfo")
_SURROGATE = re.compile(r"\\u[dD][89a-fA-F]")


def is_json(file: TextFile) -> bool:
    return re.match(r'\{\s*["}]|\[\s*[][{]|[{[]\s*$', file.head) is not None


def read_documents(file: TextFile, how: str) -> Iterator[tuple[int, Any]]:
    """Each with its number. `how` says how to make a right file.

    One with a long list comes many times, with a part of the list and the fields before it.
    """
    try:
        if is_json(file):
            yield from _Json(file, how).documents()
        else:
            text = file.whole(_LARGEST_YAML_MIB, "Save it as JSON, which is read in pieces.")
            yield from enumerate(filter(None, plain_yaml.documents_of(text)))
    except RecursionError:
        file.fail(f"it is nested too deeply, past {plain_yaml.DEEPEST} levels. {how}")
    except plain_yaml.AliasError:
        file.fail(f"it has YAML aliases. {how}")
    except (YAMLError, ValueError) as error:
        mark = getattr(error, "problem_mark", None)
        file.fail(f"this is neither JSON nor YAML. {how}", mark.line + 1 if mark else None)


def items_of(document: Any) -> Iterator[Any]:
    """What is in Kubernetes' lists. In the API server's own, only the list names the kind."""
    if isinstance(document, list):
        for each in document:
            yield from items_of(each)
    elif isinstance(document, dict) and "items" in document:
        kind = str(document.get("kind", "")).removesuffix("List")
        typed = {"kind": kind, "apiVersion": document.get("apiVersion", "")} if kind else {}
        for each in items_of(document["items"] or []):
            yield typed | each if isinstance(each, dict) else each
    else:
        yield document


def dig(raw: Any, *keys: str) -> Any:
    for key in keys:
        raw = raw.get(key) if isinstance(raw, dict) else None
    return raw


def list_at(raw: Any, *keys: str) -> list[Any]:
    return found if isinstance(found := dig(raw, *keys), list) else []


def has_key(file: TextFile, keys: Collection[str]) -> bool:
    return any(re.search(rf'(?m)(^[ -]*|"){key}"?\s*:', file.head) for key in keys)


class _Json:
    def __init__(self, file: TextFile, how: str) -> None:
        self._file, self._how, self._pieces = file, how, file.pieces()
        self._text, self._at, self._lines_gone = "", 0, 0
        self._decoder = json.JSONDecoder()

    def documents(self) -> Iterator[tuple[int, Any]]:
        number = 0
        while first := self._peek():
            if first == "[":
                yield from ((number, self._value()) for _ in self._members("[]"))
            else:
                yield from ((number, part) for part in self._parts())
            number += 1

    def _parts(self) -> Iterator[dict[str, Any]]:
        fields: dict[str, Any] = {}
        for _ in self._members("{}"):
            key = str(self._value())
            self._expect(":")
            if len(fields) >= _MOST_FIELDS:
                self._refuse(f"a document has more than {_MOST_FIELDS:,} keys", self._at)
            if key not in _LONG_LISTS or self._peek() != "[":
                fields[key] = self._value()
                continue
            fields[key] = []
            for _ in self._members("[]"):
                item = self._value()
                if key != "items" or "kind" in fields or dig(item, "kind"):
                    yield fields | {key: [item]}
                else:
                    fields[key].append(item)
        yield fields

    def _members(self, brackets: str) -> Iterator[None]:
        self._expect(brackets[0])
        is_first = True
        while self._peek() != brackets[1]:
            if not is_first:
                self._expect(",")
            is_first = False
            yield
        self._at += 1

    def _expect(self, mark: str) -> None:
        if self._peek() != mark:
            self._fail(f"Expecting '{mark}'", self._at)
        self._at += 1

    def _peek(self) -> str:
        while True:
            self._at = space.end() if (space := _SPACE.match(self._text, self._at)) else self._at
            if self._at < len(self._text) or not self._read_more():
                return self._text[self._at : self._at + 1]

    def _value(self) -> Any:
        self._peek()
        while True:
            try:
                value, end = self._decoder.raw_decode(self._text, self._at)
            except json.JSONDecodeError as error:
                is_cut = error.pos > len(self._text) - _LONGEST_TOKEN or "Unterm" in error.msg
                if not (is_cut and self._read_more()):
                    self._fail(error.msg, error.pos)
                continue
            if end < len(self._text) - _LONGEST_TOKEN or not self._read_more():
                self._check(value, end)
                self._at = end
                return value

    def _check(self, value: Any, end: int) -> None:
        """For what the parser lets by, and whoever walks or prints the value would fail on."""
        if _is_too_deep(value):
            raise RecursionError
        if _SURROGATE.search(self._text, self._at, end):
            try:
                json.dumps(value, ensure_ascii=False).encode()
            except UnicodeEncodeError:
                self._fail("an escape stands for half of a character", self._at)

    def _read_more(self) -> bool:
        """As much again, so that a large item is parsed only a few times."""
        left, more = len(self._text) - self._at, ""
        if left > _LARGEST_ITEM:
            self._refuse(f"one item is larger than {_LARGEST_ITEM >> 20} MiB", self._at)
        while len(more) <= min(left, _LARGEST_ITEM - left) and (piece := next(self._pieces, "")):
            more += piece
        if more:
            self._lines_gone += self._text.count("\n", 0, self._at)
            self._text, self._at = self._text[self._at :] + more, 0
        return bool(more)

    def _fail(self, cause: str, at: int) -> NoReturn:
        self._refuse(f"not whole JSON ({cause})", at)

    def _refuse(self, problem: str, at: int) -> NoReturn:
        line = self._lines_gone + self._text.count("\n", 0, at) + 1
        self._file.fail(f"{problem}. {self._how}", line)


def _is_too_deep(value: Any) -> bool:
    """The collector lists what is in dicts and lists many times faster than a loop would."""
    level = [value]
    for _ in range(plain_yaml.DEEPEST):
        level = gc.get_referents(*level)
        if not level:
            break
    return bool(level)
