"""Pieces of diffusers' and transformers' own models, built from the user's files one at a time.

A checkpoint folder is read with safetensors' own reader, so that a fault in ours shows.
"""

import copy
from collections.abc import Callable, Sequence

import torch
from diffusers import AutoencoderKLMiniMaxH3Image, MiniMaxH3ImageTransformer2DModel
from safetensors import safe_open
from transformers.models.qwen3_vl.modeling_qwen3_vl import Qwen3VLTextModel

from ... import libraries
from ...engine.formats import matrix_from
from ...engine.layout import Layout
from ...engine.text.encoder import restore_buffers
from ...engine.vae.autoencoder import PIXEL_MEAN, PIXEL_STD
from ...loaders.component import Component
from ...loaders.handles import EncoderHandle, TransformerHandle, VaeHandle
from ...loaders.models import nf4
from ...loaders.models.blocks import leaves
from ...loaders.models.checkpoint import Checkpoint
from ...loaders.models.encoder import TEXT
from ...loaders.safetensors.header import read_header
from ...loaders.safetensors.reader import read
from ...loaders.single_file.encoder import layers_of
from ...loaders.single_file.parts import header_of

Tensor = torch.Tensor
Read = Callable[[str], Tensor]
CPU = torch.device("cpu")


def _from_folder(component: Component) -> Read:
    shards = (file.path for file in component.files if file.path.suffix == ".safetensors")
    stored = {name: entry for path in shards for name, entry in read_header(path).tensors.items()}
    packed = nf4.unpacked(stored)

    def tensor(name: str) -> Tensor:
        if name in packed and packed[name].pieces[0].packed:
            return read({name: packed[name]}, CPU)[name]
        with safe_open(stored[name].file.path, "pt") as file:
            return file.get_tensor(name).clone()

    return tensor


def _from_encoder_file(handle: EncoderHandle) -> Read:
    """transformers reads no single file, so it gets the weights as the pack decodes them."""
    layers = layers_of(header_of(handle.location, "encoder"))

    def tensor(name: str) -> Tensor:
        layer, _, leaf = name.rpartition(".")
        stored = read(leaves(layers.tensors, f"{layer}."), CPU)
        if layer in layers.markers and leaf == "weight":
            return matrix_from(stored, layers.markers[layer]).dense()
        return stored[leaf]

    return tensor


def _filled(
    module: torch.nn.Module, tensor: Read, prefix: str, device: torch.device, dtype: torch.dtype = torch.bfloat16
) -> torch.nn.Module:
    """A module from the meta device, with the weights whose names have that prefix."""
    module.load_state_dict({name: tensor(prefix + name).to(device, dtype) for name in module.state_dict()}, assign=True)
    return module.requires_grad_(False).eval()


def _quantise(model: torch.nn.Module, device: torch.device) -> None:
    """Replaces its linear layers by bitsandbytes' own nf4 ones."""
    nn = libraries.bitsandbytes().nn
    options = {"compress_statistics": False, "quant_type": "nf4"}
    linears = {name: each for name, each in model.named_modules() if isinstance(each, torch.nn.Linear)}
    for name, linear in linears.items():
        small = nn.Linear4bit(linear.in_features, linear.out_features, False, torch.bfloat16, device="meta", **options)
        small.weight = nn.Params4bit(linear.weight.data, module=small, **options).to(device)
        small.bias = linear.bias
        model.set_submodule(name, small.eval())


def encoder_state(handle: EncoderHandle, ids: list[int], layers: int, device: torch.device) -> Tensor:
    """The hidden state after that many layers."""
    tensor = _from_folder(handle.component) if handle.location.path.is_dir() else _from_encoder_file(handle)
    config = copy.deepcopy(handle.config.text_config)
    config.num_hidden_layers = layers
    with torch.device("meta"):
        model = Qwen3VLTextModel(config)
    model.embed_tokens = model.norm = torch.nn.Identity()
    embedded = tensor(f"{TEXT}embed_tokens.weight")[ids].to(device, torch.bfloat16)
    restore_buffers(_filled(model, tensor, TEXT, device), device)
    if handle.component.precision == "nf4":
        _quantise(model, device)
    return model(inputs_embeds=embedded[None], use_cache=False).last_hidden_state[0].cpu()


def block_output(handle: TransformerHandle, index: int, x: Tensor, time: float, layout: Layout) -> Tensor:
    """What that block makes of `x`, with its own time embedding and AdaLN projection.

    For text-to-image, from a checkpoint folder.
    """
    tensor = _from_folder(handle.component)
    config = Checkpoint(handle.location, "transformer").config("MiniMaxH3ImageTransformer2DModel")
    with torch.device("meta"):
        model = MiniMaxH3ImageTransformer2DModel.from_config(config | {"num_layers": 1, "num_refiner_layers": 0})
    embedder = _filled(model.time_embedder, tensor, "time_embedder.", x.device, torch.float32)
    embedding = embedder(model.time_proj(torch.tensor([time], device=x.device)))
    block = _filled(model.transformer_blocks[0], tensor, f"transformer_blocks.{index}.", x.device)
    return block(x[None], embedding, layout.kinds, (layout.cos, layout.sin))[0]


class Vae:
    """diffusers' VAE, with the scaling of pixels and latents that its pipeline does."""

    def __init__(self, handle: VaeHandle, device: torch.device) -> None:
        folder = Checkpoint(handle.location, "vae").folder
        model = AutoencoderKLMiniMaxH3Image.from_pretrained(folder, dtype=torch.bfloat16, local_files_only=True)
        self._model = model.to(device)
        self._device = device
        self._pixel_mean = self._by_channel(PIXEL_MEAN)
        self._pixel_std = self._by_channel(PIXEL_STD)
        self._latent_mean = self._by_channel(handle.config["latents_mean"])
        self._latent_std = self._by_channel(handle.config["latents_std"])

    def _by_channel(self, values: Sequence[float]) -> Tensor:
        return torch.tensor(values, device=self._device).view(-1, 1, 1)

    def decode(self, latent: Tensor) -> Tensor:
        """[height, width, 3] uint8."""
        decoded = self._model.decode(latent.to(self._device) * self._latent_std + self._latent_mean).sample[0]
        pixels = (decoded.float() * self._pixel_std + self._pixel_mean).clamp(0, 1)
        return (pixels * 255).byte().permute(1, 2, 0).cpu()

    def encode(self, pixels: Tensor) -> Tensor:
        """The posterior's moments."""
        scaled = (pixels.to(self._device).permute(2, 0, 1) / 255 - self._pixel_mean) / self._pixel_std
        return self._model.encode(scaled[None]).latent_dist.parameters.cpu()
