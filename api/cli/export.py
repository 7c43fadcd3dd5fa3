"""`h3-kiln export`."""

import argparse
import contextlib
import os
import signal
import sys
from collections.abc import Iterator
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
    output = args.output.expanduser()
    if output.exists() or output.suffix != ".safetensors" or not os.access(output.parent, os.W_OK):
        raise KilnError(f"{output} cannot be written. Name a new .safetensors file in a folder that exists.")
    handle = open_encoder(locate("encoder", Models.choose(encoder=args.encoder).encoder))
    from ...engine.devices import find_device, running_on
    from ...loaders.single_file.export import draft_of, export_encoder

    device = find_device(args.device)
    if handle.no_vision:
        print(f"Warning: the file will not serve edits, because {handle.no_vision}", file=sys.stderr)
    _mention_drafts(draft_of(output))
    with _stopping_cleanly(), running_on(device), contextlib.closing(Bar()) as bar:
        export_encoder(handle, output, device, bar)
    print(f"Wrote {output}, {output.stat().st_size / 1e9:.1f} GB.\n\n{DUTIES}")
    return 0


def _mention_drafts(own: Path) -> None:
    """Say where this export's draft is, and what earlier ones that were killed have left in the folder."""
    for draft in sorted(own.parent.glob(f"*.safetensors{own.suffix}")):
        fate = "It is replaced now." if draft == own else "Delete it, unless that export is still running."
        print(f"An unfinished export left {draft}, {draft.stat().st_size / 1e9:.1f} GB. {fate}", file=sys.stderr)
    print(f"Writing {own}, which is renamed when it is whole.", file=sys.stderr, flush=True)


@contextlib.contextmanager
def _stopping_cleanly() -> Iterator[None]:
    """Treat `kill` as Ctrl+C, so that the draft is removed."""
    before = signal.signal(signal.SIGTERM, signal.default_int_handler)
    try:
        yield
    finally:
        signal.signal(signal.SIGTERM, before)
