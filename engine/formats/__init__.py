"""Weights in 3 to 8 bits, in ComfyUI's layouts. Each module knows one format's tensors, size, decoding and matmuls.

Decoding is plain torch without float8 arithmetic, so it needs no comfy-kitchen and runs on any device.
"""

from collections.abc import Mapping
from typing import Any

from ...errors import KilnError
from ..weights import Dense, Matrix
from . import w4a8
from .base import NIBBLE_BLOCK, Quantised, StoredLayer, Tensor
from .fp8 import Fp8
from .gguf import Gguf
from .int8 import Int8
from .mxfp8 import Mxfp8
from .nvfp4 import Nvfp4
from .w4a4 import W4A4

Marker = Mapping[str, Any]  # a layer's parsed `comfy_quant`, which says how it is quantised

FORMATS: dict[str, type[Quantised]] = {
    form.format: form for form in (Int8, Fp8, Nvfp4, *w4a8.WIDTHS, W4A4, Mxfp8, Gguf)
}
PRECISIONS = ("bf16", *FORMATS)
_BY_MARKER = {form.stored_as: form for form in FORMATS.values()}
# Every tensor that a quantised layer may have beside its weight.
_STORED = {name for form in FORMATS.values() for name in form.storage(256, 256)}
SCALE_NAMES = sorted(_STORED - {"weight"} | {"pre_quant_scale", "weight_correction"})


def matrix_from(tensors: Mapping[str, Tensor], marker: Marker) -> Quantised:
    """One layer from its tensors, by leaf name, with their shapes and types checked."""
    layer = StoredLayer(tensors, marker)
    form = _format_of(layer)
    weight = layer.take("weight")
    rows = len(weight)
    columns = weight.shape[1] * 8 // form.bits
    if form.bits < 8 and columns % NIBBLE_BLOCK:
        raise layer.fault(f"has {columns} columns, which is no multiple of {NIBBLE_BLOCK}")
    input_scale = None
    if "pre_quant_scale" in tensors:
        input_scale = layer.take("pre_quant_scale", columns).reshape(-1)
    return form(
        weight=weight,
        weights_only=bool(marker.get("full_precision_matrix_mult")),
        input_scale=input_scale,
        **form.read_fields(layer, rows, columns),
    )


def _format_of(layer: StoredLayer) -> type[Quantised]:
    kind = layer.marker.get("format")
    if not isinstance(kind, str) or kind not in _BY_MARKER:
        known = ", ".join(_BY_MARKER)
        raise KilnError(f"The quantised format {kind!r:.80} is not supported. Use a file in bf16, {known}.")
    form = _BY_MARKER[kind]
    weight = layer.take("weight")
    if weight.ndim != 2 or not weight.numel() or weight.dtype not in form.weight_dtypes:
        expected = form.weight_dtypes[0]
        raise layer.fault(f"has a weight of {weight.dtype} {list(weight.shape)} where a matrix of {expected} belongs")
    return w4a8.width_of(layer) if form in w4a8.WIDTHS else form


def to_matrix(weight: Tensor, precision: str) -> Matrix:
    """A plain weight in that precision."""
    if precision == "bf16":
        return Dense(weight)
    form = FORMATS[precision]
    return matrix_from(form.quantise(weight), form.marker(weight.shape[1]))


def matrix_bytes(shape: tuple[int, ...], precision: str) -> int:
    """What a matrix of that shape takes in that precision."""
    return 2 * shape[0] * shape[1] if precision == "bf16" else FORMATS[precision].nbytes(shape)
