"""What would stop a converted workflow from running."""

import re
from collections.abc import Collection, Iterator
from dataclasses import dataclass

from ...loaders.find import MODEL_FILES, ModelFolders
from .loaders import Files, Loader
from .selection import ENHANCERS, Selection
from .wiring import Load, Node, downstream, upstream

# By what they are given, the nodes that the pack's models refuse, and what to do about each.
_REMOVE = "Remove it"
_REFUSED = {
    Load.MODEL: {
        r"Model(Merge|Save).*|(ImageOnly)?CheckpointSave": "needs the model's weights. Run it on the built-in loader",
        r"TrainLoraNode": "trains the model. Run it on the built-in loader",
        r"ModelComputeDtype": f"asks for arithmetic other than bf16. {_REMOVE}",
        r"MultiGPU_WorkUnits": "copies the model. Use H3 Kiln Cluster with the H3 Kiln Sampler",
        r"MiniMax(ChunkFeedForward|LowVRAMAttention|H3MemoryEfficientSageAttentionPatch)": (
            f"patches the built-in model's own layers. {_REMOVE}"
        ),
    },
    Load.CLIP: {
        r"CLIP(Merge|Save).*": "needs the encoder's weights. Run it on the built-in loader",
        r"CLIPSetLastLayer": f"chooses a layer, and this model reads only layer 50. {_REMOVE}",
        r"SetClipHooks": "applies hooks. Use Load LoRA",
        "|".join(ENHANCERS): "needs a whole language model. Give it a Load CLIP of its own",
    },
    Load.VAE: {r"VAESave": "needs the VAE's weights. Run it on the built-in loader"},
    Load.CONDITIONING: {
        r"ControlNet.*Apply.*|GLIGEN.*Apply": f"adds a control that this model cannot use. {_REMOVE}",
        r"CreateHook(Lora|ModelAsLora).*": "makes a hook. Use Load LoRA",
    },
}


@dataclass(frozen=True)
class Obstacle:
    text: str  # a sentence, with its remedy
    node: Node | None = None  # to be marked. A loader whose file is missing shows that itself.


def refused_nodes(nodes: list[Node], selection: Selection) -> Iterator[Obstacle]:
    """The nodes that are switched on, and would be refused on the pack's models."""
    starts = {load: [loader.node for loader in selection.loaders if loader.part.load is load] for load in _REFUSED}
    fed = {load: downstream(starts[load], [load]) for load in _REFUSED}
    fed[Load.CONDITIONING] = upstream(selection.samplers, [Load.CONDITIONING])
    for node in nodes:
        for load, refusals in _REFUSED.items():
            if node in fed[load] and _acts(node):
                reasons = [reason for pattern, reason in refusals.items() if re.fullmatch(pattern, node.kind[:100])]
                yield from (Obstacle(f"{node} {reason}.", node) for reason in reasons)


def _acts(node: Node) -> bool:
    """ComfyUI runs only what saves, or leads to something else."""
    if node.kind == "ModelComputeDtype" and node.value("dtype", 0) in ("default", "bf16"):
        return False
    return node.active and (bool(node.outputs) or node.kind.endswith("Save"))


def missing_nodes(nodes: list[Node], selection: Selection, missing: Collection[str]) -> Iterator[Obstacle]:
    replaced = {*(loader.node for loader in selection.loaders), *selection.conditionings}
    for node in nodes:
        if node.active and node.kind in missing and node not in replaced:
            yield Obstacle(f"{node} is not in this ComfyUI. Update ComfyUI, or install the pack that has it.", node)


def missing_files(loaders: list[Loader], folders: ModelFolders) -> Iterator[Obstacle]:
    if not folders.folders:  # no ComfyUI is known here, so nothing can be said
        return
    for loader in loaders:
        file = loader.file or ""
        if loader.node.active and loader.location is None and file.lower().endswith(MODEL_FILES):
            yield Obstacle(f"{file:.200} is not in the model folders. Download it, or choose another file.")


def refused_files(selection: Selection, files: Files) -> Iterator[Obstacle]:
    for loader in selection.loaders:
        fault = files.fault(loader, files.precision(loader))
        if fault and loader.node.active:
            yield Obstacle(fault, loader.node)
