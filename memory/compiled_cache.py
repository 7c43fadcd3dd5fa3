"""torch.compile's kernels, kept in the cache folder. Its own cache is under /tmp, which a restart empties."""

import functools
import sys
from pathlib import Path

import torch

from .. import files, libraries, settings
from ..engine.progress import log
from ..loaders.component import digest

_saved = {"bytes": 0}


def _path() -> Path:
    about = digest(settings.VERSION, sys.version, *map(libraries.version, ("torch", "triton")))
    return settings.cache_dir() / "kernels" / f"compiled-{about}.bin"


@functools.cache
def load() -> None:
    """Before the first kernel is compiled."""
    try:
        if _path().exists():
            torch.compiler.load_cache_artifacts(data := _path().read_bytes())
            _saved["bytes"] = len(data)
    except Exception as error:  # a damaged entry can raise anything
        log.warning("H3 Kiln: %s cannot be used (%s), so the kernels are compiled again.", _path(), error)


def save() -> None:
    """All that this process has compiled or used, once that is more than the file holds."""
    data, _ = torch.compiler.save_cache_artifacts() or (b"", None)
    if len(data) > _saved["bytes"]:
        _saved["bytes"] = len(data)
        try:
            _path().parent.mkdir(parents=True, exist_ok=True)
            files.write_bytes(_path(), data)
        except OSError as error:
            log.info("H3 Kiln: the compiled kernels cannot be saved: %s", error)
