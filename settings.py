"""The environment variables, read when they are needed."""

import math
import os
from pathlib import Path

from .errors import KilnError

DEFAULT_CACHE_GB = 60


def _gigabytes(name: str) -> int | None:
    text = os.environ.get(name, "").strip()
    if not text:
        return None
    try:
        value = float(text)
    except ValueError:
        value = math.nan
    if not 0 <= value < 1e9:
        raise KilnError(f"{name} is {text!r}. Set it to a number of gigabytes, such as 60 or 0.5, or unset it.")
    return int(value * 1e9)


def memory_cap() -> int | None:
    return _gigabytes("H3_KILN_MEMORY_GB")


def cache_bound() -> int:
    bound = _gigabytes("H3_KILN_CACHE_GB")
    return DEFAULT_CACHE_GB * 10**9 if bound is None else bound


def cache_dir() -> Path:
    if chosen := os.environ.get("H3_KILN_CACHE_DIR"):
        return Path(chosen).expanduser()
    return Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache") / "h3-kiln"
