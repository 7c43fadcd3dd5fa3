"""The command-line options that several commands share."""

import argparse
from collections.abc import Iterable
from typing import Any

from ...cluster.options import MODES
from ...loaders.find import MINIATURE, OFFICIAL
from ...loaders.open import ENCODER_PRECISIONS, TRANSFORMER_PRECISIONS
from ..models import CHOICES, parse_lora


def add_models(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument_group("models").add_argument
    add("--model", help=f"a path, or a name such as {MINIATURE} (default: H3_KILN_MODEL, or {OFFICIAL})")
    add("--encoder", help="the text encoder, if it is not the model's own")
    add("--vae", help="the VAE, if it is not the model's own")
    add("--upscaler", metavar="FILE", help="the latent upscaler that enlarges drafts (default: interpolation)")
    add("--precision", choices=TRANSFORMER_PRECISIONS, help="the transformer's (default: auto)")
    add("--encoder-precision", choices=ENCODER_PRECISIONS, help="default: auto")
    add(
        "--lora",
        dest="loras",
        type=parse_lora,
        action="append",
        metavar="FILE[:STRENGTH][:QKV_ORDER]",
        help="may be repeated",
    )


def add_hardware(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument_group("hardware").add_argument
    add("--device", help="cuda, cuda:N, mps or cpu (default: the first of these that exists)")
    add("--workers", type=int, help="share the work among this many GPUs or processes, on Ray")
    add("--cluster", metavar="ADDRESS", help="the address of a running Ray cluster")
    add("--cluster-mode", choices=MODES, help="all workers share each picture, or take one each")


def flag(name: str) -> str:
    return f"--{name.replace('_', '-')}"


def given(args: argparse.Namespace, names: Iterable[str]) -> dict[str, Any]:
    """Those of the options that were given."""
    return {name: getattr(args, name) for name in names if getattr(args, name) is not None}


def models(args: argparse.Namespace) -> dict[str, Any]:
    return given(args, CHOICES)


def hardware(args: argparse.Namespace) -> dict[str, Any]:
    return given(args, ("device", "workers", "cluster", "cluster_mode"))
