"""This module finds a table's header, and with it how the table's lines divide into cells."""

import csv
import itertools
import re
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import NamedTuple

from giveway._sources.files.columns import Column, match_columns
from giveway._sources.files.text_file import TextFile

LINES_SEARCHED_FOR_HEADER = 50
_MAX_HEADER_LENGTH = 20_000
SEPARATORS = (",", ";", "\t", "|", "\u2502")
"""The last is the upright line of tables that are drawn in boxes."""
DECORATION = re.compile(r"(?=.*(--|==|[\u2500-\u257f]{2}))[-=+|:\s\u2500-\u257f]+")
"""This matches the lines that psql, MySQL, SQLite and Markdown draw around the cells."""
_RULER = re.compile(r" *-+( +-+)+\s*")
"""Dashes under each heading show the columns of a table that has no separator."""

PossibleSplits = Callable[[str], Iterator[tuple[str, list[str]]]]
"""Given a line, it yields each separator that may be meant, with the headings that result."""


class Header(NamedTuple):
    """This is a table's header line, split into headings."""

    line: int
    separator: str
    headings: list[str]
    starts: Sequence[int] = ()
    """Where each column starts, if they have fixed widths."""
    is_drawn: bool = False
    """Whether a line is drawn under it. Such a table is for the eye, and quotes nothing."""


def find_header(
    file: TextFile,
    columns: Mapping[str, Column],
    required: Sequence[Sequence[str]],
    possible_splits: PossibleSplits,
) -> Header:
    """Return the first line with a column of each required group, or else the one with most."""
    best = Header(1, ",", [])
    best_score = (0, 0)
    for header in _possible_headers(file, possible_splits):
        matched = match_columns(columns, header.headings)
        groups_found = sum(any(name in matched for name in group) for group in required)
        if (groups_found, len(matched)) > best_score:
            best = header
            best_score = (groups_found, len(matched))
        if groups_found == len(required):
            break
    return _read_in_full(file, best)


def _possible_headers(file: TextFile, possible_splits: PossibleSplits) -> Iterator[Header]:
    lines = itertools.islice(file.lines(), LINES_SEARCHED_FOR_HEADER)
    pairs = itertools.pairwise(itertools.chain(lines, [""]))
    for number, (line, below) in enumerate(pairs, start=1):
        start_of_line = line[:_MAX_HEADER_LENGTH].strip("\r\n")
        is_drawn = DECORATION.fullmatch(below[:_MAX_HEADER_LENGTH]) is not None
        if _RULER.fullmatch(below[:_MAX_HEADER_LENGTH]):
            starts = [dashes.start() for dashes in re.finditer("-+", below)]
            yield Header(number, " ", cut_into_columns(start_of_line, starts), starts)
        for separator, headings in possible_splits(start_of_line):
            yield Header(number, separator, headings, is_drawn=is_drawn)


def _read_in_full(file: TextFile, header: Header) -> Header:
    """Read the chosen line again. The search saw only its start, and paid no heed to quotes."""
    line = next(itertools.islice(file.lines(), header.line - 1, None), "")
    if len(line.rstrip("\r\n")) > _MAX_HEADER_LENGTH:
        problem = f"the header is longer than {_MAX_HEADER_LENGTH:,} characters."
        file.fail(f"{problem} Is this a table? Export fewer columns.", header.line)
    if header.headings and header.separator in SEPARATORS and '"' in line:
        # A quoted heading may hold the separator, which a plain split would cut at.
        reader = csv.reader([line], delimiter=header.separator, skipinitialspace=True)
        return header._replace(headings=[cell.strip() for cell in next(reader)])
    return header


def cut_into_columns(line: str, starts: Sequence[int]) -> list[str]:
    """Cut a line into columns of fixed widths. Return no cells if its text runs across them."""
    lines_up = not any(line[start - 1 : start].strip() for start in starts[1:])
    # Programs disagree on how wide an accent or a Chinese character is, so wide gaps are surer.
    if not (lines_up and line.isascii()):
        cells = re.split(" {2,}", line.strip())
        if len(cells) == len(starts):
            return cells
    if not lines_up:
        return []
    return [
        line[start:end].strip() for start, end in itertools.pairwise([0, *starts[1:], len(line)])
    ]
