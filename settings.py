"""The environment variables, read when they are needed."""

import math
import os
from collections.abc import Mapping, Sequence
from pathlib import Path

from .errors import SettingError

VERSION = "0.3.0"
DEFAULT_CACHE_GB = 60


def number(name: str, meaning: str, lowest: float = 0, highest: float = 1e9, whole: bool = False) -> float | None:
    """None if the variable is unset or empty. `meaning` completes "Set it to"."""
    if not (text := os.environ.get(name, "").strip()):
        return None
    try:
        value = float(text)
    except ValueError:
        value = math.nan
    if not lowest <= value <= highest or (whole and not value.is_integer()):
        raise SettingError(f"{name} is {text!r}. Set it to {meaning}, or unset it.")
    return value


def _gigabytes(name: str) -> int | None:
    value = number(name, "a number of gigabytes, such as 60 or 0.5")
    return None if value is None else int(value * 1e9)


def memory_cap() -> int | None:
    return _gigabytes("H3_KILN_MEMORY_GB")


def cache_bound() -> int:
    bound = _gigabytes("H3_KILN_CACHE_GB")
    return DEFAULT_CACHE_GB * 10**9 if bound is None else bound


def cache_dir() -> Path:
    if chosen := os.environ.get("H3_KILN_CACHE_DIR"):
        return Path(chosen).expanduser()
    return Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache") / "h3-kiln"


def api_key() -> str:
    return os.environ.get("H3_KILN_API_KEY", "").strip()


def cluster_timeout() -> float:
    """Seconds without progress after which a worker counts as hung."""
    return number("H3_KILN_CLUSTER_TIMEOUT", "a number of seconds, 1 or more", 1) or 180


def idle_seconds() -> float | None:
    """How long without work before the weights are freed."""
    return number("H3_KILN_IDLE_SECONDS", "a number of seconds, such as 600", highest=1e6)


def forced_kernels(choices: Mapping[str, Sequence[str]]) -> dict[str, str]:
    """The kernels that H3_KILN_KERNELS names, by slot. `choices` are each slot's candidates."""
    items = [item for item in os.environ.get("H3_KILN_KERNELS", "").split(",") if item.strip()]
    pairs = [item.partition("=") for item in items]
    wanted = {name.strip(): value.strip() for name, _, value in pairs}
    for name, value in wanted.items():
        if value not in choices.get(name, ()):
            known = ", ".join(f"{slot}={'|'.join(values)}" for slot, values in choices.items())
            raise SettingError(
                f"H3_KILN_KERNELS has {name}={value}. Unset it, or give any of these with commas between: {known}."
            )
    return wanted


def check() -> None:
    """Refuses any numeric variable that is wrong, before work starts."""
    for read in (memory_cap, cache_bound, cluster_timeout, idle_seconds):
        read()
