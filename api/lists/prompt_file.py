"""A file of prompts: one a line, JSON or a table, as its suffix says. A bad line costs only itself."""

import itertools
import json
import re
from collections.abc import Callable, Iterator
from pathlib import PurePath
from typing import Any

from charset_normalizer import from_bytes

from ...errors import KilnError
from ..fields import FIELDS
from .lines import Line
from .tables import find_header, read_table

MAX_BYTES = 64 * 10**6
STANDARD_INPUT = "-"
_DOCUMENTS = (b"PK\x03\x04", b"{\\rtf", b"%PDF", b"\xd0\xcf\x11\xe0", b"\x89PNG", b"\xff\xd8\xff", b"\x1f\x8b")
_ENCODINGS = ["utf_8", "utf_16", "utf_32", "cp1252"]
_UNMARKED_ENCODINGS = ["utf_16_le", "utf_16_be"]  # any even count of bytes is some text in these
_HEAD_CHARACTERS = 200_000
# With the marks that joined files leave at a line's start, and DOS's end of file.
_BLANK = " \n\t\f\v\ufeff\u200b\xa0\u3000\x1a"
_COMMENT = re.compile(r"^[ \t]*+(?:#|//|```).*", re.MULTILINE)  # JSON has no such line of its own
# An object from a line with only its opening brace to the closing one below that, or else one line.
_JSON_RECORD = re.compile(r"^([ \t]*+)\{[ \t]*+$(?:\n(?!\1[{}]).*+)*+(?:\n\1\}.*+)?|^.++", re.MULTILINE)
# A prompt may itself start with a bracket or be JSON, so only a list of texts or a field named prompt counts.
_JSON_START = re.compile(r'\[\s*"|(?:\[\s*)?\{.{0,100000}?"prompts?"\s*:', re.IGNORECASE | re.DOTALL)
_PROMPT_FIELD = re.compile(r'^[ \t\[]*+(?:\{.{0,1000}?)?"prompts?"\s*+:', re.IGNORECASE | re.MULTILINE)

Reader = Callable[[str, str], Iterator[Line]]  # of the text and the file's name
Warn = Callable[[str], None]


def read_prompts(data: bytes, name: str, encoding: str | None, warn: Warn) -> Iterator[Line]:
    """The lines are parsed as they are asked for, so that a long file's first picture comes at once."""
    if len(data) > MAX_BYTES:
        raise KilnError(f"{name} is larger than {MAX_BYTES // 10**6} MB, the limit. Split it.")
    if data.startswith(_DOCUMENTS):
        raise KilnError(f"{name} is a document, workbook or picture. Save it as .csv, as plain .txt, or as .jsonl.")
    as_written = _decode(data, name, encoding, warn).lstrip("\ufeff")
    text = re.sub(r"\r\r\n|\r\n?", "\n", as_written)
    if name == STANDARD_INPUT:
        name = "Standard input"
    read = READERS.get(PurePath(name).suffix.lower())
    if read is None:
        read = _sniff(text, name)
    elif read is _read_plain and _is_plainly_structured(text):
        raise KilnError(f"{name} is JSON or a table, but each line of a .txt is a prompt. Name it .jsonl or .csv.")
    lines = read(as_written if read is read_table else text, name)  # a cell keeps its own line ends
    first = next(lines, None)
    if first is None:
        raise KilnError(f"{name} holds no prompts. Write one a line.")
    return itertools.chain([first], lines)


def _decode(data: bytes, name: str, encoding: str | None, warn: Warn) -> str:
    if encoding:
        try:
            return data.decode(encoding)
        except (LookupError, UnicodeError) as error:
            raise KilnError(f"{name} cannot be read as {encoding} ({error}). Correct --encoding.") from error
    candidates = _ENCODINGS + _UNMARKED_ENCODINGS if b"\0" in data else _ENCODINGS
    match = from_bytes(data, cp_isolation=candidates, preemptive_behaviour=False).best()
    if match is None:
        raise KilnError(f"{name} is not UTF-8 or UTF-16 text. Save it as UTF-8, or give --encoding, such as gbk.")
    text = str(match)
    if match.encoding not in ("utf_8", "ascii") and not match.bom:
        sample = next((line for line in text.splitlines() if not line.isascii()), text).strip()
        warn(f"{name} is not UTF-8, and was read as {match.encoding}: {sample!r:.80}. If wrong, give --encoding.")
    return text


