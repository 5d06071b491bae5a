"""This module turns objects that kubectl saved into typed structs."""

import re
from typing import Any, TypeVar

import msgspec

from giveway._protocol.errors import UserError
from giveway._protocol.quoting import one_line, quoted
from giveway._sources.files.documents import dig

T = TypeVar("T")


def kind_of(raw: dict[str, Any]) -> str:
    """Return an object's plural name with its API group, as in `jobs.batch`."""
    group = str(raw.get("apiVersion", "")).rpartition("/")[0]
    return f"{str(raw.get('kind')).lower()}s.{group}".rstrip(".")


def convert_object(raw: dict[str, Any], to: type[T], source: str, kind: str) -> T:
    """Return the object as a struct. An error names the file `source`, and the object."""
    try:
        return msgspec.convert(_without_nulls(raw), to)
    except msgspec.ValidationError as error:
        name = quoted(str(dig(raw, "metadata", "name")))
        cause = re.sub(r"`str` matching regex '.*'(?= - at )", "a quantity", str(error))
        message = f"{source}: {name} of {kind} cannot be read: {cause}. Save it again with kubectl."
        raise UserError(one_line(message)) from None


def _without_nulls(raw: Any) -> Any:
    """Drop the nulls that kubectl prints for some absent fields, and the bulky managedFields."""
    if isinstance(raw, dict):
        return {
            key: _without_nulls(value)
            for key, value in raw.items()
            if value is not None and key != "managedFields"
        }
    if isinstance(raw, list):
        return list(map(_without_nulls, raw))
    return raw
