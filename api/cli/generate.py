"""`h3-kiln generate`."""

import argparse
import contextlib
import sys
from collections.abc import Iterable, Iterator, Mapping
from pathlib import Path
from typing import Any

from ...errors import KilnError
from ...pipeline.pictures.outputs import FORMATS, QUALITY
from ...pipeline.request import Request, random_seed
from .. import fields
from ..labels import format_named
from ..lists.batch import Batch, say
from ..lists.folders import pictures_in
from ..lists.lines import Line
from ..lists.makers import LocalMaker, Maker, ServerMaker
from ..lists.names import Pattern
from ..lists.prompt_file import MAX_BYTES, READERS, STANDARD_INPUT, read_prompts
from ..lists.tasks import Item, Output, Tasks
from . import options

_DEFAULTS_IN_WORDS = {"width": "as --size", "height": "as --size", "steps": "6, or a few-step LoRA's own"}


def _add_setting(parser: argparse.ArgumentParser, name: str, default: object) -> None:
    """`Request` checks the value, so that a flag and a prompt file's field give the same message."""
    schema = Request.described()[name]
    text = schema["description"].replace("%", "%%")
    if schema["type"] == "boolean":
        parser.add_argument(options.flag(name), action="store_true", default=None, help=text)
    else:
        metavar = "|".join(schema.get("enum", ["N"]))
        parser.add_argument(options.flag(name), metavar=metavar, help=f"{text} Default: {default}.")


def add_arguments(parser: argparse.ArgumentParser, usual_seed: object = "random") -> None:
    what = parser.add_mutually_exclusive_group(required=True).add_argument
    what("prompt", nargs="?", help="what to draw, or the change to make")
    what("--file", "-f", help="prompts: .txt with one a line, .json, .jsonl, .csv or .tsv; - is standard input")
    add = parser.add_argument
    add("--encoding", help="the file's, if it is neither UTF-8 nor UTF-16, such as gbk")
    add("--output", "-o", type=Path, default=Path("output"), metavar="FOLDER", help="default: output")
    add("--each", type=Path, metavar="FOLDER", help="one edit for each picture in it, which becomes <Picture 1>")
    add("--name", metavar="PATTERN", help="of the files, with {stem}, {seed}, {line} or a column (with --each: {stem})")
    add("--format", type=str.lower, choices=[*FORMATS, "jpg", "tif"], help="default: png, or as --name ends")
    quality = f"of JPEG and WebP (default: {QUALITY})"
    add("--quality", type=int, choices=range(101), metavar="0-100", default=QUALITY, help=quality)
    add("--image", "-i", type=Path, action="append", default=[], help="<Picture 1>, then <Picture 2> and so on")
    add("--start", type=Path, help="a picture to rework in place of pure noise; see --denoise")
    add("--mask", type=Path, help="transparent, or else white, where --start, or else Picture 1, may change")
    add("--size", metavar="WxH", help="default: that of Picture 1, or 2048x2048")
    add("--count", "-n", dest="n", type=int, help="pictures for each prompt, from seed, seed + 1, ... (default: 1)")
    in_words = _DEFAULTS_IN_WORDS | {"seed": usual_seed}
    for name, schema in fields.among(Request.described(), fields.SETTINGS).items():
        _add_setting(parser, name, in_words.get(name, schema["default"]))
    add("--sigmas", metavar="1,...,0", help="the schedule itself, in place of --steps")
    add("--negative-prompt", help=argparse.SUPPRESS)  # so that its refusal can say what to do instead
    add("--server", metavar="URL", help="queue on this running ComfyUI, and load nothing here")
    options.add_models(parser)
    options.add_hardware(parser)


def _warn(text: str) -> None:
    say(f"Warning: {text}")


def _lines(args: argparse.Namespace) -> Iterable[Line]:
    if args.file is None:
        if args.prompt.lower().endswith(tuple(READERS)) and " " not in args.prompt.strip():
            raise KilnError(f"{args.prompt} looks like a file of prompts. Put --file before it.")
        return [Line(1, {"prompt": args.prompt})]
    if args.file == STANDARD_INPUT:
        data = sys.stdin.buffer.read(MAX_BYTES + 1)
    else:
        with open(args.file, "rb") as file:
            data = file.read(MAX_BYTES + 1)
    return read_prompts(data, args.file, args.encoding, _warn)


def items_of(args: argparse.Namespace) -> Iterator[Item]:
    """Each line, for each picture of --each."""
    lines = _lines(args)
    sources = pictures_in(args.each.expanduser(), _warn) if args.each else [None]
    return (Item(line, source) for line in lines for source in sources)


def settings_of(args: argparse.Namespace) -> dict[str, Any]:
    return fields.present(options.given(args, ("size", "n", "negative_prompt", *fields.SETTINGS)))


def output_of(args: argparse.Namespace, usual_name: str | None = None) -> Output:
    folder = args.output.expanduser()
    if args.each and folder.resolve() == args.each.expanduser().resolve():
        raise KilnError("--output is the folder of --each, so the next run would edit the results. Choose another.")
    name = args.name or usual_name
    pattern = Pattern(name) if name else None
    asked = {format_named(text) for text in (args.format, pattern and pattern.suffix) if text}
    if len(asked) > 1 or not asked <= FORMATS.keys():
        raise KilnError(
            f"--name and --format ask for {' and '.join(sorted(asked))}. Choose one of {', '.join(FORMATS)}."
        )
    return Output(folder, pattern, asked.pop() if asked else "png", args.quality)


def maker_of(args: argparse.Namespace, output: Output) -> Maker:
    hardware = options.hardware(args)
    if not args.server:
        return LocalMaker(options.models(args), hardware, output)
    if hardware:
        flag = options.flag(min(hardware))
        raise KilnError(f"{flag} is for work on this machine. Leave it out, or leave out --server.")
    return ServerMaker(args.server, options.models(args), output, say)


def tasks_of(args: argparse.Namespace, output: Output, settings: Mapping[str, Any], maker: Maker) -> Tasks:
    pictures = {"images": args.image, "start": args.start, "mask": args.mask}
    return Tasks(output, settings, pictures, Path(args.file) if args.file else None, maker)


def run(args: argparse.Namespace) -> int:
    """0, or 1 if any picture is missing at the end."""
    items = items_of(args)
    settings = settings_of(args)
    if not args.file and not args.each:
        # Drawn here, so that the same command again gives a new picture. A list is carried on instead.
        settings.setdefault("seed", random_seed())
    output = output_of(args, "{stem}" if args.each else None)
    with contextlib.closing(maker_of(args, output)) as maker:
        tasks = tasks_of(args, output, settings, maker)
        maker.identities({})  # a missing model is one error, and not one for each line
        batch = Batch(tasks)
        try:
            batch.run(items, maker.make)
        finally:
            batch.summarise()
    return 1 if batch.failed else 0
