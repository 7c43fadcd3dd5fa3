"""The VAE's two halves, and its folder in the Hub's layout."""

from collections.abc import Mapping, Sequence
from typing import Any

import torch
from diffusers import AutoencoderKLMiniMaxH3Image

from ..component import Component, plain_unit
from ..find import CLASSES, Location
from ..handles import VaeHandle
from ..safetensors.header import Catalogue, File
from .checkpoint import Checkpoint, blaming, check_tensors, shapes_of


def vae_handle(location: Location, stated: Mapping[str, Any], tensors: Catalogue, files: Sequence[File]) -> VaeHandle:
    """The VAE that a config and tensors in diffusers' terms describe, checked."""
    where = files[-1].path
    with blaming(where), torch.device("meta"):
        skeleton = AutoencoderKLMiniMaxH3Image.from_config(dict(stated))
        config = skeleton.config
        if not len(config.latents_mean) == len(config.latents_std) == config.latent_channels:
            raise ValueError("its config lacks a latent mean and std for each channel")
    check_tensors(tensors, shapes_of(skeleton), where)
    kept = set(skeleton._keep_in_fp32_modules)
    dtypes = {name: torch.float32 if kept & set(name.split(".")) else torch.bfloat16 for name in tensors}
    halves = {"decoder": ("decoder.", "post_quant_conv."), "encoder": ("encoder.", "quant_conv.")}
    units = {}
    for half, prefixes in halves.items():
        entries = {name: entry for name, entry in tensors.items() if name.startswith(prefixes)}
        units[half] = plain_unit(entries, dtypes)
    return VaeHandle(location, Component("vae", location.name, "bf16", tuple(files), units), dict(config))


def open_folder(location: Location) -> VaeHandle:
    """The VAE of a checkpoint folder, or of a folder of its own."""
    checkpoint = Checkpoint(location, "vae")
    stated = checkpoint.config(CLASSES["vae"])
    return vae_handle(location, stated, checkpoint.tensors("diffusion_pytorch_model"), checkpoint.files)
