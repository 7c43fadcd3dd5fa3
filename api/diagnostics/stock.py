"""Pieces of diffusers' and transformers' own models, built from the user's files one at a time.

A checkpoint folder is read with safetensors' own reader, so that a fault in ours shows.
"""

import copy
from collections.abc import Callable
from typing import Any

import torch
from diffusers import AutoencoderKLMiniMaxH3Image, MiniMaxH3ImageTransformer2DModel
from safetensors import safe_open
from transformers.models.qwen3_vl.modeling_qwen3_vl import Qwen3VLTextModel

from ... import libraries
from ...engine.formats import matrix_from
from ...engine.layout import Layout
from ...engine.text.encoder import restore_buffers
from ...loaders.component import Component
from ...loaders.handles import EncoderHandle, TransformerHandle, VaeHandle
from ...loaders.models import nf4
from ...loaders.models.checkpoint import Checkpoint
from ...loaders.models.encoder import TEXT
from ...loaders.models.transformer import leaves
from ...loaders.safetensors.header import read_header
from ...loaders.safetensors.reader import read
from ...loaders.single_file.encoder import layers_of
from ...loaders.single_file.open import header_of

Tensor = torch.Tensor
Read = Callable[[str], Tensor]


def _from_folder(component: Component) -> Read:
    shards = (file.path for file in component.files if file.path.suffix == ".safetensors")
    stored = {name: entry for path in shards for name, entry in read_header(path).tensors.items()}
    places, packed = {name: entry.file.path for name, entry in stored.items()}, nf4.unpacked(stored)

    def tensor(name: str) -> Tensor:
        if name in packed and packed[name].pieces[0].packed:
            return read({name: packed[name]}, torch.device("cpu"))[name]
        with safe_open(places[name], "pt") as file:
            return file.get_tensor(name).clone()

    return tensor


def _from_encoder_file(handle: EncoderHandle) -> Read:
    """transformers reads no single file, so it gets the weights as the pack decodes them."""
    layers, cpu = layers_of(header_of(handle.location, "encoder")), torch.device("cpu")

    def tensor(name: str) -> Tensor:
        layer, _, leaf = name.rpartition(".")
        stored = read(leaves(layers.tensors, f"{layer}."), cpu)
        return (
            matrix_from(stored, layers.markers[layer]).dense()
            if layer in layers.markers and leaf == "weight"
            else stored[leaf]
        )

    return tensor


def _filled(module: Any, tensor: Read, prefix: str, device: torch.device, dtype: torch.dtype = torch.bfloat16) -> Any:
    module.load_state_dict({name: tensor(prefix + name).to(device, dtype) for name in module.state_dict()}, assign=True)
    return module.requires_grad_(False).eval()


def encoder_state(handle: EncoderHandle, ids: list[int], layers: int, device: torch.device) -> Tensor:
    """After that many layers."""
    config, tensor = (
        copy.deepcopy(handle.config.text_config),
        (_from_folder(handle.component) if handle.location.path.is_dir() else _from_encoder_file(handle)),
    )
    config.num_hidden_layers = layers
    with torch.device("meta"):
        model = Qwen3VLTextModel(config)
    model.embed_tokens = model.norm = torch.nn.Identity()
    embedded = tensor(f"{TEXT}embed_tokens.weight")[ids].to(device, torch.bfloat16)
    restore_buffers(_filled(model, tensor, TEXT, device), device)
    linears = {name: each for name, each in model.named_modules() if isinstance(each, torch.nn.Linear)}
    for name, linear in linears.items() if handle.component.precision == "nf4" else ():
        nn, options = libraries.bitsandbytes().nn, {"compress_statistics": False, "quant_type": "nf4"}
        small = nn.Linear4bit(linear.in_features, linear.out_features, False, torch.bfloat16, device="meta", **options)
        small.weight, small.bias = nn.Params4bit(linear.weight.data, module=small, **options).to(device), linear.bias
        model.set_submodule(name, small.eval())
    return model(inputs_embeds=embedded[None], use_cache=False).last_hidden_state[0].cpu()


def block_output(handle: TransformerHandle, index: int, x: Tensor, time: float, layout: Layout) -> Tensor:
    """With its own time embedding and AdaLN projection. For text-to-image, from a checkpoint folder."""
    tensor, config = (
        _from_folder(handle.component),
        Checkpoint(handle.location, "transformer").config("MiniMaxH3ImageTransformer2DModel"),
    )
    with torch.device("meta"):
        model = MiniMaxH3ImageTransformer2DModel.from_config(config | {"num_layers": 1, "num_refiner_layers": 0})
    embedder = _filled(model.time_embedder, tensor, "time_embedder.", x.device, torch.float32)
    embedding = embedder(model.time_proj(torch.tensor([time], device=x.device)))
    block = _filled(model.transformer_blocks[0], tensor, f"transformer_blocks.{index}.", x.device)
    return block(x[None], embedding, layout.kinds, (layout.cos, layout.sin))[0]


def vae(handle: VaeHandle, device: torch.device) -> Any:
    folder = Checkpoint(handle.location, "vae").folder
    return AutoencoderKLMiniMaxH3Image.from_pretrained(folder, dtype=torch.bfloat16, local_files_only=True).to(device)
