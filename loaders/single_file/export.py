"""The truncated nf4 encoder as one file in bitsandbytes' own layout, written a layer at a time."""

import json
import shutil
from pathlib import Path
from typing import Any

import torch

from ... import files
from ...engine.progress import Progress
from ...engine.text.encoder import LAYER_UNITS
from ...engine.weights import Tensors
from ...errors import KilnError
from ..handles import EncoderHandle
from ..models import nf4
from ..models.encoder import TEXT, VISION, expected_shapes
from ..safetensors.header import DTYPES

CHANGED = "Changed from MiniMax-H3-Image's text encoder: cut to 50 layers, and quantised to nf4 by H3 Kiln."
HEADER_BYTES = 2**19  # kept free, since the header is known only at the end


def _as_bitsandbytes(tensors: Tensors, shapes: dict[str, tuple[int, ...]]) -> Tensors:
    for layer in [name.removesuffix(".absmax") for name in tensors if name.endswith(".absmax")]:
        own = {leaf: tensors.pop(f"{layer}.{leaf}") for leaf in ("absmax", "code")}
        state = nf4.state(own, shapes[f"{layer}.weight"]).as_dict(packed=True)
        tensors |= {f"{layer}.weight.{leaf}": tensor for leaf, tensor in state.items()}
    return tensors


def export_encoder(handle: EncoderHandle, path: Path, device: torch.device, progress: Progress) -> None:
    component, shapes = handle.component, expected_shapes(handle.config)
    if component.precision != "nf4":
        raise KilnError(f"{component.model} is stored in {component.precision}. Export from the bf16 encoder.")
    if (free := shutil.disk_usage(path.parent).free) < component.nbytes + 2**28:
        raise KilnError(f"The file takes {component.nbytes / 1e9:.1f} GB, and {free / 1e9:.1f} GB is free. Make room.")
    prefixes = {"embedding": f"{TEXT}embed_tokens.", "vision": VISION}
    prefixes |= {unit: f"{TEXT}layers.{index}." for index, unit in enumerate(LAYER_UNITS)}
    names = {dtype: name for name, dtype in DTYPES.items()}
    header: dict[str, Any] = {"__metadata__": {"format": "pt", "notice": CHANGED}}
    with files.atomic_write(path) as draft, draft.open("wb") as file:
        file.seek(base := 8 + HEADER_BYTES)
        for done, (name, unit) in enumerate(component.units.items()):
            progress.update("quantising", done, len(component.units))
            tensors = {prefixes[name] + leaf: tensor for leaf, tensor in unit.read(device, lambda: None).items()}
            for key, tensor in _as_bitsandbytes(tensors, shapes).items():
                span = [file.tell() - base, file.tell() - base + tensor.nbytes]
                header[key] = {"dtype": names[tensor.dtype], "shape": list(tensor.shape), "data_offsets": span}
                file.write(tensor.cpu().reshape(-1).view(torch.uint8).numpy().data)
        text = json.dumps(header, separators=(",", ":")).encode()
        assert len(text) <= HEADER_BYTES
        file.seek(0)
        file.write(HEADER_BYTES.to_bytes(8, "little") + text.ljust(HEADER_BYTES))
