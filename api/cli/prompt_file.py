"""A file of prompts: one a line, or JSON Lines. A line that cannot be read costs only itself."""

import json
import re
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field
from typing import Any

from charset_normalizer import from_bytes

from ...errors import KilnError

MAX_BYTES = 64 * 10**6
_JSON = (".jsonl", ".ndjson", ".json")
_TABLES = (".csv", ".tsv")
_DOCUMENTS = (b"PK\x03\x04", b"{\\rtf", b"%PDF", b"\xd0\xcf\x11\xe0", b"\x89PNG", b"\xff\xd8\xff", b"\x1f\x8b")
_ENCODINGS = ["utf_8", "utf_16", "utf_16_le", "utf_16_be", "utf_32", "cp1252"]
# With the marks that joined files leave at a line's start, and DOS's end of file.
_BLANK = " \t\f\v\ufeff\u200b\xa0\u3000\x1a"


@dataclass(frozen=True)
class Line:
    number: int  # in a JSON array, the item's
    fields: dict[str, Any] = field(default_factory=dict)
    problem: str | None = None


def read_prompts(data: bytes, name: str, encoding: str | None, warn: Callable[[str], None]) -> list[Line]:
    if len(data) > MAX_BYTES:
        raise KilnError(f"{name} is larger than {MAX_BYTES // 10**6} MB, the limit. Split it.")
    if data.startswith(_DOCUMENTS) or name.lower().endswith(_TABLES):
        raise KilnError(
            f"{name} is a document, table or picture. Save it as plain .txt, one prompt a line, or as .jsonl."
        )
    # Not splitlines, which would also break a prompt at U+2028 and the like.
    texts = re.split(r"\r*\n|\r", _decode(data, name, encoding, warn))
    if name.lower().endswith(_JSON) or _looks_like_json(texts):
        lines = list(_json_lines(texts))
    else:
        lines = [_line(number, text.strip(_BLANK)) for number, text in enumerate(texts, 1) if text.strip(_BLANK)]
    if not lines:
        raise KilnError(f"{name} holds no prompts. Write one a line.")
    return lines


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


def _looks_like_json(texts: list[str]) -> bool:
    """A prompt may itself start with a brace or be JSON, so only a field named prompt counts."""
    first = next((text.strip(_BLANK) for text in texts if text.strip(_BLANK)), "")
    key = re.compile(r'"prompt"\s*:', re.IGNORECASE)
    return any(
        key.search(text) and (first in ("{", "[") or text.lstrip(_BLANK + "[").startswith("{")) for text in texts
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


def _json_lines(texts: list[str]) -> Iterator[Line]:
    try:
        whole = _parse("\n".join(texts).strip(_BLANK + "\n"))
    except (ValueError, RecursionError):
        whole = None
    if isinstance(whole, dict) and whole.keys() == {"prompts"}:
        whole = whole["prompts"]
    if isinstance(whole, list):
        yield from (_line(number, item) for number, item in enumerate(whole, 1))
        return
    for number, text in _records(texts):
        try:
            yield _line(number, _parse(_without_last_commas(text)))
        except (ValueError, RecursionError) as error:
            why = f"{error.msg}, column {error.colno}" if isinstance(error, json.JSONDecodeError) else error
            yield Line(number, problem=f'It is not valid JSON ({why}). Write it like {{"prompt": "a red circle"}}.')


def _records(texts: list[str]) -> Iterator[tuple[int, str]]:
    """One a line, except that an object may be spread out from a line that holds only its opening brace."""
    index = 0
    while index < len(texts):
        start, text = index, texts[index].strip(_BLANK)
        index += 1
        if text == "{":
            indent = texts[start].lstrip("\ufeff").partition("{")[0]
            while index < len(texts) and not texts[index].startswith(f"{indent}{{"):
                index += 1
                if texts[index - 1].startswith(f"{indent}}}"):
                    break
            text = "\n".join(texts[start:index]).strip(_BLANK + "\n")
        if text not in ("", "[", "]") and not text.startswith(("#", "//", "```")):
            yield start + 1, text


def _line(number: int, value: Any) -> Line:
    fields = {"prompt": value} if isinstance(value, str) else value
    if not isinstance(fields, dict):
        return Line(number, problem=f"It is {value!r:.60}, and not a prompt or an object with one.")
    prompt = fields.get("prompt")
    if isinstance(prompt, str) and "\0" in prompt:
        return Line(number, problem="It holds a NUL character, as damaged or joined files do. Retype the line.")
    return Line(number, fields)
