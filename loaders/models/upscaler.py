"""The latent upscaler's file."""

import re

import torch

from ...engine.weights import Tensors
from ...errors import KilnError
from ..component import Component, Tick, Unit
from ..find import Location
from ..safetensors.header import Catalogue, Entry, read_header
from ..safetensors.reader import read_one

UNIT = "network"
_RESIDUAL = ("in_layers.0", "in_layers.2", "emb_layers.1", "out_norm", "out_layers.2")
_TEMPORAL = ("norm", "dwconv", "pwconv")


def _expected(tensors: Catalogue) -> set[str]:
    """The names that an upscaler with this file's blocks has."""
    layers = ["conv_in", "embed.0", "embed.2", "norm_out", "conv_out"]
    for stage in ("in_blocks", "out_blocks"):
        found = {match[0] for name in tensors if (match := re.match(rf"{stage}\.\d+", name))}
        for index in range(max(len(found), 1)):
            block = f"{stage}.{index}"
            parts = _TEMPORAL if f"{block}.dwconv.weight" in tensors else _RESIDUAL
            layers += [f"{block}.{part}" for part in parts]
    return {f"{layer}.{leaf}" for layer in layers for leaf in ("weight", "bias")}


def _is_3d(entry: Entry) -> bool:
    """Whether it is a convolution over frames too, [out, in, frames, height, width]."""
    return len(entry.shape) == 5


def _kept_count(entry: Entry) -> int:
    return entry.count // entry.shape[2] if _is_3d(entry) else entry.count


def open_upscaler(location: Location) -> Component:
    """The upscaler as one unit. A picture is one frame, so only the middle frame of each kernel is kept."""
    header = read_header(location.path)
    tensors = header.tensors
    odd = _expected(tensors) ^ tensors.keys()
    if odd or not _is_3d(tensors["conv_in.weight"]):
        example = min(odd, default="conv_in.weight")
        raise KilnError(
            f"{location.name} is not MiniMax-H3's 3D latent upscaler: see its {example}. Use "
            "LBH-123-AI's minimax_h3_latent_upscaler_3d_conv_v1_bf16.safetensors, or no upscaler."
        )

    def load(device: torch.device, tick: Tick) -> Tensors:
        # A CPU without bf16 instructions would take minutes over its convolutions.
        dtype = torch.float32 if device.type == "cpu" else torch.bfloat16
        loaded = {}
        for name, entry in tensors.items():
            tick()
            tensor = read_one(entry, device, dtype)
            loaded[name] = tensor[:, :, entry.shape[2] // 2].clone() if _is_3d(entry) else tensor
        return loaded

    nbytes = 4 * sum(map(_kept_count, tensors.values()))
    unit = Unit(nbytes, load, scratch=4 * max(entry.count for entry in tensors.values()))
    channels = tensors["conv_in.weight"].shape[1]
    return Component("upscaler", location.name, "bf16", (header.file,), {UNIT: unit}, options=f"{channels} channels")
