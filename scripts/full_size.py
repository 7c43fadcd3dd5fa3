"""Checkpoints at the released widths, written tensor by tensor so that no model is ever built in memory.

Left unfilled they are sparse files of zeros with real headers, and the whole 135 GB takes no disk space.
"""

import json
import random
from collections.abc import Mapping
from pathlib import Path
from typing import NamedTuple

import torch
from checkpoints import Recipe, build

TEXT = {
    "vocab_size": 151936,
    "hidden_size": 5120,
    "intermediate_size": 25600,
    "num_hidden_layers": 64,
    "num_attention_heads": 64,
    "num_key_value_heads": 8,
    "head_dim": 128,
}
VISION = {
    "depth": 27,
    "hidden_size": 1152,
    "intermediate_size": 4304,
    "num_heads": 16,
    "num_position_embeddings": 2304,
    "deepstack_visual_indexes": [8, 16, 24],
}
TRANSFORMER = {
    "num_attention_heads": 56,
    "attention_head_dim": 128,
    "hidden_size": 5376,
    "num_layers": 50,
    "num_refiner_layers": 2,
    "ffn_dim": 14336,
    "freq_dim": 256,
    "time_embed_hidden_dim": 5376,
    "time_embed_dim": 2688,
    "rope_freq_dim": 16,
}
VAE = {
    "block_out_channels": (128, 256, 256, 512, 512, 1024),
    "layers_per_block": 2,
    "norm_num_groups": 32,
    "decoder_num_layers": 24,
    "decoder_num_attention_heads": 16,
    "decoder_attention_head_dim": 64,
    "decoder_ffn_mult": 4,
}
RELEASED = Recipe(text=TEXT, vision=VISION, transformer=TRANSFORMER, vae=VAE)
SHARD_BYTES = 5 * 10**9
POOL_VALUES = 1_000_003  # a prime, so that no two rows of a matrix are equal


class Stored(NamedTuple):
    """A tensor's shape and type."""

    shape: torch.Size
    dtype: torch.dtype

    @property
    def nbytes(self) -> int:
        return self.shape.numel() * self.dtype.itemsize


def _values(name: str, shape: torch.Size, pool: torch.Tensor, rng: random.Random) -> torch.Tensor:
    """Gaussian, at a scale that keeps activations near 1. Drawing billions of fresh numbers would take minutes."""
    count = shape.numel()
    values = pool.roll(rng.randrange(len(pool))).repeat(count // len(pool) + 1)[:count]
    if "embed_tokens" in name:
        return values
    if len(shape) > 1:
        inputs = count / shape[0]
        return values.mul_(inputs**-0.5)
    values.mul_(0.1)
    if name.endswith("bias"):
        return values
    return values.add_(0.3 if "scale" in name else 1)


def _write_shard(path: Path, tensors: Mapping[str, Stored], filled: bool) -> None:
    header: dict[str, object] = {"__metadata__": {"format": "pt"}}
    widest_first = sorted(tensors, key=lambda name: (-tensors[name].dtype.itemsize, name))  # keeps each aligned
    end = 0
    for name in widest_first:
        stored = tensors[name]
        kind = "F32" if stored.dtype == torch.float32 else "BF16"
        header[name] = {"dtype": kind, "shape": stored.shape, "data_offsets": [end, end + stored.nbytes]}
        end += stored.nbytes
    text = json.dumps(header, separators=(",", ":")).encode()
    text += b" " * (-len(text) % 8)
    with path.open("wb") as file:
        file.write(len(text).to_bytes(8, "little") + text)
        if filled:
            pool = torch.randn(POOL_VALUES, generator=torch.Generator().manual_seed(0))
            rng = random.Random(path.name)
            for name in widest_first:
                values = _values(name, tensors[name].shape, pool.to(tensors[name].dtype), rng)
                file.write(values.view(torch.uint8).numpy().data)
        file.truncate(8 + len(text) + end)


def _write_model(folder: Path, stem: str, model: torch.nn.Module, filled: bool) -> None:
    shards: list[dict[str, Stored]] = [{}]
    size = 0
    for name, weight in model.named_parameters():
        stored = Stored(weight.shape, weight.dtype)
        if size + stored.nbytes > SHARD_BYTES:
            shards.append({})
            size = 0
        shards[-1][name] = stored
        size += stored.nbytes
    if len(shards) == 1:
        _write_shard(folder / f"{stem}.safetensors", shards[0], filled)
        return
    places = {}
    for number, shard in enumerate(shards, 1):
        file = f"{stem}-{number:05}-of-{len(shards):05}.safetensors"
        _write_shard(folder / file, shard, filled)
        for name in shard:
            places[name] = file
    (folder / f"{stem}.safetensors.index.json").write_text(json.dumps({"metadata": {}, "weight_map": places}))


def write(folder: Path, recipe: Recipe = RELEASED, filled: bool = False) -> Path:
    """Writes a checkpoint in the Hub's layout, with random weights if `filled`."""
    parts = build(recipe, device="meta")
    parts.save_settings(folder)
    parts.encoder.config.architectures = [type(parts.encoder).__name__]
    parts.encoder.config.save_pretrained(folder / "text_encoder")
    parts.transformer.save_config(folder / "transformer_diffusers")
    parts.vae.save_config(folder / "vae_diffusers")
    parts.set_published_dtypes()
    _write_model(folder / "text_encoder", "model", parts.encoder, filled)
    _write_model(folder / "transformer_diffusers", "diffusion_pytorch_model", parts.transformer, filled)
    _write_model(folder / "vae_diffusers", "diffusion_pytorch_model", parts.vae, filled)
    return folder
