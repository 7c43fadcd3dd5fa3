"""Choosing kernels: for each slot, the first candidate that passes its check. A process checks each choice once."""

import contextlib
import math
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, replace
from typing import Any

import torch

from .. import settings
from ..engine.devices import out_of_memory
from ..engine.formats import FORMATS
from ..engine.kernels import table, trial
from ..engine.kernels.kernel_set import CHOICES, KernelSet
from ..engine.kernels.table import PLAIN, Target
from ..engine.kernels.vae_ops import DecoderShape
from ..engine.progress import Progress, log
from ..engine.weights import TransformerConfig
from ..errors import KilnError, NoRoomAtAllError, SettingError
from . import budget, compiled_cache, kernel_settings, stages

STAGE = "checking kernels"
SETTING = "H3_KILN_KERNELS"
KITCHEN = "comfy-kitchen 0.2.41 or later"
NEEDS = {"int8": KITCHEN, "sol": KITCHEN, "sage": "the sageattention package"}
NO_COMPILER = (
    "Compiling needs Triton, a C compiler and Python's headers (on Ubuntu: apt install build-essential python3-dev). "
    "Without it sampling is slower, and fp8 is slower than bf16."
)


@dataclass(frozen=True)
class Verdict:
    """What a check made of one candidate."""

    slot: str
    name: str
    fault: str | None
    in_use: bool


_chosen: dict[tuple[Target, str, frozenset[object], frozenset[object]], KernelSet] = {}


def choose_kernels(
    device: torch.device,
    config: TransformerConfig | None,
    precision: str,
    attention: str,
    progress: Progress,
    forced: Mapping[str, str] | None = None,
    *,
    lora: bool = False,
    weighted: bool = False,
    vae: Mapping[str, Any] | None = None,
    meanwhile: contextlib.AbstractContextManager[None] | None = None,
) -> KernelSet:
    """The checked kernels for a transformer of that `config`, and for decoding with the VAE whose config is `vae`.

    Without `config`, `precision` is that of single linear layers. `forced`, from `describe`, overrides the settings.
    `lora` and `weighted` say that the job has a LoRA or prompt weights, whose kernels are then checked too.
    `meanwhile` is entered around the checks, if any have to run.
    """
    target = Target(device, config, precision, lora, DecoderShape.of(vae) if vae else None, weighted)
    given = {slot: name for slot, name in (forced or {}).items() if slot in CHOICES}
    wanted = settings.forced_kernels(CHOICES) | given
    tuned = kernel_settings.tuned(target)
    key = (target, attention, frozenset(wanted.items()), frozenset(tuned.items()))
    # A new check would compile again the one graph by which the others' loss shows, so all are looked at first.
    if not all(trial.graphs_are_loaded(*each) for each in _compiled_for(device)):
        _chosen.clear()
    if key not in _chosen:
        with meanwhile or contextlib.nullcontext(), checks(target, progress) as checker:
            _chosen[key] = checker.choose(attention, wanted, tuned)
    return _chosen[key]


def _compiled_for(device: torch.device) -> list[tuple[Target, KernelSet]]:
    return [(target, kernels) for (target, *_), kernels in tuple(_chosen.items()) if target.device == device]


def survey(device: torch.device, config: TransformerConfig, precision: str, progress: Progress) -> list[Verdict]:
    """Checks every candidate that the device is offered, and not only those that would be used."""
    chosen = choose_kernels(device, config, precision, "exact", progress)
    target = Target(device, config, precision, weighted=True)
    verdicts = []
    with checks(target, progress) as checker:
        kernels = target.unchosen
        for slot in target.slots:
            for name in table.offered(slot, target, kernels)[:-1]:
                fault = checker.fault(slot, kernels.using(slot, name))
                verdicts.append(Verdict(slot, name, fault, in_use=getattr(chosen, slot) == name))
            kernels = kernels.using(slot, getattr(chosen, slot))
    return verdicts


@contextlib.contextmanager
def checks(target: Target, progress: Progress) -> Iterator["Checker"]:
    """Makes room on the device for checking kernels, and keeps whatever is compiled in the block."""
    with stages.room_for_work(_probe_bytes(target), target.device), compiled_cache.in_use():
        yield Checker(target, progress)


def _probe_bytes(target: Target) -> int:
    """A block's weights, its activations and the results that are compared, roughly."""
    if target.device.type != "cuda":
        return 0
    shapes = target.transformer.matrix_shapes if target.transformer else []
    return 5 * 10**8 + 6 * max(map(math.prod, shapes), default=0)


def _noting(kernels: KernelSet, note: str) -> KernelSet:
    return replace(kernels, notes=(*kernels.notes, note))


