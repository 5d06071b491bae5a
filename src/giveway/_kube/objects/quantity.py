"""This module parses Kubernetes quantities, such as `500m`, `16Gi` and `1e3`."""

import math
import re
from decimal import ROUND_CEILING, Context, Decimal
from functools import lru_cache
from typing import Annotated

from msgspec import Meta

from giveway._protocol.quoting import quoted

_PATTERN = re.compile(
    r"\A\s*([+-]?(?:[0-9]+(?:\.[0-9]*)?|\.[0-9]+))"
    r"(?:[eE]([+-]?[0-9]{1,19})|([numkMGTPE]|[KMGTPE]i))?\s*\Z"
)
_DECIMAL_POWERS = {"n": -3, "u": -2, "m": -1, "k": 1, "M": 2, "G": 3, "T": 4, "P": 5, "E": 6}
_BINARY_POWERS = {"Ki": 1, "Mi": 2, "Gi": 3, "Ti": 4, "Pi": 5, "Ei": 6}
_SCALES = {
    **{suffix: Decimal(1000) ** power for suffix, power in _DECIMAL_POWERS.items()},
    **{suffix: Decimal(1024) ** power for suffix, power in _BINARY_POWERS.items()},
}
_MAX_THOUSANDTHS = Decimal((2**63 - 1) * 1000)
# With no traps, a number that is too large becomes infinite instead of taking time.
_ROUND_UP = Context(prec=60, rounding=ROUND_CEILING, Emin=-99, Emax=99, traps=[])

Quantity = (
    Annotated[str, Meta(pattern=_PATTERN.pattern)] | int | Annotated[float, Meta(ge=0, le=1e300)]
)
"""A field of this type is checked as it is decoded, so `thousandths` accepts its value."""

ResourceList = dict[str, Quantity]
"""Quantities by the name of their resource."""


@lru_cache(maxsize=4096)
def thousandths(quantity: str | int | float) -> int:
    """Parse a quantity as Kubernetes does: rounded up, and capped at 63 bits of whole units."""
    match = _PATTERN.match(str(quantity))
    if not match:
        raise ValueError(f"{quoted(str(quantity))} is not a quantity")
    digits, exponent, suffix = match.groups()
    number = _ROUND_UP.create_decimal(f"{digits}e{int(exponent or 0) + 3}")
    scaled = _ROUND_UP.multiply(number, _SCALES.get(suffix, 1))
    return math.ceil(max(-_MAX_THOUSANDTHS, min(scaled, _MAX_THOUSANDTHS)))


def whole_units(amount: int) -> int:
    """Convert thousandths to units, rounding up."""
    return -(-amount // 1000)


def units(quantity: str | int | float) -> int:
    """Parse a quantity as whole units, rounding up."""
    return whole_units(thousandths(quantity))
