"""This module describes the columns that a reader wants, and matches a table's headings to them."""

import re
from collections.abc import Mapping
from typing import NamedTuple


def _units(sizes: Mapping[str, float]) -> dict[str, float]:
    return {name: size for names, size in sizes.items() for name in names.split()}


SECONDS = _units(
    {
        "ms millis milliseconds": 0.001,
        "s sec secs seconds utc epoch unix hhmmss dhhmmss": 1,
        "m min mins minutes mmss": 60,
        "h hr hrs hour hours hhmm": 3600,
        "d day days": 86400,
    }
)
MIB = _units({"bytes": 2**-20, "mb mib": 1, "gb gib": 1024, "tb tib": 2**20})


class Column(NamedTuple):
    """A Column says how to recognise one column that a reader wants."""

    headings: str
    """The headings that it may have, with spaces between them and the best first."""
    units: Mapping[str, float] = {}
    """The units that may follow its heading, as in "duration (h)", and the size of each."""
    is_amount: bool = False
    """Whether it holds numbers though it has no units. Such cells show the decimal mark."""
    date_headings: str = ""
    """The headings of a column that has the date, in case this one has only the time of day."""
    may_repeat: bool = False
    """Whether the leftmost is read if several have its heading. Otherwise that is an error."""


class Match(NamedTuple):
    """This says which heading is a column's, and the size of the unit that it names."""

    position: int
    unit: float | None


def normalise_heading(heading: str) -> str:
    """Drop case and punctuation, so that "Job ID" and "job_id" are the same."""
    return re.sub(r"[\W_]", "", heading.lower())


def match_columns(columns: Mapping[str, Column], headings: list[str]) -> dict[str, Match]:
    """Match each column to its best heading, and to the leftmost if several are as good."""
    positions: dict[str, int] = {}
    for position, heading in enumerate(headings):
        positions.setdefault(normalise_heading(heading), position)
    matched = {}
    for name, column in columns.items():
        # As in "duration", "duration (h)" and "duration in hours".
        endings: dict[str, float | None] = {"": None, **column.units}
        endings |= {f"in{unit}": size for unit, size in column.units.items()}
        for stem in map(normalise_heading, column.headings.split()):
            matches = [
                Match(positions[stem + ending], unit)
                for ending, unit in endings.items()
                if stem + ending in positions
            ]
            if matches:
                matched[name] = min(matches)
                break
    return matched
