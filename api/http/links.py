"""The pictures behind the links that response_format=url gives."""

import asyncio
import functools
import secrets
import tempfile
from collections.abc import Callable
from pathlib import Path

KEPT_FILES = 200
KEPT_SECONDS = 3600


class Links:
    def __init__(self, scratch: Callable[[], Path | None]) -> None:
        self._scratch = scratch
        self._names: list[str] = []  # the oldest first

    @functools.cached_property
    def _folder(self) -> "tempfile.TemporaryDirectory[str]":
        # ComfyUI runs no clean-up when it is terminated, but it empties its own temporary folder at the next start.
        return tempfile.TemporaryDirectory(prefix="h3-kiln-files-", dir=self._scratch())

    def add(self, file: bytes, format: str) -> str:
        """Its name, which nobody can guess."""
        name = f"{secrets.token_hex(16)}.{format}"
        path = Path(self._folder.name, name)
        path.parent.mkdir(0o700, parents=True, exist_ok=True)  # a cleaner of temporary files may have removed it
        path.write_bytes(file)
        self._names.append(name)
        asyncio.get_running_loop().call_later(KEPT_SECONDS, self._remove, name)
        if len(self._names) > KEPT_FILES:
            self._remove(self._names[0])
        return name

    def find(self, name: str) -> Path | None:
        if name not in self._names:
            return None
        path = Path(self._folder.name, name)
        return path if path.exists() else None

    def _remove(self, name: str) -> None:
        if name in self._names:
            self._names.remove(name)
            Path(self._folder.name, name).unlink(missing_ok=True)
