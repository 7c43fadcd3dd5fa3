"""A single file's tensors, with each quantised layer checked and its plain shape known. No weight is read."""

import json
import math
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
from ..models import nf4
from ..models.checkpoint import check_tensors
from ..safetensors.header import Catalogue, Entry, Header, Packed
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
    def of(cls, header: Header, rename: Callable[[str], str | None], quantisable: str = "") -> "Layers":
        """`rename` gives a tensor's name, or None to drop it. Layers that match `quantisable` stay quantised.

        Any other quantised tensor is decoded as it is read.
        """
        path = header.file.path
        tensors = nf4.unpacked({new: entry for name, entry in header.tensors.items() if (new := rename(name))})
        markers = _markers(header, tensors, rename)
        for name in [name for name in tensors if name.endswith(".scale_weight")]:  # ComfyUI's older fp8 files
            layer = name.removesuffix(".scale_weight")
            tensors[f"{layer}.weight_scale"] = tensors.pop(name)
            markers.setdefault(layer, {"format": "float8_e4m3fn"})
        markers |= _unmarked_fp8(tensors, markers, quantisable)
        tensors = {name: entry for name, entry in tensors.items() if not _UNUSED.search(name)}
        matrices = {}
        for layer, marker in list(markers.items()):
            found = {leaf: tensors[name] for leaf in ("weight", *SCALE_NAMES) if (name := f"{layer}.{leaf}") in tensors}
            empty = {leaf: torch.empty(e.shape, dtype=e.dtype, device="meta") for leaf, e in found.items()}
            try:
                matrices[layer] = matrix_from(empty, marker)
            except KilnError as error:
                raise KilnError(f"{path}, {layer}: {error}") from error
            if torch.backends.mps.is_available():  # it has no float8
                found = {leaf: _as_bytes(entry) if entry.dtype == FP8 else entry for leaf, entry in found.items()}
                tensors |= {f"{layer}.{leaf}": entry for leaf, entry in found.items()}
            if not re.fullmatch(quantisable, layer) or (
                layer.endswith("embed_tokens") and not _by_row(matrices[layer])
            ):
                for leaf in found:
                    del tensors[f"{layer}.{leaf}"]
                shape = matrices.pop(layer).shape
                tensors[f"{layer}.weight"] = Packed(found, decoded(markers.pop(layer)), math.prod(shape)).entry(shape)
        return cls(path, tensors, markers, matrices)

    def shape(self, name: str) -> tuple[int, ...]:
        if name not in self.tensors:
            raise KilnError(f"{self.path} lacks {name}, so it is another model or layout. Use Comfy-Org's files.")
        layer, _, leaf = name.rpartition(".")
        return self.matrices[layer].shape if leaf == "weight" and layer in self.matrices else self.tensors[name].shape

    def count(self, prefix: str) -> int:
        """Of the numbered modules under a prefix."""
        return len({name.removeprefix(prefix).partition(".")[0] for name in self.tensors if name.startswith(prefix)})

    def check(self, expected: Mapping[str, tuple[int, ...]]) -> None:
        plain = dict(self.tensors)
        for layer, matrix in self.matrices.items():
            for leaf in SCALE_NAMES:
                plain.pop(f"{layer}.{leaf}", None)
            piece = replace(plain[f"{layer}.weight"].pieces[0], dtype=torch.bfloat16)
            plain[f"{layer}.weight"] = Entry(matrix.shape, (piece,))
        check_tensors(plain, expected, self.path)

    def precision(self, asked: str, usual: str) -> str:
        """A quantised file runs as it is stored. One that mixes formats is named for the commonest."""
        if not (
            formats := [m.format for m in self.matrices.values()] + ["nf4"] * nf4.count(self.tensors) * (usual == "nf4")
        ):
            return usual if asked == "auto" else asked
        stored = Counter(formats).most_common(1)[0][0]
        if asked not in ("auto", stored):
            raise KilnError(
                f"{self.path} is stored in {stored} and cannot run in {asked}. Set precision to auto, or use the "
                "bf16 file."
            )
        return stored


def decoded(marker: Mapping[str, Any]) -> Callable[[dict[str, torch.Tensor]], torch.Tensor]:
    return lambda tensors: matrix_from(tensors, marker).dense()


def _by_row(matrix: Any) -> bool:
    """Whether single rows can be decoded, as an embedding's are."""
    return matrix.format == "int8" and matrix.takes_plain_input


def _unmarked_fp8(tensors: Catalogue, markers: Mapping[str, Any], quantisable: str) -> dict[str, dict[str, Any]]:
    """Markers for fp8 weights that have none. Without a scale, they were simply cast."""
    names = (name.removesuffix(".weight") for name, e in tensors.items() if e.dtype == FP8 and len(e.shape) == 2)
    bare = {name: f"{name}.weight_scale" not in tensors for name in names if name not in markers}
    bare = {name: raw for name, raw in bare.items() if not raw or re.fullmatch(quantisable, name)}
    if name := next(filter(bare.get, bare), None):
        # Scaled weights fill fp8's range, up to 448. Trained ones are far below 1.
        weight = tensors[f"{name}.weight"]
        sample = read({"": weight.rows(0, min(8, weight.shape[0]))}, torch.device("cpu"), torch.float32)[""]
        if sample.abs().mean() > 1:
            raise KilnError(
                f"{weight.file.path} has scaled fp8 weights, but has lost their scales, such as {name}.weight_scale. "
                "Use the file that it was made from."
            )
    return {name: {"format": "float8_e4m3fn", "unscaled": raw} for name, raw in bare.items()}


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
        raise KilnError(f"{header.file.path} does not say how it is quantised ({error}). Use another file.") from error


def _as_bytes(entry: Entry) -> Entry:
    return Entry(entry.shape, tuple(replace(piece, dtype=torch.uint8) for piece in entry.pieces))
