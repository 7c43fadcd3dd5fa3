"""Random weights and inputs of given shapes, made on the device, for checking and timing kernels."""

import math
import time
from collections.abc import Callable, Mapping

import torch

from ..conditioning import TEXT_TAG
from ..layout import MODALITIES, Layout, lay_out
from ..quantised import marker_for, matrix_from, padded
from ..weights import Block, Dense, Matrix, TransformerConfig

Tensor = torch.Tensor


def matrix_shapes(config: TransformerConfig) -> list[tuple[int, int]]:
    """qkv, out, up and down."""
    hidden, inner, ffn = config.hidden_size, config.inner_dim, config.ffn_dim
    return [(3 * inner, hidden), (hidden, inner), (2 * ffn, hidden), (hidden, ffn)]


class RandomTensors:
    """Draws from a generator of its own, so that no one else's seed is disturbed."""

    def __init__(self, device: torch.device, seed: int = 0) -> None:
        self.device, self.generator = device, torch.Generator(device).manual_seed(seed)

    def normal(self, *shape: int, mean: float = 0.0, std: float = 1.0) -> Tensor:
        return torch.empty(shape, dtype=torch.bfloat16, device=self.device).normal_(mean, std, generator=self.generator)

    def _bytes(self, *shape: int, low: int = 0, high: int = 256) -> Tensor:
        return torch.randint(low, high, shape, dtype=torch.uint8, device=self.device, generator=self.generator)

    def matrix(self, shape: tuple[int, int], precision: str) -> Matrix:
        """Weights that keep a unit input near unit size. The codes are drawn directly, with no bf16 original."""
        rows, columns = shape
        if precision == "bf16":
            return Dense(self.normal(*shape, std=columns**-0.5))

        def scale(spread: float, *size: int) -> Tensor:
            return self.normal(*size, mean=1, std=0.1).float() / (spread * math.sqrt(columns))

        if precision == "int8":
            tensors = {"weight": self._bytes(*shape).view(torch.int8), "weight_scale": scale(74, rows)}
        elif precision == "fp8":  # the mask leaves out NaN's code
            tensors = {"weight": self._bytes(*shape).bitwise_and_(0xF7), "weight_scale": scale(69)}
        elif precision == "nvfp4":
            blocks = self._bytes(*padded(rows, columns // 16), low=0x38, high=0x40)
            tensors = {"weight": self._bytes(rows, columns // 2), "weight_scale": blocks, "weight_scale_2": scale(4.3)}
        else:
            tensors = {
                "weight": self._bytes(rows, columns // 2),
                "weight_codebook": torch.linspace(-1, 1, 16, device=self.device),
                "weight_s_rel": self._bytes(rows, columns // 16, low=0x68, high=0x70),
                "weight_s_channel": scale(58, rows),
            }
            return matrix_from(tensors, marker_for("int8", columns) | {"format": "asym_w4a8_int8"})
        return matrix_from(tensors, marker_for(precision, columns))

    def block(self, config: TransformerConfig, precision: str, shared: bool = False) -> Block:
        """With `shared`, the four bf16 matrices lie in the memory of the largest."""
        shapes = matrix_shapes(config)
        if shared and precision == "bf16":
            flat = self.normal(max(map(math.prod, shapes)), std=config.hidden_size**-0.5)
            qkv, out, up, down = (Dense(flat[: math.prod(shape)].view(shape)) for shape in shapes)
        else:
            qkv, out, up, down = (self.matrix(shape, precision) for shape in shapes)  # type: ignore[assignment]
        sizes = (config.hidden_size,) * 2 + (config.attention_head_dim,) * 2
        norm1, norm2, norm_q, norm_k = (self.normal(size, mean=1, std=0.2) for size in sizes)
        return Block(norm1, norm2, norm_q, norm_k, qkv, out, up, down, gate_first=precision != "bf16")

    def modulation(self, config: TransformerConfig) -> Tensor:
        return self.normal(2 * MODALITIES, 6, config.hidden_size, std=0.5)

    def layout(
        self, config: TransformerConfig, text: int, target: tuple[int, int], *references: tuple[int, int]
    ) -> Layout:
        """Sizes are (height, width) in rows of the sequence."""
        _, high, wide = config.patch_size
        sizes = [(height * high, width * wide) for height, width in (target, *references)]
        return lay_out(config, torch.full((text,), TEXT_TAG), sizes[1:], sizes[0], self.device)


def relative_error(found: Tensor, expected: Tensor) -> float:
    """NaN counts as infinitely wrong."""
    error = float(torch.dist(found.float(), expected.float()) / expected.float().norm())
    return math.inf if math.isnan(error) else error


def seconds(work: Callable[[], object], device: torch.device) -> float:
    wait = getattr(torch, device.type).synchronize
    arguments = () if device.type == "mps" else (device,)
    wait(*arguments)
    start = time.perf_counter()
    work()
    wait(*arguments)
    return time.perf_counter() - start


def race(works: Mapping[str, Callable[[], object]], device: torch.device, rounds: int) -> dict[str, float]:
    """Each one's best time. They take turns, so that a busy moment costs all alike; the hopeless drop out early."""
    best = dict.fromkeys(works, math.inf)
    for _ in range(rounds):
        for name, work in works.items():
            if not max(3 * min(best.values()), 0.25) < best[name] < math.inf:
                best[name] = min(best[name], seconds(work, device))
    return best
