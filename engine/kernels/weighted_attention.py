"""Attention with prompt weights, on the same kernels as without.

Adding b to a key's logit is the same as offering that key a second time, at a logit higher by log(exp(b) - 1). So the
usual attention runs unchanged, a second runs over the few boosted keys, and their log-sum-exps say how to mix the two.
"""

from collections.abc import Callable
from typing import NamedTuple

import torch
import torch.nn.functional as F

from ..chunks import row_slices, tile_elements
from ..emphasis import Emphasis
from . import attention
from .kernel_set import KernelSet

Tensor = torch.Tensor
Attend = Callable[[Tensor, Tensor, Tensor], Tensor]  # from q, k and v to the result, each [rows, heads, dim]
aten = torch.ops.aten
TAKES_A_BIAS = ("int8", "sol")  # lossy kinds whose own kernel adds one to each key
TILES_AT_ONCE = 4  # the merge has one temporary in bf16, where a pointwise operation has four in fp32
BIAS_MULTIPLE = 16  # the efficient kernel reads its bias in aligned vectors


class Attended(NamedTuple):
    result: Tensor  # [rows, heads, dim]
    log_sum: Tensor  # [rows, heads], fp32: the logarithm of the softmax's denominator


def attend(
    kernels: KernelSet, emphasis: Emphasis | None, q: Tensor, k: Tensor, v: Tensor, replacement: Attend | None = None
) -> Tensor:
    """`kernels.attend`, or its replacement, with the weights. k and v have every row, and v may be changed."""
    unweighted = replacement or kernels.attend
    if emphasis is None:
        return unweighted(q, k, v)
    scale_values(emphasis, v)
    if not len(emphasis.boosted):
        return unweighted(q, k, v)
    if replacement is None and kernels.attention in TAKES_A_BIAS:
        return kernels.attend(q, k, v, key_bias(emphasis, len(k)))
    keys, values = k[emphasis.boosted], v[emphasis.boosted]
    result, log_sum = _with_log_sum(kernels.sdpa, q, k, v)
    # Other people's kernels keep their denominator to themselves, so ours has had to run. Sage would only add time.
    if replacement is not None:
        result.copy_(replacement(q, k, v))

    again = emphasis.bias.expm1().log()
    largest = again.max()  # kept out of the kernel, which would round it to bf16
    bias = again - largest
    backend = "native" if q.device.type == "cpu" else kernels.sdpa  # over so few keys, widening would not pay
    step = max(1, TILES_AT_ONCE * tile_elements(q.device.type) // q.shape[1:].numel())
    for rows in row_slices(0, len(q), step):
        boosted = _with_log_sum(backend, q[rows], keys, values, bias)
        share = torch.sigmoid(boosted.log_sum + largest - log_sum[rows])
        result[rows].lerp_(boosted.result, share[..., None].to(result.dtype))
    return result


def scale_values(emphasis: Emphasis, v: Tensor) -> None:
    """Applies the weights below 1, in place."""
    if len(emphasis.scaled):
        scaled = v[emphasis.scaled] * emphasis.gain[:, None, None]
        v[emphasis.scaled] = scaled.to(v.dtype)


def key_bias(emphasis: Emphasis, rows: int) -> Tensor:
    """What the weights above 1 add to each key's logit, in fp32."""
    return emphasis.bias.new_zeros(rows).index_copy_(0, emphasis.boosted, emphasis.bias)


def _with_log_sum(backend: str, q: Tensor, k: Tensor, v: Tensor, bias: Tensor | None = None) -> Attended:
    """Exact attention by that `sdpa` backend. `bias` is added to each key's logit."""
    if backend in ("sliced", "widened") or q.device.type == "mps":
        heads = row_slices(0, q.shape[1], 1)
        pieces = ((head, _widened(q[:, head], k[:, head], v[:, head], bias)) for head in heads)
    else:
        groups = attention.head_groups(q, k, v)
        pieces = ((heads, _fused(backend, q, k, v, bias)) for heads, q, k, v in groups)
    whole = None
    for some_heads, piece in pieces:
        if piece.result.shape == q.shape:
            return piece
        if whole is None:
            whole = Attended(q.new_empty(q.shape), q.new_empty(q.shape[:2], dtype=torch.float32))
        whole.result[:, some_heads] = piece.result
        whole.log_sum[:, some_heads] = piece.log_sum
    assert whole is not None
    return whole


def _fused(backend: str, q: Tensor, k: Tensor, v: Tensor, bias: Tensor | None) -> Attended:
    """The kernels behind torch's attention function, which drops their log-sum-exp."""
    rows, heads, _ = q.shape
    batched = [part.transpose(0, 1)[None] for part in (q, k, v)]
    if q.device.type == "cpu":
        mask = None if bias is None else bias[None]
        outputs = aten._scaled_dot_product_flash_attention_for_cpu(*batched, attn_mask=mask)
    elif bias is not None:  # flash takes none, and cuDNN would plan for each count of keys
        aligned = F.pad(bias.to(q.dtype), (0, -len(k) % BIAS_MULTIPLE))[: len(k)]
        outputs = aten._scaled_dot_product_efficient_attention(*batched, aligned.expand(1, heads, rows, -1), True)
    elif backend == "flash":
        outputs = aten._scaled_dot_product_flash_attention(*batched)
    elif backend == "cudnn":
        outputs = aten._scaled_dot_product_cudnn_attention(*batched, None, True)
    else:
        outputs = aten._scaled_dot_product_efficient_attention(*batched, None, True)
    result, log_sum = outputs[:2]
    log_sum = log_sum.flatten(2)[0, :, :rows]  # cuDNN's has a further axis, and the efficient kernel's is padded
    return Attended(result[0].transpose(0, 1), log_sum.T)


def _widened(q: Tensor, k: Tensor, v: Tensor, bias: Tensor | None) -> Attended:
    """One head in float32."""
    if q.device.type == "cpu":
        result, log_sum = _fused("native", q.float(), k.float(), v.float(), bias)
        return Attended(result.to(q.dtype), log_sum)
    return _plain(q[:, 0], k[:, 0], v[:, 0], bias)


def _plain(q: Tensor, k: Tensor, v: Tensor, bias: Tensor | None) -> Attended:
    """One head, [rows, dim], by matmuls over a bounded number of scores at a time."""
    keys = k.float() * k.shape[1] ** -0.5
    values = v.float()
    results, log_sums = [], []
    for rows in row_slices(0, len(q), max(1, tile_elements(q.device.type) // len(k))):
        logits = q[rows].float() @ keys.T
        if bias is not None:
            logits += bias
        log_sum = logits.logsumexp(1, keepdim=True)
        results.append(logits.sub_(log_sum).exp_() @ values)
        log_sums.append(log_sum)
    return Attended(torch.cat(results)[:, None].to(q.dtype), torch.cat(log_sums))
