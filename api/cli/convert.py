"""`h3-kiln convert`."""

import argparse
import json
from pathlib import Path

from ... import files
from ...errors import KilnError
from ...loaders.comfyui import model_folders
from ...pipeline.pictures.outputs import texts_of
from ..convert import convert


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "workflow", type=Path, help="its JSON, in the canvas's form or the API's, or a PNG that it made"
    )
    parser.add_argument("--output", "-o", type=Path, metavar="FILE", help="default: NAME.h3-kiln.json beside it")


def _read(path: Path) -> object:
    text: bytes | str = path.read_bytes()
    if text[:4] == b"\x89PNG":
        texts = texts_of(path)
        text = texts.get("workflow") or texts.get("prompt") or ""
    try:
        return json.loads(text)
    except (ValueError, RecursionError) as error:
        raise KilnError(f"{path} holds no workflow. Give its JSON, or a PNG that ComfyUI saved.") from error


def run(args: argparse.Namespace) -> int:
    conversion = convert(_read(args.workflow), model_folders())
    output = args.output or args.workflow.with_suffix(".h3-kiln.json")
    if output.exists():
        raise KilnError(f"{output} exists already. Move it, or name another --output.")
    files.write_bytes(output, json.dumps(conversion.workflow, indent=1).encode())
    print(*conversion.notes, f"Wrote {output}", sep="\n")
    return 0
