"""Lets ComfyUI's LoRA loaders read, for our model, every dialect and scale that H3 Kiln LoRA reads.

Every loader passes its tensors and the model's key map to `comfy.lora.load_lora`, which knows two dialects and one
place for alpha, and which a model has no way to extend. So that function is wrapped. It changes nothing for any other
model. For ours the tensors get ComfyUI's names first, and from there on the patches are ordinary ones.
"""

import functools
import inspect
import os
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from pathlib import Path

import comfy.lora
import folder_paths
import torch
from comfy_execution.utils import get_executing_context

from ...errors import KilnError
from ...loaders.find import Location
from ...loaders.lora.contents import ENCODER_KEY, check_fit, check_order, contents_of
from ...loaders.lora.keys import ALPHA, LOKR, MAGNITUDE, Layer
from ...loaders.lora.recognition import few_step_of
from ...loaders.lora.source import Source
from ...loaders.lora.targets import Target
from ...loaders.safetensors.header import File
from .progress import CoreNodeProgress
from .stand_ins import running_node

PREFIX = "diffusion_model."
MARK = f"{PREFIX}h3_kiln"
# A patch that no model takes. A CLIP that is given it refuses, and otherwise ComfyUI logs it as not loaded.
ENCODER_PATCH = "layers for the text encoder"
_ORIGIN = "h3_kiln_origin"
_KEY_ENDINGS = {"lora_down": "lora_down.weight", "lora_up": "lora_up.weight", MAGNITUDE: "dora_scale"}


class Mark(str):
    """A key in our model's state dict. ComfyUI copies it into its key map, which is then known to be for that model."""

    targets: Mapping[str, Target]
    execution: object  # the node that asked for it, in its run

    @classmethod
    def of(cls, targets: Mapping[str, Target]) -> "Mark":
        mark = cls(MARK)
        mark.targets = targets
        mark.execution = get_executing_context()
        return mark

    @property
    def current(self) -> bool:
        """Some loaders fill one key map for the whole process, where it outlives its model."""
        return self.execution == get_executing_context()


@dataclass(frozen=True)
class Origin:
    """The LoRA that a tensor was loaded as part of."""

    name: str
    file: File | None
    few_step: str | None

    @property
    def location(self) -> Location | None:
        return Location(self.name, self.file.path) if self.file else None


def origin_of(tensor: object) -> Origin | None:
    return getattr(tensor, _ORIGIN, None)


@functools.cache
def install() -> None:
    """Called when the first To Model runs, so a ComfyUI that never uses one stays as it is."""
    load_lora = comfy.lora.load_lora

    @functools.wraps(load_lora)
    def load_any_dialect(lora: dict[str, torch.Tensor], to_load: dict, *args: object, **kwargs: object) -> dict:
        mark = to_load.get(MARK)
        if not isinstance(mark, Mark) or not mark.current:
            return load_lora(lora, to_load, *args, **kwargs)
        source = _source_of(lora)
        contents = contents_of(source, CoreNodeProgress().warn)
        check_fit(source.name, contents.layers, mark.targets)
        check_order(source.name, contents.layers, "auto")
        patches = load_lora(_with_comfyuis_names(source, contents.layers), to_load, *args, **kwargs)
        if contents.encoder_layers:
            # ComfyUI's own CLIP takes these, by ComfyUI's own rules.
            for_encoder = {key: tensor for key, tensor in lora.items() if ENCODER_KEY.match(key)}
            patches |= load_lora(for_encoder, to_load, *args, **kwargs)
            patches[ENCODER_PATCH] = ("diff", ())
        return patches

    comfy.lora.load_lora = load_any_dialect


def _with_comfyuis_names(source: Source, layers: Sequence[Layer]) -> dict[str, torch.Tensor]:
    origin = Origin(source.name, source.file, few_step_of(source))
    renamed = {}
    for layer in layers:
        for role, tensor in _with_own_alpha(layer).items():
            key = f"{PREFIX}{layer.target}.{_KEY_ENDINGS.get(role, role)}"
            if key in renamed:
                raise KilnError(f"{source.name} holds two LoRAs for {layer.target}. Export one adapter to a file.")
            setattr(tensor, _ORIGIN, origin)  # a patch has no other place for it
            renamed[key] = tensor
    return renamed


def _with_own_alpha(layer: Layer) -> dict[str, torch.Tensor]:
    """Its tensors by role, with the scale where ComfyUI looks for it."""
    tensors = {role: tensor for role, tensor in layer.matrices.items() if isinstance(tensor, torch.Tensor)}
    if layer.rank:
        tensors[ALPHA] = torch.tensor(layer.scale * layer.rank, dtype=torch.float64)
    elif layer.kind == LOKR and layer.scale != 1:  # ComfyUI ignores the alpha of whole factors
        tensors["lokr_w1"] = tensors["lokr_w1"].float() * layer.scale
    return tensors


def _source_of(tensors: Mapping[str, torch.Tensor]) -> Source:
    """Those tensors, with the header of the file that they come from if that can be found."""
    path = _callers_variable("lora_path")
    if isinstance(path, str | os.PathLike):
        try:
            in_file = Source.of_file(_name_of(Path(path)), Path(path))
        except KilnError:  # such as a pickle, which has no header anyway
            in_file = None
        if in_file and all(_has(in_file, key, tensor) for key, tensor in tensors.items()):
            return replace(in_file, tensors=tensors)
    metadata = _callers_variable("lora_metadata")
    return Source(f"the LoRA of {running_node()}", tensors, metadata if isinstance(metadata, dict) else {})


def _has(source: Source, key: str, tensor: torch.Tensor) -> bool:
    return key in source.tensors and tuple(source.tensors[key].shape) == tuple(tensor.shape)


def _name_of(path: Path) -> str:
    for folder in folder_paths.get_folder_paths("loras"):
        if path.is_relative_to(folder):
            return path.relative_to(folder).as_posix()
    return path.name


def _callers_variable(name: str) -> object:
    """The nearest caller's local variable of that name.

    No loader hands on its file's name, and the bypass loader not even the header. A scale that is kept in the header or
    in adapter_config.json cannot be had in any other way.
    """
    frame = inspect.currentframe()
    while frame and name not in frame.f_code.co_varnames:
        frame = frame.f_back
    return frame.f_locals.get(name) if frame else None
