"""Safetensors headers: where each tensor lies, checked before anything is trusted or allocated.

safetensors' own reader maps the file and keeps the offsets to itself, and direct reads need them.
"""

import functools
import json
import math
import os
import stat
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any

import torch

from ...engine.chunks import quantising_chunks
from ...engine.formats import Marker
from ...errors import KilnError

LENGTH_BYTES = 8  # a file starts with its header's length
MAX_HEADER_BYTES = 16 * 2**20
MAX_TENSORS = 50_000
MAX_SIDES = 8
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
SUPPORTED = "bf16, fp16, fp32, fp8, mxfp8, int8, w3a8 to w6a8, w4a4, nvfp4, nf4 or GGUF"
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
        """The file as it is now. One that is missing or is no plain file is an error."""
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
    def real_path(self) -> str:
        return os.path.realpath(self.path)

    @property
    def identity(self) -> tuple[str, int, int, int]:
        """The same through every link, and after a restart."""
        return self.real_path, self.size, self.mtime_ns, self.ctime_ns


@dataclass(frozen=True, eq=False)
class Packed:
    """A tensor that is stored in another form, such as quantised, and is decoded to bf16 as it is read."""

    stored: "Catalogue"
    decode: Callable[[dict[str, torch.Tensor]], torch.Tensor]
    count: int

    def entry(self, shape: tuple[int, ...]) -> "Entry":
        """The decoded tensor, to be read like any other."""
        return Entry(shape, (Piece(self.stored["weight"].file, 0, self.count, torch.bfloat16, self),))

    @property
    def scratch(self) -> int:
        """What decoding holds: the stored form, the decoded one, and the temporaries of one chunk."""
        stored = sum(entry.nbytes for entry in self.stored.values())
        chunk = next(quantising_chunks((max(self.count, 1), 1), "cuda")).stop
        return stored + 2 * self.count + 24 * chunk


