"""This module reads a job's use of its GPUs as a CSV states it: `90% for 30m then 0% for 3h`."""

import math
import re

from giveway._model.use import Stretch
from giveway._protocol.quoting import quoted
from giveway._protocol.units import parse_duration

_THEN = re.compile(r"[,;]? then ")
_PART = re.compile(
    r"(?:(?P<peak>[0-9]{1,3}(?:[.,][0-9]{1,9})?) ?%|(?P<zero>0(?:[.,]0+)?)|unknown)"
    r"(?: for (?P<length>.+))?"
)
_EXAMPLE = "Write it like '90% for 30m then unknown for 5m then 0%', with each % sign."


def parse_use(text: str) -> list[Stretch]:
    """Return the stretches from second 0. A last part with no length lasts until infinity.

    A number needs its per cent sign, since a spreadsheet may save 90% as 0.9, which looks idle.
    """
    stretches = []
    since = 0.0
    for part in _THEN.split(" ".join(text.lower().split())):
        match = _PART.fullmatch(part)
        if not match:
            raise ValueError(f"{quoted(part)} is not a use of GPUs. {_EXAMPLE}")
        if since == math.inf:
            raise ValueError(f"only the last part may lack a length. {_EXAMPLE}")
        until = since + parse_duration(match["length"]) if match["length"] else math.inf
        if number := match["peak"] or match["zero"]:
            peak = float(number.replace(",", "."))
            if peak > 100:
                raise ValueError(f"{quoted(part)} is over 100%. Give the use of the busiest GPU.")
            stretches.append(Stretch(since, until, peak))
        since = until
    return stretches
