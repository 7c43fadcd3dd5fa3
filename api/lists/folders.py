"""A folder of pictures, each of which is to be edited."""

import re
from collections.abc import Callable
from pathlib import Path

from ...errors import KilnError
from ...pipeline.pictures.images import SUFFIXES

FOUND_MASK = ".mask.png"  # follows the stem of the picture that keep_unchanged found it for
_CLUTTER = ("thumbs.db", "desktop.ini")
_NAMED = 5  # in a warning


def _natural_order(path: Path) -> tuple[str, str]:
    padded = re.sub(r"\d+", lambda digits: digits[0].zfill(20), path.name.casefold())
    return padded, path.name


def _found_masks(pictures: list[Path]) -> set[Path]:
    stems = {path.stem for path in pictures}
    return {path for path in pictures if path.name.endswith(FOUND_MASK) and path.name.removesuffix(FOUND_MASK) in stems}


def pictures_in(folder: Path, warn: Callable[[str], None]) -> list[Path]:
    """In the order that a file manager shows: 2 before 10, whatever the letter case."""
    if not folder.is_dir():
        raise KilnError(f"{folder} is not a folder. Check the path.")
    pictures: list[Path] = []
    others: list[str] = []
    for path in sorted(folder.iterdir(), key=_natural_order):
        if path.name.startswith(".") or path.name.lower() in _CLUTTER:
            continue
        if path.suffix.lower() in SUFFIXES and path.is_file():
            pictures.append(path)
        else:
            others.append(path.name)
    masks = _found_masks(pictures)
    pictures = [path for path in pictures if path not in masks]
    if masks:
        warn(f"{len(masks)} files named *{FOUND_MASK} are the masks that keep_unchanged found, and are left out.")
    if not pictures:
        raise KilnError(f"{folder} holds no pictures. Name the folder that they are in: subfolders are not searched.")
    if others:
        more = f" and {len(others) - _NAMED} more" if len(others) > _NAMED else ""
        warn(f"These are not pictures, and are left out: {', '.join(others[:_NAMED])}{more}.")
    return pictures
