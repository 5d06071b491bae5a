"""This module parses numbers and dates in the way that one table writes them.

`1,500` and `03/04/2030` can each be read in two ways. The table's other cells decide which is
meant. If they do not, that is an error.
"""

import re
from collections.abc import Callable, Iterator
from datetime import UTC, datetime
from enum import StrEnum
from functools import cached_property

_MAX_NUMBER = 1e13
_PLAIN_NUMBER = re.compile(r"\+?([0-9]+(\.[0-9]*)?|\.[0-9]+)([eE][+-]?[0-9]+)?")
_AMBIGUOUS_NUMBER = re.compile(r"[1-9][0-9]{0,2}[.,][0-9]{3}")
_THOUSANDS_GAP = re.compile(r"(?<=[0-9])[ '\u2019\u00a0\u202f](?=[0-9]{3}(?![0-9]))")
_NUMBER_BY_DECIMAL_MARK = {
    ".": re.compile(r"([1-9][0-9]{0,2}(,[0-9]{3})+|[0-9]*)(\.[0-9]+)?([eE][+-]?[0-9]+)?"),
    ",": re.compile(r"([1-9][0-9]{0,2}(\.[0-9]{3})+|[0-9]*)(,[0-9]+)?([eE][+-]?[0-9]+)?"),
}
# A weekday, then the day, month and year in any order, then a time and a zone.
_DATE = re.compile(
    r"(?:[a-z]{3,9},? )??"
    r"(?P<first>[0-9]{1,4}|[a-z]{3,9})(?P<separator>[-/. ]) ?"
    r"(?P<middle>[0-9]{1,2}|[a-z]{3,9})(?:[-/. ]|, ) ?"
    r"(?P<last>[0-9]{1,4})"
    r"(?:(?:,? +|t)([0-9]{1,2}):([0-9]{2})(?::([0-9]{2}(?:[.,][0-9]+)?))?"
    r"\s?([ap]m)? ?(?:z|utc|gmt)?(?:([+-][0-9]{2}):?([0-9]{2})?)?(?: utc)?)?"
)
_COMPACT_DATE = re.compile(
    "(20[0-9]{2})([01][0-9])([0-3][0-9])[T_]?([0-9]{2})([0-9]{2})([0-9]{2})?"
)
_MONTH_NAMES = (
    "jan january",
    "feb february",
    "mar march",
    "apr april",
    "may",
    "jun june",
    "jul july",
    "aug august",
    "sep sept september",
    "oct october",
    "nov november",
    "dec december",
)
_MONTHS = {
    name: number for number, names in enumerate(_MONTH_NAMES, start=1) for name in names.split()
}


class DateOrder(StrEnum):
    """This says whether 03/04/2030 has the day or the month first."""

    DAY_FIRST = "dmy"
    MONTH_FIRST = "mdy"


