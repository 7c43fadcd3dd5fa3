"""Writes checkpoints in Comfy-Org's formats. It shares nothing with the loaders, and comfy-kitchen does the quantising.

Everything also works on the meta device, which gives the published files' tensor lists as sparse files.
"""

import json
import re

import torch
import torch.nn.functional as F
from checkpoints import SIGMAS
from comfy_kitchen.tensor import int8, w4a8_int8
from comfy_kitchen.tensor.convrot_w4a4 import TensorCoreConvRotW4A4Layout
from comfy_kitchen.tensor.fp8 import TensorCoreFP8Layout
from comfy_kitchen.tensor.mxfp8 import TensorCoreMXFP8Layout
from comfy_kitchen.tensor.nvfp4 import TensorCoreNVFP4Layout

FP8 = torch.float8_e4m3fn
DTYPES = {torch.int64: "I64", torch.float32: "F32", torch.bfloat16: "BF16", torch.float16: "F16", FP8: "F8_E4M3"}
DTYPES |= {torch.int8: "I8", torch.uint8: "U8", torch.float8_e8m0fnu: "F8_E8M0"}
DIT_METADATA = {"config": json.dumps({"transformer": {"pdd_steps": 6, "pdd_sigmas": SIGMAS}})}
ROTATED = {"convrot": True, "convrot_groupsize": 256}
FORMATS = {
    "int8": ({"format": "int8_tensorwise", **ROTATED}, int8.TensorWiseINT8Layout, {"per_channel": True, **ROTATED}),
    "rows": ({"format": "int8_tensorwise"}, int8.TensorWiseINT8Layout, {"per_channel": True}),
    "w4a8": ({"format": "asym_w4a8_int8"}, w4a8_int8.AsymW4A8Int8Layout, {}),
    "w3a8": ({"format": "asym_w4a8_int8"}, w4a8_int8.AsymW4A8Int8Layout, {"bits": 3}),
    "w5a8": ({"format": "asym_w4a8_int8"}, w4a8_int8.AsymW4A8Int8Layout, {"bits": 5}),
    "w6a8": ({"format": "w6a8_int8", "group_size": 16, **ROTATED}, w4a8_int8.AsymW4A8Int8Layout, {"bits": 6}),
    "w4a4": ({"format": "convrot_w4a4"}, TensorCoreConvRotW4A4Layout, {}),
    "mxfp8": ({"format": "mxfp8"}, TensorCoreMXFP8Layout, {}),
    "fp8": ({"format": "float8_e4m3fn"}, TensorCoreFP8Layout, {}),
    "nvfp4": ({"format": "nvfp4", "full_precision_matrix_mult": True}, TensorCoreNVFP4Layout, {}),
}


def save(path, tensors, metadata=None):
    """As published: an encoder by type, and the rest by name, which misaligns tensors. A meta tensor leaves a hole."""
    rank = list(DTYPES).index if "model.embed_tokens.weight" in tensors else lambda _: 0
    header, end = {"__metadata__": metadata} if metadata else {}, 0
    for name, tensor in sorted(tensors.items(), key=lambda item: (rank(item[1].dtype), item[0])):
        span = [end, end + tensor.nbytes]
        end += tensor.nbytes
        header[name] = {"dtype": DTYPES[tensor.dtype], "shape": list(tensor.shape), "data_offsets": span}
    text = json.dumps(header, separators=(",", ":")).encode()
    text += b" " * (-len(text) % 8)
    path.parent.mkdir(parents=True, exist_ok=True)
    with path.open("wb") as file:
        file.write(len(text).to_bytes(8, "little") + text)
        for name, tensor in tensors.items():
            if not tensor.is_meta:
                file.seek(8 + len(text) + header[name]["data_offsets"][0])
                file.write(tensor.detach().contiguous().reshape(-1).view(torch.uint8).numpy().tobytes())
        file.truncate(8 + len(text) + end)
    return path


def as_text(value):
    return torch.tensor(list(json.dumps(value).encode()), dtype=torch.uint8)


def swapped(tensor):
    return torch.cat(tensor.chunk(2)[::-1])


