"""File names from a pattern such as {stem}-{seed}. No value can lead out of the output folder."""

import re
import string
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from ...errors import KilnError
from ...loaders.find import relative_parts
from ...pipeline.pictures.images import SUFFIXES

MAX_BYTES = 200
_DEVICES = re.compile(r"(con|prn|aux|nul|com\d|lpt\d)(\.|$)", re.IGNORECASE)  # no file's name on Windows


def safe(text: object) -> str:
    """One part of a path, valid on every system."""
    name = re.sub(r'[\x00-\x1f<>:"/\\|?*]+', "-", str(text)).strip(" .")
    name = name.encode(errors="replace")[:MAX_BYTES].decode(errors="ignore").replace("?", "-")
    return f"_{name}" if _DEVICES.match(name) else name


def column(name: str) -> str:
    """As fields are named: Draft steps is draft_steps."""
    return re.sub(r"[\s-]+", "_", name.strip().lower())


class Pattern:
    def __init__(self, text: str) -> None:
        stem, dot, suffix = text.rpartition(".")
        self.suffix = f".{suffix.lower()}" if dot and f".{suffix.lower()}" in SUFFIXES else None
        try:
            self._parts = [[*string.Formatter().parse(part)] for part in relative_parts(stem if self.suffix else text)]
        except ValueError as error:
            raise KilnError(f"--name is {text!r} ({error}). Write it like '{{stem}}-{{seed}}'.") from error
        if not self._parts:
            raise KilnError(f"--name is {text!r}, which is no name inside the output folder. Use --output for that.")
        if not all(re.fullmatch(r"\d{0,2}", width or "") for part in self._parts for _, _, width, _ in part):
            raise KilnError(f"--name is {text!r}. After a colon, give only a number of digits, as in {{line:04}}.")
        self.names = {column(name) for part in self._parts for _, name, _, _ in part if name is not None}

    def path(self, values: Mapping[str, Any]) -> Path:
        """Relative, and without a suffix."""
        if missing := [name for name in sorted(self.names) if not safe(values.get(name, ""))]:
            raise KilnError(
                f"--name has {{{missing[0]}}}, which has no value here. There are {', '.join(sorted(values))}; "
                "stem needs a picture."
            )
        parts = (
            "".join(
                text + ("" if name is None else safe(values[column(name)]).zfill(int(width or 0)))
                for text, name, width, _ in part
            )
            for part in self._parts
        )
        return Path(*(safe(part) or "picture" for part in parts))
