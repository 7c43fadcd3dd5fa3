"""`h3-kiln verify`."""

import argparse
import dataclasses
import getpass
import json
import os
import re
from collections.abc import Iterator
from pathlib import Path

from ... import files, libraries, settings
from ...errors import KilnError
from ..diagnostics.findings import Finding, Findings, report
from . import options


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add("--device", help="cuda, cuda:N, mps or cpu (default: the first of these that exists)")
    add("--size", metavar="WxH", help="of the picture (default: 2048x2048, or 256x256 for the miniature)")
    add("--output", "-o", type=Path, default=Path("h3-kiln-verify.png"), metavar="FILE", help="default: %(default)s")
    add("--json", type=Path, metavar="FILE", help="also write the report here")
    add("--skip-checksums", action="store_true", help="do not read every file to the end")
    add(
        "--published",
        nargs="?",
        const="",
        metavar="FOLDER",
        help="also make MiniMax's published example, at 4736x3552, and compare the two. Its prompt and picture are "
        "fetched from the Hub, or read from this copy of the model's repository",
    )
    options.add_models(parser)


def anonymous(text: str) -> str:
    """Without the home folder, or the user's name in any other path."""
    text = text.replace(f"{Path.home()}{os.sep}", f"~{os.sep}")
    return re.sub(rf"(?<=[/\\])([^/\\\s]*?){re.escape(getpass.getuser())}", r"\1USER", text)


def run(args: argparse.Namespace) -> int:
    for path in filter(None, (args.output, args.json)):
        if path.is_dir() or not os.access(path.parent, os.W_OK):
            raise KilnError(f"{path} cannot be written. Name a file in a folder that exists.")
    libraries.require()
    from ..diagnostics import published
    from ..diagnostics.verification import Choices, verify

    example = None
    if args.published is not None:
        example = published.example(Path(args.published) if args.published else None)
    choices = Choices(options.models(args), args.device, args.size, args.output, not args.skip_checksums, example)
    kept: dict[str, list[dict[str, str]]] = {}

    def keeping(title: str, findings: Findings) -> Iterator[Finding]:
        for finding in findings:
            shown = Finding(finding.level, anonymous(finding.text))
            kept.setdefault(title, []).append(dataclasses.asdict(shown))
            yield shown

    status = report((title, keeping(title, findings)) for title, findings in verify(choices))
    if args.json:
        whole = {"format": 1, "version": settings.VERSION, "passed": not status, "sections": kept}
        files.write_bytes(args.json, json.dumps(whole, indent=1).encode())
    return status
