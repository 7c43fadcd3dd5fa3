"""GGUF files written by the gguf package, with what it decodes them to."""

import gguf
import numpy as np
import torch
from gguf import GGMLQuantizationType as Kind

# Where a block keeps its fp16 scales. gguf cannot quantise to these, so their other bytes are drawn at random.
SCALES_AT = {"Q2_K": (80, 82), "Q3_K": (108,), "Q4_K": (0, 2), "Q5_K": (0, 2), "Q6_K": (208,), "IQ4_XS": (0,)}


def quantise(weight, kind):
    if kind not in SCALES_AT:
        return gguf.quantize(weight, Kind[kind])
    values, nbytes = gguf.GGML_QUANT_SIZES[Kind[kind]]
    blocks = np.random.default_rng(weight.size).integers(0, 256, (weight.size // values, nbytes), dtype=np.uint8)

    def scaled(scale):
        for at, factor in zip(SCALES_AT[kind], (1, {"Q2_K": 1.5, "Q4_K": 7.5}.get(kind, 15.5)), strict=False):
            blocks[:, at : at + 2] = np.array([scale * factor], np.float16).view(np.uint8)
        return blocks.reshape(len(weight), -1)

    return scaled(weight.std() / gguf.dequantize(scaled(1), Kind[kind]).std())


def write(path, tensors, kind_of, architecture="hyvid", reshaped=()):
    """`kind_of(name)` is a quantised type or None. `reshaped` are stored 256 wide. Gives the decoded tensors."""
    writer, decoded = gguf.GGUFWriter(path, architecture), {}
    for name, tensor in tensors.items():
        values, kind = (
            tensor.float().numpy(),
            kind_of(name) or {torch.bfloat16: "BF16", torch.float16: "F16"}.get(tensor.dtype, "F32"),
        )
        if name in reshaped:
            writer.add_array(f"comfy.gguf.orig_shape.{name}", list(values.shape))
        values = (
            values.reshape(-1, 256)
            if name in reshaped
            else values.reshape(-1, *values.shape[2:])
            if values.ndim == 5
            else values
        )
        stored = quantise(values, kind)
        writer.add_tensor(name, stored, raw_dtype=Kind[kind])
        decoded[name] = torch.from_numpy(gguf.dequantize(stored, Kind[kind]).copy()).view(tensor.shape).to(tensor.dtype)
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()
    return decoded
