"""Safetensors headers: where each tensor lies, checked before anything is trusted or allocated.

safetensors' own reader maps the file and keeps the offsets to itself, and direct reads need them.
"""

import functools
import json
import math
import os
import stat
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import torch

from ...errors import KilnError

MAX_HEADER_BYTES = 16 * 2**20
MAX_TENSORS = 50_000
DTYPES = {
    "F64": torch.float64,
    "F32": torch.float32,
    "F16": torch.float16,
    "BF16": torch.bfloat16,
    "F8_E4M3": torch.float8_e4m3fn,
    "F8_E5M2": torch.float8_e5m2,
    "I64": torch.int64,
    "I32": torch.int32,
    "I16": torch.int16,
    "I8": torch.int8,
    "U8": torch.uint8,
    "BOOL": torch.bool,
    "U16": torch.uint16,
    "U32": torch.uint32,
    "U64": torch.uint64,
    "C64": torch.complex64,
    "F8_E8M0": torch.float8_e8m0fnu,
    "F8_E4M3FNUZ": torch.float8_e4m3fnuz,
    "F8_E5M2FNUZ": torch.float8_e5m2fnuz,
}
AGAIN = "Download it again."  # only for a file that is damaged or cut off
SUPPORTED = "bf16, fp16, fp32, fp8, int8, w4a8, nvfp4, nf4 or GGUF"
_LFS = b"version https://git-lfs"
_PICKLE = "a pickle, which can run code and is never opened. Use the .safetensors form of this model."
_SIGNATURES = {
    _LFS: "a Git LFS pointer, not the file itself. Run `git lfs pull` in its folder, or download the file.",
    b"/annex/objects": "a git-annex pointer, not the file itself. Download the file.",
    b"GGUF": "a GGUF file, which H3 Kiln reads only in the three loaders. Use a .safetensors file here.",
    b"PK\x03\x04": _PICKLE,
    **{bytes([0x80, protocol]): _PICKLE for protocol in range(2, 6)},
    b"<": f"a web page saved in place of the weights. {AGAIN}",
}


@dataclass(frozen=True)
class File:
    """A file's identity. It changes when the file does."""

    path: Path
    size: int
    mtime_ns: int
    ctime_ns: int  # a copy can keep the size and mtime of the file that it replaces, but not this

    @classmethod
    def at(cls, path: Path) -> "File":
        try:
            found = path.stat()
        except OSError as error:
            if path.is_symlink():
                raise KilnError(
                    f"{path} is a link to {os.readlink(path)}, which is missing. Repair the link."
                ) from error
            why = "is missing" if isinstance(error, FileNotFoundError) else f"cannot be read ({error.strerror})"
            raise KilnError(f"{path} {why}. {AGAIN}") from error
        if not stat.S_ISREG(found.st_mode):
            raise KilnError(f"{path} is not a plain file. Put the model's file there.")
        return cls(path, found.st_size, found.st_mtime_ns, found.st_ctime_ns)

    @functools.cached_property
    def identity(self) -> tuple[str, int, int, int]:
        """The same through every link, and after a restart."""
        return os.path.realpath(self.path), self.size, self.mtime_ns, self.ctime_ns


@dataclass(frozen=True, eq=False)
class Packed:
    """A quantised tensor that is decoded to bf16 as it is read."""

    stored: "Catalogue"
    decode: Callable[[dict[str, torch.Tensor]], torch.Tensor]
    count: int

    def entry(self, shape: tuple[int, ...]) -> "Entry":
        return Entry(shape, (Piece(self.stored["weight"].file, 0, self.count, torch.bfloat16, self),))

    @property
    def scratch(self) -> int:
        return sum(entry.nbytes for entry in self.stored.values()) + 2 * self.count + 24 * min(self.count, 1 << 24)


@dataclass(frozen=True)
class Piece:
    file: File
    offset: int
    count: int
    dtype: torch.dtype
    packed: Packed | None = None  # `offset` is then within its decoded values


@dataclass(frozen=True)
class Entry:
    """A tensor on disk. Row slices and concatenations of entries are entries, so they are read with no extra copy."""

    shape: tuple[int, ...]
    pieces: tuple[Piece, ...]

    @property
    def dtype(self) -> torch.dtype:
        return self.pieces[0].dtype

    @property
    def file(self) -> File:
        return self.pieces[0].file

    @property
    def count(self) -> int:
        return math.prod(self.shape)

    @property
    def nbytes(self) -> int:
        return self.count * self.dtype.itemsize

    def rows(self, start: int, stop: int) -> "Entry":
        width, pieces, seen = math.prod(self.shape[1:]), [], 0
        for piece in self.pieces:
            first, last = max(start * width - seen, 0), min(stop * width - seen, piece.count)
            if first < last:
                pieces.append(replace(piece, offset=piece.offset + first * piece.dtype.itemsize, count=last - first))
            seen += piece.count
        return Entry((stop - start, *self.shape[1:]), tuple(pieces))


