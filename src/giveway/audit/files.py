"""Saved files, each known by what is in it: Kubernetes objects, or DCGM's values."""

import json
import re
import sys
import time
import zlib
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from ruamel.yaml.error import YAMLError

from giveway.audit.objects import Objects
from giveway.protocol.errors import UserError
from giveway.protocol.text import decode_text
from giveway.sources import plain_yaml
from giveway.sources.telemetry import snapshots
from giveway.sources.telemetry.snapshots import Sample

_LARGEST = 1 << 30
_GZIP = b"\x1f\x8b"
_HOW = "Save it with: kubectl get nodes,pods -A -o json"


class Saved:
    """`at` is when the newest of the files was written."""

    def __init__(self) -> None:
        self.objects = Objects()
        self.samples: list[Sample] = []
        self.has_telemetry = False
        self.at = 0.0

    def read(self, name: str) -> None:
        try:
            with sys.stdin.buffer if name == "-" else Path(name).open("rb") as file:
                content = file.read(_LARGEST + 1)
            is_file = name != "-" and Path(name).is_file()
            self.at = max(self.at, Path(name).stat().st_mtime if is_file else time.time())
        except OSError as error:
            raise UserError(f"{name}: {error.strerror}. Name a file to read.") from None
        self.take(content, "standard input" if name == "-" else name)

    def take(self, content: bytes, source: str) -> None:
        text = decode_text(_unzipped(content, source)).strip()
        if not text:
            raise UserError(f"{source} is empty. {_HOW}")
        if (
            not text.startswith(("{", "["))
            and snapshots.is_scrape(text)
            and "apiVersion" not in text
        ):
            self.samples += snapshots.samples_of_scrape(text, source)
            self.has_telemetry = True
            return
        try:
            for document in _documents(text, source):
                self._take_document(document, source)
        except RecursionError:
            raise UserError(f"{source} is nested too deeply. {_HOW}") from None

    def _take_document(
        self, document: Any, source: str, of_list: dict[str, Any] | None = None
    ) -> None:
        if isinstance(document, list):
            for each in document:
                self._take_document(each, source, of_list)
        elif not isinstance(document, dict):
            raise UserError(f"{source} holds neither Kubernetes objects nor DCGM's values. {_HOW}")
        elif "items" in document:
            # In the API server's own lists, only the list says what its items are.
            kind = str(document.get("kind", "")).removesuffix("List")
            typed = {"kind": kind, "apiVersion": document.get("apiVersion", "")} if kind else None
            self.objects.seen.add("a list")
            self._take_document(document["items"] or [], source, typed)
        elif "kind" in (whole := (of_list or {}) | document):
            self.objects.add(whole, source)
        elif "status" in document and "data" in document:
            self.samples += snapshots.samples_of_answer(document["data"], source)
            self.has_telemetry = True
        else:
            self._take_document(None, source)


def _unzipped(content: bytes, source: str) -> bytes:
    if content.startswith(_GZIP):
        reader = zlib.decompressobj(wbits=31)
        try:
            content = reader.decompress(content, _LARGEST + 1)
        except zlib.error:
            content = b""
        if not reader.eof and len(content) <= _LARGEST:
            raise UserError(f"{source} is a damaged gzip file. {_HOW}")
    if len(content) > _LARGEST:
        raise UserError(f"{source} is larger than 1 GiB. Audit the live cluster instead.")
    return content


def _documents(text: str, source: str) -> Iterator[Any]:
    """Several may follow each other, as when one file takes two commands' output."""
    try:
        if text.startswith(("{", "[")):
            decoder, space, at = json.JSONDecoder(), re.compile(r"\s*"), 0
            while at < len(text):
                document, at = decoder.raw_decode(text, at)
                at += len(found[0]) if (found := space.match(text, at)) else 0
                yield document
            return
        yield from filter(None, plain_yaml.documents_of(text))
    except plain_yaml.AliasError:
        raise UserError(f"{source} has YAML aliases. {_HOW}") from None
    except json.JSONDecodeError as error:
        raise UserError(
            f"{source}, line {error.lineno}: not whole JSON ({error.msg}). {_HOW}"
        ) from None
    except (YAMLError, ValueError) as error:
        mark = getattr(error, "problem_mark", None)
        place = f"{source}, line {mark.line + 1}" if mark else source
        raise UserError(f"{place}: neither JSON, YAML nor a scrape of DCGM. {_HOW}") from None
