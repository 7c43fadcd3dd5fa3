"""A GGUF file's header, in the terms of a safetensors one. No weight is touched.

The gguf package's reader believes every length, so one damaged byte can take all memory, and it makes several arrays
for each word of a vocabulary. This one checks each length against what is left, and skips what it does not need.
"""

import math
import struct
from dataclasses import dataclass
from typing import BinaryIO

import torch

from ...engine.formats import Marker
from ...engine.formats.gguf import TYPES
from ...errors import KilnError
from ..safetensors.header import (
    AGAIN,
    DTYPES,
    MAX_SIDES,
    Catalogue,
    Entry,
    File,
    Header,
    Piece,
    check_count,
    is_shape,
    start_of,
)
from .layers import decoding_entry

MAGIC = b"GGUF"
MAX_FIELDS = 10_000
MAX_HEADER_BYTES = 32 * 2**20  # Qwen's vocabulary and merges take 6 MB
MAX_WORDS = 2_000_000  # in all lists of texts together. Qwen's have 0.3 million.
_VERSIONS = (2, 3)
_ALIGNMENT = 32  # of the tensors, unless the file states another
_ORIGINAL_SHAPE = "comfy.gguf.orig_shape."  # ComfyUI's converter reshapes tensors to fit the blocks

# A field's types by their numbers: struct's codes for the numbers, and the two others.
_NUMBERS = {0: "B", 1: "b", 2: "H", 3: "h", 4: "I", 5: "i", 6: "f", 7: "?", 10: "Q", 11: "q", 12: "d"}
_TEXT = 8
_ARRAY = 9

Value = int | float | str | list[int] | None  # None for a list that was skipped


class _Damaged(Exception):
    """The header contradicts itself or the file's size."""


class _Cursor:
    """Reads a header's values in order, and never past the file's end or the limit on a header."""

    def __init__(self, stream: BinaryIO, size: int) -> None:
        self.stream = stream
        self.position = 0
        self.end = min(size, MAX_HEADER_BYTES)
        self.words_left = MAX_WORDS

    def take(self, count: int) -> bytes:
        if count > self.end - self.position:
            raise _Damaged(f"its header asks for {count:,} bytes at byte {self.position:,}")
        self.position += count
        return self.stream.read(count)

    def number(self, code: str) -> int:
        return struct.unpack(f"<{code}", self.take(struct.calcsize(f"<{code}")))[0]

    def text(self) -> str:
        return self.take(self.number("Q")).decode(errors="replace")

    def value(self) -> Value:
        kind = self.number("I")
        if kind == _TEXT:
            return self.text()
        if kind == _ARRAY:
            return self._array()
        return self.number(_code_of(kind))

    def _array(self) -> list[int] | None:
        """Only a list as short as a shape is kept."""
        kind = self.number("I")
        count = self.number("Q")
        if kind == _TEXT:
            self._skip_texts(count)
            return None
        code = _code_of(kind)
        data = self.take(count * struct.calcsize(f"<{code}"))
        return list(struct.unpack(f"<{count}{code}", data)) if count <= MAX_SIDES else None

    def _skip_texts(self, count: int) -> None:
        if count > self.words_left:
            raise _Damaged(f"it has a list of {count:,} texts")
        self.words_left -= count
        for _ in range(count):
            self.take(int.from_bytes(self.take(8), "little"))


def _code_of(kind: int) -> str:
    if kind not in _NUMBERS:
        raise _Damaged(f"a field has the unknown type {kind}")
    return _NUMBERS[kind]


@dataclass(frozen=True)
class _Listed:
    """A tensor as the header lists it."""

    name: str
    sides: list[int]  # in torch's order
    kind: int
    offset: int  # from the start of the data

    @classmethod
    def read(cls, cursor: _Cursor) -> "_Listed":
        name = cursor.text()
        count = cursor.number("I")
        if count > MAX_SIDES:
            raise _Damaged(f"{name!r:.100} has {count:,} sides")
        sides = [cursor.number("Q") for _ in range(count)]
        return cls(name, sides[::-1], kind=cursor.number("I"), offset=cursor.number("Q"))


def is_gguf(file: File) -> bool:
    return start_of(file, len(MAGIC)) == MAGIC


