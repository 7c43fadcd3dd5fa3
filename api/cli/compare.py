"""`h3-kiln compare`."""

import argparse
import contextlib
import itertools
from collections.abc import Mapping, Sequence
from typing import Any

from ...engine.devices import find_device
from ...errors import KilnError
from ..lists import variants as varying
from ..lists.batch import say
from ..lists.comparison import Comparison
from ..lists.makers import LocalMaker, Maker
from ..lists.tasks import Item, Tasks
from ..lists.variants import Variant
from ..sheet import MAX_PICTURES
from . import generate, options

SEED = 0  # fixed, so that all variants share it and the same command carries on
WIDEST_ROW = 8


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "--vary",
        action="append",
        default=[],
        metavar="NAME=A,B",
        help="a setting, a model's flag, lora or strength, and its values; may be repeated (default: the shortcuts "
        "that this device offers)",
    )
    generate.add_arguments(parser, usual_seed=SEED)


def _check_not_fixed(axes: Mapping[str, Sequence[str]], given: Mapping[str, Any]) -> None:
    if "sigmas" in given and "steps" in axes:
        raise KilnError("--sigmas and --vary steps contradict each other. Leave one out.")
    if both := [name for name in axes if name in given]:
        raise KilnError(f"{options.flag(both[0])} and --vary {both[0]} contradict each other. Leave one out.")


def _columns(axes: Mapping[str, Sequence[str]]) -> int:
    """With several names, a row for each run through the last one's values."""
    counts = [len(values) for name, values in axes.items() if name not in ("prompt", "seed")]
    return counts[-1] if counts and 1 < counts[-1] <= WIDEST_ROW else 0


def _shortcuts(
    args: argparse.Namespace, maker: Maker, tasks: Tasks, item: Item, given: Mapping[str, Any]
) -> list[Variant]:
    """Those that the flags leave open, and that these models can run. They are tried on `item`."""
    if not isinstance(maker, LocalMaker):
        raise KilnError("The server's device cannot be seen from here. Say what to compare, with --vary.")
    try:
        as_given = tasks.of(item, lambda _: None)[0]
    except KilnError as error:
        where = tasks.where(item)
        raise KilnError(f"{where}: {error}" if where else str(error)) from error
    maker.check(as_given)
    usable: list[Variant] = [{}]
    for variant in varying.shortcuts(find_device(args.device), bool(as_given.request.images)):
        if variant.keys() & given.keys():
            continue
        varied = varying.applied(variant, item, ())
        try:
            maker.check(tasks.of(varied, lambda _: None)[0])
        except KilnError as error:
            say(f"Left out: {tasks.where(varied)}. {error}")
        else:
            usable.append(variant)
    return usable


def run(args: argparse.Namespace) -> int:
    """0, or 1 if any picture is missing at the end."""
    axes = varying.parse_vary(args.vary)
    settings = generate.settings_of(args)
    given = settings | options.models(args)
    _check_not_fixed(axes, given)
    variants = varying.combinations(axes)
    items = list(itertools.islice(generate.items_of(args), MAX_PICTURES + 1))
    varying.check_count(len(items) * len(variants))

    output = generate.output_of(args)
    with contextlib.closing(generate.maker_of(args, output)) as maker:
        settings.setdefault("seed", SEED)
        if not axes:
            variants = _shortcuts(args, maker, generate.tasks_of(args, output, settings, maker), items[0], given)
        first = varying.applied(variants[0], items[0], args.loras or ())
        maker.identities(first.models)  # a missing model is one error
        comparison = Comparison(generate.tasks_of(args, output, settings, maker), maker, args.loras or ())
        try:
            comparison.plan(items, variants)
            comparison.make()
        finally:
            comparison.batch.summarise()
    for path in comparison.report(_columns(axes)):
        print(path)
    return 1 if comparison.batch.failed else 0
