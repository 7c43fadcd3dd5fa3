"""ComfyUI's folders, device, progress bar and Cancel, in the pack's terms."""

from pathlib import Path

import comfy.model_management
import comfy.utils
import folder_paths
import torch
from comfy_execution.utils import get_executing_context
from PIL import Image
from server import PromptServer

from ..engine.errors import KilnError
from ..engine.progress import Progress
from ..loaders import libraries
from ..loaders.cache import CACHE
from ..loaders.find import SINGLE_FILE_FOLDERS, Shelf, fingerprint
from .residency import ComfyHost

PREVIEW_SIDE = 512


def shelf() -> Shelf:
    names = ("diffusers", *SINGLE_FILE_FOLDERS.values())
    folders = {name: [Path(path) for path in folder_paths.get_folder_paths(name)] for name in names}
    return Shelf(folders, Path(folder_paths.__file__).parent)


def validate_name(kind: str, name: str | None) -> bool | str:
    """For validate_inputs, in place of ComfyUI's own check, which would refuse a name saved on another system."""
    try:
        if name is not None:  # None is a linked input
            shelf().find(kind, name)
    except KilnError as error:
        return str(error)
    return True


def files_of(kind: str, name: str | None) -> object:
    """For fingerprint_inputs. NaN makes ComfyUI run the node again."""
    try:
        return repr(fingerprint(shelf().find(kind, name or ""), kind))
    except (KilnError, OSError):
        return float("nan")


def device() -> torch.device:
    return comfy.model_management.get_torch_device()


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

    def inform(self, text: str) -> None:
        self.lines.append(text)

    def warn(self, text: str) -> None:
        super().warn(text)
        self.lines.append(f"Warning: {text}")

    def ui(self, *lines: str) -> dict[str, list[str]]:
        if self._stage:
            self._send("")
        return {"text": ["\n".join([*lines, *self.lines])]}

    def _show(self) -> None:
        self._send("\n".join([f"{self._stage[:1].upper()}{self._stage[1:]}...", *self.lines]))

    @staticmethod
    def _send(text: str) -> None:
        if context := get_executing_context():
            server = PromptServer.instance
            server.send_sync("h3-kiln.progress", {"node": context.node_id, "text": text}, server.client_id)
