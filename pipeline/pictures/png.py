"""What Pillow cannot do with a PNG: compress it on all cores, and change its texts without compressing it again."""

import contextlib
import os
import struct
import zlib
from collections.abc import Iterator, Mapping
from concurrent.futures import ThreadPoolExecutor

import numpy as np

SIGNATURE = b"\x89PNG\r\n\x1a\n"
LARGE_TEXT = 2**19
STRIP_ROWS, THREADS = 64, min(16, os.cpu_count() or 1)
_COLOUR_TYPES = {1: 0, 2: 4, 3: 2, 4: 6}  # by channels
_PAETH = 4


def _chunk(kind: bytes, data: bytes) -> bytes:
    return struct.pack(">I4s", len(data), kind) + data + struct.pack(">I", zlib.crc32(data, zlib.crc32(kind)))


def _filtered(pixels: np.ndarray, start: int) -> bytes:
    """A strip's rows, each less its Paeth prediction."""
    rows = pixels[max(start - 1, 0) : start + STRIP_ROWS].astype(np.int16)
    rows = np.pad(rows, ((int(start == 0), 0), (1, 0), (0, 0)))
    left, above, corner = rows[1:, :-1], rows[:-1, 1:], rows[:-1, :-1]
    by_left, by_above, by_corner = abs(above - corner), abs(left - corner), abs(left + above - 2 * corner)
    nearest = np.where(
        (by_left <= by_above) & (by_left <= by_corner), left, np.where(by_above <= by_corner, above, corner)
    )
    return np.pad(
        (rows[1:, 1:] - nearest).astype(np.uint8).reshape(len(left), -1), ((0, 0), (1, 0)), constant_values=_PAETH
    ).tobytes()


def encode(pixels: np.ndarray) -> bytes:
    """From [height, width, channels] uint8. The bytes do not depend on the number of cores."""

    def compress(start: int) -> tuple[bytes, bytes]:
        # Filtered pixels hold runs but few longer repeats, so run lengths alone are as small as zlib's default.
        raw, packer = _filtered(pixels, start), zlib.compressobj(1, wbits=-15, strategy=zlib.Z_RLE)
        ending = zlib.Z_FINISH if start + STRIP_ROWS >= height else zlib.Z_SYNC_FLUSH
        return raw, _chunk(b"IDAT", packer.compress(raw) + packer.flush(ending))

    (height, width, channels), checksum = pixels.shape, 1
    header = struct.pack(">IIBBBBB", width, height, 8, _COLOUR_TYPES[channels], 0, 0, 0)
    chunks = [SIGNATURE, _chunk(b"IHDR", header), _chunk(b"IDAT", b"\x78\x01")]
    with ThreadPoolExecutor(THREADS, "h3-kiln-png") as pool:
        for raw, chunk in pool.map(compress, range(0, height, STRIP_ROWS)):
            checksum = zlib.adler32(raw, checksum)
            chunks.append(chunk)
    return b"".join([*chunks, _chunk(b"IDAT", struct.pack(">I", checksum)), _chunk(b"IEND", b"")])


def _chunks(png: bytes) -> Iterator[tuple[bytes, memoryview]]:
    view, at = memoryview(png), len(SIGNATURE)
    while at + 8 <= len(png):
        length, kind = struct.unpack_from(">I4s", png, at)
        yield kind, view[at : at + length + 12]
        at += length + 12


def size(png: bytes) -> tuple[int, int]:
    return struct.unpack_from(">II", png, 16)


def with_text(png: bytes, texts: Mapping[str, str]) -> bytes:
    """With these texts, in Latin-1, in place of its own."""
    header, *rest = (chunk for kind, chunk in _chunks(png) if kind not in (b"tEXt", b"iTXt", b"zTXt"))
    added = [_chunk(b"tEXt", f"{key}\0{text}".encode("latin-1", "backslashreplace")) for key, text in texts.items()]
    return b"".join([SIGNATURE, header, *added, *rest])


def _is_large_text(kind: bytes, chunk: memoryview) -> bool:
    if kind not in (b"iTXt", b"zTXt"):
        return False
    text = bytes(chunk[8:-4]).partition(b"\0")[2]
    with contextlib.suppress(zlib.error):
        packed = text[1:] if kind == b"zTXt" else text[2:].split(b"\0", 2)[-1]
        return len(zlib.decompressobj().decompress(packed, LARGE_TEXT)) == LARGE_TEXT
    return False


def without_large_text(png: bytes) -> bytes:
    return b"".join([SIGNATURE, *(chunk for kind, chunk in _chunks(png) if not _is_large_text(kind, chunk))])
