"""A single file's tensors, with each quantised layer checked and its plain shape known. No weight is read."""

import json
import math
import re
from collections import Counter
from collections.abc import Callable, Mapping
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Self

import torch

from ...engine.formats import SCALE_NAMES, Fp8, Marker, Quantised, matrix_from
from ...engine.formats.base import FP8
from ...errors import KilnError
from ..models import nf4
from ..models.checkpoint import check_tensors
from ..safetensors.header import Catalogue, Entry, Header, Packed
from ..safetensors.reader import CPU, read, read_one

MAX_MARKER_BYTES = 4096

Rename = Callable[[str], str | None]  # a tensor's name as the loader wants it, or None to drop the tensor

# Besides the markers: an attention hint for ComfyUI, and fixed activation scales, where ours follow the input.
_UNUSED = re.compile(r"\.(comfy_quant|comfy_attention\.config|input_scale|scale_input)$|^(.*\.)?scaled_fp8$")
_FP8_MARKER = {"format": Fp8.stored_as}


@dataclass(frozen=True)
class Layers:
    path: Path
    tensors: Catalogue
    markers: dict[str, Marker]  # of the layers that stay quantised
    matrices: dict[str, Quantised]  # the same layers on the meta device

    @classmethod
    def of(cls, header: Header, rename: Rename, quantisable: str = "") -> Self:
        """Layers whose names match `quantisable` stay quantised. Any other quantised one is decoded as it is read."""
        tensors = nf4.unpacked({new: entry for name, entry in header.tensors.items() if (new := rename(name))})
        markers = _stated_markers(header, tensors, rename)
        for name in [name for name in tensors if name.endswith(".scale_weight")]:  # ComfyUI's older fp8 files
            layer = name.removesuffix(".scale_weight")
            tensors[f"{layer}.weight_scale"] = tensors.pop(name)
            markers.setdefault(layer, _FP8_MARKER)
        markers |= _unmarked_fp8(tensors, markers, quantisable)

        used = {name: entry for name, entry in tensors.items() if not _UNUSED.search(name)}
        layers = cls(header.file.path, used, {}, {})
        for layer, marker in markers.items():
            layers._add_quantised(layer, marker, may_stay=bool(re.fullmatch(quantisable, layer)))
        return layers

    def _add_quantised(self, layer: str, marker: Marker, may_stay: bool) -> None:
        """Check a quantised layer, and either note it or put one entry that decodes it in place of its tensors."""
        stored = {}
        for leaf in ("weight", *SCALE_NAMES):
            if f"{layer}.{leaf}" in self.tensors:
                stored[leaf] = self.tensors.pop(f"{layer}.{leaf}")
        empty = {leaf: torch.empty(entry.shape, dtype=entry.dtype, device="meta") for leaf, entry in stored.items()}
        try:
            matrix = matrix_from(empty, marker)
        except KilnError as error:
            raise KilnError(f"{self.path}, {layer:.160}: {error}") from error
        if torch.backends.mps.is_available():  # it has no float8
            stored = {leaf: _float8_as_bytes(entry) for leaf, entry in stored.items()}

        if layer.endswith("embed_tokens"):  # single rows are looked up, and only plain int8 can be decoded by row
            may_stay = may_stay and matrix.format == "int8" and matrix.takes_plain_input
        if may_stay:
            self.tensors.update({f"{layer}.{leaf}": entry for leaf, entry in stored.items()})
            self.markers[layer] = marker
            self.matrices[layer] = matrix
        else:
            self.tensors[f"{layer}.weight"] = decoding_entry(stored, marker, matrix.shape)

    def shape(self, name: str) -> tuple[int, ...]:
        """Of a tensor, as it is once decoded."""
        if name not in self.tensors:
            raise KilnError(f"{self.path} lacks {name}, so it is another model or layout. Use Comfy-Org's files.")
        layer, _, leaf = name.rpartition(".")
        if leaf == "weight" and layer in self.matrices:
            return self.matrices[layer].shape
        return self.tensors[name].shape

    def count(self, prefix: str) -> int:
        """Of the numbered modules under a prefix."""
        return len({name.removeprefix(prefix).partition(".")[0] for name in self.tensors if name.startswith(prefix)})

    def check(self, expected: Mapping[str, tuple[int, ...]]) -> None:
        """The file must hold just these tensors, once decoded."""
        plain = dict(self.tensors)
        for layer, matrix in self.matrices.items():
            for leaf in SCALE_NAMES:
                plain.pop(f"{layer}.{leaf}", None)
            piece = replace(plain[f"{layer}.weight"].pieces[0], dtype=torch.bfloat16)
            plain[f"{layer}.weight"] = Entry(matrix.shape, (piece,))
        check_tensors(plain, expected, self.path)

    def precision(self, asked: str, usual: str) -> str:
        """What the file runs in. A quantised one runs as it is stored, and is named for its commonest format."""
        formats = Counter(matrix.format for matrix in self.matrices.values())
        if usual == "nf4":  # elsewhere it is decoded as it is read
            formats["nf4"] = nf4.count(self.tensors)
        if not formats.total():
            return usual if asked == "auto" else asked
        stored = max(formats, key=formats.__getitem__)
        if asked not in ("auto", stored):
            raise KilnError(
                f"{self.path} is stored in {stored} and cannot run in {asked}. Set precision to auto, or use the "
                "bf16 file."
            )
        return stored


