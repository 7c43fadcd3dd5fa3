"""The truncated nf4 encoder as one file in bitsandbytes' own layout, written a layer at a time."""

import json
import os
import shutil
from collections.abc import Mapping
from pathlib import Path
from typing import BinaryIO

import torch

from ...engine.progress import Progress
from ...engine.text.encoder import LAYER_UNITS
from ...engine.weights import Tensors
from ...errors import KilnError
from .. import partial
from ..handles import EncoderHandle
from ..models import nf4
from ..models.encoder import EMBEDDING, TEXT, VISION, expected_shapes
from ..safetensors.header import DTYPES, LENGTH_BYTES

CHANGED = "Changed from MiniMax-H3-Image's text encoder: cut to 50 layers, and quantised to nf4 by H3 Kiln."
HEADER_BYTES = 2**19  # kept free, since the header is known only at the end
_PREFIXES = {
    "embedding": f"{EMBEDDING}.",
    "vision": VISION,
    **{unit: f"{TEXT}layers.{index}." for index, unit in enumerate(LAYER_UNITS)},
}
_DTYPE_NAMES = {dtype: name for name, dtype in DTYPES.items()}


def draft_of(path: Path) -> Path:
    """What the file is called until it is whole."""
    return path.with_name(path.name + partial.SUFFIX)


def export_encoder(handle: EncoderHandle, path: Path, device: torch.device, progress: Progress) -> None:
    """Write the encoder. A failure leaves nothing, and the draft of an export that was killed is replaced."""
    component = handle.component
    if component.precision != "nf4":
        raise KilnError(f"{component.model} is stored in {component.precision}. Export from the bf16 encoder.")
    draft = draft_of(path)
    with partial.writing(draft):
        try:
            with draft.open("wb") as file:
                _check_room(path.parent, component.nbytes)
                _write(handle, file, device, progress)
                file.flush()
                os.fsync(file.fileno())
            draft.replace(path)
        finally:
            draft.unlink(missing_ok=True)


def _check_room(folder: Path, nbytes: int) -> None:
    free = shutil.disk_usage(folder).free
    if free < nbytes + partial.SPARE_BYTES:
        raise KilnError(f"The file takes {nbytes / 1e9:.1f} GB, and {free / 1e9:.1f} GB is free. Make room.")


def _write(handle: EncoderHandle, file: BinaryIO, device: torch.device, progress: Progress) -> None:
    """safetensors' own writer would need all 16 GB in memory at once."""
    units = handle.component.units
    shapes = expected_shapes(handle.config)
    header: dict[str, object] = {"__metadata__": {"format": "pt", "notice": CHANGED}}
    file.seek(LENGTH_BYTES + HEADER_BYTES)
    end = 0
    for done, (name, unit) in enumerate(units.items()):
        progress.update("quantising", done, len(units))
        tensors = {_PREFIXES[name] + leaf: tensor for leaf, tensor in unit.read(device, lambda: None).items()}
        for key, tensor in _as_bitsandbytes(tensors, shapes).items():
            span = [end, end + tensor.nbytes]
            header[key] = {"dtype": _DTYPE_NAMES[tensor.dtype], "shape": list(tensor.shape), "data_offsets": span}
            file.write(tensor.cpu().reshape(-1).view(torch.uint8).numpy().data)
            end += tensor.nbytes
    text = json.dumps(header, separators=(",", ":")).encode()
    assert len(text) <= HEADER_BYTES
    file.seek(0)
    file.write(HEADER_BYTES.to_bytes(LENGTH_BYTES, "little") + text.ljust(HEADER_BYTES))


def _as_bitsandbytes(tensors: Tensors, shapes: Mapping[str, tuple[int, ...]]) -> Tensors:
    """With each nf4 weight's scales and settings under bitsandbytes' names."""
    for layer in [name.removesuffix(".absmax") for name in tensors if name.endswith(".absmax")]:
        own = {leaf: tensors.pop(f"{layer}.{leaf}") for leaf in ("absmax", "code")}
        state = nf4.state(own, shapes[f"{layer}.weight"]).as_dict(packed=True)
        tensors |= {f"{layer}.weight.{leaf}": tensor for leaf, tensor in state.items()}
    return tensors
