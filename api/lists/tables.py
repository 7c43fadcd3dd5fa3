"""CSV and TSV as spreadsheets save them. The header is the first row that has a cell named prompt."""

import csv
import io
import itertools
import re
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

from ...errors import KilnError
from .names import column

SEPARATORS = (",", ";", "\t", "|")
TITLE_ROWS = 50
_NONE = "\x1f"  # as the separator of a single column, whose commas a spreadsheet may leave unquoted


@dataclass(frozen=True)
class Table:
    text: str
    separator: str
    header_row: int
    columns: list[str]

    @classmethod
    def find(cls, text: str, sure: bool) -> "Table | None":
        """Unless `sure`, a list of prompts must not pass for a table, so the row below the header has to fit it."""
        found = []
        for separator in (_NONE, *SEPARATORS):
            rows = csv.reader(io.StringIO(text[:100_000], newline=""), delimiter=separator, skipinitialspace=True)
            filled = ((number, row) for number, row in enumerate(rows, 1) if any(map(str.strip, row)))
            top = list(itertools.islice(filled, TITLE_ROWS))
            for index, (number, row) in enumerate(top):
                if "prompt" in (columns := [*map(column, row)]):
                    fits = len(row) > 1 and any(len(below) == len(row) for _, below in top[index + 1 : index + 2])
                    if sure or (fits and max(map(len, row)) <= 40) or (index == 0 and len(row) == 1):
                        found.append(cls(text, separator, number, columns))
                    break
        return min(found, key=lambda table: (table.header_row, -len(table.columns)), default=None)

    def rows(self, name: str) -> Iterator[tuple[int, dict[str, Any] | str]]:
        """Each row's number in the spreadsheet, with its fields or with what is wrong with it."""
        named = [*filter(None, self.columns)]
        if len(set(named)) < len(named):
            raise KilnError(f"{name} has two columns named {max(named, key=named.count)}. Rename or remove one.")
        rows = csv.reader(
            io.StringIO(self.text, newline=""), delimiter=self.separator, skipinitialspace=True, strict=True
        )
        number = 0
        while True:
            number += 1
            try:
                if (row := next(rows, None)) is None:
                    return
                if number > self.header_row and any(map(str.strip, row)):
                    yield number, self._fields(row)
            except csv.Error as error:
                if number > self.header_row:
                    yield (
                        number,
                        f'It cannot be read ({error}). Put a cell with quotes in quotes, and write each as "".',
                    )

    def _fields(self, row: list[str]) -> dict[str, Any] | str:
        cells = [(name, cell.strip()) for name, cell in itertools.zip_longest(self.columns, row, fillvalue="")]
        if stray := next((cell for name, cell in cells if cell and not name), None):
            remedy = f"Name that, or put a cell that holds {self.separator!r} in quotes."
            return f"It has {stray!r:.60} in a column with no name. {remedy}"
        fields: dict[str, Any] = {name: cell for name, cell in cells if cell}
        if "denoise" in fields:
            fields["denoise"] = fields["denoise"].replace(",", ".")
        if numbered := sorted((int(m[1]), m[0]) for name in fields if (m := re.fullmatch(r"image_?(\d\d?)", name))):
            names = [*["image"] * ("image" in fields), *(name for _, name in numbered)]
            if numbered[-1][0] != len(names):
                return "Its image columns have a gap or a double, which would renumber the pictures. Fill them from 1."
            fields["images"] = [*map(fields.pop, names)]
        return fields
