"""A profile for Adobe RGB (1998). A camera's JPEG names that space in its EXIF, and embeds no profile."""

import functools
import struct

D50 = (0.96420, 1.0, 0.82491)
# The primaries as XYZ, adapted to D50, from the space's specification.
PRIMARIES = {
    b"rXYZ": (0.60974, 0.31111, 0.01947),
    b"gXYZ": (0.20528, 0.62567, 0.06087),
    b"bXYZ": (0.14919, 0.06322, 0.74457),
}
GAMMA = 563  # in 256ths
NAME = b"Compatible with Adobe RGB (1998)\0"
HEADER_BYTES = 128


@functools.cache
def profile() -> bytes:
    """An ICC version 2 display profile: three primaries and a gamma."""
    curve = struct.pack(">4s4xIH", b"curv", 1, GAMMA)
    tags = {
        b"desc": struct.pack(">4s4xI", b"desc", len(NAME)) + NAME + bytes(78),  # no Unicode or Mac name follows
        b"cprt": b"text\0\0\0\0No copyright\0",
        b"wtpt": b"XYZ \0\0\0\0" + _fixed(D50),
        **{name: b"XYZ \0\0\0\0" + _fixed(primary) for name, primary in PRIMARIES.items()},
        **dict.fromkeys((b"rTRC", b"gTRC", b"bTRC"), curve),
    }
    start = HEADER_BYTES + 4 + 12 * len(tags)
    table = struct.pack(">I", len(tags))
    body = b""
    for name, data in tags.items():
        table += struct.pack(">4sII", name, start + len(body), len(data))
        body += data + bytes(-len(data) % 4)
    header = struct.pack(">I4xI12s12x4s28x", start + len(body), 0x02100000, b"mntrRGB XYZ ", b"acsp") + _fixed(D50)
    return header.ljust(HEADER_BYTES, b"\0") + table + body


def _fixed(values: tuple[float, float, float]) -> bytes:
    return struct.pack(">3i", *(round(value * 2**16) for value in values))
