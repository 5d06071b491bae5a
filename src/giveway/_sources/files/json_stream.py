"""This module streams JSON, so that a long list of objects is never in memory whole.

ijson is not used. Its errors name no line, it refuses the NaN that `json` reads, and it takes
nearly four times as long once the fields around a list are wanted too.
"""

import gc
import json
import re
from collections.abc import Iterator
from typing import Any, NoReturn

from giveway._sources.files.plain_yaml import MAX_DEPTH
from giveway._sources.files.text_file import TextFile

_SPACE = re.compile(r"\s*")
_SURROGATE = re.compile(r"\\u[dD][89a-fA-F]")
_MAX_TOKEN_LENGTH = 64
"""What the parser reports this near to the end of the buffer may be due to a token cut in two."""
_MAX_ITEM_BYTES = 64 << 20
_MAX_FIELDS = 1000
_STREAMED_LISTS = ("items", "jobs", "nodes", "sinfo")
"""The keys under which Kubernetes and Slurm put their long lists."""


class JsonStream:
    """This parses the outer levels of JSON documents itself, and hands each item to `json`."""

    def __init__(self, file: TextFile, advice: str) -> None:
        self._file = file
        self._advice = advice
        self._chunks = file.chunks()
        self._decoder = json.JSONDecoder()
        self._buffer = ""
        self._position = 0
        self._lines_before_buffer = 0

    def documents(self) -> Iterator[tuple[int, Any]]:
        number = 0
        while opening := self._peek():
            if opening == "[":
                for _ in self._elements("[", "]"):
                    yield number, self._read_value()
            else:
                for part in self._read_object_in_parts():
                    yield number, part
            number += 1

    def _read_object_in_parts(self) -> Iterator[dict[str, Any]]:
        """Yield an object once for each item of its long lists, and once more at its end."""
        fields: dict[str, Any] = {}
        for _ in self._elements("{", "}"):
            key = str(self._read_value())
            self._expect(":")
            if len(fields) >= _MAX_FIELDS:
                self._fail(f"a document has more than {_MAX_FIELDS:,} keys", self._position)
            if key not in _STREAMED_LISTS or self._peek() != "[":
                fields[key] = self._read_value()
                continue
            fields[key] = []
            for _ in self._elements("[", "]"):
                item = self._read_value()
                if key != "items" or "kind" in fields or _states_its_kind(item):
                    yield fields | {key: [item]}
                else:
                    # The item's kind is unknown until the list's own has been read.
                    fields[key].append(item)
        yield fields

    def _elements(self, opening: str, closing: str) -> Iterator[None]:
        """Stop before each element between two brackets, for the caller to read it."""
        self._expect(opening)
        is_first = True
        while self._peek() != closing:
            if not is_first:
                self._expect(",")
            is_first = False
            yield
        self._position += 1

    def _expect(self, character: str) -> None:
        if self._peek() != character:
            self._fail_on_syntax(f"Expecting '{character}'", self._position)
        self._position += 1

    def _peek(self) -> str:
        """Skip white space, and return the next character, or "" at the end of the file."""
        while True:
            if space := _SPACE.match(self._buffer, self._position):
                self._position = space.end()
            if self._position < len(self._buffer) or not self._read_more():
                return self._buffer[self._position : self._position + 1]

    def _read_value(self) -> Any:
        self._peek()
        while True:
            try:
                value, end = self._decoder.raw_decode(self._buffer, self._position)
            except json.JSONDecodeError as error:
                is_near_end = error.pos > len(self._buffer) - _MAX_TOKEN_LENGTH
                may_be_cut = is_near_end or "Unterm" in error.msg
                if not (may_be_cut and self._read_more()):
                    self._fail_on_syntax(error.msg, error.pos)
                continue
            if end < len(self._buffer) - _MAX_TOKEN_LENGTH or not self._read_more():
                self._check(value, end)
                self._position = end
                return value

    def _check(self, value: Any, end: int) -> None:
        """Refuse what `json` accepts, but code that walks or prints the value would fail on."""
        if _is_too_deep(value):
            raise RecursionError
        if _SURROGATE.search(self._buffer, self._position, end):
            try:
                json.dumps(value, ensure_ascii=False).encode()
            except UnicodeEncodeError:
                self._fail_on_syntax("an escape stands for half of a character", self._position)

    def _read_more(self) -> bool:
        """Add text to the buffer, and return whether there was any.

        What is unparsed doubles in size, so that a large item is parsed only a few times.
        """
        unparsed = len(self._buffer) - self._position
        if unparsed > _MAX_ITEM_BYTES:
            self._fail(f"one item is larger than {_MAX_ITEM_BYTES >> 20} MiB", self._position)
        wanted = min(unparsed, _MAX_ITEM_BYTES - unparsed)
        more = ""
        for chunk in self._chunks:
            more += chunk
            if len(more) > wanted:
                break
        if not more:
            return False
        self._lines_before_buffer += self._buffer.count("\n", 0, self._position)
        self._buffer = self._buffer[self._position :] + more
        self._position = 0
        return True

    def _fail_on_syntax(self, cause: str, position: int) -> NoReturn:
        self._fail(f"the JSON is damaged or cut short ({cause})", position)

    def _fail(self, problem: str, position: int) -> NoReturn:
        line = self._lines_before_buffer + self._buffer.count("\n", 0, position) + 1
        self._file.fail(f"{problem}. {self._advice}", line)


def _states_its_kind(item: Any) -> bool:
    return isinstance(item, dict) and bool(item.get("kind"))


def _is_too_deep(value: Any) -> bool:
    # The garbage collector lists what is in dicts and lists many times faster than a loop would.
    level = [value]
    for _ in range(MAX_DEPTH):
        level = gc.get_referents(*level)
        if not level:
            return False
    return True
