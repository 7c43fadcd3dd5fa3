"""Working memory, predicted from the configs and the request. benchmarks/memory.py holds these against measurements."""

from collections.abc import Sequence
from typing import Any

import torch

from ..engine.blocks import fast_block
from ..engine.chunks import weight_slices
from ..engine.formats import FORMATS
from ..engine.formats.base import decoding_bytes
from ..engine.kernels.kernel_set import KernelSet
from ..engine.size import Size
from ..engine.vae import encoder, tiles
from ..engine.vae.autoencoder import Config, ratio
from ..engine.weights import TransformerConfig


def _with_overhead(tensors: int, device: torch.device, churn: float = 1.0) -> int:
    """Adds the math libraries' workspaces, and freed tensors that the allocator holds on to: `churn` of them."""
    if device.type == "cuda":
        return tensors + 200 * 10**6
    return tensors + int(min(churn * tensors, 130e6)) + 12 * 10**6 + 6 * 10**6 * min(torch.get_num_threads(), 32)


def _attention_scores(device: torch.device, heads: int, rows: int) -> int:
    """CUDA and the CPU have attention that never holds its scores whole. MPS may not."""
    return 6 * heads * rows**2 if device.type == "mps" else 0


def sampling(
    config: TransformerConfig, rows: int, precision: str, kernels: KernelSet | None, device: torch.device
) -> int:
    hidden, inner, ffn = config.hidden_size, config.inner_dim, config.ffn_dim
    if kernels:
        block = fast_block.working_bytes(config, rows, kernels)
    else:
        block = _attention_scores(device, config.num_attention_heads, rows)
        block += rows * max(2 * hidden + 16 * inner, 6 * hidden + 8 * ffn, 16 * hidden)
        block += 0 if precision == "bf16" else 2 * hidden * max(2 * ffn, 3 * inner)
        block += 12 << 24 if precision != "bf16" and device.type == "cuda" else 0  # `Quantised.dense`'s temporaries
    # The sequence, its rotary tables, and the latent with its velocity and noise.
    always = 2 * hidden + 96 * config.rope_freq_dim + 80 * config.in_channels
    ends = rows * 10 * hidden  # the last norm and the fp32 head
    return _with_overhead(rows * always + max(block, ends), device, 0.5 if kernels else 1.2)


def off_grid(config: TransformerConfig) -> int:
    """A step's modulation, in fp32 and then in bf16 beside the references'."""
    return config.num_layers * 18 * config.hidden_size * 10


def upscaling(latent: Size) -> int:
    """Five feature maps of the published upscaler's 512 channels."""
    return 5 * 512 * 4 * latent[0] * latent[1]


def encoding(config: Any, tokens: int, patches: Sequence[int], precision: str, device: torch.device) -> int:
    text, vision = config.text_config, config.vision_config
    hidden, inner, ffn = text.hidden_size, text.num_attention_heads * text.head_dim, text.intermediate_size
    # An nf4 matrix is widened on use; on some CPUs bitsandbytes first repacks it through int32.
    matrix = 0 if precision == "bf16" else hidden * max(ffn, inner) * (2 if device.type == "cuda" else 8)
    if precision in FORMATS:
        rows = next(weight_slices((ffn, hidden), device.type)).stop
        matrix = 2 * rows * max(hidden, ffn * (device.type != "cuda")) + decoding_bytes((hidden, ffn), device.type)
        matrix += 4 * tokens * ffn
    layer = tokens * (10 * hidden + max(6 * ffn, 16 * inner, 12 * hidden)) + matrix
    pixels = sum(patches) * 3 * vision.temporal_patch_size * vision.patch_size**2
    features = sum(patches) * (1 + len(vision.deepstack_visual_indexes)) * hidden
    tower = sum(patches) * (44 * vision.hidden_size + 2 * vision.intermediate_size)
    scores = _attention_scores(device, text.num_attention_heads, max([tokens, *patches]))
    return _with_overhead(6 * pixels + features + max(layer, tower) + scores, device)


def decoding(config: Config, canvas: Size, fast: bool, device: torch.device) -> int:
    width = config["decoder_num_attention_heads"] * config["decoder_attention_head_dim"]
    count, pixels = tiles.count(*canvas), canvas[0] * canvas[1]
    rows = (tiles.TILE // ratio(config)) ** 2 + config["decoder_num_register_tokens"] + 1
    tile = rows * width * (24 + (10 if fast else 14) * config["decoder_ffn_mult"]) + 18 * tiles.TILE**2
    if fast:
        widened = 8 * config["decoder_ffn_mult"] * width**2
        return _with_overhead(18 * pixels + min(count, tiles.BATCH) * tile + widened, device, 0.15)
    # Stock keeps every tile, and copies them as it stitches.
    return _with_overhead(12 * count * tiles.TILE**2 + 18 * pixels + tile, device, 0.2)


def vae_encoding(config: Config, size: Size, fast: bool, device: torch.device) -> int:
    area, largest = tiles.TILE**2, 0
    for channels, factor in zip(config["block_out_channels"], config["spatial_downsample_factors"], strict=True):
        # Stock pads its one frame to three, and on a CPU may unfold all 27 taps.
        copies = 7 * min(encoder.batch_size(device), tiles.count(*size)) if fast else 40
        largest = max(largest, 4 * area * channels * copies + 108 * channels**2)
        area //= factor**2
    # The fast one copies each convolution's last slice.
    slices = 36 * 2 * config["layers_per_block"] * sum(n**2 for n in config["block_out_channels"]) * fast
    return _with_overhead(20 * size[0] * size[1] + largest + slices, device, 0.4 if fast else 1.0)


def floats(size: Size, pictures: int) -> int:
    """Pictures as ComfyUI takes them."""
    return 12 * size[0] * size[1] * pictures


def results(size: Size, pictures: int) -> int:
    """As 8-bit pixels, and as floats."""
    return 3 * size[0] * size[1] * pictures + floats(size, pictures)
