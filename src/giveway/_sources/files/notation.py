"""Numbers and dates as one table writes them.

`1,500` and `03/04/2030` can each be read in two ways. The table's other cells decide, and where
none does, that is an error.
"""

import re
from collections.abc import Callable, Iterator
from datetime import UTC, datetime
from enum import StrEnum
from functools import cached_property

_LARGEST_NUMBER = 1e13
_PLAIN = re.compile(r"\+?([0-9]+(\.[0-9]*)?|\.[0-9]+)([eE][+-]?[0-9]+)?")
_IN_DOUBT = re.compile(r"[1-9][0-9]{0,2}[.,][0-9]{3}")
_GAPS = re.compile(r"(?<=[0-9])[ '\u2019\u00a0\u202f](?=[0-9]{3}(?![0-9]))")
_BY_DECIMAL_MARK = {
    ".": re.compile(r"([1-9][0-9]{0,2}(,[0-9]{3})+|[0-9]*)(\.[0-9]+)?([eE][+-]?[0-9]+)?"),
    ",": re.compile(r"([1-9][0-9]{0,2}(\.[0-9]{3})+|[0-9]*)(,[0-9]+)?([eE][+-]?[0-9]+)?"),
}
_DATE = re.compile(
    r"(?:[a-z]{3,9},? )??([0-9]{1,4}|[a-z]{3,9})([-/. ]) ?([0-9]{1,2}|[a-z]{3,9})(?:[-/. ]|, ) ?"
    r"([0-9]{1,4})(?:(?:,? +|t)([0-9]{1,2}):([0-9]{2})(?::([0-9]{2}(?:[.,][0-9]+)?))?"
    r"\s?([ap]m)? ?(?:z|utc|gmt)?(?:([+-][0-9]{2}):?([0-9]{2})?)?(?: utc)?)?"
)
_COMPACT = re.compile("(20[0-9]{2})([01][0-9])([0-3][0-9])[T_]?([0-9]{2})([0-9]{2})([0-9]{2})?")
_MONTHS = {
    name: number
    for number, names in enumerate(
        [
            *("jan january", "feb february", "mar march", "apr april", "may", "jun june"),
            *("jul july", "aug august", "sep sept september", "oct october", "nov november"),
            "dec december",
        ],
        start=1,
    )
    for name in names.split()
}


class DateOrder(StrEnum):
    DAY_FIRST = "dmy"
    MONTH_FIRST = "mdy"


class Notation:
    """`cells` goes through the table again. Every method raises ValueError with the mend."""

    def __init__(
        self, cells: Callable[[], Iterator[str]], separator: str, dates: DateOrder | None
    ) -> None:
        self._cells, self._separator, self._stated_order = cells, separator, dates

    def number(self, text: str) -> float:
        plain = text if text.isascii() and text.isdecimal() else self._plain(_GAPS.sub("", text))
        if not (_PLAIN.fullmatch(plain) and float(plain) <= _LARGEST_NUMBER):
            raise ValueError(f"'{text[:40]}' is not a number from 0 to 10^13. Write digits alone.")
        return float(plain)

    def _plain(self, text: str) -> str:
        marks = _marks_that_fit(text)
        if _IN_DOUBT.fullmatch(text):
            marks = ["."] if self._separator == "," and "." in text else self._decimal_marks
            if len(marks) != 1:
                raise ValueError(
                    f"the mark in '{text}' could be for thousands or for decimals, and the other "
                    "cells do not tell. Save the file with no thousands marks or trailing zeros."
                )
        if marks == [","]:
            return text.replace(".", "").replace(",", ".")
        return text.replace(",", "") if marks else text

    @cached_property
    def _decimal_marks(self) -> list[str]:
        fits = (_marks_that_fit(cell) for cell in self._cells() if not cell.isdecimal())
        return list({marks[0] for marks in fits if len(marks) == 1})

    def date(self, text: str) -> float | None:
        """None if it does not look like one. With no zone, it is in UTC."""
        if compact := _COMPACT.fullmatch(text):
            text = "{}-{}-{} {}:{}:{}".format(*compact.groups("00"))
        if text[4:5] == "-" and text[7:8] == "-":
            try:
                moment = datetime.fromisoformat(text)
                return (moment if moment.tzinfo else moment.replace(tzinfo=UTC)).timestamp()
            except ValueError:
                pass
        if not (match := _DATE.fullmatch(text.lower())):
            return None
        day = self._day(match)
        *_, hour, minute, second, half, zone, zone_minutes = match.groups("")
        hours = int(hour or 0) % 12 + 12 * (half == "pm") if half else int(hour or 0)
        ahead = int(zone or 0) * 3600 + int(zone[:1] + (zone_minutes or "0")) * 60
        try:
            moment = datetime(*day, hours, int(minute or 0), tzinfo=UTC)
        except ValueError as error:
            raise ValueError(f"'{text}' is no real date: {error}. Mend it.") from None
        return moment.timestamp() + float(second.replace(",", ".") or 0) - ahead

    def _day(self, match: re.Match[str]) -> tuple[int, int, int]:
        first, second, last = match.group(1, 3, 4)
        if len(first) == 4 and first.isdecimal():
            year, month, day = first, second, last
        elif first.isalpha() or (
            second.isdecimal() and self._order(match) is DateOrder.MONTH_FIRST
        ):
            month, day, year = first, second, last
        else:
            day, month, year = first, second, last
        number = int(month) if month.isdecimal() else _MONTHS.get(month, 0)
        return int(year) + 2000 * (len(year) <= 2), number, int(day) if day.isdecimal() else 0

    def _order(self, match: re.Match[str]) -> DateOrder:
        orders = {self._stated_order} if self._stated_order else self._orders_seen
        if not orders and match[2] == ".":
            return DateOrder.DAY_FIRST
        if len(orders) != 1:
            others = "have it both ways" if orders else "do not tell"
            raise ValueError(
                f"'{match[0]}' could have the day or the month first, and the other dates "
                f"{others}. Give --dates dmy or --dates mdy."
            )
        return next(iter(orders))

    @cached_property
    def _orders_seen(self) -> set[DateOrder]:
        found = set()
        for match in filter(None, (_DATE.fullmatch(cell.lower()) for cell in self._cells())):
            if (
                len(match[1]) <= 2
                and match[3].isdecimal()
                and max(int(match[1]), int(match[3])) > 12
            ):
                found.add(DateOrder.DAY_FIRST if int(match[1]) > 12 else DateOrder.MONTH_FIRST)
        return found


def _marks_that_fit(text: str) -> list[str]:
    return [mark for mark, pattern in _BY_DECIMAL_MARK.items() if pattern.fullmatch(text)]
