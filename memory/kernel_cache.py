"""Choosing kernels once for each device and model, and remembering the choice on disk."""

import contextlib
import functools
import hashlib
import importlib.metadata
import json
import os
import platform
from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace
from pathlib import Path

import torch

from .. import files, settings
from ..engine.devices import out_of_memory
from ..engine.formats import FORMATS
from ..engine.kernels.kernel_set import CHOICES, KernelSet
from ..engine.kernels.trial import Trial, Verdict
from ..engine.progress import Progress, log
from ..engine.weights import TransformerConfig
from ..errors import KilnError, NoRoomAtAllError, SettingError
from . import budget, compiled_cache
from .weight_cache import CACHE

SETTING = "H3_KILN_KERNELS"
VERSION = 3  # of the saved choices; raise it when a kernel or a probe changes
LIBRARIES = ("torch", "triton", "triton-windows", "comfy-kitchen")
NEEDS = {"int8": "comfy-kitchen 0.2.44 or later", "sage": "the sageattention package"}
NEEDS["sol"] = NEEDS["int8"]

NO_COMPILER = (
    "The fused kernels could not be compiled, which makes sampling slower, and fp8 slower than bf16: {}. They need "
    "Triton, a C compiler and Python's headers (on Ubuntu: apt install build-essential python3-dev). They are tried "
    "again at the next start."
)

_chosen: dict[tuple[object, ...], KernelSet] = {}


def choose_kernels(
    device: torch.device,
    config: TransformerConfig | None,
    precision: str,
    attention: str,
    progress: Progress,
    forced: Mapping[str, str] | None = None,
    before_trial: Callable[[], None] = lambda: None,
    lora: bool = False,
) -> KernelSet:
    """Without `config`, only the VAE's kernels are chosen. `forced`, from `describe`, overrides the setting."""
    given = {name: value for name, value in (forced or {}).items() if name in CHOICES}
    wanted = settings.forced_kernels(CHOICES) | given
    key = (device, config, precision, attention, lora, tuple(sorted(wanted.items())))
    with CACHE.lock:
        for last_try in (False, True):
            if key in _chosen:
                break
            before_trial()
            if device.type == "cuda":
                compiled_cache.load()
            try:
                _chosen[key] = _choose(Trial(device, config, precision, progress, lora), attention, wanted)
                continue
            except Exception as error:
                if not out_of_memory(error):
                    raise
            if last_try:
                raise NoRoomAtAllError(
                    f"{device} has no room to check the kernels, which takes about 1 GB. "
                    "Unload other models, or set kernels to reference."
                )
            budget.release_unused(device, collect=True)
            budget.reclaim_page_cache(2 * 10**9, device)
        return _chosen[key]


@functools.cache
def versions() -> dict[str, str]:
    found = {}
    for name in LIBRARIES:
        with contextlib.suppress(importlib.metadata.PackageNotFoundError):
            found[name] = importlib.metadata.version(name)
    return found | {"torch": str(torch.__version__), "cuda": str(torch.version.cuda)}


def device_name(device: torch.device) -> str:
    if device.type == "cuda":
        return "{} (sm_{}{})".format(torch.cuda.get_device_name(device), *torch.cuda.get_device_capability(device))
    name = platform.processor() or platform.machine()
    with contextlib.suppress(OSError, StopIteration), open("/proc/cpuinfo") as lines:
        name = next(line for line in lines if line.startswith("model name")).partition(":")[2].strip()
    if device.type != "cpu":
        return f"{device.type} on {name}"
    # A cloud's processors share one name, and differ in the instructions that decide these choices.
    extras = [
        extra for extra in ("amx_tile", "avx512_bf16", "vnni") if getattr(torch.cpu, f"_is_{extra}_supported", bool)()
    ]
    if limit := os.environ.get("ONEDNN_MAX_CPU_ISA"):
        extras = [f"oneDNN held to {limit}"]
    return f"{name} ({', '.join([torch.backends.cpu.get_cpu_capability(), *extras])})"


