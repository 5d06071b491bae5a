"""This module turns objects that kubectl saved into typed structs, and finds their times."""

import contextlib
import re
from collections.abc import Iterable, Iterator
from datetime import datetime
from typing import Any, TypeVar

import msgspec

from giveway._protocol.errors import UserError
from giveway._protocol.quoting import one_line, quoted
from giveway._sources.files.documents import dig, list_at

T = TypeVar("T")


def kind_of(raw: dict[str, Any]) -> str:
    """Return an object's plural name with its API group, as in `jobs.batch`."""
    group = str(raw.get("apiVersion", "")).rpartition("/")[0]
    return f"{_plural(str(raw.get('kind')).lower())}.{group}".rstrip(".")


def _plural(kind: str) -> str:
    """A saved object does not name its resource, which by custom is the plural of its kind."""
    if kind == "endpoints":
        return kind
    if re.search("[^aeiou]y$", kind):
        return f"{kind[:-1]}ies"
    return f"{kind}es" if kind.endswith(("s", "x", "ch", "sh")) else f"{kind}s"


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


def finish_times(raw: dict[str, Any]) -> Iterator[float]:
    containers = list_at(raw, "status", "containerStatuses")
    return _parse_times(dig(status, "state", "terminated", "finishedAt") for status in containers)


def times_in(raw: dict[str, Any]) -> list[float]:
    """Return the times at which anything is known to have happened to a pod or a node."""
    texts = [dig(raw, "metadata", "creationTimestamp")]
    for condition in list_at(raw, "status", "conditions"):
        texts += [dig(condition, "lastTransitionTime"), dig(condition, "lastHeartbeatTime")]
    return [*_parse_times(texts), *finish_times(raw)]


def heartbeats_in(raw: dict[str, Any]) -> Iterator[float]:
    """Yield when a node's kubelet last reported each of its conditions."""
    conditions = list_at(raw, "status", "conditions")
    return _parse_times(dig(condition, "lastHeartbeatTime") for condition in conditions)


def _parse_times(texts: Iterable[Any]) -> Iterator[float]:
    """Yield the Unix time of each text that is a valid timestamp."""
    for text in texts:
        with contextlib.suppress(TypeError, ValueError, OverflowError):
            yield datetime.fromisoformat(text).timestamp()
