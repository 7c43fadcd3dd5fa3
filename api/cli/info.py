"""`h3-kiln info`."""

import argparse
import json
from pathlib import Path

from ...errors import KilnError
from ...pipeline import record as records
from ...pipeline.pictures import outputs
from ...pipeline.record import Record
from .remake import Remake

_NOT_SHOWN = ("used", "mark", "files", "paths")


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("picture", type=Path, help="a PNG, JPEG, WebP or TIFF that H3 Kiln saved")
    parser.add_argument("--json", action="store_true", help="print only its record, as JSON")


def _read(path: Path) -> Record:
    texts = outputs.texts_of(path)
    if records.KEY in texts:
        try:
            return records.parse(texts[records.KEY])
        except KilnError as error:
            raise KilnError(f"{path}: {error} Another program may have changed it.") from error
    if "H3Kiln" in texts.get("prompt", ""):
        raise KilnError(
            f"{path} holds its graph but no record of its own. Drop it on ComfyUI's canvas to see the graph; "
            "picture i of a batch has seed + i. H3 Kiln Save Image writes a record."
        )
    raise KilnError(f"{path} says nothing of H3 Kiln. An editor or a website may have removed its text.")


def _shown(value: object) -> str:
    """Control characters are spelled out, since a stranger's picture could otherwise write to the terminal."""
    if not isinstance(value, str):
        return json.dumps(value)
    return value if value.isprintable() else repr(value)


def run(args: argparse.Namespace) -> int:
    record = _read(args.picture)
    if args.json:
        print(json.dumps(record, indent=1))
        return 0
    used = {f"used {name}": value for name, value in record.get("used", {}).items()}
    for name, value in (record | used).items():
        if name not in _NOT_SHOWN and value not in (None, []):
            print(f"{_shown(name)}: {_shown(value)}")
    print()
    # A graph may do what no command can, and only a record from the other doors lists its pictures.
    if "images" not in record:
        print("Drop the picture on ComfyUI's canvas to get its graph.")
        return 0
    remake = Remake(record, args.picture)
    for note in remake.notes:
        print(_shown(note))
    print(remake.command)
    return 0
