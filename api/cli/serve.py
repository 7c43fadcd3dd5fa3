"""`h3-kiln serve`."""

import argparse
from pathlib import Path

from ..http.supervision import ProgressFile, Watchdog
from ..models import Models
from . import options

# A request's own fields replace them.
DEFAULTS = ("steps", "draft_steps", "nvfp4_steps", "min_canvas", "attention", "reference_size")


def _seconds(text: str) -> float:
    if not 0 <= float(text) <= 1e6:
        raise argparse.ArgumentTypeError(f"{text} is not from 0 to 1000000")
    return float(text)


def _port(text: str) -> int:
    if not text.isdecimal() or int(text) > 65535:
        raise argparse.ArgumentTypeError(f"{text} is not a port from 0 to 65535")
    return int(text)


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add("--host", default="127.0.0.1", help="the address to listen on (default: 127.0.0.1, this machine only)")
    add("--port", type=_port, default=8000, help="0 takes a free one (default: 8000)")
    add("--output", "-o", type=Path, metavar="FOLDER", help="also save each picture here")
    add("--warmup-size", default="256x256", metavar="WxH", help="of the picture made at the start (default: 256x256)")
    add("--progress-file", type=Path, metavar="FILE", help="append the start's progress to this file, as JSON lines")
    add(
        "--stall-seconds",
        type=_seconds,
        default=600,
        help="exit with status 3 if one step makes no progress for this long; 0 never does (default: 600)",
    )
    add("--size", metavar="WxH", help="for requests that give none and have no picture (default: 2048x2048)")
    for name in DEFAULTS:
        add(options.flag(name), help="for requests that do not give it; see generate --help")
    options.add_models(parser)
    options.add_hardware(parser)


def run(args: argparse.Namespace) -> int:
    report = ProgressFile(args.progress_file)
    report.write("loading", 0, "starting")
    watchdog = Watchdog(args.stall_seconds, lambda text: report.write("error", None, text))
    try:
        with watchdog.watching("starting"):
            import asyncio

            from ..http.standalone import Standalone, serve

            defaults = options.given(args, ("size", *DEFAULTS))
            models = Models.choose(**options.models(args))
            backend = Standalone(models, options.hardware(args), watchdog, args.output, defaults)
        asyncio.run(serve(backend, args.host, args.port, args.warmup_size, report))
    except Exception as error:
        report.write("error", None, str(error))
        raise
    return 0