@dataclass(frozen=True)
class Piece:
    """A run of values in a file."""

    file: File
    offset: int
    count: int
    dtype: torch.dtype
    packed: Packed | None = None  # `offset` is then within its decoded values

    @property
    def nbytes(self) -> int:
        return self.count * self.dtype.itemsize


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

    @property
    def scratch(self) -> int:
        """What reading it needs beyond the result."""
        return max((piece.packed.scratch for piece in self.pieces if piece.packed), default=0)

    def rows(self, start: int, stop: int) -> "Entry":
        width = math.prod(self.shape[1:])
        pieces = []
        seen = 0
        for piece in self.pieces:
            first = max(start * width - seen, 0)
            last = min(stop * width - seen, piece.count)
            if first < last:
                pieces.append(replace(piece, offset=piece.offset + first * piece.dtype.itemsize, count=last - first))
            seen += piece.count
        return Entry((stop - start, *self.shape[1:]), tuple(pieces))

    def halves_swapped(self) -> "Entry":
        """Turns [gate; value] rows into [value; gate], and back."""
        count = self.shape[0]
        return concat([self.rows(count // 2, count), self.rows(0, count // 2)])


Catalogue = dict[str, Entry]


def concat(entries: Sequence[Entry]) -> Entry:
    """Their rows, one after the other."""
    shape = (sum(entry.shape[0] for entry in entries), *entries[0].shape[1:])
    return Entry(shape, tuple(piece for entry in entries for piece in entry.pieces))


@dataclass(frozen=True)
class Header:
    file: File
    tensors: Catalogue
    metadata: dict[str, str]
    markers: Mapping[str, Marker] = field(default_factory=dict)  # by layer, where the header says how it is quantised


def start_of(file: File, count: int) -> bytes:
    """The file's first bytes."""
    try:
        with file.path.open("rb") as stream:
            return stream.read(count)
    except OSError as error:
        raise KilnError(f"{file.path} cannot be read ({error.strerror}). Check its permissions.") from error


def check_count(path: Path, listed: int) -> None:
    """Refuse a header that lists more tensors than any model has."""
    if listed > MAX_TENSORS:
        raise KilnError(f"{path} lists {listed:,} tensors; the limit is {MAX_TENSORS:,}. Choose another file.")


def read_header(path: Path) -> Header:
    """A safetensors file's tensors and metadata. Every byte of the file must be accounted for."""
    file = File.at(path)
    text = _header_text(file)
    base = LENGTH_BYTES + len(text)
    # Counted before parsing, which would take a second. In a name or in metadata, the quotes would be escaped.
    check_count(path, text.count(b'"data_offsets"'))
    try:
        described = json.loads(text)
        stated = described.pop("__metadata__", None) or {}
        metadata = {key: str(value) for key, value in stated.items()}
        check_count(path, len(described))  # JSON has other spellings of that key
        tensors = {name: _entry(file, base, name, spec) for name, spec in described.items()}
        end = _end_of(tensors, base)
    except KilnError:
        raise
    except (ValueError, TypeError, KeyError, AttributeError, RecursionError) as error:
        raise KilnError(f"{path} has a damaged header ({str(error)[:200]}). {AGAIN}") from error
    if end > file.size:
        raise KilnError(f"{path} is cut off: it has {file.size:,} of {end:,} bytes. {AGAIN}")
    if end < file.size:
        raise KilnError(f"{path} is damaged: it has {file.size:,} bytes, and its header accounts for {end:,}. {AGAIN}")
    return Header(file, tensors, metadata)


def _header_text(file: File) -> bytes:
    """The header's JSON. A file of another kind is told what it is."""
    path = file.path
    if file.size == 0:
        raise KilnError(f"{path} is empty. {AGAIN}")
    start = start_of(file, 64)
    length = int.from_bytes(start[:LENGTH_BYTES], "little")
    is_json = start[LENGTH_BYTES:].startswith(b"{")
    if not is_json or length > MAX_HEADER_BYTES:
        for signature, what in _SIGNATURES.items():
            if start.startswith(signature):
                raise KilnError(f"{path} is {what}")
        if is_json:
            raise KilnError(f"{path} claims a header of {length:,} bytes; the limit is {MAX_HEADER_BYTES:,}. {AGAIN}")
        raise KilnError(f"{path} is not a safetensors file, or is cut off or damaged. {AGAIN}")
    if LENGTH_BYTES + length > file.size:
        raise KilnError(f"{path} is cut off inside its header, at {file.size:,} bytes. {AGAIN}")
    return start_of(file, LENGTH_BYTES + length)[LENGTH_BYTES:]


def _end_of(tensors: Catalogue, start: int) -> int:
    """Where the last tensor ends. They must follow each other from `start`."""
    pieces = [entry.pieces[0] for entry in tensors.values()]
    end = start
    for piece in sorted(pieces, key=lambda piece: (piece.offset, piece.count)):
        if piece.offset != end:
            raise ValueError("its tensors overlap or leave a gap")
        end += piece.nbytes
    return end


def _entry(file: File, base: int, name: str, spec: Mapping[str, Any]) -> Entry:
    name = name[:100]
    shape = spec["shape"]
    start, stop = spec["data_offsets"]
    if spec["dtype"] not in DTYPES:
        raise KilnError(
            f"{file.path} stores {name} as {spec['dtype']!s:.20}, a type that H3 Kiln does not read. Use a file in "
            f"{SUPPORTED}."
        )
    if not is_shape(shape) or not _is_size(start) or not _is_size(stop):
        raise ValueError(f"{name} has an impossible shape or offset")
    piece = Piece(file, base + start, math.prod(shape), DTYPES[spec["dtype"]])
    if stop - start != piece.nbytes:
        raise ValueError(f"{name} has {stop - start} bytes, which does not fit its shape")
    return Entry(tuple(shape), (piece,))


def _is_size(value: object) -> bool:
    return type(value) is int and 0 <= value < 2**62


def is_shape(shape: object) -> bool:
    """Whether torch can make a tensor with these sides."""
    if not isinstance(shape, list) or len(shape) > MAX_SIDES or not all(map(_is_size, shape)):
        return False
    # torch overflows on the strides even when one side is 0.
    return math.prod(side for side in shape if side) < 2**56


def read_json(path: Path) -> dict[str, Any]:
    """A config. A fault names the file."""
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
