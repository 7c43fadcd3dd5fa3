"""ComfyUI's progress bar and Cancel, in the pack's terms."""

import comfy.model_management
import comfy.utils
import torch
from comfy_execution.utils import get_executing_context
from PIL import Image
from server import PromptServer

from ... import libraries
from ...engine.progress import Progress
from ...memory.weight_cache import CACHE
from .model_management import ComfyHost
from .node import watch

PREVIEW_SIDE = 512


def list_index() -> int:
    """Which item of a list the running node has been given."""
    return getattr(get_executing_context(), "list_index", None) or 0


def to_image(pixels: torch.Tensor) -> torch.Tensor:
    """ComfyUI's IMAGE from 8-bit pixels."""
    return pixels.float().div_(255)


class NodeProgress(Progress):
    """Make one as a node starts: it also names a broken library, and joins ComfyUI's memory management."""

    wants_preview = True

    def __init__(self) -> None:
        libraries.require()
        if not isinstance(CACHE.host, ComfyHost):
            CACHE.host = ComfyHost()
        self.lines: list[str] = []  # for the node to show when it is done
        self._warnings: list[str] = []
        self._stage = ""
        self._bar = comfy.utils.ProgressBar(1)

    def update(self, stage: str, done: int, total: int) -> None:
        # The bar would notice Cancel too, but it skips updates that come close together.
        comfy.model_management.throw_exception_if_processing_interrupted()
        if stage != self._stage:
            self._stage, self._bar = stage, comfy.utils.ProgressBar(total)
            self._show()
        self._bar.update_absolute(done, total)

    def preview(self, picture: Image.Image) -> None:
        self._bar.update_absolute(self._bar.current, preview=("JPEG", picture, PREVIEW_SIDE))
        if show := watch().preview:
            show(picture)

    def inform(self, text: str) -> None:
        self.lines.append(text)

    def warn(self, text: str) -> None:
        super().warn(text)
        self.lines.append(f"Warning: {text}")
        self._warnings.append(text)
        watch().warnings.append(text)

    def ui(self, *lines: str) -> dict[str, list[str]]:
        if self._stage:
            self._send("")
        return {"text": ["\n".join([*lines, *self.lines])], "warnings": self._warnings}

    def _show(self) -> None:
        self._send("\n".join([f"{self._stage[:1].upper()}{self._stage[1:]}...", *self.lines]))

    def _send(self, text: str) -> None:
        if context := get_executing_context():
            server, note = (
                PromptServer.instance,
                {"node": context.node_id, "prompt_id": context.prompt_id, "text": text},
            )
            server.send_sync("h3-kiln.progress", note, server.client_id)


class CoreNodeProgress(NodeProgress):
    """For work inside one of core's nodes, whose result cannot carry our text. It shows warnings, and no stages."""

    def warn(self, text: str) -> None:
        super().warn(text)
        self._send("\n".join(self.lines))

    def _show(self) -> None:
        pass
