"""A folder of pictures, each of which is to be edited."""

import re
from collections.abc import Callable
from pathlib import Path

from ...errors import KilnError
from ...pipeline.pictures.images import SUFFIXES

_CLUTTER = ("thumbs.db", "desktop.ini")


def pictures_in(folder: Path, warn: Callable[[str], None]) -> list[Path]:
    """In the order that a file manager shows: 2 before 10, whatever the letter case."""
    if not folder.is_dir():
        raise KilnError(f"{folder} is not a folder. Check the path.")
    found = [path for path in folder.iterdir() if not path.name.startswith(".") and path.name.lower() not in _CLUTTER]
    found.sort(key=lambda path: (re.sub(r"\d+", lambda digits: digits[0].zfill(20), path.name.casefold()), path.name))
    pictures = dict.fromkeys(path for path in found if path.suffix.lower() in SUFFIXES and path.is_file())
    if not pictures:
        raise KilnError(f"{folder} holds no pictures. Name the folder that they are in: subfolders are not searched.")
    if others := [path.name for path in found if path not in pictures]:
        more = f" and {len(others) - 5} more" * (len(others) > 5)
        warn(f"These are not pictures, and are left out: {', '.join(others[:5])}{more}.")
    return list(pictures)
