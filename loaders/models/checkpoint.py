"""A checkpoint folder in the Hub's layout, checked from its configs and headers alone."""

import contextlib
from collections.abc import Callable, Iterator, Mapping
from pathlib import Path
from typing import Any

import torch

from ...errors import KilnError
from ..find import INDEX, OFFICIAL, SUBFOLDERS, Location
from ..safetensors.header import AGAIN, SUPPORTED, Catalogue, File, read_header, read_json

_FLOATS = (torch.bfloat16, torch.float16, torch.float32, torch.float64, torch.float8_e4m3fn, torch.float8_e5m2)
_USE_OURS = f"H3 Kiln runs MiniMax-H3-Image: choose {OFFICIAL}, or a checkpoint in its layout."
_OTHERS = {
    "MiniMaxH3ModularPipeline": "the MiniMax-H3 video model",
    "MiniMaxH3Transformer3DModel": "the MiniMax-H3 video model",
    "AutoencoderKLMiniMaxH3": "the MiniMax-H3 video model's VAE",
    "PH3ImageModularPipeline": "P-H3-Image, a different model",
    "AutoencoderKLPH3Image": "P-H3-Image's VAE, which does not fit this model",
}
_ORIGINAL = (
    "MiniMax's original layout, which H3 Kiln does not read. Download transformer_diffusers/, vae_diffusers/ and "
    f"{INDEX} from the same repository (`h3-kiln download` does)."
)


class Checkpoint:
    """One component of the folder. It notes each file that it reads, since together they are its identity."""

    def __init__(self, location: Location, kind: str) -> None:
        self.root = location.path
        self.files: list[File] = []
        if not (self.root / INDEX).exists() and (self.root / "model_index.json").exists():
            if (self.root / "pdd_config.json").exists():
                raise KilnError(f"{self.root} holds only {_ORIGINAL}")
            self._expect_class(self.root / "model_index.json", "MiniMaxH3ImageModularPipeline")
        self.index = self._expect_class(self.root / INDEX, "MiniMaxH3ImageModularPipeline")
        self.folder = self.subfolder("text_encoder" if kind == "encoder" else kind, SUBFOLDERS[kind])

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
        self.files.append(File.at(path))
        return read_json(path)

    def config(self, expected: str) -> dict[str, Any]:
        return self._expect_class(self.folder / "config.json", expected)

    def _expect_class(self, path: Path, expected: str) -> dict[str, Any]:
        config = self.json(path)
        found = str(config.get("_class_name") or config.get("model_type"))
        if found == "MiniMaxH3DiTModel":
            raise KilnError(f"{path.parent} is in {_ORIGINAL}")
        if found != expected:
            raise KilnError(f"{path} describes {_OTHERS.get(found, f'another model ({found})')}. {_USE_OURS}")
        quantised = config.pop("quantization_config", None)
        if quantised and (
            expected != "qwen3_vl" or "bitsandbytes" not in str(quantised) or "_4bit" not in str(quantised)
        ):
            raise KilnError(
                f"{path.parent} is already quantised. In a folder H3 Kiln reads only an encoder in bitsandbytes' nf4: "
                "use the bf16 checkpoint and the loader's precision, or a single file."
            )
        return config

    @staticmethod
    def _plain(name: object, source: Path) -> str:
        if not isinstance(name, str) or name in ("", ".", "..") or set(name) & set("/\\:\0"):
            raise KilnError(f"{source} points outside its folder, at {name!r}. {AGAIN}")
        return name

    def tensors(self, stem: str, wanted: Callable[[str], bool] = lambda _: True) -> Catalogue:
        """The wanted tensors of `stem`.safetensors or its shards. A shard that holds none of them may be absent."""
        index = self.folder / f"{stem}.safetensors.index.json"
        shards = [f"{stem}.safetensors"]
        if index.exists() or index.is_symlink():
            places = self.json(index).get("weight_map")
            if not isinstance(places, dict):
                raise KilnError(f"{index} has no weight_map. {AGAIN}")
            shards = sorted({self._plain(shard, index) for name, shard in places.items() if wanted(name)})
        elif any(self.folder.glob(f"{stem}-*-of-*.safetensors")):
            raise KilnError(f"{index} is missing. {AGAIN}")
        elif not (self.folder / shards[0]).exists() and (pickles := sorted(self.folder.glob("*.bin"))):
            raise KilnError(f"{pickles[0]} is a pickle, which is never opened. Download the .safetensors files.")
        found: Catalogue = {}
        for shard in shards:
            header = read_header(self.folder / shard)
            self.files.append(header.file)
            if twice := found.keys() & header.tensors.keys():
                raise KilnError(f"{header.file.path} repeats {min(twice)} from another shard. {AGAIN}")
            found |= {name: entry for name, entry in header.tensors.items() if wanted(name)}
        return found


def shapes_of(module: torch.nn.Module, prefix: str = "") -> dict[str, tuple[int, ...]]:
    return {prefix + name: tuple(weight.shape) for name, weight in module.named_parameters()}


def check_tensors(found: Catalogue, expected: Mapping[str, tuple[int, ...]], where: Path) -> None:
    """Nothing missing, nothing left over, and every shape as the config says."""
    mend = (
        "Its bytes are all there, so it is another model or layout. Use the official checkpoint or Comfy-Org's files."
    )
    for name, entry in found.items():
        if name in expected and entry.dtype not in _FLOATS:
            stored = str(entry.dtype).removeprefix("torch.")
            raise KilnError(f"{entry.file.path}: {name} is stored as {stored}, with no known scales. Use {SUPPORTED}.")
    for verb, names in (("lacks", expected.keys() - found.keys()), ("has unknown", found.keys() - expected.keys())):
        if names:
            raise KilnError(f"{where} {verb} tensors ({len(names)}, such as {min(names)}). {mend}")
    for name, entry in found.items():
        if entry.shape != expected[name]:
            raise KilnError(f"{entry.file.path}: {name} is {list(entry.shape)}, not {list(expected[name])}. {mend}")


@contextlib.contextmanager
def blaming(path: Path) -> Iterator[None]:
    """The libraries raise all sorts of errors for a bad config, and none of them names the file."""
    try:
        yield
    except KilnError:
        raise
    except Exception as error:
        raise KilnError(f"{path} cannot be used ({type(error).__name__}: {error}). {_USE_OURS}") from error
