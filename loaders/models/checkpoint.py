"""A checkpoint folder in the Hub's layout, checked from its configs and headers alone."""

import contextlib
from collections.abc import Callable, Iterator, Mapping
from pathlib import Path
from typing import Any

import torch

from ...engine.sampling.schedule import RELEASED_SIGMAS, Grid
from ...errors import KilnError
from ..find import CLASSES, CONFIG, INDEX, OFFICIAL, SUBFOLDERS, Location, is_own_folder
from ..safetensors.header import AGAIN, SUPPORTED, Catalogue, File, read_header, read_json

_FLOATS = (torch.bfloat16, torch.float16, torch.float32, torch.float64, torch.float8_e4m3fn, torch.float8_e5m2)
_PIPELINE = "MiniMaxH3ImageModularPipeline"
_USE_PUBLISHED = "Use the official checkpoint or Comfy-Org's files."
_USE_OURS = f"H3 Kiln runs MiniMax-H3-Image: choose {OFFICIAL}, or a checkpoint in its layout."
_OTHERS = {
    "MiniMaxH3ModularPipeline": "the MiniMax-H3 video model",
    "MiniMaxH3Transformer3DModel": "the MiniMax-H3 video model",
    "AutoencoderKLMiniMaxH3": "the MiniMax-H3 video model's VAE",
    "PH3ImageModularPipeline": "P-H3-Image, a different model",
    "AutoencoderKLPH3Image": "P-H3-Image's VAE, which does not fit this model",
    CLASSES["transformer"]: "MiniMax-H3-Image's transformer alone",
    CLASSES["vae"]: "MiniMax-H3-Image's VAE alone",
}
_ORIGINAL = (
    "MiniMax's original layout, which H3 Kiln does not read. Download transformer_diffusers/, vae_diffusers/ and "
    f"{INDEX} from the same repository (`h3-kiln download` does)."
)


class Checkpoint:
    """One component of the folder. It notes each file that it reads, since together they are its identity.

    The location may also be the component's own folder. If no checkpoint is around that, it is `bare`.
    """

    def __init__(self, location: Location, kind: str) -> None:
        self.files: list[File] = []
        self.index: dict[str, Any] = {}
        path = location.path
        own_folder = is_own_folder(path)
        self.bare = own_folder and not (path.parent / INDEX).exists()
        self.root = path.parent if own_folder and not self.bare else path
        if not self.bare:
            self.index = self._index()
        component = "text_encoder" if kind == "encoder" else kind
        self.folder = path if own_folder else self.subfolder(component, SUBFOLDERS[kind])

    def _index(self) -> dict[str, Any]:
        older = self.root / "model_index.json"
        if not (self.root / INDEX).exists() and older.exists():
            if (self.root / "pdd_config.json").exists():
                raise KilnError(f"{self.root} holds only {_ORIGINAL}")
            self._expect_class(older, _PIPELINE)
        return self._expect_class(self.root / INDEX, _PIPELINE)

    def subfolder(self, component: str, usual: str) -> Path:
        """Where the index puts a component. It is always looked for in this folder, never on the Hub."""
        match self.index.get(component):
            case [_, _, {"subfolder": str(name)}] if name:
                folder = self.root / self._plain(name, self.root / INDEX)
            case _:
                folder = self.root / usual
        if not folder.is_dir():
            if folder.name.endswith("_diffusers") and (self.root / component).is_dir():
                raise KilnError(f"{folder} is missing, and {self.root / component} is in {_ORIGINAL}")
            raise KilnError(f"{folder} is missing. Download that part of the checkpoint (`h3-kiln download` does).")
        return folder

    def json(self, path: Path) -> dict[str, Any]:
        """Read a config, and note it."""
        self.files.append(File.at(path))
        return read_json(path)

    def config(self, expected: str) -> dict[str, Any]:
        """The component's config, which must be for that class or model type."""
        return self._expect_class(self.folder / CONFIG, expected)

    def _expect_class(self, path: Path, expected: str) -> dict[str, Any]:
        config = self.json(path)
        found = str(config.get("_class_name") or config.get("model_type"))
        if found == "MiniMaxH3DiTModel":
            raise KilnError(f"{path.parent} is in {_ORIGINAL}")
        if found != expected:
            what = _OTHERS.get(found, f"another model ({found})")
            raise KilnError(f"{path} describes {what}. {_USE_OURS}")
        quantised = config.pop("quantization_config", None)
        is_nf4_encoder = expected == "qwen3_vl" and "bitsandbytes" in str(quantised) and "_4bit" in str(quantised)
        if quantised and not is_nf4_encoder:
            raise KilnError(
                f"{path.parent} is already quantised. In a folder H3 Kiln reads only an encoder in bitsandbytes' nf4: "
                "use the bf16 checkpoint and the loader's precision, or a single file."
            )
        return config

    @staticmethod
    def _plain(name: object, source: Path) -> str:
        """A name from an index, which must stay inside its folder."""
        if not isinstance(name, str) or name in ("", ".", "..") or set(name) & set("/\\:\0"):
            raise KilnError(f"{source} points outside its folder, at {name!r}. {AGAIN}")
        return name

    def tensors(self, stem: str, wanted: Callable[[str], bool] = lambda _: True) -> Catalogue:
        """The wanted tensors of `stem`.safetensors or its shards. A shard that holds none of them may be absent."""
        found: Catalogue = {}
        for shard in self._shards(stem, wanted):
            header = read_header(self.folder / shard)
            self.files.append(header.file)
            if twice := found.keys() & header.tensors.keys():
                raise KilnError(f"{header.file.path} repeats {min(twice)} from another shard. {AGAIN}")
            found |= {name: entry for name, entry in header.tensors.items() if wanted(name)}
        return found

    def _shards(self, stem: str, wanted: Callable[[str], bool]) -> list[str]:
        index = self.folder / f"{stem}.safetensors.index.json"
        if index.exists() or index.is_symlink():
            places = self.json(index).get("weight_map")
            if not isinstance(places, dict):
                raise KilnError(f"{index} has no weight_map. {AGAIN}")
            return sorted({self._plain(shard, index) for name, shard in places.items() if wanted(name)})
        if any(self.folder.glob(f"{stem}-*-of-*.safetensors")):
            raise KilnError(f"{index} is missing. {AGAIN}")
        whole = f"{stem}.safetensors"
        if (self.folder / whole).exists():
            return [whole]
        if variants := sorted(self.folder.glob(f"{stem}.*16.safetensors")):  # as diffusers saves a bf16 or fp16 variant
            return [variants[0].name]
        if pickles := sorted(self.folder.glob("*.bin")):
            raise KilnError(f"{pickles[0]} is a pickle, which is never opened. Download the .safetensors files.")
        return [whole]


