"""How large tensors are cut up, to bound temporaries. The cuts never depend on free memory."""

import itertools
from collections.abc import Iterator

import torch

ROW_MULTIPLE = 128  # nvfp4's block scales are stored in tiles of this many rows


def tile_elements(device: str) -> int:
    """On a CPU a tile's temporaries stay in the cache, which is most of what fusing gains."""
    return 1 << (18 if device == "cpu" else 24)


def tiles(x: torch.Tensor, start: int = 0, stop: int | None = None) -> Iterator[slice]:
    """Rows of an activation that a pointwise operation takes together."""
    stop = len(x) if stop is None else stop
    step = max(1, tile_elements(x.device.type) // x.shape[1:].numel())
    return itertools.starmap(slice, itertools.pairwise([*range(start, stop, step), stop]))


def row_chunks(shape: tuple[int, ...], elements: int) -> Iterator[slice]:
    """Rows of a weight, about `elements` values at a time."""
    step = max(1, elements // shape[1] // ROW_MULTIPLE) * ROW_MULTIPLE
    return (slice(start, min(start + step, shape[0])) for start in range(0, shape[0], step))


def quantising_chunks(shape: tuple[int, ...], device: str) -> Iterator[slice]:
    """Rows of a weight that are quantised together. Each row's result is its own, so this changes no bit."""
    return row_chunks(shape, 1 << (24 if device == "cuda" else 20))


def weight_slices(shape: tuple[int, ...], device: str) -> Iterator[slice]:
    """Rows of a weight that are widened or decoded for one matmul. A GPU is fastest with few launches."""
    return row_chunks(shape, 1 << 26 if device == "cuda" else min(1 << 23, 1024 * shape[1]))


def widened_slices(shape: tuple[int, ...], device: str) -> Iterator[slice]:
    """The same for a float32 matmul. A CPU's is fastest while the slice is still in its cache."""
    return row_chunks(shape, 256 * shape[1]) if device == "cpu" else weight_slices(shape, device)


def decoding_chunks(rows: slice, columns: int, device: str) -> Iterator[tuple[slice, slice]]:
    """Parts of a weight slice that are decoded together, as (rows of the slice, rows of the weight)."""
    count = rows.stop - rows.start
    parts = row_chunks((count, columns), 1) if device == "cpu" else [slice(0, count)]
    return ((part, slice(rows.start + part.start, rows.start + part.stop)) for part in parts)
