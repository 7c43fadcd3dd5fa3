"""A large file in the making. It has a plain name, so that what a killed command leaves can be seen and taken up."""

import contextlib
from collections.abc import Iterator
from pathlib import Path

from filelock import FileLock, Timeout

from ..errors import KilnError

SUFFIX = ".incomplete"  # as in the Hugging Face cache. No loader lists such a file.
SPARE_BYTES = 2**28  # left free on the disk


@contextlib.contextmanager
def writing(partial: Path) -> Iterator[None]:
    """Keep other commands away from that partial file."""
    partial.parent.mkdir(parents=True, exist_ok=True)
    lock = FileLock(partial.with_name(f".{partial.name}.lock"))
    try:
        lock.acquire(blocking=False)
    except Timeout:
        raise KilnError(f"Another command is writing {partial}. Wait for it, or stop it.") from None
    try:
        yield
    finally:
        lock.release()
        with contextlib.suppress(OSError):
            Path(lock.lock_file).unlink()


def size_of(partial: Path) -> int:
    """0 if there is none."""
    return partial.stat().st_size if partial.exists() else 0
