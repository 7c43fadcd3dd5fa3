"""The sections of `h3-kiln doctor`. Any library may be the broken one, so this file imports none of them."""

import os
import platform
import shutil
from collections.abc import Iterator, Mapping

from ... import libraries, settings
from .findings import NOTE, OK, PROBLEM, WARNING, Finding, Findings, guarded

FROM_COMFYUI = ("torch", "torchvision", "numpy")
REQUIRED = (
    *libraries.LOWEST,
    "safetensors",
    "huggingface_hub",
    "aiohttp",
    "cachetools",
    "charset-normalizer",
    "filelock",
    "gguf",
    "httpx2",
    "packaging",
    "pillow",
    "pillow-heif",
    "prometheus-client",
    "psutil",
    "pydantic",
    "pyvips",
    "pyyaml",
    "regex",
    "scipy",
    "tqdm",
)
OPTIONAL = ("triton", "comfy-kitchen", "sageattention", "ray")


def examine(
    device_name: str | None, wanted: Mapping[str, object], server: str | None, kernels: bool
) -> Iterator[tuple[str, Findings]]:
    """Each section's title, and its findings, which are worked out as they are read. `wanted` are the model flags."""
    found = list(guarded(check_libraries()))
    yield "Libraries", iter(found)
    if any(finding.level == PROBLEM for finding in found):
        yield "All else", iter([Finding(NOTE, "Not checked until the libraries work.")])
        return
    from ...engine.devices import find_device
    from . import device_checks, model_checks, server_checks

    device = find_device(device_name)
    yield "Device", guarded(device_checks.check_device(device))
    yield "Caches", guarded(check_cache())
    yield "Models", guarded(model_checks.check_models(wanted))
    yield "What fits", guarded(model_checks.check_fit(device, wanted))
    yield "bitsandbytes", guarded(device_checks.check_nf4(device))
    if kernels:
        yield "Kernels", guarded(device_checks.check_kernels(device, model_checks.configs(wanted)))
    if server:
        yield "ComfyUI", guarded(server_checks.check_comfyui(server))


def check_libraries() -> Findings:
    yield Finding(OK, f"Python {platform.python_version()} on {platform.system()} {platform.machine()}")
    versions = {name: libraries.version(name) for name in (*FROM_COMFYUI, *REQUIRED)}
    missing = [name for name, version in versions.items() if version == "not installed"]
    yield Finding(OK, ", ".join(f"{name} {version}" for name, version in versions.items() if name not in missing))
    for name in missing:
        if name.startswith("torch"):
            remedy = "Install the build for your device, from pytorch.org."
        else:
            remedy = "Install the pack's requirements.txt with this Python's pip."
        level = WARNING if name == "bitsandbytes" else PROBLEM  # only nf4 needs it, and that has a check of its own
        yield Finding(level, f"{name} is not installed. {remedy}")
    yield Finding(NOTE, "Optional: " + ", ".join(f"{name} {libraries.version(name)}" for name in OPTIONAL))
    if "torch" not in missing:
        libraries.require()


def check_cache() -> Findings:
    folder = settings.cache_dir()
    bound = settings.cache_bound()
    existing = next(path for path in (folder.absolute(), *folder.absolute().parents) if path.exists())
    free = shutil.disk_usage(existing).free
    used = sum(path.stat().st_size for path in folder.rglob("*") if path.is_file())
    text = f"{folder} holds {used / 1e9:.1f} of at most {bound / 1e9:g} GB, and its disk has {free / 1e9:.0f} GB free."
    if not existing.is_dir() or not os.access(existing, os.W_OK):
        yield Finding(
            WARNING, f"{folder} cannot be written, so every start prepares the weights. Set H3_KILN_CACHE_DIR."
        )
    elif used + free < bound:
        yield Finding(WARNING, f"{text} Lower H3_KILN_CACHE_GB, or set H3_KILN_CACHE_DIR to a larger disk.")
    else:
        yield Finding(OK, text)
