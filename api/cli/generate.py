"""`h3-kiln generate`."""

import argparse
import sys
from pathlib import Path

from ...errors import KilnError
from ...pipeline.request import Request, random_seed
from ..fields import FIELDS, SETTINGS
from . import options
from .prompt_file import MAX_BYTES, Line, read_prompts


def _add_setting(parser: argparse.ArgumentParser, name: str) -> None:
    """`Request` checks the value, so that a flag and a prompt file's field give the same message."""
    schema, flag = Request.described()[name], f"--{name.replace('_', '-')}"
    default = {"seed": "random", "width": "as --size", "height": "as --size"}.get(name, schema["default"])
    text = schema["description"].replace("%", "%%")
    if schema["type"] == "boolean":
        parser.add_argument(flag, action="store_true", default=None, help=text)
    else:
        parser.add_argument(flag, metavar="|".join(schema.get("enum", "N")), help=f"{text} Default: {default}.")


def add_arguments(parser: argparse.ArgumentParser) -> None:
    what = parser.add_mutually_exclusive_group(required=True).add_argument
    what("prompt", nargs="?", help="what to draw, or the change to make")
    what("--file", "-f", help="a file of prompts, one a line or as JSON Lines; - is standard input")
    add = parser.add_argument
    add("--encoding", help="the file's, if it is neither UTF-8 nor UTF-16, such as gbk")
    add("--output", "-o", type=Path, default=Path("output"), metavar="FOLDER", help="default: output")
    add("--image", "-i", type=Path, action="append", default=[], help="<Picture 1>, then <Picture 2> and so on")
    add("--start", type=Path, help="a picture to rework in place of pure noise; see --denoise")
    add("--mask", type=Path, help="a PNG that is transparent where --start, or else Picture 1, may change")
    add("--size", metavar="WxH", help="default: that of Picture 1, or 2048x2048")
    add("--count", "-n", dest="n", type=int, help="pictures for each prompt, from seed, seed + 1, ... (default: 1)")
    for name in SETTINGS:
        _add_setting(parser, name)
    add("--server", metavar="URL", help="queue on this running ComfyUI, and load nothing here")
    options.add_models(parser)
    options.add_hardware(parser)


def _lines(args: argparse.Namespace) -> list[Line]:
    if args.file is None:
        if args.prompt.lower().endswith((".txt", ".jsonl", ".json")) and " " not in args.prompt.strip():
            raise KilnError(f"{args.prompt} looks like a file of prompts. Put --file before it.")
        # Drawn here, so that the same command again gives a new picture. A list is carried on instead.
        return [Line(1, {"prompt": args.prompt, "seed": random_seed() if args.seed is None else args.seed})]
    if args.file == "-":
        data = sys.stdin.buffer.read(MAX_BYTES + 1)
    else:
        with open(args.file, "rb") as file:
            data = file.read(MAX_BYTES + 1)
    return read_prompts(data, args.file, args.encoding, lambda text: print(f"Warning: {text}", file=sys.stderr))


def run(args: argparse.Namespace) -> int:
    """0, or 1 if any picture is missing at the end."""
    if args.server and (given := options.hardware(args)):
        raise KilnError(
            f"--{min(given).replace('_', '-')} is for work on this machine. Leave it out, or leave out --server."
        )
    lines = _lines(args)
    from .batch import Batch

    defaults = {name: getattr(args, name) for name in FIELDS if name != "prompt" and getattr(args, name) is not None}
    folder = Path(args.file).parent if args.file else Path()
    batch = Batch(
        args.output.expanduser(),
        defaults,
        {"images": args.image, "start": args.start, "mask": args.mask},
        folder,
        numbered=args.file is not None,
    )
    try:
        if args.server:
            batch.on_server(lines, args.server, options.models(args))
        else:
            batch.here(lines, options.models(args), options.hardware(args))
    finally:
        batch.summarise()
    return int(bool(batch.failed))
