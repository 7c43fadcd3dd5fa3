"""Random weights and inputs of given shapes, made on the device, for checking and timing kernels."""

import math
import time
from collections.abc import Callable, Iterable, Mapping

import torch

from ..adapters import Branches, LowRank
from ..conditioning import TEXT_TAG
from ..devices import synchronize
from ..formats import to_matrix
from ..layout import MODALITIES, Layout, lay_out
from ..size import Size
from ..weights import Block, TransformerConfig

Tensor = torch.Tensor
SMALL_NORM = 2**-7


class RandomTensors:
    """Draws from a generator of its own, so that no one else's seed is disturbed."""

    def __init__(self, device: torch.device, seed: int = 0) -> None:
        self.device, self.generator = device, torch.Generator(device).manual_seed(seed)

    def normal(self, *shape: int, mean: float = 0.0, std: float = 1.0) -> Tensor:
        return torch.empty(shape, dtype=torch.bfloat16, device=self.device).normal_(mean, std, generator=self.generator)

    def block(self, config: TransformerConfig, precision: str, shared: bool = False) -> Block:
        """Weights that keep a unit input near unit size. With `shared`, the four matrices are views of one buffer."""
        shapes = config.matrix_shapes
        if shared:
            flat = self.normal(max(map(math.prod, shapes)), std=config.hidden_size**-0.5)
            weights = (flat[: math.prod(shape)].view(shape) for shape in shapes)
        else:
            weights = (self.normal(*shape, std=shape[1] ** -0.5) for shape in shapes)
        precision = "bf16" if precision == "gguf" else precision  # it has no kernels of its own to try
        qkv, out, up, down = (to_matrix(weight, precision) for weight in weights)
        sizes = (config.hidden_size,) * 2 + (config.attention_head_dim,) * 2
        norm1, norm2, norm_q, norm_k = (self.normal(size, mean=1, std=0.2) for size in sizes)
        # Trained norm weights can be far from 1, which exposes a kernel that rounds `gain - 1`.
        norm1 *= SMALL_NORM
        return Block(norm1, norm2, norm_q, norm_k, qkv, out, up, down, gate_first=precision != "bf16")

    def modulation(self, config: TransformerConfig) -> Tensor:
        modulation = self.normal(2 * MODALITIES, 6, config.hidden_size, std=0.5)
        modulation[:, 0] *= SMALL_NORM  # the shift and gate that go with the small norm
        modulation[:, 2] /= SMALL_NORM
        return modulation

    def lora(self, config: TransformerConfig, rank: int, scale: float, parts: Iterable[str] | None = None) -> Branches:
        """On those parts, or on all."""
        branches = {}
        for part in config.part_shapes if parts is None else parts:
            rows, columns = config.part_shapes[part]
            down, up = self.normal(rank, columns, std=columns**-0.5), self.normal(rows, rank, std=rank**-0.5)
            branches[part] = [LowRank(down, up, scale)]
        return branches

    def layout(
        self, config: TransformerConfig, text: int, target: tuple[int, int], *references: tuple[int, int]
    ) -> Layout:
        """Sizes are (height, width) in rows of the sequence."""
        _, high, wide = config.patch_size
        sizes = [(height * high, width * wide) for height, width in (target, *references)]
        target, *references = (Size(width, height) for height, width in sizes)
        return lay_out(config, torch.full((text,), TEXT_TAG), references, target, self.device)


def relative_error(found: Tensor, expected: Tensor) -> float:
    """NaN counts as infinitely wrong."""
    error = float(torch.dist(found.float(), expected.float()) / expected.float().norm())
    return math.inf if math.isnan(error) else error


def seconds(work: Callable[[], object], device: torch.device) -> float:
    synchronize(device)
    start = time.perf_counter()
    work()
    synchronize(device)
    return time.perf_counter() - start


def race(works: Mapping[str, Callable[[], object]], device: torch.device, rounds: int) -> dict[str, float]:
    """Each one's best time. They take turns, so that a busy moment costs all alike; much slower ones drop out."""
    best = dict.fromkeys(works, math.inf)
    for _ in range(rounds):
        for name, work in works.items():
            if not max(3 * min(best.values()), 0.25) < best[name] < math.inf:
                best[name] = min(best[name], seconds(work, device))
    return best
