"""`h3-kiln export`."""

import argparse
import contextlib
import os
from pathlib import Path

from ...errors import KilnError
from ...loaders.comfyui import locate
from ...loaders.find import OFFICIAL
from ...loaders.open import open_encoder
from ..lists.bar import Bar
from ..models import Models

DUTIES = f"""\
A quantised file is a derivative under the MiniMax-H3-Image Community License Agreement:
    https://huggingface.co/{OFFICIAL}/blob/main/LICENSE
To pass it on, you reportedly have to include a copy of the agreement and a NOTICE file, mark the file as changed (its
header says so), and bind its users to the use policy. The territories that the licence leaves out stay left out."""


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add("output", type=Path, help="a new .safetensors file, for ComfyUI's models/text_encoders")
    add("--encoder", help=f"the bf16 encoder: a path or a name (default: H3_KILN_ENCODER, or {OFFICIAL})")
    add("--device", help="cuda, cuda:N, mps or cpu (default: the first of these that exists)")


def run(args: argparse.Namespace) -> int:
    if args.output.exists() or args.output.suffix != ".safetensors" or not os.access(args.output.parent, os.W_OK):
        raise KilnError(f"{args.output} cannot be written. Name a new .safetensors file in a folder that exists.")
    handle = open_encoder(locate("encoder", Models.choose(encoder=args.encoder).encoder))
    from ...engine.devices import find_device, running_on
    from ...loaders.single_file.export import export_encoder

    with running_on(device := find_device(args.device)), contextlib.closing(Bar()) as bar:
        export_encoder(handle, args.output, device, bar)
    if handle.no_vision:
        print(f"Warning: the file cannot serve edits, because {handle.no_vision}")
    print(f"Wrote {args.output}, {args.output.stat().st_size / 1e9:.1f} GB.\n\n{DUTIES}")
    return 0
