"""Chooses kernels on the device itself: in a fixed order, each compared with the plain one and timed."""

import contextlib
import functools
import hashlib
import importlib.metadata
import json
import os
import platform
import tempfile
import threading
from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace
from pathlib import Path

import torch

from .. import settings
from ..engine.blocks.fast_block import FastBlocks
from ..engine.kernels.kernel_set import ATTENTIONS, CHOICES, LOW_PRECISION, KernelSet
from ..engine.kernels.probes import RandomTensors, matrix_shapes, race, relative_error
from ..engine.progress import Progress, log
from ..engine.weights import TransformerConfig
from ..errors import KilnError, NoRoomError

SETTING = "H3_KILN_KERNELS"
STAGE = "checking kernels"
VERSION = 1  # of the saved choices; raise it when a kernel or a probe changes
MARGIN = 1.15
ROUNDS = 5
SMALL = 1024  # a narrower model has too little work to time, or to repay compiling
# About twice what a sound kernel differs by over a random block. A wrong layout, scale or sign gives 0.5 or more.
TOLERANCE = {"bf16": 0.03, "int8": 0.05, "fp8": 0.12, "nvfp4": 0.4}
LOSSY_TOLERANCE = 0.12
LIBRARIES = ("torch", "triton", "triton-windows", "comfy-kitchen")
NEEDS = {"int8": "comfy-kitchen 0.2.44 or later", "sage": "the sageattention package"}

Work = Callable[[KernelSet], Callable[[], torch.Tensor]]
_lock = threading.RLock()
_chosen: dict[tuple[object, ...], KernelSet] = {}


def choose_kernels(
    device: torch.device,
    config: TransformerConfig | None,
    precision: str,
    attention: str,
    progress: Progress,
    forced: Mapping[str, str] | None = None,
    before_trial: Callable[[], None] | None = None,
) -> KernelSet:
    """Without `config`, only the dense linear is chosen. `forced`, from `KernelSet.describe`, beats the setting."""
    if attention not in ATTENTIONS:
        raise KilnError(f"attention is {attention!r}. Choose one of {', '.join(ATTENTIONS)}.")
    if precision not in LOW_PRECISION:
        raise KilnError(f"precision is {precision!r}. Choose one of {', '.join(LOW_PRECISION)}.")
    wanted = _forced(forced or {})
    key = (device, config, precision, attention, tuple(sorted(wanted.items())))
    with _lock:
        if key not in _chosen:
            if before_trial:
                before_trial()
            with (
                torch.inference_mode(),
                torch.cuda.device(device) if device.type == "cuda" else contextlib.nullcontext(),
            ):
                try:
                    _chosen[key] = Trial(device, config, precision, progress).choose(attention, wanted)
                except torch.OutOfMemoryError as error:
                    raise NoRoomError(
                        f"{device} has no room to check the kernels, which takes about 1 GB. "
                        "Unload other models, or set kernels to reference."
                    ) from error
        return _chosen[key]


def _forced(given: Mapping[str, str]) -> dict[str, str]:
    items = (item.partition("=") for item in os.environ.get(SETTING, "").split(",") if item.strip())
    wanted = {name.strip(): value.strip() for name, _, value in items}
    wanted |= {name: value for name, value in given.items() if name not in ("attention", "activations")}
    for name, value in wanted.items():
        if value not in CHOICES.get(name, ()):
            known = ", ".join(f"{slot}={'|'.join(values)}" for slot, values in CHOICES.items())
            raise KilnError(
                f"{SETTING} has {name}={value}. Unset it, or give any of these with commas between: {known}."
            )
    return wanted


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


def _recall(path: Path, names: Sequence[str]) -> str | None:
    try:
        choice = json.loads(path.read_bytes())["choice"]
    except (OSError, ValueError, KeyError, TypeError, RecursionError):
        return None
    return choice if choice in names else None


def _remember(path: Path, record: Mapping[str, object]) -> None:
    try:
        path.parent.mkdir(parents=True, exist_ok=True)
        with tempfile.TemporaryDirectory(dir=path.parent) as folder:
            draft = Path(folder, path.name)
            draft.write_text(json.dumps(record, indent=1))
            draft.replace(path)
    except OSError as error:
        log.info("H3 Kiln: the kernel choices cannot be saved, so the next start measures again: %s", error)