def read_gguf(file: File) -> Header:
    """The file's tensors, with a marker for each quantised matrix. Its metadata holds the fields that are no lists."""
    if not is_gguf(file):
        raise KilnError(f"{file.path} is not a GGUF file. {AGAIN}")
    try:
        with file.path.open("rb") as stream:
            cursor = _Cursor(stream, file.size)
            fields, listed = _read_lists(cursor, file)
        tensors, markers = _catalogue(file, fields, listed, cursor.position)
    except _Damaged as error:
        raise KilnError(f"{file.path} is cut off or damaged: {error}. {AGAIN}") from None
    metadata = {name: str(value) for name, value in fields.items() if isinstance(value, int | float | str)}
    if metadata.get("split.count", "1") not in ("0", "1"):
        raise KilnError(f"{file.path} is one part of a split GGUF. Join the parts with `llama-gguf-split --merge`.")
    return Header(file, tensors, metadata, markers)


def _read_lists(cursor: _Cursor, file: File) -> tuple[dict[str, Value], list[_Listed]]:
    cursor.take(len(MAGIC))
    version = cursor.number("I")
    if version not in _VERSIONS:
        raise KilnError(
            f"{file.path} says that it is in GGUF's version {version}, and H3 Kiln reads 2 and 3 in little-endian "
            "order. Use another file, or download this one again."
        )
    tensor_count = cursor.number("Q")
    field_count = cursor.number("Q")
    check_count(file.path, tensor_count)
    if field_count > MAX_FIELDS:
        raise KilnError(f"{file.path} lists {field_count:,} fields; the limit is {MAX_FIELDS:,}. Choose another file.")
    fields = {}
    for _ in range(field_count):
        name = cursor.text()
        fields[name] = cursor.value()
    return fields, [_Listed.read(cursor) for _ in range(tensor_count)]


def _catalogue(
    file: File, fields: dict[str, Value], listed: list[_Listed], header_end: int
) -> tuple[Catalogue, dict[str, Marker]]:
    alignment = fields.get("general.alignment", _ALIGNMENT)
    if not isinstance(alignment, int) or alignment < 1:
        raise _Damaged("its alignment is no positive whole number")
    start = header_end + -header_end % alignment
    tensors: Catalogue = {}
    markers: dict[str, Marker] = {}
    end = start
    for tensor in sorted(listed, key=lambda tensor: tensor.offset):
        if tensor.name in tensors:
            raise _Damaged(f"it lists {tensor.name!r:.100} twice")
        shape = _shape_of(tensor, fields)
        piece, marker = _stored(file, tensor, start + tensor.offset)
        if piece.offset < end or piece.offset + piece.nbytes > file.size:
            raise _Damaged(f"{tensor.name!r:.100} overlaps another tensor or the file's end")
        end = piece.offset + piece.nbytes
        if marker is None:
            tensors[tensor.name] = Entry(shape, (piece,))
            continue
        values, nbytes = marker["block"]
        if len(shape) == 2 and shape[1] % values == 0 and tensor.name.endswith(".weight"):
            tensors[tensor.name] = Entry((shape[0], shape[1] // values * nbytes), (piece,))
            markers[tensor.name.removesuffix(".weight")] = marker
        else:  # its blocks run across its rows, so it cannot stay packed
            blocks = Entry((piece.count // nbytes, nbytes), (piece,))
            tensors[tensor.name] = decoding_entry({"weight": blocks}, marker, shape)
    return tensors, markers


def _shape_of(tensor: _Listed, fields: dict[str, Value]) -> tuple[int, ...]:
    shape = fields.get(_ORIGINAL_SHAPE + tensor.name, tensor.sides)
    if not isinstance(shape, list) or not is_shape(shape) or math.prod(shape) != math.prod(tensor.sides):
        raise _Damaged(f"{tensor.name!r:.100} has an impossible shape")
    return tuple(shape)


def _stored(file: File, tensor: _Listed, offset: int) -> tuple[Piece, Marker | None]:
    """The tensor's bytes and, if it is quantised, how."""
    from gguf import GGML_QUANT_SIZES, GGMLQuantizationType

    known = tensor.kind in GGML_QUANT_SIZES
    kind = GGMLQuantizationType(tensor.kind).name if known else f"type {tensor.kind}"
    count = math.prod(tensor.sides)
    if kind in DTYPES:  # the plain types have the same names in both formats
        return Piece(file, offset, count, DTYPES[kind]), None
    if kind not in TYPES:
        raise KilnError(
            f"{file.path} stores {tensor.name:.100} as {kind}. H3 Kiln decodes {', '.join(TYPES)}: use a file in those."
        )
    values, nbytes = GGML_QUANT_SIZES[GGMLQuantizationType(tensor.kind)]
    if count % values:
        raise _Damaged(f"{tensor.name!r:.100} does not fill whole blocks")
    marker = {"format": "gguf", "type": kind, "block": (values, nbytes)}
    return Piece(file, offset, count // values * nbytes, torch.uint8), marker
