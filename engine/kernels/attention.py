"""Attention over [rows, heads, dim], by each backend."""

import functools
import math
from collections.abc import Callable, Iterator

import torch
import torch.nn.functional as F
from torch.nn.attention import SDPBackend, sdpa_kernel

Tensor = torch.Tensor
BACKENDS = {
    "cudnn": SDPBackend.CUDNN_ATTENTION,
    "flash": SDPBackend.FLASH_ATTENTION,
    "efficient": SDPBackend.EFFICIENT_ATTENTION,
}
SLICED_ROWS = 4096
LARGEST_OFFSET = 2**31 - 1  # in elements; several GPU kernels compute offsets in int32
GROUP_HEADS = 2  # of a sequence too long for that. So many rows fill a GPU with few heads, and their copy is small.
# Sol-Attn's settings are those of mmh3, another runner of this model.
SPARSE_ROWS = 12_288  # the shortest sequence that it is used for
SPARSE_FROM = 0.2  # the share of the steps that stay exact
SPARSE_TAU = 1.3
SPARSE_BLOCK = 64
SPARSE_HEAD_DIM = 128  # the only width that every version has a kernel for


def _overflows(*parts: Tensor) -> bool:
    return any(len(part) * part.stride(0) > LARGEST_OFFSET for part in parts)


def head_groups(q: Tensor, k: Tensor, v: Tensor) -> Iterator[tuple[slice, Tensor, Tensor, Tensor]]:
    """Some heads with their q, k and v, in which no offset overflows int32. Usually that is all of them at once."""
    if not _overflows(q, k, v):
        yield slice(None), q, k, v
        return
    for first in range(0, q.shape[1], GROUP_HEADS):
        heads = slice(first, first + GROUP_HEADS)
        yield heads, q[:, heads].contiguous(), k[:, heads].contiguous(), v[:, heads].contiguous()


def _by_groups(attend: Callable[[Tensor, Tensor, Tensor], Tensor], q: Tensor, k: Tensor, v: Tensor) -> Tensor:
    if not _overflows(q, k, v):
        return attend(q, k, v)
    result = q.new_empty(q.shape)
    for heads, *group in head_groups(q, k, v):
        result[:, heads] = attend(*group)
    return result


def _batched(*parts: Tensor) -> list[Tensor]:
    return [part.transpose(0, 1)[None] for part in parts]


def _sdpa(q: Tensor, k: Tensor, v: Tensor) -> Tensor:
    q, k, v = _batched(q, k, v)
    return F.scaled_dot_product_attention(q, k, v)[0].transpose(0, 1)


def _sliced(q: Tensor, k: Tensor, v: Tensor, dtype: torch.dtype) -> Tensor:
    """In slices, so that widening copies little and the scores stay bounded on a device that holds them whole (MPS)."""
    result = q.new_empty(q.shape)
    for head in range(q.shape[1]):
        keys = k[:, head, None].to(dtype).contiguous()
        values = v[:, head, None].to(dtype).contiguous()
        for start in range(0, len(q), SLICED_ROWS):
            rows = slice(start, start + SLICED_ROWS)
            result[rows, head, None] = _sdpa(q[rows, head, None].to(dtype).contiguous(), keys, values)
    return result


def exact(backend: str, q: Tensor, k: Tensor, v: Tensor) -> Tensor:
    """By a candidate of the sdpa slot."""
    if backend == "native":
        return _by_groups(_sdpa, q, k, v)
    # cuDNN refuses a single key, which a prompt of one token has.
    if backend in BACKENDS and len(k) > 1:
        with sdpa_kernel(BACKENDS[backend]):
            return _by_groups(_sdpa, q, k, v)
    return _sliced(q, k, v, q.dtype if backend == "sliced" else torch.float32)


def _sol(q: Tensor, k: Tensor, v: Tensor, exact_rows: int, key_bias: Tensor | None) -> Tensor:
    from comfy_kitchen import sol_attn, sol_attn_is_available

    # Without a kernel it would fall back to holding all the scores at once.
    if q.shape[2] != SPARSE_HEAD_DIM or not sol_attn_is_available(q.device):
        raise RuntimeError("comfy-kitchen has no Sol-Attn kernel for it")
    exact_blocks = math.ceil(min(exact_rows, len(k)) / SPARSE_BLOCK)
    return sol_attn(q[None], k[None], v[None], tau=SPARSE_TAU, sink_blocks=[0, exact_blocks], key_bias=key_bias)[0]


def _int8(q: Tensor, k: Tensor, v: Tensor, key_bias: Tensor | None) -> Tensor:
    from comfy_kitchen import int8_attention

    mask = None if key_bias is None else key_bias.expand(1, q.shape[1], len(q), -1)
    return int8_attention(*_batched(q, k, v), attn_mask=mask)[0].transpose(0, 1)


def _sage(q: Tensor, k: Tensor, v: Tensor) -> Tensor:
    from sageattention import sageattn

    return sageattn(q[None], k[None], v[None], tensor_layout="NHD")[0]


def lossy(name: str, q: Tensor, k: Tensor, v: Tensor, exact_rows: int, key_bias: Tensor | None = None) -> Tensor:
    """By a quantised or sparse kernel. The sparse one never skips the first `exact_rows` keys.

    `key_bias` is added to each key's logits. SageAttention takes none.
    """
    if name == "sol":
        return _by_groups(functools.partial(_sol, exact_rows=exact_rows, key_bias=key_bias), q, k, v)
    if name == "int8":
        return _by_groups(functools.partial(_int8, key_bias=key_bias), q, k, v)
    assert key_bias is None
    return _by_groups(_sage, q, k, v)
