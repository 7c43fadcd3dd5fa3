"""The last steps in 4 bits, where their error harms a picture least."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass

from ..blocks.nvfp4_pass import Nvfp4Block
from ..kernels.kernel_set import KernelSet
from ..weights import Block, Weights
from .schedule import Schedule


@dataclass(frozen=True)
class Nvfp4Steps:
    count: int
    weights: Weights  # `Nvfp4Matrices`, under each block's name
    kernels: KernelSet

    def include(self, schedule: Schedule, sigma: float) -> bool:
        """Whether the step from that sigma is one of them."""
        steps_left = sum(start <= sigma for start, _ in schedule.steps)
        return steps_left <= self.count

    def added_to(self, blocks: Iterator[Block], names: Sequence[str]) -> Iterator[Block]:
        """The next of `blocks`, which have those names, each with its second set of weights."""
        for name in names:
            yield Nvfp4Block.of(next(blocks), self.weights.get(name), self.kernels)
