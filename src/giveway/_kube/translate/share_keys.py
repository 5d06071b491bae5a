"""This module reads how much of a card a pod wants, by Giveway's keys or by KAI's."""

import math
import re
from collections.abc import Callable, Iterator
from fractions import Fraction
from typing import NamedTuple

from giveway._kube.translate.devices import MAX_DEVICES
from giveway._kube.translate.keys import KAI_CONTAINER, KAI_COUNT, PREFIX, Keys, read_key
from giveway._kube.translate.not_schedulable import NotSchedulable, PendingReason
from giveway._model.resources import WHOLE
from giveway._protocol.quoting import quoted
from giveway._protocol.units import parse_memory

FRACTION = f"{PREFIX}gpu-fraction"
MEMORY = f"{PREFIX}gpu-memory"
KAI_FRACTION = "gpu-fraction"
KAI_MEMORY = "gpu-memory"

SHARING_KEYS = (FRACTION, KAI_FRACTION, KAI_MEMORY)
"""Each of these says by itself that a part of a card will do."""
SIZE_KEYS = (*SHARING_KEYS, MEMORY)
DEVICE_KEYS = (f"{PREFIX}mig", f"{PREFIX}isolated", f"{PREFIX}shared-gpus")
"""These say which kind of part will do."""

_NUMBER = r"(?:[0-9]+(?:\.[0-9]*)?|\.[0-9]+)"
_SCALES = {"": 1, "%": 100, "m": 1000}
_LIKELY_GIB = 256
"""No CUDA context fits in fewer MiB than this."""


class Share(NamedTuple):
    """A Share is the least that each of a pod's GPUs has to be."""

    key: str
    """The key that a message names it by."""
    size: int
    memory: int
    devices: int | None
    container: str | None

    @property
    def is_only_a_minimum(self) -> bool:
        """Whether other keys have to say that a part of a card will do."""
        return self.key == MEMORY


def share_of(keys: Keys) -> Share | None:
    """Return what the keys ask for, if anything. A bad value raises NotSchedulable."""
    key = next((each for each in SIZE_KEYS if each in keys), None)
    if key is None:
        return None
    share = Share(
        key,
        size=_agreed(keys, KAI_FRACTION, parse_fraction, parse_fraction),
        memory=_agreed(keys, KAI_MEMORY, parse_memory, _parse_kai_memory),
        devices=read_key(keys, KAI_COUNT, _parse_count, None, prefix=""),
        container=read_key(keys, KAI_CONTAINER, str.strip, None, prefix=""),
    )
    # A template may give every pod the key for memory, with 0G for those that need no GPU.
    return share if share.size or share.memory else None


def remarks_on(keys: Keys) -> Iterator[str]:
    """Yield what is accepted, but may not be what was meant."""
    text = keys.get(KAI_MEMORY, "").strip()
    if re.fullmatch(r"[0-9]{1,3}(\.[0-9]+)?", text) and float(text) < _LIKELY_GIB:
        yield f"{KAI_MEMORY} is in MiB. If you mean GiB, write {text}Gi."
    if keys.keys().isdisjoint(SIZE_KEYS):
        for key in (KAI_COUNT, KAI_CONTAINER):
            if key in keys:
                yield f"{key} does nothing without {KAI_FRACTION} or {KAI_MEMORY}."


def _agreed(
    keys: Keys, name: str, parse_ours: Callable[[str], int], parse_kais: Callable[[str], int]
) -> int:
    """Read a key that may be there both with Giveway's prefix and without."""
    ours = read_key(keys, name, parse_ours, 0)
    kais = read_key(keys, name, parse_kais, 0, prefix="")
    if ours and kais and ours != kais:
        raise NotSchedulable(PendingReason.INVALID, f"{PREFIX}{name} and {name} differ. Keep one.")
    return ours or kais


def parse_fraction(text: str) -> int:
    """Return the thousandths in `0.5`, `0,5`, `50%`, `500m` or `1/2`.

    They are rounded down, so that three thirds fit one card.
    """
    plain = text.strip().lower().replace(",", ".")
    value = Fraction(0)
    if match := re.fullmatch(rf"\+?({_NUMBER}(?:e[+-]?[0-9]{{1,2}})?) ?([%m]?)", plain):
        value = Fraction(match[1]) / _SCALES[match[2]]
    elif match := re.fullmatch("([0-9]+) ?/ ?([1-9][0-9]*)", plain):
        value = Fraction(int(match[1]), int(match[2]))
    if value > 1:
        raise ValueError(
            f"{quoted(text)} is more than one card. Write it like 0.5 or 50%, "
            f"and set {KAI_COUNT} for a part of each of several."
        )
    if value * WHOLE < 1:
        raise ValueError(
            f"{quoted(text)} is not a fraction from 0.001 to 1. Write it like 0.5 or 50%."
        )
    return math.floor(value * WHOLE)


def _parse_kai_memory(text: str) -> int:
    """KAI takes only a bare number of MiB."""
    is_bare = re.fullmatch(_NUMBER, text.strip())
    if mebibytes := parse_memory(f"{text.strip()}M" if is_bare else text):
        return mebibytes
    raise ValueError("it must be more than 0.")


def _parse_count(text: str) -> int:
    match = re.fullmatch(r"([0-9]+)(?:\.0*)?", text.strip())
    if not match or not 1 <= int(match[1]) <= MAX_DEVICES:
        raise ValueError(f"{quoted(text)} is not a whole number from 1 to {MAX_DEVICES:,}.")
    return int(match[1])
