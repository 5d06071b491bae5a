"""Kubernetes' way of writing amounts."""

import math
import re
from decimal import ROUND_CEILING, Context, Decimal
from functools import lru_cache
from typing import Annotated

from msgspec import Meta

from giveway._protocol.quoting import quoted

_FORM = re.compile(
    r"\A\s*([+-]?(?:[0-9]+(?:\.[0-9]*)?|\.[0-9]+))"
    r"(?:[eE]([+-]?[0-9]{1,19})|([numkMGTPE]|[KMGTPE]i))?\s*\Z"
)
_SCALES = {
    **{suffix: Decimal(1000) ** (at - 3) for at, suffix in enumerate("num kMGTPE")},
    **{f"{suffix}i": Decimal(1024) ** at for at, suffix in enumerate("KMGTPE", start=1)},
}
_MOST = Decimal((2**63 - 1) * 1000)
# With no traps, a number that is too large becomes infinite instead of taking time.
_UPWARD = Context(prec=60, rounding=ROUND_CEILING, Emin=-99, Emax=99, traps=[])

Quantity = (
    Annotated[str, Meta(pattern=_FORM.pattern)] | int | Annotated[float, Meta(ge=0, le=1e300)]
)
"""A field of this type is checked as it is decoded, so `thousandths` takes it."""


@lru_cache(maxsize=4096)
def thousandths(quantity: str | int | float) -> int:
    """Rounded up, and held to 63 bits of whole units, as Kubernetes counts them."""
    match = _FORM.match(str(quantity))
    if not match:
        raise ValueError(f"{quoted(str(quantity))} is not a quantity")
    number = _UPWARD.create_decimal(f"{match[1]}e{int(match[2] or 0) + 3}")
    return math.ceil(max(-_MOST, min(_UPWARD.multiply(number, _SCALES.get(match[3], 1)), _MOST)))


def whole(amount: int) -> int:
    """Thousandths as units, rounded up."""
    return -(-amount // 1000)


def units(quantity: str | int | float) -> int:
    return whole(thousandths(quantity))
