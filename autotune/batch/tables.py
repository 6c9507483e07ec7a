"""CSV and TSV, as spreadsheets save them."""

import contextlib
import csv
import itertools
import re
from collections import Counter
from collections.abc import Collection, Iterator
from dataclasses import dataclass
from typing import BinaryIO

from autotune.batch import text
from autotune.errors import AutotuneError

_SEPARATORS = ",;\t|"
# A table of one column has none, and so its commas need no quotes. No line that is read holds this character.
_NO_SEPARATOR = "\0"
_MOST_LINES_ABOVE = 50


class Cells(dict[str, str]):
    """A row whose values are all text, whatever they stand for."""


@dataclass(frozen=True)
class Header:
    line: int
    """Its last, from 1."""
    separator: str
    names: list[str]
    wanted: int
    """How many of the names are among those that were looked for."""
    spaced: bool
    """Whether a space follows each separator, as in a table that was typed."""

    @property
    def width(self) -> int:
        return sum(map(bool, self.names))


def _candidates(top: list[str], separator: str, wanted: Collection[str]) -> Iterator[Header]:
    """Each line is tried by itself, since a title above the header follows no rules."""
    for start in range(len(top)):
        reader = csv.reader(top[start:], delimiter=separator)
        cells = next(reader, [])
        names, spaced = [cell.strip() for cell in cells], {cell[:1] for cell in cells[1:]} == {" "}
        found = len({name.lower() for name in names}.intersection(wanted))
        yield Header(start + reader.line_num, separator if len(names) > 1 else _NO_SEPARATOR, names, found, spaced)


def find_header(file: BinaryIO, wanted: Collection[str], enough: int) -> Header | None:
    """The first row with `enough` of the `wanted` names, in lower case. One with a single cell may be a title."""
    csv.field_size_limit(max(csv.field_size_limit(), text.MAX_RECORD))
    with contextlib.closing(text.lines(file)) as lines:  # type: ignore[type-var]
        top = list(itertools.islice(lines, _MOST_LINES_ABOVE + 1))
    stated = re.fullmatch(r'"?sep=(.)"?\n', top[0], re.IGNORECASE) if top else None
    headers = [
        each for separator in (stated[1] if stated else _SEPARATORS) for each in _candidates(top, separator, wanted)
    ]
    filled = [header for header in headers if header.width]
    if not any(header.wanted for header in filled):  # It only serves to say which columns there are.
        return min(filled, key=lambda header: (header.width < 2, header.line), default=None)
    return max(filled, key=lambda each: (min(each.wanted, enough), each.width > 1, -each.line, each.wanted, each.width))


def _rows(file: BinaryIO, header: Header) -> Iterator[tuple[int, list[str]]]:
    reader = csv.reader(
        itertools.islice(text.lines(file), header.line, None),
        delimiter=header.separator,
        skipinitialspace=header.spaced,
        strict=True,
    )
    start = header.line + 1
    try:
        for cells in reader:
            yield start, cells
            start = header.line + reader.line_num + 1
    except csv.Error as error:
        raise AutotuneError(
            f"line {start}: a cell that starts with a quote does not end with one ({error}); "
            "put quotes around the whole cell and double those inside it, as a spreadsheet does."
        ) from error


def table_records(file: BinaryIO, header: Header, used: Collection[str]) -> text.Records:
    names = header.names
    for name, count in Counter(name.lower() for name in names).items():
        if count > 1 and name in used:
            raise AutotuneError(f"line {header.line}: {count} columns are named {name}; rename all but one.")
    for number, cells in _rows(file, header):
        if any(map(str.strip, cells[len(names) :])):
            raise AutotuneError(
                f"line {number}: it has {len(cells)} cells and the header {len(names)}; "
                f"put quotes around text that holds {header.separator!r}."
            )
        stripped = [cell.strip().removeprefix("\ufeff") for cell in cells]
        if any(stripped) and (stripped != names or len(names) == 1):  # Joined files repeat their header.
            yield (
                f"line {number}",
                Cells((name, cell) for name, cell in itertools.zip_longest(names, cells, fillvalue="") if name),
            )
