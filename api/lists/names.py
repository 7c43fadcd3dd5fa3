"""File names from a pattern such as {stem}-{seed}. No value can lead out of the output folder."""

import re
import string
from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path

from ...errors import KilnError
from ...loaders.find import relative_parts
from ...pipeline.pictures.images import SUFFIXES
from .tables import column

MAX_BYTES = 200
_DEVICES = re.compile(r"(con|prn|aux|nul|com\d|lpt\d)(\.|$)", re.IGNORECASE)  # no file's name on Windows


def safe(text: object) -> str:
    """One part of a path, valid on every system."""
    name = re.sub(r'[\x00-\x1f<>:"/\\|?*]+', "-", str(text)).strip(" .")
    name = name.encode(errors="replace")[:MAX_BYTES].decode(errors="ignore").replace("?", "-")
    return f"_{name}" if _DEVICES.match(name) else name


def first_words(prompt: str) -> str:
    words = re.findall(r"[^\W_]+", prompt[:200].lower())
    return "-".join(words)[:40].strip("-") or "picture"


@dataclass(frozen=True)
class _Piece:
    text: str
    name: str | None  # of the value that follows the text
    digits: int  # to which that is padded with zeros

    def filled(self, values: Mapping[str, object]) -> str:
        if self.name is None:
            return self.text
        return self.text + safe(values[self.name]).zfill(self.digits)


def _pieces(part: str) -> list[_Piece]:
    pieces = []
    for text, name, digits, _ in string.Formatter().parse(part):
        if not re.fullmatch(r"\d{0,2}", digits or ""):
            raise ValueError("after a colon, give only a number of digits, as in {line:04}")
        pieces.append(_Piece(text, None if name is None else column(name), int(digits or 0)))
    return pieces


class Pattern:
    def __init__(self, text: str) -> None:
        stem, dot, ending = text.rpartition(".")
        suffix = f"{dot}{ending}".lower()
        self.suffix = suffix if suffix in SUFFIXES else None
        try:
            self._parts = [_pieces(part) for part in relative_parts(stem if self.suffix else text)]
        except ValueError as error:
            raise KilnError(f"--name is {text!r} ({error}). Write it like '{{stem}}-{{seed}}'.") from error
        if not self._parts:
            raise KilnError(f"--name is {text!r}, which is no name inside the output folder. Use --output for that.")
        self.names = {piece.name for part in self._parts for piece in part if piece.name is not None}

    @property
    def subfolders(self) -> int:
        return len(self._parts) - 1

    def path(self, values: Mapping[str, object]) -> Path:
        """Relative, and without a suffix."""
        if missing := [name for name in sorted(self.names) if not safe(values.get(name, ""))]:
            raise KilnError(
                f"--name has {{{missing[0]}}}, which has no value here. There are {', '.join(sorted(values))}; "
                "stem needs a picture."
            )
        parts = ["".join(piece.filled(values) for piece in part) for part in self._parts]
        return Path(*(safe(part) or "picture" for part in parts))