def _starts_as_json(text: str) -> bool:
    return bool(_JSON_START.match(_COMMENT.sub("", text[:_HEAD_CHARACTERS]).lstrip(_BLANK)))


def _is_plainly_structured(text: str) -> bool:
    """Whether nobody would mean its lines as prompts: it has JSON's field named prompt, or a header of settings."""
    if _PROMPT_FIELD.search(text[:_HEAD_CHARACTERS]):
        return True
    header = find_header(text)
    if header is None or len(header.columns) < 2:
        return False
    return header.separator == "\t" or set(header.columns) <= set(FIELDS)


def _sniff(text: str, name: str) -> Reader:
    """For standard input, and for any other source with no suffix that says what it is. The first line decides."""
    if _starts_as_json(text):
        return _read_json
    header = find_header(text)
    # Excel reads a first line such as sep=; as the separator.
    if header and header.fits and header.titles == int(text.startswith("sep=")):
        return read_table
    if _is_plainly_structured(text) or (header and header.fits and len(header.columns) > 1):
        raise KilnError(
            f"{name} may hold prompts, or JSON or a table below other lines. Give a file that is named .txt, .jsonl "
            "or .csv."
        )
    return _read_plain


def _read_plain(text: str, _name: str) -> Iterator[Line]:
    # Not splitlines, which would also break a prompt at U+2028 and the like.
    for number, line in enumerate(re.finditer(r"(?m)^.*", text), 1):
        if prompt := line[0].strip(_BLANK):
            yield Line.of(number, prompt)


def _read_json(text: str, name: str) -> Iterator[Line]:
    """One document, or else JSON Lines."""
    text = _COMMENT.sub("", text)
    try:
        whole = _parse(text)
    except (ValueError, RecursionError) as error:
        if text.lstrip(_BLANK).startswith("["):
            raise KilnError(f"{name} is not a valid JSON array ({error}). Correct it there.") from error
        return _read_json_lines(text)
    if isinstance(whole, dict) and whole.keys() == {"prompts"}:
        whole = whole["prompts"]
    items = whole if isinstance(whole, list) else [whole]
    return (Line.of(number, item) for number, item in enumerate(items, 1))


def _read_json_lines(text: str) -> Iterator[Line]:
    number = 1
    counted = 0
    for match in _JSON_RECORD.finditer(text):
        number += text.count("\n", counted, match.start())
        counted = match.start()
        record = match[0].strip(_BLANK).removesuffix(",")
        if not record:
            continue
        try:
            yield Line.of(number, _parse(record))
        except (ValueError, RecursionError) as error:
            why = f"{error.msg}, column {error.colno}" if isinstance(error, json.JSONDecodeError) else error
            yield Line(number, problem=f'It is not valid JSON ({why}). Write it like {{"prompt": "a red circle"}}.')


def _parse(text: str) -> object:
    return json.loads(text.rstrip(_BLANK), object_pairs_hook=_fields)


def _fields(pairs: list[tuple[str, Any]]) -> dict[str, Any]:
    """Names count in any letter case, and json alone would keep the last of two."""
    fields: dict[str, Any] = {}
    for written, value in pairs:
        name = written.strip().lower()
        if name in fields:
            raise ValueError(f"{name} is given twice")
        fields[name] = value
    return fields


READERS: dict[str, Reader] = {
    ".txt": _read_plain,
    ".json": _read_json,
    ".jsonl": _read_json,
    ".ndjson": _read_json,
    ".csv": read_table,
    ".tsv": read_table,
}