class Notation:
    """A Notation is one table's way of writing numbers and dates.

    `cells` makes another pass over the table, which only an ambiguous cell needs. Each method
    raises ValueError with a message for the user.
    """

    def __init__(
        self, cells: Callable[[], Iterator[str]], separator: str, dates: DateOrder | None
    ) -> None:
        self._cells = cells
        self._separator = separator
        self._stated_order = dates

    def number(self, text: str) -> float:
        if text.isascii() and text.isdecimal():
            plain = text
        else:
            plain = self._with_decimal_point(_THOUSANDS_GAP.sub("", text))
        if not (_PLAIN_NUMBER.fullmatch(plain) and float(plain) <= _MAX_NUMBER):
            raise ValueError(f"'{text[:40]}' is not a number from 0 to 10^13. Write digits alone.")
        return float(plain)

    def _with_decimal_point(self, text: str) -> str:
        """Rewrite a number with a point for decimals, and no marks for thousands."""
        marks = _possible_decimal_marks(text)
        if _AMBIGUOUS_NUMBER.fullmatch(text):
            marks = ["."] if self._separator == "," and "." in text else self._decimal_marks_seen
            if len(marks) != 1:
                raise ValueError(
                    f"the mark in '{text}' could be for thousands or for decimals, and no other "
                    "cell shows which. Save the file with no thousands marks or trailing zeros."
                )
        if marks == [","]:
            return text.replace(".", "").replace(",", ".")
        return text.replace(",", "") if marks else text

    @cached_property
    def _decimal_marks_seen(self) -> list[str]:
        """The decimal marks of the cells that can be read in only one way."""
        possible = (_possible_decimal_marks(cell) for cell in self._cells() if not cell.isdecimal())
        return list({marks[0] for marks in possible if len(marks) == 1})

    def date(self, text: str) -> float | None:
        """Return a Unix time, or None if the text does not look like a date. No zone means UTC."""
        if compact := _COMPACT_DATE.fullmatch(text):
            text = "{}-{}-{} {}:{}:{}".format(*compact.groups("00"))
        # ISO 8601 is by far the commonest form, and the standard library reads it fastest.
        if text[4:5] == "-" and text[7:8] == "-":
            try:
                moment = datetime.fromisoformat(text)
                return (moment if moment.tzinfo else moment.replace(tzinfo=UTC)).timestamp()
            except ValueError:
                pass
        match = _DATE.fullmatch(text.lower())
        if not match:
            return None
        year, month, day = self._year_month_day(match)
        *_, hour, minute, second, am_or_pm, zone_hours, zone_minutes = match.groups("")
        hours = int(hour or 0)
        if am_or_pm:
            hours = hours % 12 + (12 if am_or_pm == "pm" else 0)
        zone_sign = zone_hours[:1]
        utc_offset = int(zone_hours or 0) * 3600 + int(zone_sign + (zone_minutes or "0")) * 60
        try:
            moment = datetime(year, month, day, hours, int(minute or 0), tzinfo=UTC)
        except ValueError as error:
            raise ValueError(f"'{text}' is not a real date: {error}. Correct it.") from None
        return moment.timestamp() + float(second.replace(",", ".") or 0) - utc_offset

    def _year_month_day(self, match: re.Match[str]) -> tuple[int, int, int]:
        """Return a date's numbers. A month or a day that is an unknown word is 0."""
        parts = match.group("first", "middle", "last")
        first, middle, _ = parts
        if len(first) == 4 and first.isdecimal():
            year, month, day = parts
        elif first.isalpha() or (
            middle.isdecimal() and self._order_of(match) is DateOrder.MONTH_FIRST
        ):
            month, day, year = parts
        else:
            day, month, year = parts
        return (
            int(year) + 2000 if len(year) <= 2 else int(year),
            int(month) if month.isdecimal() else _MONTHS.get(month, 0),
            int(day) if day.isdecimal() else 0,
        )

    def _order_of(self, match: re.Match[str]) -> DateOrder:
        orders = {self._stated_order} if self._stated_order else self._orders_seen
        if not orders and match["separator"] == ".":
            return DateOrder.DAY_FIRST
        if len(orders) != 1:
            evidence = "have it both ways" if orders else "do not show which"
            raise ValueError(
                f"'{match[0]}' could have the day or the month first, and the other dates "
                f"{evidence}. Give --dates dmy or --dates mdy."
            )
        return next(iter(orders))

    @cached_property
    def _orders_seen(self) -> set[DateOrder]:
        """The orders of the dates whose day is above 12, and so cannot be a month."""
        orders = set()
        for cell in self._cells():
            match = _DATE.fullmatch(cell.lower())
            if not match or len(match["first"]) > 2 or not match["middle"].isdecimal():
                continue
            if int(match["first"]) > 12:
                orders.add(DateOrder.DAY_FIRST)
            elif int(match["middle"]) > 12:
                orders.add(DateOrder.MONTH_FIRST)
        return orders


def _possible_decimal_marks(text: str) -> list[str]:
    return [mark for mark, pattern in _NUMBER_BY_DECIMAL_MARK.items() if pattern.fullmatch(text)]
