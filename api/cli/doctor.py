"""`h3-kiln doctor`."""

import argparse

from ..diagnostics.checks import examine
from ..diagnostics.findings import report
from . import options


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add("--device", help="cuda, cuda:N, mps or cpu (default: the first of these that exists)")
    add("--server", metavar="URL", help="also run the miniature through this running ComfyUI")
    add("--skip-kernels", action="store_true", help="leave out the kernels, which may take minutes to compile on a GPU")
    options.add_models(parser)


def run(args: argparse.Namespace) -> int:
    return report(examine(args.device, options.models(args), args.server, not args.skip_kernels))
