"""The `h3-kiln` command. Each module imports its heavy libraries only when it runs."""

import argparse
import io
import sys
from collections.abc import Sequence

from ...errors import KilnError
from . import bench, doctor, download, generate, serve

COMMANDS = {
    "generate": (generate, "make pictures from a prompt or a file of prompts"),
    "serve": (serve, "offer OpenAI-style routes without ComfyUI"),
    "doctor": (doctor, "check the device, libraries, kernels and models"),
    "download": (download, "fetch the weights"),
    "bench": (bench, "check and time the kernels, with no weights"),
}


def main(argv: Sequence[str] | None = None) -> int:
    parser = argparse.ArgumentParser(prog="h3-kiln", description="MiniMax-H3-Image, with or without ComfyUI.")
    commands = parser.add_subparsers(dest="command", required=True, metavar="COMMAND")
    for name, (module, text) in COMMANDS.items():
        # An abbreviation that works today would break when a flag is added.
        module.add_arguments(commands.add_parser(name, help=text, description=text, allow_abbrev=False))
    args = parser.parse_args(argv)
    if isinstance(sys.stdout, io.TextIOWrapper):  # a file's name may not fit the console's encoding
        sys.stdout.reconfigure(errors="backslashreplace")
    try:
        return COMMANDS[args.command][0].run(args)
    except (KilnError, OSError) as error:
        print(f"h3-kiln {args.command}: {error}", file=sys.stderr)
        return 1
    except KeyboardInterrupt:
        print("\nStopped.", file=sys.stderr)
        return 130
