"""This module reads what `scontrol --oneliner show reservation` prints."""

import re
from typing import NamedTuple

from giveway._slurm import cells
from giveway._slurm.hostlist import expand_hostlist
from giveway._slurm.tres import parse_tres

_FIELD = re.compile(r"(?<!\S)(\w+)=(\S*)")


class Reservation(NamedTuple):
    """This is the present or next period of a reservation. Times are seconds since 1970."""

    name: str
    start: float
    end: float | None
    nodes: list[str]
    gpus: int | None
    """How many of its nodes' GPUs it takes, or None if it takes the nodes whole."""
    accounts: str
    users: str
    is_maintenance: bool


def fields_of(line: str) -> dict[str, str]:
    """Return the fields in one line of a reservation. What follows a comment is part of it."""
    fields, _, comment = line.partition("Comment=")
    row = {key: cells.word(value) for key, value in _FIELD.findall(fields)}
    return row | ({"Comment": cells.word(comment.strip())} if comment else {})


def reservation_from(line: str) -> Reservation:
    field = fields_of(line).get
    gpus = parse_tres(field("TRES", "")).gpus
    return Reservation(
        name=field("ReservationName", ""),
        start=cells.timestamp(field("StartTime", "")) or 0,
        end=cells.timestamp(field("EndTime", "")),
        nodes=expand_hostlist(field("Nodes", "")),
        gpus=gpus if gpus or field("CoreIDs") else None,
        accounts=field("Accounts", ""),
        users=field("Users", ""),
        is_maintenance="MAINT" in field("Flags", "").split(","),
    )
