"""`h3-kiln doctor`."""

import argparse
import textwrap

from . import options


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add("--device", help="cuda, cuda:N, mps or cpu (default: the first of these that exists)")
    add("--server", metavar="URL", help="also run the miniature through this running ComfyUI")
    add("--skip-kernels", action="store_true", help="leave out the kernels, which may take minutes to compile on a GPU")
    options.add_models(parser)


def run(args: argparse.Namespace) -> int:
    """0, or 1 if there is a problem. Warnings do not count."""
    from ..diagnostics.checks import PROBLEM, WARNING, examine

    counts = {PROBLEM: 0, WARNING: 0}
    for title, findings in examine(args.device, options.models(args), args.server, not args.skip_kernels):
        print(title, flush=True)
        for finding in findings:
            counts[finding.level] = counts.get(finding.level, 0) + 1
            print(f"  {finding.level:8}{textwrap.indent(finding.text, ' ' * 10).lstrip()}", flush=True)
    print(f"Problems: {counts[PROBLEM]}. Warnings: {counts[WARNING]}.")
    return int(counts[PROBLEM] > 0)