class Trial:
    """The candidates for one device, model and precision, and the work on which they are tried."""

    def __init__(self, device: torch.device, config: TransformerConfig | None, precision: str, progress: Progress):
        self.device, self.config, self.precision, self.progress = device, config, precision, progress
        self.cuda = device.type == "cuda"
        self.small = config is None or config.hidden_size < SMALL
        self.plain = KernelSet(precision=precision, device=device.type, sdpa="widened")
        self.slots = ["dense"] if config is None else [s for s in CHOICES if s != "matmul" or precision != "bf16"]

    def candidates(self, slot: str, kernels: KernelSet) -> list[str]:
        """In order of preference. The last is the plain one."""
        if slot == "dense":
            return ["native", "widened"]
        if slot == "sdpa":
            return [
                *{"cuda": ["cudnn", "flash", "efficient"], "mps": ["sliced"]}.get(self.device.type, ["native"]),
                "widened",
            ]
        # On some AMD cards comfy-kitchen's Triton kernels hang instead of raising.
        kitchen = self.cuda and torch.version.hip is None
        if slot == "pointwise":
            return ["eager"] if self.small or not self.cuda else ["compiled", *["kitchen"] * kitchen, "eager"]
        assert self.config is not None
        offered = LOW_PRECISION[self.precision][0]
        if any(size % 16 for shape in matrix_shapes(self.config) for size in shape):
            offered = ()
        # A CPU's fp8 matmul is a reference loop that takes minutes. Its int8 one needs timing unless bf16 is quick.
        cpu = self.device.type == "cpu" and self.precision != "fp8" and (kernels.dense == "native" or not self.small)
        return [*(name for name in offered if (kitchen if name == "kitchen" else self.cuda or cpu)), "decoded"]

    def tolerance(self, kernels: KernelSet, slot: str) -> float:
        return TOLERANCE[kernels.describe()["activations"] if slot == "matmul" else "bf16"]

    def work(self, slot: str) -> Work:
        make = RandomTensors(self.device)
        if slot == "dense":
            side = 4096 if self.cuda else 1024
            x, weight = make.normal(side // 2, side), make.normal(side, side)
            return lambda kernels: functools.partial(kernels.linear, x, weight)
        config = self.config
        assert config is not None
        if slot == "sdpa":
            shape = (4100, 16) if self.cuda else (1030, 2)
            q, k, v = make.normal(shape[0], 3, shape[1], config.attention_head_dim).unbind(1)
            return lambda kernels: functools.partial(kernels.attend, q[3:], k, v)
        # A GPU runs a block of the model's own widths, which also compiles all that the model will need.
        if not self.cuda and not self.small:
            heads = max(1, SMALL // config.attention_head_dim)
            config = replace(config, hidden_size=2 * SMALL, num_attention_heads=heads, ffn_dim=2 * SMALL)
        side = 6 if self.small else 44 if self.cuda else 28
        layout, modulation = make.layout(config, 13, (side, side), (3, 5)), make.modulation(config)
        block = make.block(config, self.precision, shared=True)
        x = make.normal(layout.rows, config.hidden_size, std=0.1)  # small, so that the block's own work is what shows

        def work(kernels: KernelSet) -> Callable[[], torch.Tensor]:
            blocks = FastBlocks(config, layout, kernels)
            return lambda: blocks(x.clone(), block, modulation, False)

        return work

    def fault(self, work: Work, kernels: KernelSet, expected: torch.Tensor, tolerance: float) -> str | None:
        try:
            run = work(kernels)
            first = run()
            off, repeats = relative_error(first, expected), torch.equal(first, run())
        except torch.OutOfMemoryError:
            raise
        except Exception as error:  # compilers and extensions raise every kind
            return f"it raises {type(error).__name__}: {str(error).strip().partition(chr(10))[0][:200]}"
        if off > tolerance:
            return f"it differs from the plain one by {off:.1%}"
        return None if repeats else "it does not repeat its own result"

    def contest(
        self, slot: str, kernels: KernelSet, names: Sequence[str], timed: bool
    ) -> tuple[dict[str, str], dict[str, float]]:
        """Why each unfit candidate is unfit, and the seconds that each of the others takes."""
        work, faults = self.work(slot), {}
        expected = work(replace(kernels, **{slot: self.candidates(slot, kernels)[-1]}))()
        tried = {name: replace(kernels, **{slot: name}) for name in names}
        for name, candidate in tried.items():
            self.progress.update(STAGE, self.slots.index(slot), len(self.slots))
            if fault := self.fault(work, candidate, expected, self.tolerance(candidate, slot)):
                faults[name] = fault
        fit = {name: work(candidate) for name, candidate in tried.items() if name not in faults}
        times = race(fit, self.device, ROUNDS) if timed else {}
        # A near thing is timed again, since the choice stays and decides the picture's last bits.
        if any(MARGIN < time / min(times.values()) < 2 for time in list(times.values())[:-1]):
            times = {name: min(time, times[name]) for name, time in race(fit, self.device, 2 * ROUNDS).items()}
        for name, time in times.items():
            if time > MARGIN * min(times.values()):
                faults[name] = f"it takes {time / min(times.values()):.2f} times as long as the fastest"
        return faults, times

    def choose(self, attention: str, forced: Mapping[str, str]) -> KernelSet:
        kernels = self.plain if self.config else replace(self.plain, sdpa="native")
        for slot in self.slots:
            choice = self._force(slot, kernels, forced[slot]) if slot in forced else self._pick(slot, kernels)
            kernels = replace(kernels, **{slot: choice})
        if attention != "exact" and self.config is not None:
            work, lossy = self.work("sdpa"), replace(kernels, attention=attention)
            if fault := self.fault(work, lossy, work(kernels)(), LOSSY_TOLERANCE):
                raise KilnError(
                    f"attention={attention} cannot run on {self.device}: {fault}. "
                    f"It needs a CUDA GPU and {NEEDS[attention]}. Set attention to exact."
                )
            kernels = lossy
        return kernels

    def _force(self, slot: str, kernels: KernelSet, name: str) -> str:
        if slot == "matmul" and name not in (*LOW_PRECISION[self.precision][0], "decoded"):
            fault: str | None = f"there is none for {self.precision}"
        elif name == self.candidates(slot, kernels)[-1]:
            fault = None
        else:
            fault = self.contest(slot, kernels, [name], timed=False)[0].get(name)
        if fault:
            raise KilnError(f"{slot}={name} is forced, but on {self.device} {fault}. Take it out of {SETTING}.")
        return name

    def _pick(self, slot: str, kernels: KernelSet) -> str:
        names = self.candidates(slot, kernels)
        if len(names) == 1:
            return names[0]
        about: dict[str, object] = {"version": VERSION, "device": device_name(self.device), **versions(), "slot": slot}
        if self.config is not None and slot != "dense":
            about |= {"head": self.config.attention_head_dim, "small": self.small}
            if slot != "sdpa":
                about |= {"shapes": matrix_shapes(self.config), "precision": self.precision, **kernels.describe()}
        digest = hashlib.sha256(json.dumps(about, sort_keys=True).encode()).hexdigest()[:16]
        path = settings.cache_dir() / "kernels" / f"{slot}-{digest}.json"
        choice = _recall(path, names)
        # What rests on a compiler or an extension is run once in each process: either may have gone, and a compiled
        # kernel takes its tiling from the first length that it sees.
        fragile = choice in ("compiled", "kitchen") or (slot == "matmul" and kernels.pointwise == "compiled")
        if choice and not (fragile and self.contest(slot, kernels, [choice], timed=False)[0]):
            return choice
        faults, times = self.contest(slot, kernels, names, timed=not self.small or slot == "dense")
        choice = next((name for name in names if name not in faults), names[-1])
        for name in names[: names.index(choice)]:
            log.info("H3 Kiln: %s=%s is set aside on %s: %s.", slot, name, self.device, faults[name])
        _remember(path, {"choice": choice, "for": about, "set aside": faults, "seconds": times})
        return choice
