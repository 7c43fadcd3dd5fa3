"""The user's own kernel settings: what `h3-kiln tune` chose, and the candidates that crashed a device.

They decide a picture's last bits, so they are kept outside the cache, which may be deleted at any time.
"""

import contextlib
import functools
import importlib.metadata
import json
import os
import platform
from collections.abc import Mapping
from pathlib import Path

import torch

from .. import files, settings
from ..engine.kernels.table import Target
from ..errors import SettingError

LIBRARIES = ("torch", "triton", "triton-windows", "comfy-kitchen")
# These slots hold for every model on a device, so that all the ways to a picture decode it alike.
DEVICE_SLOTS = ("dense", "sdpa", "vae")
Sections = dict[str, dict[str, str]]


def path() -> Path:
    return Path(os.environ.get("XDG_CONFIG_HOME") or Path.home() / ".config") / "h3-kiln" / "kernels.json"


@functools.cache
def versions() -> dict[str, str]:
    """Of the libraries that kernels come from."""
    found = {}
    for name in LIBRARIES:
        with contextlib.suppress(importlib.metadata.PackageNotFoundError):
            found[name] = importlib.metadata.version(name)
    return found | {"torch": str(torch.__version__), "cuda": str(torch.version.cuda)}


def device_name(device: torch.device) -> str:
    """The device's model, and what decides its kernels."""
    if device.type == "cuda":
        major, minor = torch.cuda.get_device_capability(device)
        return f"{torch.cuda.get_device_name(device)} (sm_{major}{minor})"
    if device.type != "cpu":
        return f"{device.type} on {_processor()}"
    # A cloud's processors share one name, and differ in their instructions.
    if limit := os.environ.get("ONEDNN_MAX_CPU_ISA"):
        extras = [f"oneDNN held to {limit}"]
    else:
        known = ("amx_tile", "avx512_bf16", "vnni")
        extras = [extra for extra in known if getattr(torch.cpu, f"_is_{extra}_supported", bool)()]
    return f"{_processor()} ({', '.join([torch.backends.cpu.get_cpu_capability(), *extras])})"


@functools.cache
def _processor() -> str:
    with contextlib.suppress(OSError), open("/proc/cpuinfo") as lines:
        for line in lines:
            if line.startswith("model name"):
                return line.partition(":")[2].strip()
    return platform.processor() or platform.machine()


def tuned(target: Target) -> dict[str, str]:
    """By slot, the winners of `h3-kiln tune`."""
    sections = _read()
    return sections.get(_device_section(target), {}) | sections.get(_model_section(target), {})


def keep_tuned(target: Target, winners: Mapping[str, str | None]) -> None:
    """None leaves a slot to the table again."""
    sections = _read()
    for slot, name in winners.items():
        section = _device_section(target) if slot in DEVICE_SLOTS else _model_section(target)
        if name is None:
            sections.get(section, {}).pop(slot, None)
        else:
            sections.setdefault(section, {})[slot] = name
    _write(sections)


def crashes(device: torch.device) -> dict[str, str]:
    """By `crash_label`, what each candidate did that crashed this device. Other versions of the libraries try again."""
    return _read().get(_crash_section(device), {})


def crash_label(target: Target, slot: str, name: str) -> str:
    """A matmul is another kernel in each precision."""
    if slot in ("matmul", "epilogue", "tiling"):
        return f"{slot}={name} for {target.precision}"
    return f"{slot}={name}"


def keep_crash(device: torch.device, label: str, fault: str) -> None:
    sections = _read()
    sections.setdefault(_crash_section(device), {})[label] = fault
    _write(sections)


def reset() -> bool:
    """Deletes all these settings, and says whether there were any."""
    existed = path().exists()
    path().unlink(missing_ok=True)
    return existed


def _device_section(target: Target) -> str:
    return f"tuned: {device_name(target.device)}"


def _model_section(target: Target) -> str:
    parts = [_device_section(target), target.precision]
    if config := target.transformer:
        parts.append(f"widths {config.hidden_size}/{config.inner_dim}/{config.ffn_dim}")
    if target.lora:
        parts.append("LoRA")
    return ", ".join(parts)


def _crash_section(device: torch.device) -> str:
    libraries = (f"{name} {version}" for name, version in versions().items())
    return f"crashed: {device_name(device)}, H3 Kiln {settings.VERSION}, {', '.join(libraries)}"


def _read() -> Sections:
    try:
        sections = json.loads(path().read_bytes())
    except (FileNotFoundError, NotADirectoryError):
        return {}
    except (OSError, ValueError, RecursionError) as error:
        raise _unreadable(str(error)) from error
    if not isinstance(sections, dict) or not all(map(_is_section, sections.values())):
        raise _unreadable("it holds something other than sections of names")
    return sections


def _is_section(section: object) -> bool:
    return isinstance(section, dict) and all(isinstance(value, str) for value in section.values())


def _unreadable(why: str) -> SettingError:
    return SettingError(f"The kernel settings in {path()} cannot be read ({why}). Run `h3-kiln tune --reset`.")


def _write(sections: Sections) -> None:
    path().parent.mkdir(parents=True, exist_ok=True)
    files.write_bytes(path(), json.dumps(sections, indent=2).encode() + b"\n", sync=True)
