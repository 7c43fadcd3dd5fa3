"""`h3-kiln convert`."""

import argparse
import json
from pathlib import Path

from PIL import Image

from ... import files
from ...errors import KilnError
from ..convert import convert


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "workflow", type=Path, help="its JSON, in the canvas's form or the API's, or a PNG that it made"
    )
    parser.add_argument("--output", "-o", type=Path, metavar="FILE", help="default: NAME.h3-kiln.json beside it")


def run(args: argparse.Namespace) -> int:
    text: bytes | str = args.workflow.read_bytes()
    if text[:4] == b"\x89PNG":
        with Image.open(args.workflow) as picture:
            text = picture.info.get("workflow") or picture.info.get("prompt") or ""
    try:
        workflow = json.loads(text)
    except (ValueError, RecursionError) as error:
        raise KilnError(f"{args.workflow} holds no workflow. Give its JSON, or a PNG that ComfyUI saved.") from error
    converted, notes = convert(workflow)
    if (output := args.output or args.workflow.with_suffix(".h3-kiln.json")).exists():
        raise KilnError(f"{output} exists already. Move it, or name another --output.")
    files.write_bytes(output, json.dumps(converted, indent=1).encode())
    print(*notes, f"Wrote {output}", sep="\n")
    return 0
