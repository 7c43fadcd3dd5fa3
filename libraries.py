"""The heavy libraries are imported on first use, so that a broken one is named when a node runs."""

import contextlib
import functools
import gc
import importlib
import logging
import sys
import threading
from collections.abc import Iterator
from importlib import metadata
from types import ModuleType

from .errors import KilnError

LOWEST = {"diffusers": "0.43", "transformers": "5.5", "bitsandbytes": "0.49"}
_NEEDED = {
    "huggingface_hub": ("HfApi",),
    "transformers": ("Qwen3VLModel", "Qwen2Tokenizer", "Qwen2VLImageProcessor"),
    "diffusers": ("MiniMaxH3ImageTransformer2DModel", "AutoencoderKLMiniMaxH3Image", "MiniMaxH3ImageBlocks"),
    "bitsandbytes": ("matmul_4bit",),
}
_import_lock = threading.RLock()  # a health check and a prompt may both come first
_owns_process = False


@functools.cache
def version(name: str) -> str:
    try:
        return metadata.version(name)
    except metadata.PackageNotFoundError:
        return "not installed"


def own_the_process() -> None:
    """Says that no other program runs in this process, which allows two savings at the start.

    diffusers and transformers need not know of bitsandbytes, which takes seconds to import and which only an nf4
    encoder needs. And `importing` may change how garbage is collected.
    """
    global _owns_process
    _owns_process = True


@contextlib.contextmanager
def importing() -> Iterator[None]:
    """For large imports, which spend a fifth of their time collecting garbage among objects that all stay.

    Use it only before any weight is read: what exists at its end is never collected.
    """
    if not _owns_process or not gc.isenabled():
        yield
        return
    gc.disable()
    try:
        yield
    finally:
        gc.freeze()  # so that later collections pass over them too
        gc.enable()


@functools.cache
def require() -> None:
    """Call this before importing any module that uses diffusers or transformers."""
    with _import_lock, importing():
        _import("huggingface_hub")
        # A broken bitsandbytes would take diffusers down with it.
        unwanted = _owns_process or not _bitsandbytes_works()
        with _hidden("bitsandbytes") if unwanted else contextlib.nullcontext():
            _import("transformers")
            _import("diffusers")


@functools.cache
def bitsandbytes() -> ModuleType:
    with _import_lock, _offline():
        return _import("bitsandbytes")


def _bitsandbytes_works() -> bool:
    try:
        bitsandbytes()
    except KilnError:
        return False
    return True


@contextlib.contextmanager
def _hidden(name: str) -> Iterator[None]:
    """Libraries that are imported in the block take that one not to be installed, unless it is imported already."""
    if name in sys.modules:
        yield
        return
    sys.modules[name] = None  # type: ignore[assignment]
    try:
        yield
    finally:
        del sys.modules[name]


@contextlib.contextmanager
def _offline() -> Iterator[None]:
    """On some CPUs, importing bitsandbytes asks the Hub for a kernel.

    No other library is imported so: diffusers would keep the flag that it saw, for every node pack in the process.
    """
    from huggingface_hub import constants

    was_offline = constants.HF_HUB_OFFLINE
    constants.HF_HUB_OFFLINE = True
    # Its complaints about that would only mislead: it has a kernel of its own.
    loggers = [logging.getLogger("bitsandbytes.backends.cpu.ops"), logging.getLogger("kernels")]
    levels = [logger.level for logger in loggers]
    for logger in loggers:
        logger.setLevel(logging.ERROR)
    try:
        yield
    finally:
        constants.HF_HUB_OFFLINE = was_offline
        for logger, level in zip(loggers, levels, strict=True):
            logger.setLevel(level)


def _import(name: str) -> ModuleType:
    """The library with the parts that the pack uses, or an error that says how to mend it."""
    from packaging.version import Version

    try:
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


def _fault(name: str, what: str, flags: str = "--upgrade") -> KilnError:
    wanted = f"{name}>={LOWEST[name]}" if name in LOWEST else name
    return KilnError(
        f'H3 Kiln needs {wanted}, but {name} {what}. Run `"{sys.executable}" -m pip install {flags} "{wanted}"`, '
        "then restart."
    )