class Checker:
    """Checks candidates for one target."""

    def __init__(self, target: Target, progress: Progress) -> None:
        self._target = target
        self._progress = progress

    def choose(self, attention: str, forced: Mapping[str, str], tuned: Mapping[str, str]) -> KernelSet:
        """A forced kernel must pass. A tuned one goes before the table's."""
        kernels = self._target.unchosen
        for slot in self._target.slots:
            if slot in forced:
                kernels = self._force(slot, forced[slot], kernels)
            else:
                kernels = self._first_fit(slot, tuned.get(slot), kernels)
        kernels = kernels.using("attention", attention)
        if attention != "exact" and (fault := self._check("attention", kernels)):
            raise KilnError(
                f"attention={attention} cannot run on {self._target.device}: {fault}. "
                f"It needs a CUDA GPU and {NEEDS[attention]}. Set attention to exact."
            )
        return kernels

    def fault(self, slot: str, candidate: KernelSet) -> str | None:
        """Why `candidate`'s kernel for that slot cannot be used, or None. One that once crashed is not run again."""
        label = kernel_settings.crash_label(self._target, slot, getattr(candidate, slot))
        if crash := kernel_settings.crashes(self._target.device).get(label):
            return f"it once crashed the device ({crash}), and is left out until `h3-kiln tune --reset`"
        return self._check(slot, candidate)

    def _force(self, slot: str, name: str, kernels: KernelSet) -> KernelSet:
        precision = self._target.precision
        candidate = kernels.using(slot, name)
        if slot == "matmul" and name not in (*FORMATS[precision].matmuls, PLAIN[slot]):
            if self._target.transformer is None:  # it is meant for the transformer, whose format may be another
                return self._first_fit(slot, None, kernels)
            fault: str | None = f"there is none for {precision}"
        else:
            fault = self._check(slot, candidate)
        if fault:
            raise SettingError(
                f"{slot}={name} is forced, but on {self._target.device} {fault}. Take it out of {SETTING}."
            )
        return candidate

    def _first_fit(self, slot: str, tuned: str | None, kernels: KernelSet) -> KernelSet:
        names = table.preferred(slot, self._target, kernels)
        in_use = slot != "tiling" or kernels.epilogue == "triton"
        if tuned is not None and in_use:
            if tuned in table.offered(slot, self._target, kernels):
                names = [tuned, *(name for name in names if name != tuned)]
            else:
                kernels = _noting(kernels, f"{slot}={tuned} was tuned, but is no longer offered. Run `h3-kiln tune`.")
        for name in names:  # the plain one is among them, and always fits
            fault = self.fault(slot, kernels.using(slot, name))
            if fault is None:
                break
            advice = f" {NO_COMPILER}" if name == "compiled" else ""
            note = f"The kernel {slot}={name} is not used on {self._target.device}: {fault}.{advice}"
            kernels = _noting(kernels, note)
        return kernels.using(slot, name)

    def _check(self, slot: str, candidate: KernelSet) -> str | None:
        """Runs the probes, and once more with memory freed if there was no room."""
        target = self._target
        name = getattr(candidate, slot)
        if name == PLAIN.get(slot):
            return None
        if target.device.type == "cuda":  # if the process dies or hangs here, the log names the cause
            log.info("H3 Kiln: checking the kernel %s=%s", slot, name)
        done = [*target.slots, "attention"].index(slot)

        def tick() -> None:
            self._progress.update(STAGE, done, len(target.slots))

        for _ in range(2):
            try:
                return trial.find_fault(target, slot, candidate, tick)
            except trial.DeviceLostError as error:
                raise self._crashed(slot, name, str(error)) from error
            except Exception as error:
                if not out_of_memory(error):
                    raise
            budget.release_unused(target.device, collect=True)
            budget.reclaim_page_cache(_probe_bytes(target), target.device)
        raise NoRoomAtAllError(
            f"{target.device} has no room to check the kernels, which takes about 1.5 GB. "
            "Unload other models, or set kernels to reference."
        )

    def _crashed(self, slot: str, name: str, fault: str) -> KilnError:
        """Remembers the candidate, and gives the error for the user."""
        label = kernel_settings.crash_label(self._target, slot, name)
        if slot == "attention":
            remedy = "Restart, and set attention to exact."
        else:
            try:
                kernel_settings.keep_crash(self._target.device, label, fault)
                remedy = f"Restart: from then on it is left out, unless {SETTING} names it."
            except OSError as error:
                remedy = f"That cannot be saved ({error}), so restart with {SETTING}={slot}={PLAIN[slot]}."
        return KilnError(f"The kernel {label} crashed {self._target.device}: {fault}. {remedy}")
