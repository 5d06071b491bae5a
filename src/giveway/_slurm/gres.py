"""This module parses lists of generic resources, as in `gpu:a100:2(IDX:0,3),tmp:7T`."""

import re
from collections.abc import Iterator
from typing import NamedTuple

from giveway._protocol.quoting import quoted
from giveway._protocol.units import MAX_GPUS_PER_NODE

_ENTRY = re.compile(r"(?:^|,)((?:[^,(]|\([^)]*\)?)*)")
# A job's request starts with `gres:` in older releases, and with `gres/` in newer ones.
_PREFIX = re.compile("^gres[:/]")


class Gres(NamedTuple):
    """This is one entry of a list, of the form `NAME[:TYPE][:COUNT][(DETAIL)]`."""

    text: str
    name: str
    type: str
    amount: str | None
    """The count as it is written, which may be malformed. None if there is none."""
    detail: str

    @property
    def is_gpu(self) -> bool:
        return self.name.lower() == "gpu"

    @property
    def number(self) -> int | None:
        """The count, which is 1 unless it is stated. None if it is not a whole number."""
        if self.amount is None:
            return 1
        return int(self.amount) if re.fullmatch("[0-9]{1,9}", self.amount) else None


def parse_gres(gres: str) -> Iterator[Gres]:
    """Yield every entry. What to make of a malformed one is up to the caller."""
    for entry in _ENTRY.findall(gres):
        text, _, detail = entry.replace("(null)", "").partition("(")
        name, *fields = re.split("[:=]", _PREFIX.sub("", text))
        fields = [field for field in fields if field != "no_consume"]
        if len(fields) == 1 and re.fullmatch("[-0-9.]*", fields[0]):
            fields.insert(0, "")
        amount = ":".join(fields[1:]) if len(fields) > 1 else None
        yield Gres(text, name, fields[0] if fields else "", amount, detail.removesuffix(")"))


def gpu_counts(gres: str) -> dict[str, int]:
    """Return how many GPUs there are of each model. The model is "" if it has no name."""
    counts: dict[str, int] = {}
    for entry in parse_gres(gres):
        if entry.is_gpu and entry.number:
            counts[entry.type] = counts.get(entry.type, 0) + entry.number
    return counts


def gpu_indexes(gres: str) -> tuple[int, ...]:
    """Return which of a node's GPUs the list names, by their order in gres.conf."""
    indexes: set[int] = set()
    for entry in parse_gres(gres):
        if not (entry.is_gpu and entry.detail.startswith("IDX:")):
            continue
        for first, last in re.findall("([0-9]{1,9})(?:-([0-9]{1,9}))?", entry.detail):
            if int(last or first) >= MAX_GPUS_PER_NODE:
                raise ValueError(f"{quoted(gres)} is more than {MAX_GPUS_PER_NODE:,} GPUs.")
            indexes.update(range(int(first), int(last or first) + 1))
    return tuple(sorted(indexes))
