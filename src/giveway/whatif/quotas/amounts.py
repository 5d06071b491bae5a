"""Amounts in Kubernetes objects."""

from typing import Any

from giveway.model.resources import WHOLE
from giveway.sources.documents import dig
from giveway.sources.kubernetes.quantity import thousandths

Object = dict[str, Any]


def name_of(raw: Object) -> str:
    return str(dig(raw, "metadata", "name"))


def amount(raw: Any) -> float:
    """Raises ValueError."""
    if isinstance(raw, bool) or not isinstance(raw, str | int | float):
        raise ValueError(f"{str(raw)[:40]!r} is not an amount")
    return thousandths(raw) / WHOLE