def check_heads(grid: Grid, heads: int, where: Path) -> None:
    """Each step of the checkpoint's own schedule needs an output head."""
    if grid.steps > heads:
        raise KilnError(f"{where} has a schedule of {grid.steps} steps, but output heads for {heads}. {_USE_PUBLISHED}")


def released_grid(heads: int, where: Path) -> Grid:
    """For a transformer that states no sigmas. Other than six heads would belong to another schedule."""
    grid = Grid.of(RELEASED_SIGMAS)
    if heads != grid.steps:
        raise KilnError(f"{where} has output heads for {heads} steps, and does not give their sigmas. {_USE_PUBLISHED}")
    return grid


def shapes_of(module: torch.nn.Module, prefix: str = "") -> dict[str, tuple[int, ...]]:
    """The tensors that a module built from a config expects."""
    return {prefix + name: tuple(weight.shape) for name, weight in module.named_parameters()}


def check_tensors(found: Catalogue, expected: Mapping[str, tuple[int, ...]], where: Path) -> None:
    """Nothing missing, nothing left over, and every shape as the config says."""
    mend = f"Its bytes are all there, so it is another model or layout. {_USE_PUBLISHED}"
    for name, entry in found.items():
        if name in expected and entry.dtype not in _FLOATS:
            stored = str(entry.dtype).removeprefix("torch.")
            raise KilnError(f"{entry.file.path}: {name} is stored as {stored}, with no known scales. Use {SUPPORTED}.")
    if missing := expected.keys() - found.keys():
        raise KilnError(f"{where} lacks tensors ({len(missing)}, such as {min(missing)}). {mend}")
    if unknown := found.keys() - expected.keys():
        raise KilnError(f"{where} has unknown tensors ({len(unknown)}, such as {min(unknown):.160}). {mend}")
    for name, entry in found.items():
        if entry.shape != expected[name]:
            raise KilnError(f"{entry.file.path}: {name} is {list(entry.shape)}, not {list(expected[name])}. {mend}")


@contextlib.contextmanager
def blaming(path: Path) -> Iterator[None]:
    """Name this file in any error. The libraries raise all sorts for a bad config, and none of theirs does."""
    try:
        yield
    except KilnError:
        raise
    except Exception as error:
        raise KilnError(f"{path} cannot be used ({type(error).__name__}: {error}). {_USE_OURS}") from error
