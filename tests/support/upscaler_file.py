"""A small latent upscaler with the published file's names, and seeded random weights."""

import torch
from safetensors.torch import save_file


def tensors(width=64, channels=24):
    layers = {"conv_in": (width, channels, 3, 3, 3), "embed.0": (64, 1), "embed.2": (64, 64)}
    residual = {"in_layers.0": (width,), "in_layers.2": (width, width, 3, 3, 3), "emb_layers.1": (2 * width, 64)}
    residual |= {"out_norm": (width,), "out_layers.2": (width, width, 3, 3, 3)}
    temporal = {"norm": (width,), "dwconv": (width, 1, 5, 1, 1), "pwconv": (width, width, 1, 1, 1)}
    for stage in ("in_blocks", "out_blocks"):
        for index, block in enumerate((residual, temporal, residual)):
            layers |= {f"{stage}.{index}.{name}": shape for name, shape in block.items()}
    layers |= {"norm_out": (width,), "conv_out": (channels, width, 3, 3, 3)}
    random, found = torch.Generator().manual_seed(0), {}
    for name, shape in layers.items():
        weight = torch.randn(shape, generator=random)
        found[f"{name}.weight"] = weight / weight[0].numel() ** 0.5 if len(shape) > 1 else 1 + weight / 4
        found[f"{name}.bias"] = torch.randn(shape[0], generator=random) / 4
    return {name: tensor.bfloat16() for name, tensor in found.items()}


def save(path, **options):
    path.parent.mkdir(parents=True, exist_ok=True)
    save_file(tensors(**options), path)
    return path
