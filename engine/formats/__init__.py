"""Weights in 8 and 4 bits, in ComfyUI's layouts. Each module knows one format's tensors, size, decoding and matmuls.

Decoding is plain torch without float8 arithmetic, so it needs no comfy-kitchen and runs on any device.
"""

from collections.abc import Mapping
from typing import Any

from ...errors import KilnError
from ..weights import Dense, Matrix
from .base import NIBBLE_BLOCK, Quantised, StoredLayer, Tensor
from .fp8 import Fp8
from .gguf import Gguf
from .int8 import Int8
from .nvfp4 import Nvfp4
from .w4a8 import W4A8

FORMATS: dict[str, type[Quantised]] = {form.format: form for form in (Int8, Fp8, Nvfp4, W4A8, Gguf)}
PRECISIONS = ("bf16", *FORMATS)
# Every tensor that a quantised layer may have beside its weight.
SCALE_NAMES = {"pre_quant_scale", *(name for form in FORMATS.values() for name in form.storage(16, 16))} - {"weight"}


def matrix_from(tensors: Mapping[str, Tensor], marker: Mapping[str, Any]) -> Quantised:
    """One layer from its tensors, by leaf name, and its parsed `comfy_quant`."""
    layer, kind = StoredLayer(tensors, marker), marker.get("format")
    form = next((form for form in FORMATS.values() if form.stored_as == kind), None)
    if form is None:
        known = ", ".join(form.stored_as for form in FORMATS.values())
        raise KilnError(f"The quantised format {kind!r} is not supported. Use a file in bf16, {known}.")
    weight = layer.take("weight")
    if weight.ndim != 2 or not weight.numel() or weight.dtype not in form.weight_dtypes:
        expected = form.weight_dtypes[0]
        raise layer.fault(f"has a weight of {weight.dtype} {list(weight.shape)} where a matrix of {expected} belongs")
    rows, columns = weight.shape[0], weight.shape[1] * form.per_byte
    if form.per_byte > 1 and columns % NIBBLE_BLOCK:
        raise layer.fault(f"has {columns} columns, which is no multiple of {NIBBLE_BLOCK}")
    return form(
        weight=weight,
        weights_only=bool(marker.get("full_precision_matrix_mult")),
        input_scale=layer.take("pre_quant_scale", columns).reshape(-1) if "pre_quant_scale" in tensors else None,
        **form.read_fields(layer, rows, columns),
    )


def to_matrix(weight: Tensor, precision: str) -> Matrix:
    if precision == "bf16":
        return Dense(weight)
    return matrix_from(FORMATS[precision].quantise(weight), FORMATS[precision].marker(weight.shape[1]))


def matrix_bytes(shape: tuple[int, ...], precision: str) -> int:
    return 2 * shape[0] * shape[1] if precision == "bf16" else FORMATS[precision].nbytes(shape)
