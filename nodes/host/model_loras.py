"""From the weight patches that nodes put on our MODEL to the pack's adapters."""

import inspect
import math
from collections import Counter
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import replace
from typing import Any, NamedTuple

import torch

from ...errors import KilnError
from ...loaders.handles import TransformerHandle
from ...loaders.lora.adapter import Lora, with_layers, with_lora
from ...loaders.lora.keys import MAGNITUDE, Layer, layer_of
from ...loaders.lora.source import read_on_cpu
from ...loaders.lora.targets import QKV
from ...loaders.safetensors.header import File
from .lora_dialects import PREFIX, Origin, origin_of
from .stand_ins import refuse

# The places in each of ComfyUI's adapters' `weights`. Those marked None are for convolutions, and must be empty.
_ROLES = {
    "lora": ("lora_up", "lora_down", "alpha", None, MAGNITUDE),
    "loha": ("hada_w1_a", "hada_w1_b", "alpha", "hada_w2_a", "hada_w2_b", None, None, MAGNITUDE),
    "lokr": ("lokr_w1", "lokr_w2", "alpha", "lokr_w1_a", "lokr_w1_b", "lokr_w2_a", "lokr_w2_b", None, MAGNITUDE),
}
_LORAS_ONLY = "H3 Kiln takes a LoRA, DoRA, LoKr or LoHa, and hands out no weights to change in other ways."
_COMPARED = "h3_kiln_equals"  # on a tensor: the file's tensor that it was found equal to
_UNNAMED = Origin("a LoRA that a node made", None, None)


class Patch(NamedTuple):
    """As ComfyUI's patcher lists them for each weight."""

    strength: float
    adapter: Any  # one of ComfyUI's adapters, or a tuple that holds a difference
    base_strength: float
    offset: tuple[int, int, int] | None  # the axis, start and length of the part that it changes
    function: object


def layers_of(patches: Mapping[str, Sequence[tuple]]) -> list[Layer]:
    """A layer for each patch, at its scale and strength. It refuses any that is no LoRA."""
    return [_layer(key, Patch(*patch[:5])) for key, own in patches.items() for patch in own]


def _layer(key: str, patch: Patch) -> Layer:
    name, _, leaf = key.removeprefix(PREFIX).rpartition(".")
    tensors = _tensors_by_role(patch.adapter, leaf)
    if tensors is None or patch.base_strength != 1 or patch.function is not None or not key.startswith(PREFIX):
        refuse(f"merges or rewrites the model's weights, such as {name}", _LORAS_ONLY)
    alpha = tensors.pop("alpha", None)
    layer = layer_of("A patch", name, tensors)
    scale = float(alpha) / layer.rank if alpha is not None and layer.rank else 1.0
    target = _part_of(name, patch.offset) if patch.offset else name
    return replace(layer, target=target, scale=scale, strength=float(patch.strength))


def _tensors_by_role(adapter: Any, leaf: str) -> dict[str, Any] | None:
    if isinstance(adapter, tuple):
        kind, values = adapter if len(adapter) == 2 else ("diff", adapter)
        if kind != "diff" or len(values) != 1 or not isinstance(values[0], torch.Tensor):
            return None
        return {"diff_b" if leaf == "bias" else "diff": values[0]}
    roles = _ROLES.get(getattr(adapter, "name", ""))
    if roles is None or leaf != "weight":
        return None
    given = {index: value for index, value in enumerate(adapter.weights) if value is not None}
    if any(index >= len(roles) or roles[index] is None for index in given):
        return None
    return {str(roles[index]): value for index, value in given.items()}


def _part_of(name: str, offset: tuple[int, int, int]) -> str:
    """Some loaders put diffusers' q, k and v on thirds of the fused layer."""
    axis, start, length = offset
    if axis != 0 or not name.endswith(QKV) or start not in (0, length, 2 * length):
        refuse(f"changes some of the rows of {name}", _LORAS_ONLY)
    return f"{name.removesuffix(QKV)}attn.to_{'qkv'[start // length]}"


def bypass_patches(injection: Any, model: torch.nn.Module) -> Iterator[tuple[Any, Any, float]]:
    """The key, adapter and strength of each layer that a bypass loader would inject. It refuses other injections.

    They are read off the function that would inject them, since that would first copy them to the GPU.
    """
    captured = inspect.getclosurevars(injection.inject).nonlocals if inspect.isfunction(injection.inject) else {}
    hooks = next((value.hooks for value in captured.values() if hasattr(value, "hooks")), None)
    names = {module: name for name, module in model.named_modules()}
    if hooks is None or not all(getattr(hook, "module", None) in names and hasattr(hook, "adapter") for hook in hooks):
        refuse("injects code into the model's layers", f"{_LORAS_ONLY} Use Load LoRA or Load LoRA (Bypass).")
    for hook in hooks:
        key = f"{names[hook.module]}.weight"
        offset = getattr(hook, "offset", None)
        yield (key, offset) if offset else key, hook.adapter, hook.multiplier


def origin_of_layer(layer: Layer) -> Origin:
    origins = (origin_of(tensor) for tensor in layer.matrices.values())
    return next(filter(None, origins), _UNNAMED)


def with_patches(handle: TransformerHandle, patches: Mapping[str, Sequence[tuple]]) -> TransformerHandle:
    """The transformer with an adapter for each LoRA among the patches."""
    loras: dict[tuple[Origin, int], list[Layer]] = {}
    repeats: Counter[object] = Counter()  # a LoRA may be loaded twice
    for layer in layers_of(patches):
        origin = origin_of_layer(layer)
        place = origin, layer.target, layer.kind
        loras.setdefault((origin, repeats[place]), []).append(layer)
        repeats[place] += 1
    for (origin, _), layers in loras.items():
        name = f"{origin.name}, as a node changed it" if origin.file else origin.name
        handle = _with_whole_file(handle, origin, layers) or with_layers(handle, name, layers, origin.few_step)
    return handle


def _with_whole_file(handle: TransformerHandle, origin: Origin, layers: Sequence[Layer]) -> TransformerHandle | None:
    """As H3 Kiln LoRA would give it, if the layers are just the file's. A record or a cluster can then name it."""
    strengths = {layer.strength for layer in layers}
    if not origin.location or len(strengths) > 1:
        return None
    if strengths == {0}:
        return handle
    try:
        if File.at(origin.location.path) != origin.file:
            return None
        whole = with_lora(handle, origin.location, strengths.pop(), warn=lambda _: None)  # the loader has warned
    except KilnError:  # a node left out what the file is refused for, or the file has gone
        return None
    lora = whole.adapters[-1]
    assert isinstance(lora, Lora)
    in_file = {(placed.layer.target, placed.layer.kind): placed.layer for placed in lora.all_placed}
    if in_file.keys() != {(layer.target, layer.kind) for layer in layers}:
        return None
    return whole if all(_equals(layer, in_file[layer.target, layer.kind]) for layer in layers) else None


def _equals(layer: Layer, in_file: Layer) -> bool:
    if layer.matrices.keys() != in_file.matrices.keys() or not math.isclose(layer.scale, in_file.scale):
        return False
    for role, tensor in layer.matrices.items():
        entry = in_file.matrices[role]
        if getattr(tensor, _COMPARED, None) == entry:
            continue
        both = read_on_cpu({"given": tensor, "stored": entry})
        if not torch.equal(both["given"], both["stored"]):
            return False
        setattr(tensor, _COMPARED, entry)  # so that later runs read nothing
    return True
