"""The SHA-256 that a file should have, and the one that it has."""

import hashlib
import os
import re
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import NamedTuple

PUBLISHED = Path(__file__).with_suffix(".txt")
CHUNK_BYTES = 2**26


class PublishedFile(NamedTuple):
    checksum: str
    size: int
    name: str


def published() -> Iterator[PublishedFile]:
    for line in PUBLISHED.read_text().splitlines():
        if not line.startswith("#"):
            checksum, size, name = line.split()
            yield PublishedFile(checksum, int(size), name)


def expected(path: Path) -> str | None:
    """The file's checksum from the Hub's own record of the download, or else from the published list."""
    words = [path.resolve().name]  # the Hub's cache names a file by its checksum
    for folder in path.parents[:2]:
        record = folder / ".cache/huggingface/download" / f"{path.relative_to(folder)}.metadata"
        if record.is_file():
            words += record.read_text().split()
    for word in words:
        if re.fullmatch("[0-9a-f]{64}", word):
            return word
    size = path.stat().st_size
    same_size = {file.name: file.checksum for file in published() if file.size == size}
    if len(same_size) == 1:  # a renamed file is still known by its size, unless several shards share it
        return same_size.popitem()[1]
    return same_size.get(path.name)


def measure(path: Path, digest: "hashlib._Hash", advance: Callable[[int], object] = int) -> str:
    """Feed the file to the digest, and give the result. `advance` is told each chunk's size."""
    with path.open("rb") as stream:
        while chunk := stream.read(CHUNK_BYTES):
            digest.update(chunk)
            advance(len(chunk))
            if hasattr(os, "posix_fadvise"):  # on unified memory, page cache left behind makes device allocations fail
                os.posix_fadvise(stream.fileno(), 0, stream.tell(), os.POSIX_FADV_DONTNEED)
    return digest.hexdigest()
