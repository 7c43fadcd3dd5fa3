"""Attention over [rows, heads, dim], by each backend."""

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
# Sol-Attn's settings are mmh3's: from this length, and from this share of the steps.
SPARSE_ROWS, SPARSE_FROM, SPARSE_TAU, SPARSE_BLOCK = 12_288, 0.2, 1.3, 64


def _batched(*parts: Tensor) -> list[Tensor]:
    return [part.transpose(0, 1)[None] for part in parts]


def _sdpa(q: Tensor, k: Tensor, v: Tensor) -> Tensor:
    q, k, v = _batched(q, k, v)
    return F.scaled_dot_product_attention(q, k, v)[0].transpose(0, 1)


def exact(backend: str, q: Tensor, k: Tensor, v: Tensor) -> Tensor:
    if backend == "native":
        return _sdpa(q, k, v)
    # cuDNN refuses a single key, which a prompt of one token has.
    if backend in BACKENDS and len(k) > 1:
        with sdpa_kernel(BACKENDS[backend]):
            return _sdpa(q, k, v)
    # In slices, so that widening copies little and the scores stay bounded on a device that holds them whole (MPS).
    dtype = q.dtype if backend == "sliced" else torch.float32
    result = q.new_empty(q.shape)
    for head in range(q.shape[1]):
        keys, values = (part[:, head, None].to(dtype).contiguous() for part in (k, v))
        for start in range(0, len(q), SLICED_ROWS):
            place = slice(start, start + SLICED_ROWS), slice(head, head + 1)
            result[place] = _sdpa(q[place].to(dtype).contiguous(), keys, values)
    return result


def lossy(name: str, q: Tensor, k: Tensor, v: Tensor, exact_rows: int) -> Tensor:
    if name == "sol":
        from comfy_kitchen import sol_attn, sol_attn_is_available

        if not sol_attn_is_available(q.device, q.shape[2]):  # its fallback holds all the scores at once
            raise RuntimeError("comfy-kitchen has no Sol-Attn kernel for it")
        sink = [0, -(-min(exact_rows, len(k)) // SPARSE_BLOCK)]
        return sol_attn(q[None], k[None], v[None], tau=SPARSE_TAU, sink_blocks=sink)[0]
    if name == "int8":
        from comfy_kitchen import int8_attention

        return int8_attention(*_batched(q, k, v))[0].transpose(0, 1)
    from sageattention import sageattn

    return sageattn(q[None], k[None], v[None], tensor_layout="NHD")[0]
