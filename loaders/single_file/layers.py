"""A single file's tensors, with each quantised layer checked and its plain shape known. No weight is read."""

import json
import re
from collections import Counter
from collections.abc import Callable, Mapping
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import torch

from ...engine.formats import SCALE_NAMES, matrix_from
from ...engine.formats.base import FP8
from ...errors import KilnError
from ..models.checkpoint import check_tensors
from ..safetensors.header import AGAIN, Catalogue, Entry, Header
from ..safetensors.reader import read

MAX_MARKER_BYTES = 4096

# Besides the markers: an attention hint for ComfyUI, and fixed activation scales, where ours follow the input.
_UNUSED = re.compile(r"\.(comfy_quant|comfy_attention\.config|input_scale|scale_input)$|^(.*\.)?scaled_fp8$")


@dataclass(frozen=True)
class Layers:
    path: Path
    tensors: Catalogue
    markers: dict[str, dict[str, Any]]  # by quantised layer
    matrices: dict[str, Any]  # the same layers on the meta device

    @classmethod
    def of(cls, header: Header, rename: Callable[[str], str | None]) -> "Layers":
        """`rename` gives the name to use for a tensor, or None to drop it."""
        path = header.file.path
        tensors = {new: entry for name, entry in header.tensors.items() if (new := rename(name))}
        markers = _markers(header, tensors, rename)
        for name in [name for name in tensors if name.endswith(".scale_weight")]:  # ComfyUI's older fp8 files
            layer = name.removesuffix(".scale_weight")
            tensors[f"{layer}.weight_scale"] = tensors.pop(name)
            markers.setdefault(layer, {"format": "float8_e4m3fn"})
        tensors = {name: entry for name, entry in tensors.items() if not _UNUSED.search(name)}
        matrices = {}
        for layer, marker in markers.items():
            found = {leaf: tensors[name] for leaf in ("weight", *SCALE_NAMES) if (name := f"{layer}.{leaf}") in tensors}
            empty = {leaf: torch.empty(e.shape, dtype=e.dtype, device="meta") for leaf, e in found.items()}
            try:
                matrices[layer] = matrix_from(empty, marker)
            except KilnError as error:
                raise KilnError(f"{path}, {layer}: {error}") from error
            if torch.backends.mps.is_available():  # it has no float8
                tensors |= {f"{layer}.{leaf}": _as_bytes(e) for leaf, e in found.items() if e.dtype == FP8}
        return cls(path, tensors, markers, matrices)

    def shape(self, name: str) -> tuple[int, ...]:
        if name not in self.tensors:
            raise KilnError(f"{self.path} lacks {name}, so it is incomplete. {AGAIN}")
        layer, _, leaf = name.rpartition(".")
        return self.matrices[layer].shape if leaf == "weight" and layer in self.matrices else self.tensors[name].shape

    def count(self, prefix: str) -> int:
        """Of the numbered modules under a prefix."""
        return len({name.removeprefix(prefix).partition(".")[0] for name in self.tensors if name.startswith(prefix)})

    def check(self, expected: Mapping[str, tuple[int, ...]], quantisable: str) -> None:
        """Nothing missing or left over, and nothing quantised but the layers that the pattern matches."""
        plain = dict(self.tensors)
        for layer, matrix in self.matrices.items():
            if not re.fullmatch(quantisable, layer):
                raise KilnError(
                    f"{self.path} has {layer} in {matrix.format}, and H3 Kiln reads that layer only unquantised. "
                    "Use one of Comfy-Org's files."
                )
            for leaf in SCALE_NAMES:
                plain.pop(f"{layer}.{leaf}", None)
            piece = replace(plain[f"{layer}.weight"].pieces[0], dtype=torch.bfloat16)
            plain[f"{layer}.weight"] = Entry(matrix.shape, (piece,))
        check_tensors(plain, expected, self.path)

    def precision(self, asked: str, usual: str) -> str:
        """A quantised file runs as it is stored. One that mixes formats is named for the commonest."""
        if not self.matrices:
            return usual if asked == "auto" else asked
        stored = Counter(matrix.format for matrix in self.matrices.values()).most_common(1)[0][0]
        if asked not in ("auto", stored):
            raise KilnError(
                f"{self.path} is stored in {stored} and cannot run in {asked}. Set precision to auto, or use the "
                "bf16 file."
            )
        return stored


def _markers(header: Header, tensors: Catalogue, rename: Callable[[str], str | None]) -> dict[str, dict[str, Any]]:
    stored = {name.removesuffix(".comfy_quant"): e for name, e in tensors.items() if name.endswith(".comfy_quant")}
    try:
        if any(entry.dtype != torch.uint8 or entry.count > MAX_MARKER_BYTES for entry in stored.values()):
            raise ValueError("a comfy_quant tensor is not a short text")
        markers = {layer: json.loads(t.numpy().tobytes()) for layer, t in read(stored, torch.device("cpu")).items()}
        # As in ComfyUI, the header wins.
        listed = json.loads(header.metadata.get("_quantization_metadata", '{"layers": {}}'))["layers"]
        for layer, marker in listed.items():
            if name := rename(f"{layer}.weight"):
                markers[name.removesuffix(".weight")] = marker
        return {layer: dict(marker) for layer, marker in markers.items()}
    except KilnError:
        raise
    except (ValueError, TypeError, KeyError, AttributeError, RecursionError) as error:
        raise KilnError(f"{header.file.path} does not say how it is quantised ({error}). {AGAIN}") from error


def _as_bytes(entry: Entry) -> Entry:
    return Entry(entry.shape, tuple(replace(piece, dtype=torch.uint8) for piece in entry.pieces))