def _choose(trial: Trial, attention: str, forced: Mapping[str, str]) -> KernelSet:
    kernels = trial.plain
    for slot in trial.slots:
        kernels = _force(trial, slot, kernels, forced[slot]) if slot in forced else _pick(trial, slot, kernels)
    if attention != "exact" and (
        fault := trial.contest("attention", kernels, [attention], False).faults.get(attention)
    ):
        raise KilnError(
            f"attention={attention} cannot run on {trial.device}: {fault}. "
            f"It needs a CUDA GPU and {NEEDS[attention]}. Set attention to exact."
        )
    return replace(kernels, attention=attention)


def _force(trial: Trial, slot: str, kernels: KernelSet, name: str) -> KernelSet:
    fault = None
    if slot == "matmul" and name not in (*FORMATS[trial.precision].matmuls, "decoded"):
        fault = f"there is none for {trial.precision}"
    elif name != trial.candidates(slot, kernels)[-1]:
        fault = trial.contest(slot, kernels, [name], timed=False).faults.get(name)
    if fault:
        raise SettingError(f"{slot}={name} is forced, but on {trial.device} {fault}. Take it out of {SETTING}.")
    return kernels.using(slot, name)


def _record_path(trial: Trial, slot: str, kernels: KernelSet) -> tuple[Path, dict[str, object]]:
    about: dict[str, object] = {"version": VERSION, "device": device_name(trial.device), **versions(), "slot": slot}
    if trial.config is not None and slot not in ("dense", "vae"):
        about |= {"head": trial.config.attention_head_dim, "small": trial.small}
        if slot != "sdpa":
            about |= {"shapes": trial.config.matrix_shapes, "precision": trial.precision, "lora": trial.lora}
            about |= kernels.describe()
    digest = hashlib.sha256(json.dumps(about, sort_keys=True).encode()).hexdigest()[:16]
    return settings.cache_dir() / "kernels" / f"{slot}-{digest}.json", about


def _recall(path: Path, names: Sequence[str]) -> tuple[str | None, list[str]]:
    """The saved choice, and the candidates that raised an error when it was made."""
    with contextlib.suppress(OSError, ValueError, KeyError, TypeError, RecursionError):
        record = json.loads(path.read_bytes())
        if record["choice"] in names:
            return record["choice"], [name for name in names if name in record["raised"]]
    return None, []


def _pick(trial: Trial, slot: str, kernels: KernelSet) -> KernelSet:
    names = trial.candidates(slot, kernels)
    if len(names) == 1:
        return kernels.using(slot, names[0])
    path, about = _record_path(trial, slot, kernels)
    choice, raised = _recall(path, names)
    # An error's cause may have passed, so those candidates run again in each process. So does a choice that needs a
    # compiler or an extension: either may have gone, and a compiled kernel takes its tiling from its first length.
    fragile = choice in ("compiled", "kitchen", "triton") or (slot == "matmul" and kernels.pointwise == "compiled")
    again = [*raised, *([choice] if choice and fragile else [])]
    verdict = trial.contest(slot, kernels, again, timed=False) if again else Verdict()
    if choice is None or verdict.faults.keys() != set(raised):
        verdict = trial.contest(slot, kernels, names, timed=not trial.small or slot == "dense")
        choice = next((name for name in names if name not in verdict.faults), names[-1])
        for name in names[: names.index(choice)]:
            log.info("H3 Kiln: %s=%s is set aside on %s: %s.", slot, name, trial.device, verdict.faults[name])
        try:
            path.parent.mkdir(parents=True, exist_ok=True)
            files.write_bytes(path, json.dumps({"choice": choice, "for": about, **vars(verdict)}, indent=1).encode())
        except OSError as error:
            log.info("H3 Kiln: the kernel choices cannot be saved, so the next start measures again: %s", error)
    if "compiled" in verdict.raised:
        kernels = replace(kernels, notes=(NO_COMPILER.format(verdict.faults["compiled"]),))
    return kernels.using(slot, choice)
