"""Random weights and inputs of given shapes, made on the device, and the measures that kernels are judged by."""

import math
import time
from collections.abc import Callable, Iterable, Mapping

import torch

from ..adapters import Branches, LowRank
from ..conditioning import TEXT_TAG
from ..devices import synchronize
from ..formats import FORMATS, to_matrix
from ..layout import MODALITIES, Layout, lay_out
from ..size import Size
from ..weights import Block, TransformerConfig

Tensor = torch.Tensor
SMALL_NORM = 2**-7
# A contender drops out of a race when it takes this many times as long as the best, and at least this many seconds.
HOPELESS_RATIO, HOPELESS_SECONDS = 3, 0.25


class RandomTensors:
    """Draws from a generator of its own, so that no one else's seed is disturbed."""

    def __init__(self, device: torch.device, seed: int = 0) -> None:
        self.device = device
        self.generator = torch.Generator(device).manual_seed(seed)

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
        if precision == "gguf":  # the pack cannot write it, and it has no kernels of its own to try
            precision = "bf16"
        qkv, out, up, down = (to_matrix(weight, precision) for weight in weights)
        sizes = (config.hidden_size, config.hidden_size, config.attention_head_dim, config.attention_head_dim)
        norm1, norm2, norm_q, norm_k = (self.normal(size, mean=1, std=0.2) for size in sizes)
        # Trained norm weights can be far from 1, which exposes a kernel that rounds `gain - 1`.
        norm1 *= SMALL_NORM
        return Block(norm1, norm2, norm_q, norm_k, qkv, out, up, down, gate_first=precision in FORMATS)

    def modulation(self, config: TransformerConfig) -> Tensor:
        """For an edit's kinds of rows."""
        modulation = self.normal(2 * MODALITIES, 6, config.hidden_size, std=0.5)
        modulation[:, 0] *= SMALL_NORM  # the shift and gate that go with the small norm
        modulation[:, 2] /= SMALL_NORM
        return modulation

    def lora(self, config: TransformerConfig, rank: int, scale: float, parts: Iterable[str] | None = None) -> Branches:
        """A LoRA on those parts, or on all."""
        branches = {}
        for part in config.part_shapes if parts is None else parts:
            rows, columns = config.part_shapes[part]
            down = self.normal(rank, columns, std=columns**-0.5)
            up = self.normal(rows, rank, std=rank**-0.5)
            branches[part] = [LowRank(down, up, scale)]
        return branches

    def layout(self, config: TransformerConfig, text: int, target: Size, *references: Size) -> Layout:
        """A sequence of that many text rows, and of pictures whose sizes are counted in rows."""
        _, high, wide = config.patch_size
        target, *others = (Size(across * wide, down * high) for across, down in (target, *references))
        return lay_out(config, torch.full((text,), TEXT_TAG), others, target, self.device)


def relative_error(found: Tensor, expected: Tensor) -> float:
    """The distance between them over the size of `expected`. NaN counts as infinitely wrong."""
    error = float(torch.dist(found.float(), expected.float()) / expected.float().norm())
    return math.inf if math.isnan(error) else error


def seconds(work: Callable[[], object], device: torch.device) -> float:
    """How long the device takes to finish `work`."""
    synchronize(device)
    start = time.perf_counter()
    work()
    synchronize(device)
    return time.perf_counter() - start


def race(works: Mapping[str, Callable[[], object]], device: torch.device, rounds: int) -> dict[str, float]:
    """Each one's best time. They take turns, so that a busy moment costs all alike; much slower ones drop out."""
    best = {name: seconds(work, device) for name, work in works.items()}
    for _ in range(rounds - 1):
        hopeless = max(HOPELESS_RATIO * min(best.values()), HOPELESS_SECONDS)
        for name, work in works.items():
            if best[name] <= hopeless:
                best[name] = min(best[name], seconds(work, device))
    return best
