"""The SHA-256 that a file should have, and the one that it has."""

import hashlib
import os
import re
from collections.abc import Callable
from pathlib import Path

PUBLISHED = Path(__file__).with_suffix(".txt")


def expected(path: Path) -> str | None:
    """From the Hub's own record beside a download, or else from the published list."""
    records = (
        folder / ".cache/huggingface/download" / f"{path.relative_to(folder)}.metadata" for folder in path.parents[:2]
    )
    words = [
        path.resolve().name,
        *(word for record in records if record.is_file() for word in record.read_text().split()),
    ]
    if recorded := next((word for word in words if re.fullmatch("[0-9a-f]{64}", word)), None):
        return recorded
    rows = (line.split() for line in PUBLISHED.read_text().splitlines() if not line.startswith("#"))
    by_name = {name: checksum for checksum, size, name in rows if int(size) == path.stat().st_size}
    # A renamed file is still known by its size, unless several shards share it.
    return by_name.get(path.name) or (by_name.popitem()[1] if len(by_name) == 1 else None)


def measure(path: Path, digest: "hashlib._Hash", advance: Callable[[int], object] = int) -> str:
    with path.open("rb") as stream:
        while chunk := stream.read(2**26):
            digest.update(chunk)
            advance(len(chunk))
            if hasattr(os, "posix_fadvise"):  # on unified memory, page cache left behind makes device allocations fail
                os.posix_fadvise(stream.fileno(), 0, stream.tell(), os.POSIX_FADV_DONTNEED)
    return digest.hexdigest()
