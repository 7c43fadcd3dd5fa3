"""`h3-kiln generate`."""

import argparse
import sys
from collections.abc import Iterable
from pathlib import Path

from ...errors import KilnError
from ...pipeline.pictures.outputs import FORMATS, QUALITY
from ...pipeline.request import Request, random_seed
from ..fields import FIELDS, SETTINGS
from ..lists.batch import Batch
from ..lists.folders import pictures_in
from ..lists.names import Pattern
from ..lists.prompt_file import MAX_BYTES, Line, read_prompts
from ..lists.tasks import Output, Tasks
from . import options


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
    what("--file", "-f", help="a file of prompts, one a line, JSON, CSV or TSV; - is standard input")
    add = parser.add_argument
    add("--encoding", help="the file's, if it is neither UTF-8 nor UTF-16, such as gbk")
    add("--output", "-o", type=Path, default=Path("output"), metavar="FOLDER", help="default: output")
    add("--each", type=Path, metavar="FOLDER", help="one edit for each picture in it, which becomes <Picture 1>")
    add("--name", metavar="PATTERN", help="of the files, with {stem}, {seed}, {line} or a column (with --each: {stem})")
    add("--format", type=str.lower, choices=[*FORMATS, "jpg"], help="default: png, or as --name ends")
    add(
        "--quality",
        type=int,
        choices=range(101),
        metavar="0-100",
        default=QUALITY,
        help="of JPEG and WebP (default: 95)",
    )
    add("--image", "-i", type=Path, action="append", default=[], help="<Picture 1>, then <Picture 2> and so on")
    add("--start", type=Path, help="a picture to rework in place of pure noise; see --denoise")
    add("--mask", type=Path, help="transparent, or else white, where --start, or else Picture 1, may change")
    add("--size", metavar="WxH", help="default: that of Picture 1, or 2048x2048")
    add("--count", "-n", dest="n", type=int, help="pictures for each prompt, from seed, seed + 1, ... (default: 1)")
    for name in SETTINGS:
        _add_setting(parser, name)
    add("--server", metavar="URL", help="queue on this running ComfyUI, and load nothing here")
    options.add_models(parser)
    options.add_hardware(parser)


def _warn(text: str) -> None:
    print(f"Warning: {text}", file=sys.stderr)


def _lines(args: argparse.Namespace) -> Iterable[Line]:
    if args.file is None:
        if args.prompt.lower().endswith((".txt", ".jsonl", ".json", ".csv", ".tsv")) and " " not in args.prompt.strip():
            raise KilnError(f"{args.prompt} looks like a file of prompts. Put --file before it.")
        # Drawn here, so that the same command again gives a new picture. A list is carried on instead.
        drawn = {"seed": random_seed()} if args.seed in (None, "-1") and not args.each else {}
        return [Line(1, {"prompt": args.prompt, **drawn})]
    if args.file == "-":
        data = sys.stdin.buffer.read(MAX_BYTES + 1)
    else:
        with open(args.file, "rb") as file:
            data = file.read(MAX_BYTES + 1)
    return read_prompts(data, args.file, args.encoding, _warn)


def _output(args: argparse.Namespace) -> Output:
    folder, pattern = args.output.expanduser(), Pattern(args.name or "{stem}") if args.name or args.each else None
    if args.each and folder.resolve() == args.each.expanduser().resolve():
        raise KilnError("--output is the folder of --each, so the next run would edit the results. Choose another.")
    asked = {name.lstrip(".").replace("jpg", "jpeg") for name in (args.format, pattern and pattern.suffix) if name}
    if len(asked) > 1 or not asked <= FORMATS.keys():
        raise KilnError(
            f"--name and --format ask for {' and '.join(sorted(asked))}. Choose one of {', '.join(FORMATS)}."
        )
    return Output(folder, pattern, asked.pop() if asked else "png", args.quality)


def run(args: argparse.Namespace) -> int:
    """0, or 1 if any picture is missing at the end."""
    if args.server and (given := options.hardware(args)):
        raise KilnError(
            f"--{min(given).replace('_', '-')} is for work on this machine. Leave it out, or leave out --server."
        )
    lines, sources = _lines(args), pictures_in(args.each.expanduser(), _warn) if args.each else [None]
    items = ((line, source) for line in lines for source in sources)
    defaults = {name: getattr(args, name) for name in FIELDS if name != "prompt" and getattr(args, name) is not None}
    pictures = {"images": args.image, "start": args.start, "mask": args.mask}
    batch = Batch(Tasks(_output(args), defaults, pictures, args.file and Path(args.file)))
    try:
        if args.server:
            batch.on_server(items, args.server, options.models(args))
        else:
            batch.here(items, options.models(args), options.hardware(args))
    finally:
        batch.summarise()
    return int(bool(batch.failed))
