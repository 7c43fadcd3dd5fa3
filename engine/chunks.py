"""How large tensors are cut up, to bound temporaries. The cuts never depend on free memory."""

from collections.abc import Iterator

import torch

ROW_MULTIPLE = 128  # nvfp4's block scales are stored in tiles of this many rows


def row_slices(start: int, stop: int, step: int) -> Iterator[slice]:
    """That range, `step` rows at a time. The last slice may be shorter."""
    for first in range(start, stop, step):
        yield slice(first, min(first + step, stop))


def tile_elements(device: str) -> int:
    """The size of a tile. On a CPU its temporaries stay in the cache, which is most of what fusing gains."""
    return 2**18 if device == "cpu" else 2**24


def tiles(x: torch.Tensor, start: int = 0, stop: int | None = None) -> Iterator[slice]:
    """Rows of an activation that a pointwise operation takes together."""
    if stop is None:
        stop = len(x)
    step = max(1, tile_elements(x.device.type) // x.shape[1:].numel())
    return row_slices(start, stop, step)


def row_chunks(shape: tuple[int, ...], elements: int) -> Iterator[slice]:
    """Rows of a weight, about `elements` values at a time."""
    step = max(1, elements // shape[1] // ROW_MULTIPLE) * ROW_MULTIPLE
    return row_slices(0, shape[0], step)


def quantising_chunks(shape: tuple[int, ...], device: str) -> Iterator[slice]:
    """Rows of a weight that are quantised together. Each row's result is its own, so this changes no bit."""
    return row_chunks(shape, 2**24 if device == "cuda" else 2**20)


def weight_slices(shape: tuple[int, ...], device: str) -> Iterator[slice]:
    """Rows of a weight that are widened or decoded for one matmul. A GPU is fastest with few launches."""
    if device == "cuda":
        return row_chunks(shape, 2**26)
    return row_chunks(shape, min(2**23, 1024 * shape[1]))


def widened_slices(shape: tuple[int, ...], device: str) -> Iterator[slice]:
    """Rows of a weight for one float32 matmul. A CPU's is fastest while the slice is still in its cache."""
    if device == "cpu":
        return row_chunks(shape, 256 * shape[1])
    return weight_slices(shape, device)


def decoding_chunks(rows: slice, columns: int, device: str) -> Iterator[tuple[slice, slice]]:
    """Parts of a weight slice that are decoded together, as (rows of the slice, rows of the weight)."""
    count = rows.stop - rows.start
    step = ROW_MULTIPLE if device == "cpu" else count
    for part in row_slices(0, count, step):
        yield part, slice(rows.start + part.start, rows.start + part.stop)
