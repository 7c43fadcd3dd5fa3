"""What an adapter holds, read and checked so that all of it is applied or the whole is refused."""

import re
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, replace

from ...errors import KilnError
from ..safetensors.header import Entry, File
from ..single_file.identify import what_is
from .keys import BIAS, DIFFERENCE, LOKR, LORA, MAGNITUDE, Layer, layers_in, names_a_layer
from .settings import read_settings
from .source import Source
from .targets import ADALN, GATE_FIRST, HEADS, QKV, VALUE_FIRST, Target

ENCODER_KEY = re.compile(r"lora_te|text_encoder|te\d?\.")
_AUDIO_LAYER = re.compile(r"audio_(patch_proj|out|proj_in|proj_out)$")
_TRAINED_ON_IT = "Use a LoRA that was trained on MiniMax-H3-Image."


@dataclass(frozen=True, eq=False)
class Contents:
    layers: Sequence[Layer]  # each with a target, and with its scale
    encoder_layers: int  # how many more it has for a text encoder
    config: File | None  # the adapter_config.json that gave the scale


def contents_of(source: Source, warn: Callable[[str], None]) -> Contents:
    """All that can be told without knowing the transformer."""
    layers, strays = layers_in(source)
    known = [layer for layer in layers if layer.target]
    if not layers:
        _refuse_model_files(source)
    for key in filter(names_a_layer, strays):
        raise KilnError(f"{source.name} has {key:.160}, which H3 Kiln cannot apply. Use a LoRA, DoRA, LoKr or LoHa.")
    if not known:
        example = f", such as {next(iter(source.tensors)):.120}," if source.tensors else ""
        raise KilnError(
            f"None of the {len(source.tensors)} keys of {source.name}{example} matches a layer that a LoRA can "
            f"change. {_TRAINED_ON_IT}"
        )
    unknown = [layer.name for layer in layers if not layer.target]
    for name in unknown:
        # The video model's audio layers have no part in a picture.
        if not ENCODER_KEY.match(name) and not _AUDIO_LAYER.search(name):
            raise _no_such_layer(source.name, name)
    if strays:
        warn(f"{source.name} has {len(strays)} tensors that belong to no layer, such as {strays[0]:.120}.")
    settings = read_settings(source, known, warn)
    scaled = [replace(layer, scale=settings.scales.get(layer, 1.0)) for layer in known]
    if settings.gate_first:
        scaled = [replace(layer, target=str(layer.target).replace(VALUE_FIRST, GATE_FIRST)) for layer in scaled]
    return Contents(scaled, sum(bool(ENCODER_KEY.match(name)) for name in unknown), settings.config)


def _refuse_model_files(source: Source) -> None:
    entries = {name: each for name, each in source.tensors.items() if isinstance(each, Entry)}
    if known := what_is(entries):
        raise KilnError(f"{source.name} is not a LoRA. It is {known.name}. {known.remedy}")


def _no_such_layer(file: str, layer: str) -> KilnError:
    return KilnError(
        f"{file} was made for another model: it changes {layer:.160}, which this transformer does not have. "
        f"{_TRAINED_ON_IT}"
    )


def is_fused_qkv(layer: Layer) -> bool:
    return str(layer.target).endswith(QKV)


def check_order(file: str, layers: Sequence[Layer], qkv_order: str) -> None:
    """Refuses a fused qkv whose order of rows is unknown, or cannot be changed."""
    fused = [layer for layer in layers if is_fused_qkv(layer)]
    if qkv_order == "interleaved" and any(layer.kind == LOKR for layer in fused):
        raise KilnError(f"{file} is a LoKr, whose qkv rows cannot be reordered. Set qkv_order to auto.")
    if qkv_order == "auto" and any(layer.named_by_peft and layer.kind == LORA for layer in fused):
        raise KilnError(
            f"{file} is a DiffSynth LoRA, and such a file does not show the order of its qkv rows. Set qkv_order (on "
            "the canvas, in H3 Kiln LoRA) to interleaved if it was trained on MiniMax's own weights, or to stacked if "
            "on Comfy-Org's."
        )


def check_fit(file: str, layers: Sequence[Layer], targets: Mapping[str, Target]) -> None:
    """Refuses layers that are not this transformer's."""
    for layer in layers:
        target = targets.get(str(layer.target))
        if target is None and str(layer.target).startswith("time_embedder"):
            raise KilnError(
                f"{file} changes {layer.name}, and this transformer is a pruned one, which has no time embedder. "
                "Load an unpruned transformer."
            )
        if target is None or (layer.kind == BIAS and not target.has_bias):
            raise _no_such_layer(file, layer.name if target is None else f"the bias of {layer.name}")
        _check_shape(file, layer, target, targets)
        if not all(tensor.dtype.is_floating_point for tensor in layer.matrices.values()):
            raise KilnError(
                f"{file} is quantised to integers, which H3 Kiln does not read in a LoRA. Use its 16-bit form."
            )
        if layer.decomposed and (target.unit == ADALN or layer.kind in (DIFFERENCE, BIAS)):
            raise KilnError(
                f"{file} has DoRA magnitudes for {layer.name}, which H3 Kiln cannot apply there. Use a plain LoRA, "
                "or a DoRA that leaves that layer out."
            )


def _check_shape(file: str, layer: Layer, target: Target, targets: Mapping[str, Target]) -> None:
    shapes = [target.shape]
    if layer.target == HEADS:  # a change of one head's size is for all of them
        shapes.append(targets["final_layer.pdd_proj_out.0"].shape)
    if layer.kind == BIAS:
        shapes = [shape[:1] for shape in shapes]
    if layer.shape in shapes and _magnitude_fits(layer):
        return
    if target.unit == ADALN and layer.shape[:-1] == target.shape[:1]:
        needed = "a pruned" if layer.shape[1] < target.shape[1] else "an unpruned"
        raise KilnError(
            f"{file} was trained on another form of the model: its {layer.name} takes a time embedding "
            f"{layer.shape[1]} wide, and this transformer's is {target.shape[1]} wide. Load {needed} transformer, the "
            "one that it was trained on."
        )
    found = " and ".join(str(list(tensor.shape)) for tensor in layer.matrices.values())
    raise KilnError(
        f"{file} was made for another model: {layer.name} has matrices of {found}, and this transformer's layer "
        f"is {list(target.shape)}. Use a LoRA trained on it."
    )


def _magnitude_fits(layer: Layer) -> bool:
    if not layer.decomposed:
        return True
    rows, columns = layer.shape[0], layer.shape[-1]
    return tuple(layer.tensors[MAGNITUDE].shape) in ((rows,), (rows, 1), (1, columns))
