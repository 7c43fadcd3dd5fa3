"""The latent upscaler's file."""

import re

import torch

from ...engine.weights import Tensors
from ...errors import KilnError
from ..component import Component, Tick, Unit
from ..find import Location
from ..safetensors.header import Catalogue, read_header
from ..safetensors.reader import read

UNIT = "network"
_RESIDUAL = ("in_layers.0", "in_layers.2", "emb_layers.1", "out_norm", "out_layers.2")


def _expected(tensors: Catalogue) -> set[str]:
    layers = ["conv_in", "embed.0", "embed.2", "norm_out", "conv_out"]
    for stage in ("in_blocks", "out_blocks"):
        found = {match[0] for name in tensors if (match := re.match(rf"{stage}\.\d+", name))}
        for block in (f"{stage}.{index}" for index in range(len(found) or 1)):
            parts = ("norm", "dwconv", "pwconv") if f"{block}.dwconv.weight" in tensors else _RESIDUAL
            layers += [f"{block}.{part}" for part in parts]
    return {f"{layer}.{leaf}" for layer in layers for leaf in ("weight", "bias")}


def open_upscaler(location: Location) -> Component:
    header = read_header(location.path)
    tensors = header.tensors
    if (odd := _expected(tensors) ^ tensors.keys()) or len(tensors["conv_in.weight"].shape) != 5:
        raise KilnError(
            f"{location.name} is not MiniMax-H3's 3D latent upscaler: see its {min(odd or ['conv_in.weight'])}. Use "
            "LBH-123-AI's minimax_h3_latent_upscaler_3d_conv_v1_bf16.safetensors, or no upscaler."
        )

    def load(device: torch.device, tick: Tick) -> Tensors:
        # A CPU without bf16 instructions would take minutes over its convolutions.
        dtype, flat = torch.float32 if device.type == "cpu" else torch.bfloat16, {}
        for name, entry in tensors.items():
            tick()
            tensor = read({name: entry}, device, dtype)[name]
            flat[name] = tensor[:, :, entry.shape[2] // 2].clone() if tensor.ndim == 5 else tensor
        return flat

    count = sum(entry.count // (entry.shape[2] if len(entry.shape) == 5 else 1) for entry in tensors.values())
    unit = Unit(4 * count, load, scratch=4 * max(entry.count for entry in tensors.values()))
    channels = tensors["conv_in.weight"].shape[1]
    return Component("upscaler", location.name, "bf16", (header.file,), {UNIT: unit}, options=f"{channels} channels")
