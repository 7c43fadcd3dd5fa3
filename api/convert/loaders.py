"""The loaders that Convert knows, and which model's file each one holds."""

import re
from dataclasses import dataclass

from ...errors import KilnError
from ...loaders.find import Location, ModelFolders
from ...loaders.open import open_encoder, open_transformer, open_vae
from ...loaders.single_file.parts import holds
from .wiring import Load, Node


@dataclass(frozen=True)
class Adapter:
    """The pack's node that gives a loader's output in ComfyUI's own socket type."""

    kind: str
    output: str
    settings: dict[str, object]


@dataclass(frozen=True)
class Part:
    """One of the model's three components, and the pack's nodes for it."""

    name: str
    load: Load
    loader: str
    output: str
    adapter: Adapter | None


TRANSFORMER = Part(
    "transformer",
    Load.MODEL,
    "H3KilnTransformerLoader",
    "H3KILN_TRANSFORMER",
    Adapter("H3KilnToModel", "MODEL", {"kernels": "fast"}),
)
ENCODER = Part("encoder", Load.CLIP, "H3KilnEncoderLoader", "H3KILN_ENCODER", Adapter("H3KilnToClip", "CLIP", {}))
VAE = Part("vae", Load.VAE, "H3KilnVAELoader", "VAE", None)

# ComfyUI's and ComfyUI-GGUF's, each with its widgets in order. The first is the file.
KNOWN: dict[str, tuple[Part, tuple[str, ...]]] = {
    "UNETLoader": (TRANSFORMER, ("unet_name", "weight_dtype")),
    "UnetLoaderGGUF": (TRANSFORMER, ("unet_name",)),
    "UnetLoaderGGUFAdvanced": (TRANSFORMER, ("unet_name", "dequant_dtype", "patch_dtype", "patch_on_device")),
    "CLIPLoader": (ENCODER, ("clip_name", "type", "device")),
    "CLIPLoaderGGUF": (ENCODER, ("clip_name", "type")),
    "VAELoader": (VAE, ("vae_name",)),
}

_OUR_NAME = re.compile(r"h3[-_ .]?image(?![-_ ]?(to|2)[-_ ]?vid)")
_UNQUANTISED_NAME = re.compile(r"(bf|fp)16\.\w+$", re.IGNORECASE)
_RELATIVES = {
    "P-H3-Image": re.compile(r"(?<![a-z0-9])p[-_ ]?h3[-_ ]?image"),
    "MiniMax Music 3": re.compile(r"music[-_ ]?3"),
    "the MiniMax-H3 video model": re.compile(r"fl2va|ref2va|fasth3|h3[-_ ]?(video|audio)"),
}


@dataclass(frozen=True, eq=False)
class Loader:
    node: Node
    part: Part
    widgets: tuple[str, ...]
    file: str | None  # None if another node chooses it
    location: Location | None  # None if it is not on this machine
    is_ours: bool | None  # whether the file is MiniMax-H3-Image's. None if neither it nor its name tells.

    @property
    def relative(self) -> str | None:
        """The related model that its file is named after."""
        return _relative(self.file or "")

    @property
    def is_set_from_outside(self) -> bool:
        """Whether a widget besides the file is linked or shown elsewhere. The pack's loaders have no place for that."""
        return any(self.node.source(name) or name in self.node.shown for name in self.widgets[1:])

    def setting(self, name: str) -> object:
        return self.node.value(name, self.widgets.index(name)) if name in self.widgets else None


class Files:
    """What the pack's loaders make of the files. It reads only headers, each once."""

    def __init__(self) -> None:
        self._faults: dict[tuple[str, Location, str], str | None] = {}

    def fault(self, loader: Loader, precision: str) -> str | None:
        """Why the pack's loader would refuse that one's file, if it is here and would be."""
        if loader.location is None:
            return None
        key = (loader.part.name, loader.location, precision)
        if key not in self._faults:
            self._faults[key] = _fault(loader.part, loader.location, precision)
        return self._faults[key]

    def precision(self, loader: Loader) -> str:
        """The one in which ComfyUI would run the file. A quantised file runs as it is stored, which is "auto"."""
        if loader.part is ENCODER:
            unquantised = "bf16"
        elif str(loader.setting("weight_dtype")).startswith("fp8"):
            unquantised = "fp8"
        else:
            return "auto"
        if loader.location:
            return "auto" if self.fault(loader, unquantised) else unquantised
        return unquantised if _UNQUANTISED_NAME.search(loader.file or "") else "auto"


def _fault(part: Part, location: Location, precision: str) -> str | None:
    try:
        if part is TRANSFORMER:
            open_transformer(location, precision)
        elif part is ENCODER:
            open_encoder(location, precision)
        else:
            open_vae(location)
    except KilnError as error:
        return str(error)
    return None


def _relative(file: str) -> str | None:
    # The last part only: the models of this family often share a folder that is named after one of them.
    name = re.split(r"[/\\]", file)[-1].lower()
    return next((model for model, pattern in _RELATIVES.items() if pattern.search(name)), None)


def _by_name(file: str) -> bool | None:
    if _relative(file):
        return False
    name = file.lower()
    return True if _OUR_NAME.search(name) and not _RELATIVES["P-H3-Image"].search(name) else None


def _examine(part: Part, file: str, folders: ModelFolders) -> tuple[Location | None, bool | None]:
    """Where the file is, and whether it is ours. Its header decides if it can be read, and else its name."""
    try:
        location = folders.find(part.name, file)
    except KilnError:
        return None, _by_name(file)
    try:
        return location, holds(location, part.name)
    except KilnError:
        return location, _by_name(file)


def find_loaders(nodes: list[Node], folders: ModelFolders) -> list[Loader]:
    loaders = []
    examined: dict[tuple[str, str], tuple[Location | None, bool | None]] = {}
    for node in nodes:
        if node.kind not in KNOWN:
            continue
        part, widgets = KNOWN[node.kind]
        file = node.value(widgets[0], 0)
        if not isinstance(file, str):
            loaders.append(Loader(node, part, widgets, None, None, None))
            continue
        if (part.name, file) not in examined:
            examined[part.name, file] = _examine(part, file, folders)
        loaders.append(Loader(node, part, widgets, file, *examined[part.name, file]))
    return loaders
