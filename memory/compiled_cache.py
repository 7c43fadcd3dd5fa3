"""Keeping compiled kernels in the cache folder. torch's own folder is under /tmp, which a restart empties."""

import contextlib
import os
import tempfile
from collections.abc import Iterator
from pathlib import Path

from .. import settings
from ..engine.progress import log

FOLDERS = {"TORCHINDUCTOR_CACHE_DIR": "inductor", "TRITON_CACHE_DIR": "triton"}


def folder() -> Path:
    return settings.cache_dir().absolute() / "kernels"


@contextlib.contextmanager
def in_use() -> Iterator[None]:
    """Points torch's compiler and Triton at the folder for the block. Other node packs keep their own afterwards."""
    try:
        folder().mkdir(parents=True, exist_ok=True)
        tempfile.TemporaryFile(dir=folder()).close()
    except OSError as error:
        log.info("H3 Kiln: compiled kernels cannot be kept in %s: %s", folder(), error)
        ours = {}
    else:
        ours = {variable: str(folder() / name) for variable, name in FOLDERS.items()}
    theirs = {variable: os.environ.get(variable) for variable in ours}
    os.environ.update(ours)
    try:
        yield
    finally:
        for variable, value in theirs.items():
            if value is None:
                os.environ.pop(variable, None)
            else:
                os.environ[variable] = value
