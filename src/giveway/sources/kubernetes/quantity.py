"""Kubernetes' way of writing amounts."""

import math
import re
from fractions import Fraction
from functools import lru_cache

_FORM = re.compile(r"([+-]?(?:\d+\.?\d*|\.\d+))(?:[eE]([+-]?\d{1,3})|([numkMGTPE]|[KMGTPE]i))?")
_SCALES = {
    **{suffix: Fraction(1000) ** (at - 3) for at, suffix in enumerate("num kMGTPE")},
    **{f"{suffix}i": Fraction(1024) ** at for at, suffix in enumerate("KMGTPE", start=1)},
}


@lru_cache(maxsize=4096)
def thousandths(quantity: str | int | float) -> int:
    """Rounded up, as Kubernetes does."""
    match = _FORM.fullmatch(str(quantity).strip())
    if not match:
        raise ValueError(f"'{quantity}' is not a quantity")
    scale = _SCALES[match[3]] if match[3] else Fraction(10) ** int(match[2] or 0)
    return math.ceil(Fraction(match[1]) * scale * 1000)


def whole(amount: int) -> int:
    """Thousandths as units, rounded up."""
    return -(-amount // 1000)


def units(quantity: str | int | float) -> int:
    return whole(thousandths(quantity))
