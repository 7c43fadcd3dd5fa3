"""cuBLAS's order for a matrix's block scales, in tiles of 128 rows by 4 blocks. Each scale is one byte."""

import math

import torch

from ..chunks import ROW_MULTIPLE

TILE_BLOCKS = 4
_RUN = 32  # within a tile, rows this far apart lie together
_RUNS = ROW_MULTIPLE // _RUN


def padded(rows: int, blocks: int) -> tuple[int, int]:
    """The stored shape, in whole tiles."""
    return math.ceil(rows / ROW_MULTIPLE) * ROW_MULTIPLE, math.ceil(blocks / TILE_BLOCKS) * TILE_BLOCKS


def tiled(scales: torch.Tensor) -> torch.Tensor:
    """[rows, blocks] scales as they are stored, in uint8."""
    rows, blocks = scales.shape
    height, width = padded(rows, blocks)
    whole = scales.new_zeros(height, width, dtype=torch.uint8)
    whole[:rows, :blocks] = scales.view(torch.uint8)
    return whole.view(-1, _RUNS, _RUN, width // TILE_BLOCKS, TILE_BLOCKS).transpose(1, 3).reshape(height, width)


def untiled(stored: torch.Tensor, rows: slice, blocks: int) -> torch.Tensor:
    """Those rows' scales, [rows, blocks] in uint8. The first row must begin a tile."""
    count = rows.stop - rows.start
    height, width = padded(count, blocks)
    tiles = stored.view(torch.uint8)[rows.start : rows.start + height]
    whole = tiles.view(-1, width // TILE_BLOCKS, _RUN, _RUNS, TILE_BLOCKS).transpose(1, 3).reshape(height, width)
    return whole[:count, :blocks]
