"""`h3-kiln bench`: checks the kernels and times the transformer's blocks, on random weights of the real shapes."""

import argparse
import dataclasses
import json
import os
import sys
from pathlib import Path
from typing import TYPE_CHECKING

from . import options

if TYPE_CHECKING:
    import torch

    from ..diagnostics.benchmark import CaseReport, Report

# Text rows, then the picture's and each reference's side in rows of 32 pixels.
CASES = {"1mp": (200, 32), "4mp": (200, 64), "16mp": (200, 128), "edit": (1226, 64, 64), "quick": (40, 16)}
PRECISIONS = ("bf16", "int8", "fp8", "nvfp4", "w4a8")


def _count(text: str) -> int:
    if not text.isdecimal() or not 1 <= int(text) <= 50:
        raise argparse.ArgumentTypeError(f"{text!r} is not a whole number from 1 to 50")
    return int(text)


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add("--device", help="cuda, cuda:N, mps or cpu (default: the first of these that exists)")
    add("--cases", nargs="+", choices=CASES, help="default: 4mp 16mp edit on CUDA, else 1mp")
    add("--precisions", nargs="+", choices=PRECISIONS, default=PRECISIONS, help="default: all")
    add("--layers", type=_count, help="blocks to run (default: on CUDA up to 4, as memory allows; else 1)")
    add("--rounds", type=_count, default=3, help="timed runs of each, of which the best counts (default: 3)")
    add("--comfyui", type=Path, help="ComfyUI's folder, to time its own block too (default: COMFYUI_PATH, or our host)")
    add(
        "--picture",
        nargs="?",
        const="2048x2048",
        metavar="WxH",
        help="time whole pictures on installed weights instead",
    )
    options.add_models(parser)
    add("--json", type=Path, metavar="FILE", help="write the JSON here instead of printing it")


def _table(rows: list[list[str]]) -> str:
    widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
    rows = [rows[0], ["-" * width for width in widths], *rows[1:]]
    return "\n".join("| " + " | ".join(map(str.ljust, row, widths)) + " |" for row in rows)


def _case_table(case: "CaseReport") -> str:
    bases = [case.results[who].seconds for who in ("stock", "floor bf16", case.floor)]
    rows = [["", "ms a block", "/ stock", "/ floor bf16", "/ fastest floor", "off stock by"]]
    for who, result in case.results.items():
        ratios = [f"{result.seconds / base:.2f}" for base in bases]
        error = "" if result.error is None else f"{result.error:.1%}"
        rows.append([who, f"{result.seconds * 1e3:.1f}", *ratios, error])
    return _table(rows)


def render(report: "Report") -> str:
    """The report as tables, fit to paste into a bug report."""
    libraries = ", ".join(f"{name} {version}" for name, version in report.versions.items())
    chosen = []
    for precision, kernels in report.kernels.items():
        chosen.append(f"{precision}: " + ",".join(f"{slot}={name}" for slot, name in kernels.items()))
    parts = [
        f"{report.device}, {report.threads} CPU threads\n{libraries}",
        _table([["kernel", "verdict"], *([check.kernel, check.verdict] for check in report.checks)]),
        "\n".join(chosen),
    ]
    for name, case in report.cases.items():
        parts.append(f"{name}: {case.rows} rows, {report.layers} of 50 layers\n{_case_table(case)}")
    return "\n\n".join([*parts, *report.notes])


def _pictures(args: argparse.Namespace, device: "torch.device") -> int:
    from ...memory.kernel_settings import device_name
    from ..diagnostics import pictures

    cases = pictures.measure(options.models(args), device, args.picture, args.rounds, _say)
    stages: list[str] = []
    for seconds in reversed(cases.values()):  # the edit has the most, in their order
        stages += [stage for stage in seconds if stage not in stages]
    rows = [[case, *(f"{seconds.get(stage, 0):.2f}" for stage in stages)] for case, seconds in cases.items()]
    print(f"Seconds on {device_name(device)} at {args.picture}\n{_table([['', *stages], *rows])}\n\n{pictures.PEERS}")
    if args.json:
        report = {"format": 1, "device": device_name(device), "size": args.picture, "pictures": cases}
        args.json.write_text(json.dumps(report, indent=1) + "\n")
    return 0


def _say(text: str) -> None:
    print(text, file=sys.stderr, flush=True)


def run(args: argparse.Namespace) -> int:
    """0, or 1 if a block that ran gave a wrong result."""
    from ... import libraries
    from ...errors import KilnError

    libraries.require()
    from ...engine.devices import find_device
    from ..diagnostics import benchmark

    if args.json and (args.json.is_dir() or not os.access(args.json.parent, os.W_OK)):
        raise KilnError(f"{args.json} cannot be written. Give --json a file in a folder that exists.")
    device = find_device(args.device)
    if args.picture:
        return _pictures(args, device)
    if given := options.models(args):
        raise KilnError(f"Blocks are timed on random weights, so {min(given)} has no effect. Add --picture.")
    names = args.cases or (["4mp", "16mp", "edit"] if device.type == "cuda" else ["1mp"])
    report = benchmark.measure(
        device,
        {name: CASES[name] for name in names},
        [precision for precision in PRECISIONS if precision in args.precisions],
        args.layers,
        args.rounds,
        args.comfyui,
        _say,
    )
    print(render(report))
    if args.json:
        args.json.write_text(json.dumps(dataclasses.asdict(report), indent=1) + "\n")
    else:
        print("\n" + json.dumps(dataclasses.asdict(report)))
    return 1 if report.wrong else 0
