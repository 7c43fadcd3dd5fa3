"""The `h3-kiln` command. Only the chosen command's module is imported, so `doctor` runs with libraries missing."""

import argparse
import importlib
import io
import sys
from collections.abc import Sequence

from ... import libraries
from ...errors import KilnError
from ...settings import VERSION

COMMANDS = {
    "generate": "make pictures from a prompt or a file of prompts",
    "compare": "make the same pictures with several settings, and a sheet that sets them side by side",
    "serve": "offer OpenAI-style routes without ComfyUI",
    "doctor": "check the device, libraries, kernels and models",
    "verify": "check your weights on your device against diffusers and transformers",
    "convert": "move a workflow for ComfyUI's built-in nodes to the pack's loaders",
    "download": "fetch the weights",
    "export": "write the truncated nf4 encoder as one file",
    "info": "print how a picture was made",
    "bench": "check and time the kernels with no weights, or time whole pictures",
    "tune": "time the kernels on this device, and keep the fastest as your own setting",
}


def build_parser(chosen: Sequence[str]) -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(prog="h3-kiln", description="MiniMax-H3-Image, with or without ComfyUI.")
    parser.add_argument("--version", action="version", version=f"h3-kiln {VERSION}")
    commands = parser.add_subparsers(dest="command", required=True, metavar="COMMAND")
    for name, text in COMMANDS.items():
        # An abbreviation that works today would break when a flag is added.
        command = commands.add_parser(name, help=text, description=text, allow_abbrev=False)
        if name in chosen:
            with libraries.importing():
                module = importlib.import_module(f".{name}", __package__)
            module.add_arguments(command)
            command.set_defaults(run=module.run)
    return parser


def main(argv: Sequence[str] | None = None) -> int:
    if argv is None:  # run as a program, and not called by one
        libraries.own_the_process()
        argv = sys.argv[1:]
    if isinstance(sys.stdout, io.TextIOWrapper):  # a file's name may not fit the console's encoding
        sys.stdout.reconfigure(errors="backslashreplace")
    try:
        args = build_parser(argv[:1]).parse_args(argv)
        return args.run(args)
    except ModuleNotFoundError as error:
        print(f"h3-kiln {argv[0]}: {error}. Install the pack's requirements.txt for {sys.executable}.", file=sys.stderr)
        return 1
    except (KilnError, OSError) as error:
        print(f"h3-kiln {argv[0]}: {error}", file=sys.stderr)
        return 1
    except KeyboardInterrupt:
        print("\nStopped.", file=sys.stderr)
        return 130
