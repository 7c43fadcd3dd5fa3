"""The heavy libraries are imported on first use, so that a broken one is named when a node runs."""

import contextlib
import functools
import importlib
import logging
import sys
import threading
from collections.abc import Iterator
from importlib import metadata
from typing import Any

from .errors import KilnError

LOWEST = {"diffusers": "0.43", "transformers": "5.5", "bitsandbytes": "0.49"}
_NEEDED = {
    "huggingface_hub": ("HfApi",),
    "transformers": ("Qwen3VLModel", "Qwen2Tokenizer", "Qwen2VLImageProcessor"),
    "diffusers": ("MiniMaxH3ImageTransformer2DModel", "AutoencoderKLMiniMaxH3Image", "MiniMaxH3ImageBlocks"),
    "bitsandbytes": ("matmul_4bit",),
}
_importing = threading.RLock()  # a health check and a prompt may both come first


@functools.cache
def version(name: str) -> str:
    try:
        return metadata.version(name)
    except metadata.PackageNotFoundError:
        return "not installed"


@contextlib.contextmanager
def _offline() -> Iterator[None]:
    """On some CPUs, importing bitsandbytes asks the Hub for a kernel."""
    from huggingface_hub import constants

    before, constants.HF_HUB_OFFLINE = constants.HF_HUB_OFFLINE, True
    # Its complaints about that would only mislead: it has a kernel of its own.
    loggers = {log: log.level for log in map(logging.getLogger, ("bitsandbytes.backends.cpu.ops", "kernels"))}
    for log in loggers:
        log.setLevel(logging.ERROR)
    try:
        yield
    finally:
        constants.HF_HUB_OFFLINE = before
        for log, level in loggers.items():
            log.setLevel(level)


def _fault(name: str, what: str, flags: str = "--upgrade") -> KilnError:
    wanted = f"{name}>={LOWEST[name]}" if name in LOWEST else name
    return KilnError(
        f'H3 Kiln needs {wanted}, but {name} {what}. Run `"{sys.executable}" -m pip install {flags} "{wanted}"`, '
        "then restart."
    )


def _import(name: str) -> Any:
    from packaging.version import Version

    try:
        # diffusers would keep the offline flag that it saw on import, for every node pack in the process.
        with _importing, _offline() if name == "bitsandbytes" else contextlib.nullcontext():
            module = importlib.import_module(name)
            found = getattr(module, "__version__", "0")
            if Version(found).release < Version(LOWEST.get(name, "0")).release:
                raise _fault(name, f"{found} is installed")
            for needed in _NEEDED[name]:
                getattr(module, needed)
    except KilnError:
        raise
    except Exception as error:  # a broken native library can raise anything
        if isinstance(error, ModuleNotFoundError) and error.name == name:
            raise _fault(name, "is not installed") from error
        why = f"fails to import ({type(error).__name__}: {error})"
        raise _fault(name, why, "--upgrade --force-reinstall --no-deps") from error
    return module


@functools.cache
def bitsandbytes() -> Any:
    return _import("bitsandbytes")


@functools.cache
def require() -> None:
    """Call this before importing any module that uses diffusers or transformers."""
    with _importing:
        _import("huggingface_hub")
        try:
            bitsandbytes()
            broken = False
        except KilnError:
            broken = "bitsandbytes" not in sys.modules
        if broken:
            # Only nf4 needs it, but diffusers would import it and fail too.
            sys.modules["bitsandbytes"] = None  # type: ignore[assignment]
        try:
            _import("transformers")
            _import("diffusers")
        finally:
            if broken:
                del sys.modules["bitsandbytes"]
