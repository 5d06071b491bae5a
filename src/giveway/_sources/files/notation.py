"""This module parses numbers and dates in the way that one table writes them.

`1,500` and `03/04/2030` can each be read in two ways. The table's other cells decide which is
meant. If they do not, that is an error.
"""

import re
from collections.abc import Callable, Iterator
from datetime import UTC, datetime
from enum import StrEnum
from functools import cached_property, lru_cache, partial

import dateutil.parser

_MAX_NUMBER = 1e13
_PLAIN_NUMBER = re.compile(r"\+?([0-9]+(\.[0-9]*)?|\.[0-9]+)([eE][+-]?[0-9]+)?")
_AMBIGUOUS_NUMBER = re.compile(r"[1-9][0-9]{0,2}[.,][0-9]{3}")
_THOUSANDS_GAP = re.compile(r"(?<=[0-9])[ '\u2019\u00a0\u202f](?=[0-9]{3}(?![0-9]))")
_NUMBER_BY_DECIMAL_MARK = {
    ".": re.compile(r"([1-9][0-9]{0,2}(,[0-9]{3})+|[0-9]*)(\.[0-9]+)?([eE][+-]?[0-9]+)?"),
    ",": re.compile(r"([1-9][0-9]{0,2}(\.[0-9]{3})+|[0-9]*)(,[0-9]+)?([eE][+-]?[0-9]+)?"),
}
_EPOCH = datetime(1970, 1, 1)
_MAX_DATE_LENGTH = 100
# dateutil would make a date of nearly any number. One must have three numbers, or a word.
_DATE_LIKE = re.compile(r"[0-9][-/. ] ?[0-9]{1,2}[-/., ]+[0-9]|[a-z]{3}")
_DAY_AND_MONTH = re.compile(
    r"(?<![0-9:./-])([0-9]{1,2})([-/. ]) ?([0-9]{1,2})[-/., ]+([0-9]+)(?![0-9:])"
)
_COMPACT_DATE = re.compile("(20[0-9]{2}[01][0-9][0-3][0-9])[T_]?([0-9]{4}(?:[0-9]{2})?)")
_MINUTES_AND_SECONDS = re.compile(r"(?<=[0-9]):([0-5][0-9])(?::([0-9]{2}(?:[.,][0-9]+)?))?")
# Both parsers would take the 20 of 09-20 for a zone, and that of 09.20 for a fraction.
_CLOCK_WITHOUT_COLON = re.compile(r"[0-9][ t]+[0-9]{1,2}([-.,][0-9]{2}){1,2}\s*$")
_NEEDLESS_PM = re.compile(r"(?<=1[3-9]:00|2[0-3]:00)\s?pm")
# These add nothing, and dateutil would read UTC+3 as three hours behind.
_UTC = re.compile(r"(?<![a-z])(utc|gmt|z)\b")


class DateOrder(StrEnum):
    """This says whether 03/04/2030 has the day or the month first, or 30-03-04 the year."""

    DAY_FIRST = "dmy"
    MONTH_FIRST = "mdy"
    YEAR_FIRST = "ymd"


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
        plain = text if text.isdecimal() else self._with_decimal_point(_THOUSANDS_GAP.sub("", text))
        if not (plain.isdecimal() or _PLAIN_NUMBER.fullmatch(plain)) or float(plain) > _MAX_NUMBER:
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
        """Return a Unix time, or None if the text is not a real date. No zone means UTC."""
        # ISO 8601 is by far the commonest form, and the standard library reads it fastest.
        if len(text) > 7 and text[4] == "-" == text[7] and text[13:14] in ":0123456789Z+":
            try:
                moment = datetime.fromisoformat(text)
                return moment.timestamp() if moment.tzinfo else (moment - _EPOCH).total_seconds()
            except ValueError:
                pass
        if compact := _COMPACT_DATE.fullmatch(text):
            return _parse_date("t".join(compact.groups()), None)
        text = _UTC.sub("", text.lower())
        if len(text) > _MAX_DATE_LENGTH or not _DATE_LIKE.search(text):
            return None
        if _CLOCK_WITHOUT_COLON.search(text):
            return None
        day_and_month = _DAY_AND_MONTH.search(text)
        order = self._order_of(day_and_month) if day_and_month else None

        # dateutil is slow, so it is asked once for each hour, and the rest is added.
        seconds = 0.0
        if clock := _MINUTES_AND_SECONDS.search(text):
            seconds = int(clock[1]) * 60 + float((clock[2] or "0").replace(",", "."))
            text = f"{text[: clock.start()]}:00{text[clock.end() :]}"
        hour = _parse_date(text, order)
        return None if hour is None else hour + seconds

    def _order_of(self, match: re.Match[str]) -> DateOrder:
        if self._stated_order:
            return self._stated_order
        orders = self._orders_seen
        if DateOrder.MONTH_FIRST not in orders and len(match[4]) <= 2 and self._may_be_year_first:
            raise ValueError(
                f"'{match[0]}' could have the year first or last. Give --dates ymd, dmy or mdy."
            )
        if not orders and match[2] == ".":
            return DateOrder.DAY_FIRST
        if len(orders) != 1:
            evidence = "have it both ways" if orders else "do not show which"
            raise ValueError(
                f"'{match[0]}' could have the day or the month first, and the other dates "
                f"{evidence}. Give --dates dmy or --dates mdy."
            )
        return next(iter(orders))

    @cached_property
    def _may_be_year_first(self) -> bool:
        """Whether the dates' last numbers vary as days do, and no less than their first."""
        firsts = set()
        lasts = set()
        for cell in self._cells():
            if match := _DAY_AND_MONTH.search(cell[:_MAX_DATE_LENGTH]):
                firsts.add(int(match[1]))
                lasts.add(int(match[4]))
        return len(lasts) > 1 and len(lasts) >= len(firsts) and max(lasts) <= 31

    @cached_property
    def _orders_seen(self) -> set[DateOrder]:
        """The orders of the dates whose day is above 12, and so cannot be a month."""
        orders = set()
        for cell in self._cells():
            match = _DAY_AND_MONTH.search(cell[:_MAX_DATE_LENGTH])
            if match and int(match[1]) > 12:
                orders.add(DateOrder.DAY_FIRST)
            elif match and int(match[3]) > 12:
                orders.add(DateOrder.MONTH_FIRST)
        return orders


@lru_cache(maxsize=20_000)
def _parse_date(text: str, order: DateOrder | None) -> float | None:
    """Return a Unix time, or None where dateutil fails or would have to guess."""
    parse = partial(
        dateutil.parser.parse,
        _NEEDLESS_PM.sub("", text),
        dayfirst=order is DateOrder.DAY_FIRST,
        yearfirst=order is DateOrder.YEAR_FIRST,
    )
    try:
        moment = parse(default=datetime(2000, 1, 1, tzinfo=UTC))
        is_whole = moment == parse(default=datetime(2004, 3, 3, tzinfo=UTC))
    except (ValueError, ArithmeticError):
        return None
    # dateutil swaps the day and the month if they make no date in the order that it is given.
    if order and (numbers := _DAY_AND_MONTH.search(text)):
        written = dict(zip(order, map(int, numbers.group(1, 3, 4)), strict=True))
        is_whole = is_whole and (moment.day, moment.month) == (written["d"], written["m"])
    return moment.timestamp() if is_whole else None


def _possible_decimal_marks(text: str) -> list[str]:
    return [mark for mark, pattern in _NUMBER_BY_DECIMAL_MARK.items() if pattern.fullmatch(text)]
