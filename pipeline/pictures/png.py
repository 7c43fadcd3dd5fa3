"""A PNG's text chunks, changed without touching its pixels. Pillow could only compress them all again."""

import contextlib
import struct
import zlib
from collections.abc import Iterator, Mapping

SIGNATURE = b"\x89PNG\r\n\x1a\n"
LARGE_TEXT = 2**19


def _chunks(png: bytes) -> Iterator[tuple[bytes, memoryview]]:
    view, at = memoryview(png), len(SIGNATURE)
    while at + 8 <= len(png):
        length, kind = struct.unpack_from(">I4s", png, at)
        yield kind, view[at : at + length + 12]
        at += length + 12


def size(png: bytes) -> tuple[int, int]:
    return struct.unpack_from(">II", png, 16)


def with_text(png: bytes, texts: Mapping[str, str]) -> bytes:
    """With these texts, in ASCII, in place of its own."""
    header, *rest = (chunk for kind, chunk in _chunks(png) if kind not in (b"tEXt", b"iTXt", b"zTXt"))
    bodies = [f"tEXt{key}\0{text}".encode("latin-1", "backslashreplace") for key, text in texts.items()]
    added = [struct.pack(">I", len(body) - 4) + body + struct.pack(">I", zlib.crc32(body)) for body in bodies]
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
