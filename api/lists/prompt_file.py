"""A file of prompts: one a line, JSON or a table. A line that cannot be read costs only itself."""

import itertools
import json
import re
from collections.abc import Callable, Generator, Iterator
from dataclasses import dataclass, field
from typing import Any

from charset_normalizer import from_bytes

from ...errors import KilnError
from .tables import Table

MAX_BYTES = 64 * 10**6
_JSON = (".jsonl", ".ndjson", ".json")
_TABLES = (".csv", ".tsv")
_DOCUMENTS = (b"PK\x03\x04", b"{\\rtf", b"%PDF", b"\xd0\xcf\x11\xe0", b"\x89PNG", b"\xff\xd8\xff", b"\x1f\x8b")
_ENCODINGS = ["utf_8", "utf_16", "utf_16_le", "utf_16_be", "utf_32", "cp1252"]
# With the marks that joined files leave at a line's start, and DOS's end of file.
_BLANK = " \t\f\v\ufeff\u200b\xa0\u3000\x1a"


@dataclass(frozen=True)
class Line:
    number: int  # in a JSON array the item's, and in a table the row's
    fields: dict[str, Any] = field(default_factory=dict)
    problem: str | None = None


def read_prompts(data: bytes, name: str, encoding: str | None, warn: Callable[[str], None]) -> Iterator[Line]:
    """The lines are parsed as they are asked for, so that a long file's first picture comes at once."""
    if len(data) > MAX_BYTES:
        raise KilnError(f"{name} is larger than {MAX_BYTES // 10**6} MB, the limit. Split it.")
    if data.startswith(_DOCUMENTS):
        raise KilnError(f"{name} is a document, workbook or picture. Save it as .csv, as plain .txt, or as .jsonl.")
    text, is_table = _decode(data, name, encoding, warn).lstrip("\ufeff"), name.lower().endswith(_TABLES)
    whole = None if is_table else _whole_list(text)
    if whole is not None:
        lines = (_line(number, item) for number, item in enumerate(whole, 1))
    elif not is_table and (name.lower().endswith(_JSON) or _looks_like_json(text)):
        lines = _json_lines(text)
    elif table := Table.find(text, is_table):
        lines = (Line(n, problem=row) if isinstance(row, str) else _line(n, row) for n, row in table.rows(name))
    elif is_table:
        raise KilnError(f"{name} has no column named prompt. Add a header row that names it.")
    else:
        lines = (_line(number, line.strip(_BLANK)) for number, line in _lines(text) if line.strip(_BLANK))
    if (first := next(lines, None)) is None:
        raise KilnError(f"{name} holds no prompts. Write one a line.")
    return itertools.chain([first], lines)


def _lines(text: str) -> Iterator[tuple[int, str]]:
    # Not splitlines, which would also break a prompt at U+2028 and the like.
    return enumerate((match[1] for match in re.finditer(r"([^\r\n]*)(?:\r{0,2}\n|\r|$)", text)), 1)


def _decode(data: bytes, name: str, encoding: str | None, warn: Callable[[str], None]) -> str:
    if encoding:
        try:
            return data.decode(encoding)
        except (LookupError, UnicodeError) as error:
            raise KilnError(f"{name} cannot be read as {encoding} ({error}). Correct --encoding.") from error
    if (match := from_bytes(data, cp_isolation=_ENCODINGS, preemptive_behaviour=False).best()) is None:
        raise KilnError(f"{name} is not UTF-8 or UTF-16 text. Save it as UTF-8, or give --encoding, such as gbk.")
    if match.encoding not in ("utf_8", "ascii") and not match.bom:
        sample = next((line for line in str(match).splitlines() if not line.isascii()), str(match)).strip()
        warn(f"{name} is not UTF-8, and was read as {match.encoding}: {sample!r:.80}. If wrong, give --encoding.")
    return str(match)


def _looks_like_json(text: str) -> bool:
    """A prompt may itself start with a brace or be JSON, so only a field named prompt counts."""
    if not (key := re.compile(r'"prompt"\s*:', re.IGNORECASE)).search(text):
        return False
    first = next(line.strip(_BLANK) for _, line in _lines(text) if line.strip(_BLANK))
    return first in ("{", "[") or any(
        line.lstrip(_BLANK + "[").startswith("{") and key.search(line) for _, line in _lines(text)
    )


def _object(pairs: list[tuple[str, Any]]) -> dict[str, Any]:
    found: dict[str, Any] = {}
    for key, value in pairs:
        if (key := key.strip().lower()) in found:
            raise ValueError(f"{key} is given twice")
        found[key] = value
    return found


def _parse(text: str) -> Any:
    return json.loads(text, strict=False, object_pairs_hook=_object)


def _without_last_commas(text: str) -> str:
    text = text.removesuffix(",")
    return text[:-1].rstrip().removesuffix(",") + "}" if text.endswith("}") else text


def _whole_list(text: str) -> list[Any] | None:
    try:
        whole = _parse(text.strip(_BLANK + "\r\n"))
    except (ValueError, RecursionError):
        return None
    whole = whole["prompts"] if isinstance(whole, dict) and whole.keys() == {"prompts"} else whole
    return whole if isinstance(whole, list) else None


def _json_lines(whole: str) -> Generator[Line, None, None]:
    for number, text in _records(whole):
        try:
            yield _line(number, _parse(_without_last_commas(text)))
        except (ValueError, RecursionError) as error:
            why = f"{error.msg}, column {error.colno}" if isinstance(error, json.JSONDecodeError) else error
            yield Line(number, problem=f'It is not valid JSON ({why}). Write it like {{"prompt": "a red circle"}}.')


def _records(whole: str) -> Iterator[tuple[int, str]]:
    """One a line, except that an object may be spread out from a line that holds only its opening brace."""
    start, indent, spread = 0, "", list[str]()
    for number, line in itertools.chain(_lines(whole), [(0, "")]):
        if spread and (not number or line.startswith((f"{indent}{{", f"{indent}}}"))):
            closes = line.startswith(f"{indent}}}")
            yield start, "\n".join([*spread, line * closes]).strip(_BLANK + "\n")
            spread, line = [], line * (not closes)
        text = line.strip(_BLANK)
        if spread:
            spread.append(line)
        elif text == "{":
            start, indent, spread = number, line.lstrip("\ufeff").partition("{")[0], [line]
        elif text not in ("", "[", "]") and not text.startswith(("#", "//", "```")):
            yield number, text


def _line(number: int, value: Any) -> Line:
    fields = {"prompt": value} if isinstance(value, str) else value
    if not isinstance(fields, dict):
        return Line(number, problem=f"It is {value!r:.60}, and not a prompt or an object with one.")
    prompt = fields.get("prompt")
    if isinstance(prompt, str) and "\0" in prompt:
        return Line(number, problem="It holds a NUL character, as damaged or joined files do. Retype the line.")
    return Line(number, fields)
