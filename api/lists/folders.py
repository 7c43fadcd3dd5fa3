"""A folder of pictures, each of which is to be edited."""

import re
from collections.abc import Callable
from pathlib import Path

from ...errors import KilnError
from ...pipeline.pictures.images import SUFFIXES

_CLUTTER = ("thumbs.db", "desktop.ini")
_NAMED = 5  # in a warning


def _natural_order(path: Path) -> tuple[str, str]:
    padded = re.sub(r"\d+", lambda digits: digits[0].zfill(20), path.name.casefold())
    return padded, path.name


def pictures_in(folder: Path, warn: Callable[[str], None]) -> list[Path]:
    """In the order that a file manager shows: 2 before 10, whatever the letter case."""
    if not folder.is_dir():
        raise KilnError(f"{folder} is not a folder. Check the path.")
    pictures, others = [], []
    for path in sorted(folder.iterdir(), key=_natural_order):
        if path.name.startswith(".") or path.name.lower() in _CLUTTER:
            continue
        if path.suffix.lower() in SUFFIXES and path.is_file():
            pictures.append(path)
        else:
            others.append(path.name)
    if not pictures:
        raise KilnError(f"{folder} holds no pictures. Name the folder that they are in: subfolders are not searched.")
    if others:
        more = f" and {len(others) - _NAMED} more" if len(others) > _NAMED else ""
        warn(f"These are not pictures, and are left out: {', '.join(others[:_NAMED])}{more}.")
    return pictures
