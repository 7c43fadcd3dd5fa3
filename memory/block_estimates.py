"""The working memory of one block under `kernels=fast`. Each term is in bytes: 2 for a bf16 value, 4 for an fp32."""

import functools

import torch

from ..engine.adapters import HADAMARD_RANK, RANK_MULTIPLE
from ..engine.blocks import fast_block
from ..engine.chunks import tile_elements, weight_slices, widened_slices
from ..engine.formats.base import decoding_bytes
from ..engine.kernels.attention import SLICED_ROWS
from ..engine.kernels.kernel_set import KernelSet
from ..engine.weights import TransformerConfig

MIB = 2**20


def working_bytes(config: TransformerConfig, rows: int, kernels: KernelSet) -> int:
    """The most that `FastBlocks` holds beyond x and the weights."""
    # The last block cuts fewer rows into chunks, which may come out longer.
    chunk = min(rows, fast_block.CHUNK_ROWS)
    largest_stage = max(
        _attention_layer_bytes(config, rows, chunk, kernels), _feed_forward_bytes(config, rows, chunk, kernels)
    )
    widest = max(config.hidden_size, config.inner_dim, config.ffn_dim)
    tile = 16 * min(chunk * widest, max(widest, tile_elements(kernels.device)))
    rotary = 4 * rows * config.attention_head_dim
    if kernels.device == "cpu":
        thread_buffers = torch.get_num_threads() * min(4 * MIB, 8192 * (rows + widest))
        kept_by_malloc = min(128 * MIB, 2 * config.hidden_size * config.ffn_dim)
        libraries = thread_buffers + kept_by_malloc
    else:
        libraries = 96 * MIB  # cuBLAS's and cuDNN's workspaces
    return largest_stage + tile + rotary + libraries


def _attention_layer_bytes(config: TransformerConfig, rows: int, chunk: int, kernels: KernelSet) -> int:
    hidden, inner = config.hidden_size, config.inner_dim
    project = functools.partial(_project_bytes, kernels, chunk)
    qkv = 6 * rows * inner
    making_qkv = 2 * chunk * hidden + project(3 * inner, hidden)
    if rows > chunk or kernels.ops.fuses:
        making_qkv += qkv  # they are copied out of the matmul's result

    attending = qkv + 2 * rows * inner + 20 * rows * config.attention_head_dim + 4 * rows * config.num_attention_heads
    if kernels.device == "mps":
        attending += 10 * min(rows, SLICED_ROWS) * rows  # the scores
    if kernels.attention != "exact":
        attending += qkv  # 8-bit copies of q, k and v, and a centred k
    if kernels.ops.fuses and rows == chunk:
        attending += 4 * rows * inner  # v is not copied, so the matmul's whole result stays

    adding = 2 * (rows + chunk) * inner + project(hidden, inner) + 2 * chunk * hidden
    return max(making_qkv, attending, adding)


def _feed_forward_bytes(config: TransformerConfig, rows: int, chunk: int, kernels: KernelSet) -> int:
    hidden, ffn = config.hidden_size, config.ffn_dim
    project = functools.partial(_project_bytes, kernels, chunk)
    up = 2 * chunk * hidden + project(2 * ffn, hidden)

    has_int32_sums = kernels.ops.fuses and kernels.matmul == "torch" and kernels.precision != "fp8"
    gating = (10 if has_int32_sums else 6) * chunk * ffn
    if kernels.ops.fuses:
        gating += chunk * ffn  # the quantised result

    down = 2 * chunk * ffn + project(hidden, ffn)
    if kernels.matmul == "kitchen":
        down += 4 * chunk * ffn  # it may be given both halves

    waiting = 2 * rows * config.inner_dim if rows > chunk else 0  # the later chunks' attention
    return waiting + max(up, gating, down)


def _project_bytes(kernels: KernelSet, rows: int, outputs: int, inputs: int) -> int:
    """A linear layer's result and temporaries."""
    shape = (outputs, inputs)
    result = 2 * rows * outputs
    widening = 0
    if kernels.dense == "widened":  # x, a slice of the weight and their product
        narrow = next(widened_slices(shape, kernels.device)).stop
        widening = 4 * (rows * inputs + narrow * inputs + rows * narrow) + 2 * rows * narrow
    if kernels.precision == "bf16":
        return result + widening

    # Any matrix may have to be decoded, and may come with an input scale.
    part = next(weight_slices(shape, kernels.device)).stop
    decoding = decoding_bytes(shape, kernels.device)
    decoded = max(widening, 2 * (rows + part) * inputs) + decoding
    if kernels.matmul == "decoded":
        return result + decoded

    quantised_input = 3 * rows * inputs
    sums = 4 * rows * outputs if kernels.activations == "int8" else 0
    expands_to_int8 = kernels.activations == "int8" and kernels.precision != "int8"
    codes = outputs * inputs if expands_to_int8 else 0
    if kernels.matmul == "kitchen":  # its fallback keeps int32 sums
        return result + max(decoded, quantised_input + sums + codes)
    if kernels.ops.fuses:
        return max(result + decoded, quantised_input + max(result, sums) + codes + decoding)
    return result + max(decoded, quantised_input + 4 * rows * part + part * inputs + decoding)


def branch_bytes(config: TransformerConfig, rows: int, rank: int, plain: bool) -> int:
    """What adapters add. `rank` is the most that one layer's add up to, and `plain` means LoRAs alone."""
    outputs = max(shape[0] for shape in config.matrix_shapes)
    inputs = max(shape[1] for shape in config.matrix_shapes)
    if plain:
        chunk = min(rows, fast_block.CHUNK_ROWS)
        return 8 * (rank + RANK_MULTIPLE) * (outputs + inputs + chunk)
    # A part's change in fp32 and in bf16, beside a decoded weight or the pieces of a LoHa.
    return 16 * rows * inputs + 2 * outputs * config.hidden_size + 12 * max(HADAMARD_RANK, rank) * (outputs + inputs)
