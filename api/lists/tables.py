"""CSV and TSV as spreadsheets save them. The header is the first row that has a cell named prompt."""

import csv
import io
import itertools
import re
from collections.abc import Iterator
from dataclasses import dataclass

from ...errors import KilnError
from ..fields import FIELDS
from .lines import Line

_SINGLE_COLUMN = "\x1f"  # a separator that never occurs: a spreadsheet may leave a lone column's commas unquoted
SEPARATORS = (_SINGLE_COLUMN, ",", ";", "\t", "|")
TITLE_ROWS = 50
_HEAD_CHARACTERS = 100_000


def column(name: str) -> str:
    """A heading as the fields are named: Draft steps is draft_steps."""
    return re.sub(r"[\s-]+", "_", name.strip().lstrip("\ufeff").lower())


@dataclass(frozen=True)
class Header:
    separator: str
    row: int
    columns: list[str]
    titles: int  # rows above it that are not empty
    fits: bool  # whether the row below has as many cells


def find_header(text: str) -> Header | None:
    """The highest that any separator gives, and of those the widest."""
    head = text[:_HEAD_CHARACTERS]
    headers = [header for separator in SEPARATORS for header in itertools.islice(_headers(head, separator), 2)]
    highest = min(headers, key=lambda header: (header.row, -len(header.columns)), default=None)
    if highest and len(highest.columns) == 1:  # it may be a title, with the header right below it
        below = [each for each in headers if each.titles == highest.titles + 1 and each.fits and len(each.columns) > 1]
        return next((each for each in below if len(set(each.columns) & set(FIELDS)) > 1), highest)
    return highest


def _headers(text: str, separator: str) -> Iterator[Header]:
    """The rows near the top that have a cell named prompt."""
    rows = csv.reader(io.StringIO(text, newline=""), delimiter=separator, skipinitialspace=True)
    filled = ((number, row) for number, row in enumerate(rows, 1) if _is_filled(row))
    top = [*itertools.islice(filled, TITLE_ROWS + 1), (0, [])]
    for titles, ((number, row), (_, below)) in enumerate(itertools.pairwise(top)):
        columns = [column(cell) for cell in row]
        if "prompt" in columns and titles < TITLE_ROWS:
            yield Header(separator, number, columns, titles, len(below) == len(row))


def _is_filled(row: list[str]) -> bool:
    return any(cell.strip() for cell in row)


def read_table(text: str, name: str) -> Iterator[Line]:
    """Each row below the header, numbered as in the spreadsheet."""
    header = find_header(text)
    if header is None:
        raise KilnError(f"{name} has no column named prompt. Add a header row that names it.")
    named = [heading for heading in header.columns if heading]
    if len(set(named)) < len(named):
        raise KilnError(f"{name} has two columns named {max(named, key=named.count)}. Rename or remove one.")
    for number, row in _rows(text, header.separator):
        if number <= header.row:
            continue
        if isinstance(row, str):
            yield Line(number, problem=row)
        elif _holds_values(row, header):
            yield _line(number, row, header)


def _holds_values(row: list[str], header: Header) -> bool:
    """It is not empty, a Markdown rule or DOS's end of file, nor the header again, as in files that were joined."""
    return any(cell.strip(" \t-:\x1a") for cell in row) and [column(cell) for cell in row] != header.columns


def _rows(text: str, separator: str) -> Iterator[tuple[int, list[str] | str]]:
    """Each row's number, with its cells or with what is wrong with it."""
    taken: list[str] = []  # the lines that the reader has used for this row
    remaining = io.StringIO(text, newline="")

    def lines() -> Iterator[str]:
        for line in remaining:
            taken.append(line)
            yield line

    reader = csv.reader(lines(), delimiter=separator, skipinitialspace=True, strict=True)
    for number in itertools.count(1):
        taken.clear()
        try:
            yield number, next(reader)
        except StopIteration:
            return
        except csv.Error as error:
            remedy = 'Close its quote. A cell that holds quotes goes in quotes, with each written as "".'
            yield number, f"It cannot be read ({error}). {remedy}"
            if len(taken) == 1:
                continue
            # From here on it cannot be told what is inside a quote, and what is outside.
            for lost, line in enumerate([*taken[1:], *remaining], number + 1):
                if line.replace(separator, "").strip():
                    yield lost, f"It is left out, because a quote in line {number} is not closed. Close that."
            return


def _line(number: int, row: list[str], header: Header) -> Line:
    if not header.columns[0] and row[0].strip().isdecimal():  # the row numbers that pandas and R write
        row = ["", *row[1:]]
    fields = {}
    for heading, cell in itertools.zip_longest(header.columns, map(str.strip, row), fillvalue=""):
        if cell and not heading:
            remedy = f"Name that, or put a cell that holds {header.separator!r} in quotes."
            return Line(number, problem=f"It has {cell!r:.60} in a column with no name. {remedy}")
        if cell:
            fields[heading] = cell
    if "denoise" in fields:
        fields["denoise"] = fields["denoise"].replace(",", ".")
    return _with_images(number, fields)


def _with_images(number: int, fields: dict[str, str]) -> Line:
    """The columns image 1, image 2 and so on become the list `images`."""
    matches = [re.fullmatch(r"image_?(\d\d?)", heading) for heading in fields]
    numbered = sorted((int(match[1]), match[0]) for match in matches if match)
    if not numbered:
        return Line.of(number, fields)
    if "image" in fields:
        numbered.insert(0, (1, "image"))
    if "images" in fields or [place for place, _ in numbered] != list(range(1, len(numbered) + 1)):
        problem = "Its image columns have a gap or a double, which would renumber the pictures. Fill them from 1."
        return Line(number, problem=problem)
    images = [fields.pop(heading) for _, heading in numbered]
    return Line.of(number, {**fields, "images": images})
