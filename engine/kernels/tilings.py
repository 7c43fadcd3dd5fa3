"""The ways in which the pack's Triton matmul can cut up its work. `h3-kiln tune` times them."""

from dataclasses import dataclass


@dataclass(frozen=True)
class Tiling:
    """The buffers hold (rows + columns) x depth_bytes each, and must fit sm_121's 99 KB of shared memory."""

    rows: int
    columns: int
    depth_bytes: int  # of each row of x and of the weight, for one turn of the loop
    buffers: int  # turns whose operands are in shared memory, or on their way
    warps: int = 8
    persistent: bool = False  # one program for each multiprocessor, which takes tile after tile

    @property
    def stages(self) -> int:
        """Triton's `num_stages`. On sm_121 one of them is the registers, which need no buffer."""
        return self.buffers + 1


DEFAULT_TILING = "128x128"
TILINGS = {
    DEFAULT_TILING: Tiling(128, 128, depth_bytes=128, buffers=3),
    "128x128-persistent": Tiling(128, 128, depth_bytes=128, buffers=3, persistent=True),
    "256x128": Tiling(256, 128, depth_bytes=128, buffers=2),
    "256x128-persistent": Tiling(256, 128, depth_bytes=128, buffers=2, persistent=True),
}
