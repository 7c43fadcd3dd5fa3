"""Working memory, predicted from the configs and the request. benchmarks/memory.py holds these against measurements.

Each term is in bytes: 2 for a bf16 value, and 4 for an fp32.
"""

from collections.abc import Sequence
from dataclasses import replace
from typing import TYPE_CHECKING

import torch

from ..engine.blocks.fast_block import CHUNK_ROWS
from ..engine.chunks import weight_slices
from ..engine.formats import FORMATS
from ..engine.formats.base import decoding_bytes
from ..engine.kernels.kernel_set import KernelSet
from ..engine.layout import MODALITIES
from ..engine.size import Size
from ..engine.vae import encoder, tiles
from ..engine.vae.autoencoder import Config, ratio
from ..engine.weights import TransformerConfig
from .block_estimates import MIB, working_bytes

if TYPE_CHECKING:
    from transformers import Qwen3VLConfig

MB = 10**6


def _with_overhead(tensors: int, device: torch.device, churn: float = 1.0) -> int:
    """Adds the math libraries' workspaces, and freed tensors that the allocator holds on to: `churn` of them."""
    if device.type == "cuda":
        return tensors + 200 * MB
    kept_by_malloc = min(int(churn * tensors), 130 * MB)
    thread_buffers = 6 * MB * min(torch.get_num_threads(), 32)
    return tensors + kept_by_malloc + thread_buffers + 12 * MB


def _attention_scores(device: torch.device, heads: int, rows: int) -> int:
    """CUDA and the CPU have attention that never holds its scores whole. MPS may not."""
    return 6 * heads * rows**2 if device.type == "mps" else 0


def sampling(
    config: TransformerConfig, rows: int, precision: str, kernels: KernelSet | None, device: torch.device
) -> int:
    """For the transformer over that many rows. Without `kernels`, diffusers' blocks run."""
    if kernels is None:
        block = _reference_block(config, rows, precision, device)
        churn = 1.2
    else:
        block = working_bytes(config, rows, kernels)
        churn = 0.5
    # The sequence, its rotary tables, and the latent with its velocity and noise.
    always = rows * (2 * config.hidden_size + 96 * config.rope_freq_dim + 80 * config.in_channels)
    ends = rows * 10 * config.hidden_size  # the last norm and the fp32 head
    return _with_overhead(always + max(block, ends), device, churn)


def nvfp4_steps(config: TransformerConfig, rows: int, kernels: KernelSet) -> int:
    """What steps in nvfp4 need beyond the others."""
    matmul = "kitchen" if kernels.device == "cuda" else "decoded"
    in_nvfp4 = working_bytes(config, rows, replace(kernels, precision="nvfp4", matmul=matmul))
    # The text is a chunk of its own, so q, k and v are always copied, and the attention's result waits.
    copies = 8 * min(rows, CHUNK_ROWS) * config.inner_dim
    return max(in_nvfp4 - working_bytes(config, rows, kernels), 0) + copies


def _reference_block(config: TransformerConfig, rows: int, precision: str, device: torch.device) -> int:
    hidden, inner, ffn = config.hidden_size, config.inner_dim, config.ffn_dim
    total = rows * max(2 * hidden + 16 * inner, 6 * hidden + 8 * ffn, 16 * hidden)
    total += _attention_scores(device, config.num_attention_heads, rows)
    if precision != "bf16":
        total += 2 * hidden * max(2 * ffn, 3 * inner)  # a decoded matrix
        if device.type == "cuda":
            total += 192 * MIB  # the temporaries of decoding it
    return total


def off_grid(config: TransformerConfig) -> int:
    """A step's modulation, in fp32 and then in bf16 beside the references'."""
    return 10 * config.num_layers * MODALITIES * 6 * config.hidden_size


def upscaling(latent: Size) -> int:
    """Five feature maps of the published upscaler's 512 channels."""
    return 5 * 512 * 4 * latent.area


def encoding(config: "Qwen3VLConfig", tokens: int, patches: Sequence[int], precision: str, device: torch.device) -> int:
    """For the text encoder. `patches` has a count for each picture that it sees."""
    text, vision = config.text_config, config.vision_config
    hidden, ffn = text.hidden_size, text.intermediate_size
    inner = text.num_attention_heads * text.head_dim
    layer = tokens * (10 * hidden + max(6 * ffn, 16 * inner, 12 * hidden))
    if precision in FORMATS:
        sliced_rows = next(weight_slices((ffn, hidden), device.type)).stop
        columns = hidden if device.type == "cuda" else max(hidden, ffn)
        layer += 2 * sliced_rows * columns + decoding_bytes((hidden, ffn), device.type) + 4 * tokens * ffn
    elif precision != "bf16":
        # An nf4 matrix is widened on use. On some CPUs bitsandbytes first repacks it through int32.
        layer += hidden * max(ffn, inner) * (2 if device.type == "cuda" else 8)

    pixels = 6 * sum(patches) * 3 * vision.temporal_patch_size * vision.patch_size**2
    features = sum(patches) * (1 + len(vision.deepstack_visual_indexes)) * hidden
    tower = sum(patches) * (44 * vision.hidden_size + 2 * vision.intermediate_size)
    scores = _attention_scores(device, text.num_attention_heads, max([tokens, *patches]))
    return _with_overhead(pixels + features + max(layer, tower) + scores, device)


def decoding(config: Config, canvas: Size, fast: bool, device: torch.device) -> int:
    """For the VAE's decoder."""
    width = config["decoder_num_attention_heads"] * config["decoder_attention_head_dim"]
    widening = config["decoder_ffn_mult"]
    count = tiles.count(*canvas)
    tile_rows = (tiles.TILE // ratio(config)) ** 2 + config["decoder_num_register_tokens"] + 1
    feed_forward = (10 if fast else 14) * widening
    tile = tile_rows * width * (24 + feed_forward) + 18 * tiles.TILE**2
    picture = 18 * canvas.area
    if fast:
        widened_weight = 8 * widening * width**2
        return _with_overhead(picture + min(count, tiles.BATCH) * tile + widened_weight, device, 0.15)
    # diffusers keeps every tile, and copies them as it stitches.
    return _with_overhead(picture + 12 * count * tiles.TILE**2 + tile, device, 0.2)


def vae_encoding(config: Config, size: Size, fast: bool, device: torch.device) -> int:
    """For the VAE's encoder."""
    widths = config["block_out_channels"]
    if fast:
        copies = 7 * min(encoder.batch_size(device), tiles.count(*size))
        # Each convolution's last slice in time is copied.
        kernel_slices = 72 * config["layers_per_block"] * sum(channels**2 for channels in widths)
        churn = 0.4
    else:
        copies = 40  # diffusers pads its one frame to three, and on a CPU may unfold all 27 taps
        kernel_slices = 0
        churn = 1.0
    area = tiles.TILE**2
    largest_level = 0
    for channels, factor in zip(widths, config["spatial_downsample_factors"], strict=True):
        largest_level = max(largest_level, 4 * area * channels * copies + 108 * channels**2)
        area //= factor**2
    return _with_overhead(20 * size.area + largest_level + kernel_slices, device, churn)


def floats(size: Size, pictures: int) -> int:
    """Pictures as ComfyUI takes them."""
    return 12 * size.area * pictures


def results(size: Size, pictures: int) -> int:
    """Pictures as 8-bit pixels, and as floats."""
    return 3 * size.area * pictures + floats(size, pictures)