def decoding_entry(stored: Catalogue, marker: Marker, shape: tuple[int, ...]) -> Entry:
    """A quantised layer's weight as one entry that is decoded as it is read."""
    return Packed(stored, lambda tensors: matrix_from(tensors, marker).dense(), math.prod(shape)).entry(shape)


def _stated_markers(header: Header, tensors: Catalogue, rename: Rename) -> dict[str, Marker]:
    """How the file says that each layer is quantised: in a `comfy_quant` tensor, or in the header."""
    suffix = ".comfy_quant"
    texts = {name.removesuffix(suffix): entry for name, entry in tensors.items() if name.endswith(suffix)}
    try:
        if any(entry.dtype != torch.uint8 or entry.count > MAX_MARKER_BYTES for entry in texts.values()):
            raise ValueError("a comfy_quant tensor is not a short text")
        markers = {layer: json.loads(text.numpy().tobytes()) for layer, text in read(texts, CPU).items()}
        for layer, marker in header.markers.items():  # as in ComfyUI, the header wins
            if name := rename(f"{layer}.weight"):
                markers[name.removesuffix(".weight")] = marker
        # Some tools put the rotation's settings under "params", and ComfyUI reads them there too.
        return {layer: {**(marker.get("params") or {}), **marker} for layer, marker in markers.items()}
    except KilnError:
        raise
    except (ValueError, TypeError, AttributeError, RecursionError) as error:
        raise KilnError(f"{header.file.path} does not say how it is quantised ({error}). Use another file.") from error


def _unmarked_fp8(tensors: Catalogue, markers: Mapping[str, Marker], quantisable: str) -> dict[str, Marker]:
    """Markers for the fp8 matrices that have none. One without a scale was simply cast."""
    scaled = []
    cast = []
    for name, entry in tensors.items():
        layer = name.removesuffix(".weight")
        if entry.dtype != FP8 or len(entry.shape) != 2 or layer in markers:
            continue
        if f"{layer}.weight_scale" in tensors:
            scaled.append(layer)
        elif re.fullmatch(quantisable, layer):  # any other is converted as it is read, like fp16
            cast.append(layer)
    if cast:
        _check_unscaled(cast[0], tensors[f"{cast[0]}.weight"])
    return dict.fromkeys(scaled, _FP8_MARKER) | dict.fromkeys(cast, _FP8_MARKER | {"unscaled": True})


def _check_unscaled(layer: str, weight: Entry) -> None:
    """Scaled weights fill fp8's range, up to 448, and trained ones are far below 1."""
    sample = read_one(weight.rows(0, min(8, weight.shape[0])), dtype=torch.float32)
    if sample.abs().mean() > 1:
        raise KilnError(
            f"{weight.file.path} has scaled fp8 weights, but has lost their scales, such as {layer}.weight_scale. "
            "Use the file that it was made from."
        )


def _float8_as_bytes(entry: Entry) -> Entry:
    if not entry.dtype.is_floating_point or entry.dtype.itemsize != 1:
        return entry
    return Entry(entry.shape, tuple(replace(piece, dtype=torch.uint8) for piece in entry.pieces))
