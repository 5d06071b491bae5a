"""Objects as kubectl saves them."""

import re
from typing import Any, TypeVar

import msgspec

from giveway._protocol.errors import UserError
from giveway._protocol.quoting import one_line, quoted
from giveway._sources.files.documents import dig

T = TypeVar("T")


def kind_of(raw: dict[str, Any]) -> str:
    """As in `jobs.batch`."""
    group = str(raw.get("apiVersion", "")).rpartition("/")[0]
    return f"{str(raw.get('kind')).lower()}s.{group}".rstrip(".")


def convert_object(raw: dict[str, Any], to: type[T], source: str, kind: str) -> T:
    try:
        return msgspec.convert(_without_nulls(raw), to)
    except msgspec.ValidationError as error:
        name = quoted(str(dig(raw, "metadata", "name")))
        cause = re.sub(r"`str` matching regex '.*'(?= - at )", "a quantity", str(error))
        said = f"{source}: {name} of {kind} cannot be read: {cause}. Save it again with kubectl."
        raise UserError(one_line(said)) from None


def _without_nulls(raw: Any) -> Any:
    """kubectl prints some absent fields as null."""
    if isinstance(raw, dict):
        return {
            k: _without_nulls(v) for k, v in raw.items() if v is not None and k != "managedFields"
        }
    return list(map(_without_nulls, raw)) if isinstance(raw, list) else raw
