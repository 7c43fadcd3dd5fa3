"""`h3-kiln info`."""

import argparse
import json
import shlex
from pathlib import Path
from typing import Any

from ...errors import KilnError
from ...pipeline.pictures import outputs
from ...pipeline.request import Request
from ..models import SETTINGS


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("picture", type=Path, help="a PNG, JPEG or WebP that H3 Kiln saved")
    parser.add_argument("--json", action="store_true", help="print only its record, as JSON")


def command(record: dict[str, Any]) -> str:
    """The one that makes the picture again."""
    usual = {name: each["default"] for name, each in Request.described().items() if name != "seed"}
    words = ["h3-kiln", "generate"]
    for name in (*SETTINGS, *Request.described(), "start", "mask"):
        value = record.get(name)
        if value is not None and value != usual.get(name, "auto"):
            words += [f"--{name.replace('_', '-')}", *[str(value)] * (value is not True)]
    for flag, values in (
        ("--image", record.get("images", ())),
        ("--lora", (":".join(map(str, each)) for each in record["loras"])),
    ):
        words += [word for value in values for word in (flag, value)]
    return shlex.join([*words, "--", record["prompt"]])


def run(args: argparse.Namespace) -> int:
    try:
        texts = outputs.texts_of(args.picture)
        record = dict(json.loads(texts[outputs.RECORD])) if outputs.RECORD in texts else None
    except (ValueError, TypeError) as error:
        raise KilnError(f"{args.picture} has a record that cannot be read ({error}).") from error
    if record is None and "H3Kiln" in texts.get("prompt", ""):
        raise KilnError(
            f"{args.picture} holds its graph but no record of its own. Drop it on ComfyUI's canvas to see the graph; "
            "picture i of a batch has seed + i. H3 Kiln Save Image writes a record."
        )
    if record is None:
        raise KilnError(f"{args.picture} says nothing of H3 Kiln. An editor or a website may have removed its text.")
    if args.json:
        print(json.dumps(record, indent=1))
        return 0
    for name, value in (record | {f"used {name}": value for name, value in record.pop("used", {}).items()}).items():
        if name not in ("used", "mark") and value not in (None, []):
            print(f"{name}: {value if isinstance(value, str) else json.dumps(value)}")
    # A graph may do what no command can, and only a record from the command or a route lists its pictures.
    print(f"\n{command(record)}" if "images" in record else "\nDrop the picture on ComfyUI's canvas to get its graph.")
    return 0
