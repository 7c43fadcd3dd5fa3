"""What nodes have done to our MODEL beside LoRAs, and which node did it."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass
from enum import Enum, auto
from typing import TYPE_CHECKING

import torch
from comfy.patcher_extension import WrappersMP

from ...errors import KilnError
from . import model_management
from .model_hooks import OVERRIDE, ReplacementError, block_replacements, unread_patches
from .model_layers import OWN_LAYERS

if TYPE_CHECKING:
    from .model import Patcher

KEY = "h3_kiln"  # of the pack's own wrapper
COMPILE_KEY = "torch.compile"  # of TorchCompileModel's
_INERT_OPTIONS = ("transformer_options", "torch_compile_kwargs", "to_load_options")


class Effect(Enum):
    NONE = auto()  # on the picture, as on the built-in model
    IN_CORES_SAMPLERS = auto()
    IMPOSSIBLE = auto()


@dataclass(frozen=True)
class Change:
    what: str  # completes a sentence that begins with the node's name
    effect: Effect
    remark: str = ""


def check_for_core(patcher: "Patcher", warn: Callable[[str], None]) -> None:
    """Before one of ComfyUI's samplers runs it."""
    _check(patcher, warn, (Effect.IMPOSSIBLE,))


def check_for_sampler(patcher: "Patcher", warn: Callable[[str], None]) -> None:
    """Before the pack's Sampler takes its LoRAs."""
    _check(patcher, warn, (Effect.IMPOSSIBLE, Effect.IN_CORES_SAMPLERS))


def _check(patcher: "Patcher", warn: Callable[[str], None], refused: tuple[Effect, ...]) -> None:
    notes: dict[str, str] = {}  # one for each node
    for change in _changes(patcher):
        if change.effect in refused:
            remedy = change.remark or "Only ComfyUI's samplers can apply that: use KSampler, or remove that node."
            raise KilnError(f"{_maker(patcher, change)} {change.what}. {remedy}")
        if change.effect is Effect.NONE:
            notes.setdefault(_maker(patcher, change), f"{change.what}. {change.remark}")
    for maker, note in notes.items():
        warn(f"{maker} {note}")


def note_added_patches(names: set[str], patcher: "Patcher", warn: Callable[[str], None]) -> None:
    """After a run, for the unread patches that it met. Guidance nodes add theirs only as they sample."""
    for name in sorted(names - unread_patches(patcher.model_options["transformer_options"])):
        change = _unread(name)
        warn(f"A guidance node {change.what}. {change.remark}")


def _unread(name: str) -> Change:
    remark = "As on the built-in model, that has no effect."
    return Change(f"patches {name}, which this model does not have", Effect.NONE, remark)


def refusal_of(error: ReplacementError, patcher: "Patcher") -> KilnError:
    def has_it(clone: "Patcher") -> bool:
        return error.replacement in block_replacements(clone.model_options["transformer_options"]).values()

    maker = _first_with(patcher, has_it) if has_it(patcher) else "A node"  # which added it during the run
    return KilnError(f"{maker} has a block replacement that {error}. {OWN_LAYERS}. Remove that node.")


def _maker(patcher: "Patcher", change: Change) -> str:
    return _first_with(patcher, lambda clone: change in _changes(clone))


def _first_with(patcher: "Patcher", has_it: Callable[["Patcher"], bool]) -> str:
    """Each node changes a clone, so a change is that of the node which made the earliest clone that has it."""
    while patcher.parent is not None and has_it(patcher.parent):
        patcher = patcher.parent
    return patcher.made_by


def _changes(patcher: "Patcher") -> Iterator[Change]:
    """Other keys in transformer_options are nodes' notes to themselves, which ComfyUI's model does not read either."""
    yield from _object_changes(patcher)
    yield from _option_changes(patcher)
    if patcher.get_additional_models_with_key("multigpu"):
        remedy = "This model needs no second pass for guidance. To use several GPUs, use H3 Kiln Cluster."
        yield Change("splits guidance over several GPUs", Effect.IMPOSSIBLE, remedy)
    if patcher.injections or patcher.weight_wrapper_patches:
        yield Change("puts code into the model's layers", Effect.IMPOSSIBLE, f"{OWN_LAYERS}. Remove that node.")
    if patcher.load_device != model_management.device():
        yield Change(f"moves the model to {patcher.load_device}", Effect.IN_CORES_SAMPLERS)
    for kind, by_key in (*patcher.wrappers.items(), *patcher.callbacks.items()):
        for key, functions in by_key.items():
            if (kind, key) == (WrappersMP.APPLY_MODEL, COMPILE_KEY):
                yield Change("is left out", Effect.NONE, "H3 Kiln compiles its own kernels; the picture is the same.")
            elif functions and key != KEY:
                yield Change(f"hooks into {kind} ({key})", Effect.IN_CORES_SAMPLERS)


def _object_changes(patcher: "Patcher") -> Iterator[Change]:
    for name, value in patcher.object_patches.items():
        if name.startswith("diffusion_model"):
            yield Change(f"replaces {name}", Effect.IMPOSSIBLE, f"{OWN_LAYERS}. Remove that node.")
        elif name == "manual_cast_dtype":
            if value not in (None, torch.bfloat16):
                remedy = "H3 Kiln computes in bf16, or in the Transformer Loader's precision. Remove that node."
                yield Change(f"asks for {value}", Effect.IMPOSSIBLE, remedy)
        elif not getattr(value, "follows_a_lora", False):
            yield Change(f"changes the model's {name}", Effect.IN_CORES_SAMPLERS)


def _option_changes(patcher: "Patcher") -> Iterator[Change]:
    options = patcher.model_options.get("transformer_options", {})
    for name in sorted(unread_patches(options)):
        yield _unread(name)
    if options.get(OVERRIDE) is not None:
        yield Change("replaces the attention", Effect.IN_CORES_SAMPLERS)
    if block_replacements(options):
        yield Change("replaces blocks", Effect.IN_CORES_SAMPLERS)
    if any(functions for by_key in options.get("wrappers", {}).values() for functions in by_key.values()):
        yield Change("wraps the model", Effect.IN_CORES_SAMPLERS)
    for name, value in patcher.model_options.items():
        if name not in _INERT_OPTIONS and value is not None:
            yield Change(f"sets {name}", Effect.IN_CORES_SAMPLERS)