def by_head(q, k, v, head_dim):
    return torch.stack([part.unflatten(0, (-1, head_dim)) for part in (q, k, v)], dim=1).flatten(0, 2)


@torch.no_grad()
def pruned_dit(model):
    """The time curve is cut to its mean and its 8 main directions, which the AdaLN projections absorb."""
    w, config = model.state_dict(), model.config
    times = torch.linspace(0, 1, 1025, device=model.device)
    curve = F.silu(model.time_embedder(model.time_proj(times)))
    mean = curve.mean(0)
    basis = curve[:8] if curve.is_meta else torch.linalg.svd(curve - mean, full_matrices=False).Vh[:8]
    steps = torch.arange(config.rope_freq_dim) / config.rope_freq_dim
    out = {"adaln_t_table": (curve - mean) @ basis.T, "rope.inv_freq": 1 / config.rope_theta**steps}

    def prune(source, owner):
        weight, bias = w[f"{source}.weight"].float(), w[f"{source}.bias"].float()
        out[f"{owner}.adaln_proj.linear.weight"] = (weight @ basis.T).half()
        out[f"{owner}.adaln_proj.linear.bias"] = (bias + weight @ mean).bfloat16()

    def block(source, owner):
        q, k, v, o, up, down, norm1, norm2, norm_q, norm_k = (
            w[f"{source}.{name}.weight"].bfloat16()
            for name in ("attn.to_q", "attn.to_k", "attn.to_v", "attn.to_out.0", "ff.net.0.proj", "ff.net.2")
            + ("norm1", "norm2", "attn.norm_q", "attn.norm_k")
        )
        layers = {"attn.qkv_proj": torch.cat([q, k, v]), "attn.out_proj": o, "mlp.fc1": swapped(up), "mlp.fc2": down}
        layers |= {"norm1": norm1, "norm2": norm2, "attn.q_norm": norm_q, "attn.k_norm": norm_k}
        out.update({f"{owner}.{name}.weight": weight for name, weight in layers.items()})

    for i in range(config.num_layers):
        block(f"transformer_blocks.{i}", f"blocks.{i}")
        prune(f"transformer_blocks.{i}.adaln_proj.linear", f"blocks.{i}")
        out[f"blocks.{i}.attn.comfy_attention.config"] = as_text([{"attention": "comfy_kitchen_int8"}])
    for i in range(config.num_refiner_layers):
        block(f"token_refiner.refiner_blocks.{i}", f"token_refiner.blocks.{i}")
    prune("norm_out.linear", "final_layer")
    for leaf in ("weight", "bias"):
        first, *later = (w[f"pdd_proj_out.{i}.{leaf}"] for i in range(config.num_pdd_heads))
        out[f"final_layer.video_out.{leaf}"] = torch.cat([first, *(head - first for head in later)])
        out[f"video_patch_proj.{leaf}"] = w[f"proj_in.{leaf}"]
        out[f"condition_proj.{leaf}"] = w[f"context_embedder.{leaf}"].bfloat16()
    out["final_layer.norm.weight"] = w["norm_out.norm.weight"].bfloat16()
    out["token_refiner.final_norm.weight"] = w["token_refiner.final_norm.weight"].bfloat16()
    return out


@torch.no_grad()
def whole_dit(model):
    """Unpruned: the time embedding and the AdaLN projections as they are, under the original names."""
    w, out = model.state_dict(), pruned_dit(model)
    del out["adaln_t_table"]
    owners = {f"blocks.{i}": f"transformer_blocks.{i}.adaln_proj" for i in range(model.config.num_layers)}
    for leaf in ("weight", "bias"):
        for owner, source in (owners | {"final_layer": "norm_out"}).items():
            out[f"{owner}.adaln_proj.linear.{leaf}"] = w[f"{source}.linear.{leaf}"].bfloat16()
        out[f"time_embedder.proj_in.{leaf}"] = w[f"time_embedder.linear_1.{leaf}"]
        out[f"time_embedder.proj_out.{leaf}"] = w[f"time_embedder.linear_2.{leaf}"]
    return out


