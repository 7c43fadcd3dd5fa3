"""ComfyUI's progress bar and Cancel, in the pack's terms."""

import comfy.model_management
import comfy.utils
from comfy.cli_args import LatentPreviewMethod, args
from comfy_execution.utils import get_executing_context
from PIL import Image

from ... import libraries
from ...engine.progress import Progress
from .node import tell_canvas, watch

PREVIEW_SIDE = 512


def list_index() -> int:
    """Which item of a list the running node has been given."""
    context = get_executing_context()
    if context is None or context.list_index is None:
        return 0
    return context.list_index


class NodeProgress(Progress):
    """Shows a node's work on the canvas. Make one as the node starts, since it also names a broken library."""

    def __init__(self) -> None:
        libraries.require()
        # ComfyUI sets this for each run, from the canvas's setting or else from --preview-method.
        self._canvas_previews = args.preview_method != LatentPreviewMethod.NoPreviews
        self.wants_preview = self._canvas_previews or watch().preview is not None
        self.lines: list[str] = []  # for the node to show when it is done
        self._warnings: list[str] = []
        self._stage = ""
        self._bar = comfy.utils.ProgressBar(1)

    def update(self, stage: str, done: int, total: int) -> None:
        # The bar would notice Cancel too, but it skips updates that come close together.
        comfy.model_management.throw_exception_if_processing_interrupted()
        if stage != self._stage:
            self._stage = stage
            self._bar = comfy.utils.ProgressBar(total)
            self._show_stage()
        self._bar.update_absolute(done, total)

    def preview(self, picture: Image.Image) -> None:
        if self._canvas_previews:
            self._bar.update_absolute(self._bar.current, preview=("JPEG", picture, PREVIEW_SIDE))
        send_to_route = watch().preview
        if send_to_route:
            send_to_route(picture)

    def inform(self, text: str) -> None:
        self.lines.append(text)

    def warn(self, text: str) -> None:
        super().warn(text)
        self.lines.append(f"Warning: {text}")
        self._warnings.append(text)
        watch().warnings.append(text)

    def ui(self, *lines: str) -> dict[str, list]:
        """What the node shows when it is done: these lines, and then all that was reported."""
        if self._stage:
            tell_canvas("progress", text="")
        return {"text": ["\n".join([*lines, *self.lines])], "warnings": self._warnings}

    def _show_stage(self) -> None:
        stage = self._stage[:1].upper() + self._stage[1:]
        tell_canvas("progress", text="\n".join([f"{stage}...", *self.lines]))


class CoreNodeProgress(NodeProgress):
    """For work inside one of ComfyUI's own nodes, whose result cannot carry our text. It shows only warnings."""

    def warn(self, text: str) -> None:
        super().warn(text)
        tell_canvas("progress", text="\n".join(self.lines), warned=True)

    def _show_stage(self) -> None:
        pass
