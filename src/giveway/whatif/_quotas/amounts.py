"""Amounts and names in Kubernetes objects."""

from typing import Any

from giveway._kube.objects.quantity import thousandths
from giveway._model.resources import WHOLE
from giveway._sources.files.documents import dig

Object = dict[str, Any]


def name_of(raw: Object) -> str:
    return str(dig(raw, "metadata", "name"))


def word_at(raw: Any, *keys: str) -> str | None:
    """Raises ValueError."""
    if isinstance(found := dig(raw, *keys), dict | list):
        raise ValueError(f"{keys[-1]} is not a name")
    return str(found) if found else None


def amount(raw: Any) -> float:
    """Raises ValueError."""
    if isinstance(raw, bool) or not isinstance(raw, str | int | float):
        raise ValueError(f"{str(raw)[:40]!r} is not an amount")
    return thousandths(raw) / WHOLE