def encoder(model):
    language, out = model.model.language_model, {}
    parts = {"model.embed_tokens": language.embed_tokens, "visual": model.model.visual}
    for prefix, part in (parts | {f"model.layers.{i}": language.layers[i] for i in range(50)}).items():
        out |= {f"{prefix}.{name}": weight.bfloat16() for name, weight in part.state_dict().items()}
    return out


def vae(model):
    w, out = model.state_dict(), {}
    words = {"down_blocks": "down", "resnets": "block", "downsamplers.0": "downsample", "conv_shortcut": "nin_shortcut"}
    words |= {"proj_in": "x_embedder", "to_out.0": "to_out", "net.0.proj": "w1", "net.2": "w2", "to_q": "to_qkv"}
    for name, weight in w.items():
        if ".to_q." in name:
            weight = by_head(weight, *(w[name.replace("to_q", other)] for other in ("to_k", "to_v")), 64)
        if ".to_k." not in name and ".to_v." not in name:
            theirs = re.sub("|".join(map(re.escape, words)), lambda match: words[match[0]], name)
            out[theirs] = (swapped(weight) if ".w1." in theirs else weight).half()
    return out | {"decoder.mask_token": torch.zeros_like(out["decoder.register_tokens"][:, :1])}


def _shapes_only(rows, columns, kind):
    leaves = {
        "w4a8": {
            "": ((rows, columns // 2), torch.int8),
            "_codebook": ((16,), torch.float32),
            "_s_rel": ((rows, columns // 16), FP8),
            "_s_channel": ((rows,), torch.float32),
        },
        "nvfp4": {
            "": ((rows, columns // 2), torch.uint8),
            "_scale": ((rows, columns // 16), FP8),
            "_scale_2": ((), torch.float32),
        },
        "fp8": {"": ((rows, columns), FP8), "_scale": ((), torch.float32)},
    }.get(kind, {"": ((rows, columns), torch.int8), "_scale": ((rows, 1), torch.float32)})
    return {leaf: torch.empty(shape, dtype=dtype, device="meta") for leaf, (shape, dtype) in leaves.items()}


def quantised(tensors, kind, pattern, awq=None, group=None):
    """The file's tensors, and the plain ones that comfy-kitchen decodes them to."""
    marker, layout, options = FORMATS[kind]
    if group:  # as some tools state it
        marker = {"format": marker["format"], "params": {"convrot": True, "convrot_groupsize": group}}
        options = options | {"convrot_groupsize": group}
    stored, decoded = dict(tensors), dict(tensors)
    for name in filter(re.compile(pattern).fullmatch, tensors):
        weight, layer, scale = tensors[name].float(), name.removesuffix(".weight"), 1
        if awq and re.search(awq, name):
            scale = stored[f"{layer}.pre_quant_scale"] = (2 ** torch.linspace(-1, 1, weight.shape[1])).bfloat16()
        if weight.is_meta:
            leaves = _shapes_only(*weight.shape, kind)
        else:
            codes, params = layout.quantize(weight / scale, **options)
            leaves = layout.state_dict_tensors(codes, params)
            decoded[name] = (layout.dequantize(codes, params) * scale).bfloat16()
        stored |= {name + leaf: tensor for leaf, tensor in leaves.items()} | {f"{layer}.comfy_quant": as_text(marker)}
    return stored, decoded


def quantised_dit(tensors, kind):
    if kind == "bf16":
        return tensors, tensors
    return quantised(tensors, kind, r"blocks\.\d+\.(attn\.\w+_proj|mlp\.fc\d)\.weight")


def quantised_encoder(tensors, kind):
    if kind == "bf16":
        return tensors, tensors
    linears = r"model\.layers\..*_proj\.weight"
    if kind == "int8":
        return quantised(tensors, kind, linears)
    stored, decoded = quantised(tensors, kind, linears, awq=r"\.(o|down)_proj")
    table = "model.embed_tokens.weight"
    rows, decoded_rows = quantised({table: tensors[table]}, "rows", table)
    return stored | rows, decoded | decoded_rows
