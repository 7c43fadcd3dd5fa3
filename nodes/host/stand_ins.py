"""What our MODEL, CLIP and VAE share: they hold no weights, and say so to a node that wants some."""

from typing import NoReturn, Self

import torch
from comfy.model_patcher import ModelPatcher
from comfy_execution.utils import get_executing_context
from server import PromptServer

from ...errors import KilnError
from . import model_management


class MissingPartError(KilnError, AttributeError):
    """A node asked for a part of ComfyUI's own object that ours lacks. `hasattr` still answers no."""


def running_node() -> str:
    """The node that is being executed, as its user knows it."""
    context = get_executing_context()
    if context is None:
        return "A node"
    for _, prompt_id, graph, *_ in list(PromptServer.instance.prompt_queue.currently_running.values()):
        node = graph.get(context.node_id) if prompt_id == context.prompt_id else None
        if node:
            title = node.get("_meta", {}).get("title") or node["class_type"]
            return f"{title!s:.80} (node {context.node_id})"
    return f"Node {context.node_id}"


def refuse(what: str, remedy: str) -> NoReturn:
    """Ends the running node. `what` completes a sentence that begins with the node's name."""
    raise KilnError(f"{running_node()} {what}. {remedy}")


def missing_part(name: str, of: str, loader: str) -> AttributeError:
    """The error for an attribute that ComfyUI's own object of that kind may have."""
    if name.startswith("__"):  # Python's own questions, as in a copy
        return AttributeError(name)
    return MissingPartError(
        f"{running_node()} uses `{name}` of ComfyUI's own {of}, which H3 Kiln's does not have. Give that node one from "
        f"{loader}, or remove it."
    )


class WeightlessPatcher(ModelPatcher):
    """Its weights are in the pack's cache, so ComfyUI has nothing to load, move, merge or save."""

    def model_size(self) -> int:
        return 0

    def load(self, device_to: torch.device | None = None, *args: object, **kwargs: object) -> None:
        self.model.device = device_to

    def partially_unload(self, *args: object, **kwargs: object) -> int:
        return 0

    def deepclone_multigpu(self, new_load_device: torch.device | None = None, **_: object) -> Self:
        """For the device selectors. The pack's cache reads the weights wherever they are asked for."""
        clone = self.clone()
        clone.load_device = new_load_device or self.load_device
        return clone

    def get_key_patches(self, filter_prefix: str | None = None) -> NoReturn:
        refuse("merges the model's weights, which H3 Kiln does not hand out", _BUILT_IN_LOADER)

    def state_dict_for_saving(self, *args: object, **kwargs: object) -> NoReturn:
        refuse("saves the model's weights, which H3 Kiln does not hand out", _BUILT_IN_LOADER)

    def add_weight_wrapper(self, name: str, function: object) -> NoReturn:
        refuse("rewrites the model's weights, which H3 Kiln does not hand out", _BUILT_IN_LOADER)

    def add_hook_patches(self, *args: object, **kwargs: object) -> NoReturn:
        refuse(
            "is given a hook that changes weights, as from Create Hook LoRA, which H3 Kiln cannot apply",
            "Use Load LoRA on the model instead.",
        )


_BUILT_IN_LOADER = "Use ComfyUI's own loader for that, and load the file that it saves into H3 Kiln."


class DeviceChoice(WeightlessPatcher):
    """A CLIP's or a VAE's patcher, which only remembers the device that a selector chose."""

    @classmethod
    def default(cls) -> Self:
        return cls(torch.nn.Module(), model_management.device(), torch.device("cpu"))

    def model_state_dict(self, filter_prefix: str | None = None) -> NoReturn:
        refuse("changes the model's weights, which H3 Kiln does not hand out", _BUILT_IN_LOADER)

    def register_all_hook_patches(self, *args: object, **kwargs: object) -> NoReturn:
        refuse(
            "puts hooks on the text encoder, whose weights H3 Kiln does not hand out",
            "Remove it, and use Load LoRA on the model instead.",
        )
