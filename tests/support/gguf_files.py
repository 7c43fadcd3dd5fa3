"""GGUF files written by the gguf package, with what it decodes them to."""

import gguf
import numpy as np
import torch
from gguf import GGMLQuantizationType as Kind

# Where a block keeps its fp16 scales. gguf cannot quantise to these, so their other bytes are drawn at random.
SCALES_AT = {"Q2_K": (80, 82), "Q3_K": (108,), "Q4_K": (0, 2), "Q5_K": (0, 2), "Q6_K": (208,)}
SCALES_AT |= dict.fromkeys(("IQ1_S", "IQ2_XXS", "IQ2_XS", "IQ2_S", "IQ3_XXS", "IQ3_S", "IQ4_NL", "IQ4_XS"), (0,))
PLAIN = {torch.bfloat16: "BF16", torch.float16: "F16", torch.float32: "F32"}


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


def write(path, tensors, kind_of=lambda name: None, architecture="hyvid", reshaped=(), describe=lambda writer: None):
    """`kind_of(name)` is a quantised type or None. `reshaped` are stored 256 wide. Gives the decoded tensors."""
    writer, decoded = gguf.GGUFWriter(path, architecture), {}
    describe(writer)
    for name, tensor in tensors.items():
        values = tensor.float().numpy()
        kind = kind_of(name) or PLAIN[tensor.dtype]
        if name in reshaped:
            writer.add_array(f"comfy.gguf.orig_shape.{name}", list(values.shape))
            values = values.reshape(-1, 256)
        elif values.ndim == 5:
            values = values.reshape(-1, *values.shape[2:])
        stored = quantise(values, kind)
        writer.add_tensor(name, stored, raw_dtype=Kind[kind])
        decoded[name] = torch.from_numpy(gguf.dequantize(stored, Kind[kind]).copy()).view(tensor.shape).to(tensor.dtype)
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()
    return decoded


def llama_language(tensors):
    """The language model of Comfy-Org's encoder, under the names of the gguf package's own map."""
    names = gguf.get_tensor_name_map(gguf.MODEL_ARCH.QWEN3VL, 64)
    language = {name: tensor for name, tensor in tensors.items() if name.startswith("model.")}
    return {names.get_name(name, try_suffixes=(".weight",)): tensor for name, tensor in language.items()}


def llama_tower(tensors, deepstack=(8, 16, 24)):
    """Its vision tower, as llama.cpp's converter (conversion/qwen3vl.py) writes an mmproj."""
    names, parts, tower = gguf.get_tensor_name_map(gguf.MODEL_ARCH.MMPROJ, 27), gguf.MODEL_TENSOR, {}
    special = {
        "visual.merger.norm": gguf.TENSOR_NAMES[parts.V_POST_NORM],
        "visual.merger.linear_fc1": gguf.TENSOR_NAMES[parts.V_MMPROJ].format(bid=0),
        "visual.merger.linear_fc2": gguf.TENSOR_NAMES[parts.V_MMPROJ].format(bid=2),
    }
    for place, layer in enumerate(deepstack):
        for own, part in {"norm": parts.V_DS_NORM, "linear_fc1": parts.V_DS_FC1, "linear_fc2": parts.V_DS_FC2}.items():
            special[f"visual.deepstack_merger_list.{place}.{own}"] = gguf.TENSOR_NAMES[part].format(bid=layer)
    for name, tensor in tensors.items():
        owner, _, leaf = name.rpartition(".")
        if name.startswith("visual."):
            tower[f"{special.get(owner) or names.get_name(owner)}.{leaf}"] = tensor
    patches = f"{gguf.TENSOR_NAMES[parts.V_ENC_EMBD_PATCH]}.weight"
    first, second = tower[patches].unbind(2)
    return tower | {patches: first.contiguous(), f"{patches}.1": second.contiguous()}
