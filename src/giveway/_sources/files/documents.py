"""This module reads the JSON or YAML documents in a file."""

import re
from collections.abc import Collection, Iterator
from typing import Any

from giveway._sources.files import plain_yaml
from giveway._sources.files.json_stream import JsonStream
from giveway._sources.files.text_file import TextFile

_MAX_YAML_MIB = 256


def is_json(file: TextFile) -> bool:
    return re.match(r'\{\s*["}]|\[\s*[][{]|[{[]\s*$', file.head) is not None


def has_key(file: TextFile, keys: Collection[str]) -> bool:
    """Return whether the start of a file has any of these keys, in JSON or in YAML."""
    return any(re.search(rf'(?m)(^[ -]*|"){key}"?\s*:', file.head) for key in keys)


def read_documents(file: TextFile, advice: str) -> Iterator[tuple[int, Any]]:
    """Yield each document with its number. Errors end with `advice` on how to make a valid file.

    A JSON document with a long list is yielded many times under one number, each time with a part
    of the list and the fields that come before it.
    """
    try:
        if is_json(file):
            yield from JsonStream(file, advice).documents()
        else:
            text = file.whole(_MAX_YAML_MIB, "Save it as JSON, which is read in pieces.")
            yield from enumerate(filter(None, plain_yaml.parse_documents(text)))
    except RecursionError:
        file.fail(f"it is nested more than {plain_yaml.MAX_DEPTH} levels deep. {advice}")
    except plain_yaml.YamlError as error:
        file.fail(f"{error}. {advice}", error.line)
    except ValueError:
        # Python refuses to convert an integer of thousands of digits.
        file.fail(f"a number in it is too long. {advice}")


def items_of(document: Any) -> Iterator[Any]:
    """Yield the objects in a Kubernetes list, or else the document itself."""
    if isinstance(document, list):
        for element in document:
            yield from items_of(element)
    elif isinstance(document, dict) and "items" in document:
        # In the API server's own lists, such as a PodList, the items do not state their kind.
        kind = str(document.get("kind", "")).removesuffix("List")
        type_meta = {"kind": kind, "apiVersion": document.get("apiVersion", "")} if kind else {}
        for item in items_of(document["items"] or []):
            yield type_meta | item if isinstance(item, dict) else item
    else:
        yield document


def dig(raw: Any, *keys: str) -> Any:
    """Return the value at a path of keys, or None if there is none."""
    for key in keys:
        raw = raw.get(key) if isinstance(raw, dict) else None
    return raw


def list_at(raw: Any, *keys: str) -> list[Any]:
    """Return the list at a path of keys, or an empty one if there is none."""
    value = dig(raw, *keys)
    return value if isinstance(value, list) else []