Catalogue = dict[str, Entry]


def concat(entries: Sequence[Entry]) -> Entry:
    shape = (sum(entry.shape[0] for entry in entries), *entries[0].shape[1:])
    return Entry(shape, tuple(piece for entry in entries for piece in entry.pieces))


@dataclass(frozen=True)
class Header:
    file: File
    tensors: Catalogue
    metadata: dict[str, str]


def start_of(file: File, count: int) -> bytes:
    try:
        with file.path.open("rb") as stream:
            return stream.read(count)
    except OSError as error:
        raise KilnError(f"{file.path} cannot be read ({error.strerror}). Check its permissions.") from error


def _check_count(path: Path, listed: int) -> None:
    if listed > MAX_TENSORS:
        raise KilnError(f"{path} lists {listed:,} tensors; the limit is {MAX_TENSORS:,}. Choose another file.")


def read_header(path: Path) -> Header:
    file = File.at(path)
    if file.size == 0:
        raise KilnError(f"{path} is empty. {AGAIN}")
    start = start_of(file, 64)
    length = int.from_bytes(start[:8], "little")
    if start[8:9] != b"{" or length > MAX_HEADER_BYTES:
        for signature, what in _SIGNATURES.items():
            if start.startswith(signature):
                raise KilnError(f"{path} is {what}")
        if start[8:9] == b"{":
            raise KilnError(f"{path} claims a header of {length:,} bytes; the limit is {MAX_HEADER_BYTES:,}. {AGAIN}")
        raise KilnError(f"{path} is not a safetensors file, or is cut off or damaged. {AGAIN}")
    if 8 + length > file.size:
        raise KilnError(f"{path} is cut off inside its header, at {file.size:,} bytes. {AGAIN}")
    text = start_of(file, 8 + length)[8:]
    # Counted before parsing, which would take a second. In a name or in metadata, the quotes would be escaped.
    _check_count(path, text.count(b'"data_offsets"'))
    try:
        described = json.loads(text)
        metadata = {key: str(value) for key, value in (described.pop("__metadata__", None) or {}).items()}
        _check_count(path, len(described))  # JSON has other spellings of that key
        tensors = {name: _entry(file, 8 + length, name, spec) for name, spec in described.items()}
        end = 8 + length
        for piece in sorted((entry.pieces[0] for entry in tensors.values()), key=lambda p: (p.offset, p.count)):
            if piece.offset != end:
                raise ValueError("its tensors overlap or leave a gap")
            end += piece.count * piece.dtype.itemsize
    except KilnError:
        raise
    except (ValueError, TypeError, KeyError, AttributeError, RecursionError) as error:
        raise KilnError(f"{path} has a damaged header ({str(error)[:200]}). {AGAIN}") from error
    if end > file.size:
        raise KilnError(f"{path} is cut off: it has {file.size:,} of {end:,} bytes. {AGAIN}")
    if end < file.size:
        raise KilnError(f"{path} is damaged: it has {file.size:,} bytes, and its header accounts for {end:,}. {AGAIN}")
    return Header(file, tensors, metadata)


def _entry(file: File, base: int, name: str, spec: Any) -> Entry:
    name, shape, (start, stop) = name[:100], spec["shape"], spec["data_offsets"]
    if spec["dtype"] not in DTYPES:
        raise KilnError(
            f"{file.path} stores {name} as {spec['dtype']!s:.20}, a type that H3 Kiln does not read. Use a file in "
            f"{SUPPORTED}."
        )
    if (
        type(shape) is not list
        or len(shape) > 8
        or not all(type(n) is int and 0 <= n < 2**62 for n in (*shape, start, stop))
        or math.prod(filter(None, shape)) >= 2**56  # torch overflows on the strides even when one side is 0
    ):
        raise ValueError(f"{name} has an impossible shape or offset")
    dtype, count = DTYPES[spec["dtype"]], math.prod(shape)
    if stop - start != count * dtype.itemsize:
        raise ValueError(f"{name} has {stop - start} bytes, which does not fit its shape")
    return Entry(tuple(shape), (Piece(file, base + start, count, dtype),))


def read_json(path: Path) -> dict[str, Any]:
    file = File.at(path)
    if file.size > MAX_HEADER_BYTES:
        raise KilnError(f"{path} has {file.size:,} bytes, too many for a config. {AGAIN}")
    text = start_of(file, file.size)
    if text.startswith(_LFS):
        raise KilnError(f"{path} is {_SIGNATURES[_LFS]}")
    try:
        value = json.loads(text)
    except (ValueError, RecursionError) as error:
        raise KilnError(f"{path} is not valid JSON ({error}). {AGAIN}") from error
    if not isinstance(value, dict):
        raise KilnError(f"{path} does not hold a JSON object. {AGAIN}")
    return value
