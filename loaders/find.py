"""From the name in a workflow to the files on this machine. This needs no heavy library and no network."""

import json
import os
import re
import shlex
import subprocess
import sys
import unicodedata
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import NamedTuple

from ..errors import KilnError
from . import published
from .listing import INDEX, listing
from .published import OFFICIAL

PACK = Path(__file__).resolve().parent.parent
MINIATURE = "miniature"
MINIATURE_SIDE = 256
MINIATURE_PATH = PACK / "miniature"
CACHE_FOLDER = f"models--{OFFICIAL.replace('/', '--')}"  # the official checkpoint's, in the Hugging Face cache
CONFIG = "config.json"
SUBFOLDERS = {"encoder": "text_encoder", "transformer": "transformer_diffusers", "vae": "vae_diffusers"}
# diffusers' classes, for the components that also load from a folder of their own.
CLASSES = {"transformer": "MiniMaxH3ImageTransformer2DModel", "vae": "AutoencoderKLMiniMaxH3Image"}
ADD_ON_FOLDERS = {"lora": "loras", "upscaler": "latent_upscale_models"}  # never part of a checkpoint folder
SINGLE_FILE_FOLDERS = {"encoder": "text_encoders", "transformer": "diffusion_models", "vae": "vae", **ADD_ON_FOLDERS}
SAFETENSORS = (".safetensors", ".sft")
MODEL_FILES = (*SAFETENSORS, ".gguf")
BUNDLES = "checkpoints"  # an all-in-one file there serves all three loaders
FOLDER_NAMES = ("diffusers", BUNDLES, *SINGLE_FILE_FOLDERS.values())
ADAPTER_CONFIG = "adapter_config.json"
TOKENIZER_FOLDER = "minimax_h3_tokenizer"
MAX_OFFERED = 20  # names in a message
_ADD_ON_NAMES = {"lora": "a LoRA", "upscaler": "a latent upscaler"}


@dataclass(frozen=True)
class Location:
    """A model that was found."""

    name: str
    path: Path  # a checkpoint folder in the Hub's layout, or a single file
    comfyui: Path | None = None  # its tokenizer serves single files, which have none


@dataclass(frozen=True)
class ModelFolders:
    """Where models are kept: ComfyUI's folders by its own names, such as "diffusers" and "vae"."""

    folders: Mapping[str, Sequence[Path]] = field(default_factory=dict)
    comfyui: Path | None = None

    def names(self, kind: str) -> list[str]:
        """What a loader of that kind offers."""
        if kind in ADD_ON_FOLDERS:
            return sorted(self._files(kind))
        bare = {name for name, path in self._folders_with(CONFIG).items() if is_bare(path, kind)}
        folders = sorted({*self._folders_with(INDEX), *bare} - {OFFICIAL, MINIATURE})
        return [OFFICIAL, *folders, *sorted(self._files(kind)), MINIATURE]

    def find(self, kind: str, name: str) -> Location:
        """The model of that name. It never leaves the model folders, but the user's links in them are followed."""
        if not isinstance(name, str) or not name.strip():
            raise KilnError(f"No {kind} is chosen. {self._offer(kind)}")
        if not (parts := relative_parts(name)):
            raise KilnError(f"The {kind} {name!r} is not a name inside the model folders. {self._offer(kind)}")
        name = "/".join(parts)
        for path in self._candidates(kind, name):
            return Location(name, path, self.comfyui)
        raise KilnError(f"The {kind} {name!r} was not found. {self._offer(kind, name)}")

    def _candidates(self, kind: str, name: str) -> Iterator[Path]:
        if kind not in ADD_ON_FOLDERS:
            if name == MINIATURE:
                yield MINIATURE_PATH
            for path in self._under("diffusers", name):
                if _is_checkpoint(path, kind):
                    yield path
            if name == OFFICIAL:
                yield from self._official(kind)
        for folder in file_folders(kind):
            yield from (path for path in self._under(folder, name) if not os.path.isdir(path) or is_bare(path, kind))

    def _under(self, folder: str, name: str) -> Iterator[Path]:
        for root in self.folders.get(folder, ()):
            path: Path | None = root
            for part in name.split("/"):
                path = _child(path, part) if path else None
            if path:
                yield path

    def _official(self, kind: str) -> Iterator[Path]:
        """Copies of the official checkpoint under other names, and then in a Hugging Face cache."""
        from huggingface_hub import constants

        repository = OFFICIAL.split("/")[1].casefold()
        for name, path in sorted(self._folders_with(INDEX).items()):
            if name.casefold().split("/")[-1] in (repository, f"minimaxai--{repository}", f"minimaxai_{repository}"):
                yield path
        for hub in (Path(constants.HF_HUB_CACHE), *self.folders.get("diffusers", ())):
            cached = hub / CACHE_FOLDER
            main = cached / "refs" / "main"
            current = main.read_text().strip() if main.is_file() else None
            # A download pinned to a revision has no `main`.
            snapshots = sorted(cached.glob("snapshots/*"), key=lambda path: -path.stat().st_mtime)
            snapshots.sort(key=lambda path: path.name != current)
            yield from (path for path in snapshots if (path / SUBFOLDERS[kind]).is_dir())
            yield from snapshots

    def _folders_with(self, file: str) -> dict[str, Path]:
        """By name, the folders under "diffusers" that hold such a file."""
        found: dict[str, Path] = {}
        for root in self.folders.get("diffusers", ()):
            for name in listing(root):
                folder, _, last = name.rpartition("/")
                if folder and last == file:
                    found.setdefault(folder, root / folder)
        return found

    def _files(self, kind: str) -> set[str]:
        suffixes = SAFETENSORS if kind in ADD_ON_FOLDERS else MODEL_FILES
        roots = [root for folder in file_folders(kind) for root in self.folders.get(folder, ())]
        return {name for root in roots for name in listing(root) if name.lower().endswith(suffixes)}

    def _offer(self, kind: str, wanted: str = OFFICIAL) -> str:
        """How to get the model, and what is here in its place."""
        names = [name for name in self.names(kind) if name != OFFICIAL or any(self._candidates(kind, name))]
        listed = ", ".join(names[:MAX_OFFERED])
        if len(names) > MAX_OFFERED:
            listed += f" and {len(names) - MAX_OFFERED} more"
        if kind in ADD_ON_FOLDERS:
            return f"Found here: {listed}. {self.where_to_put(kind)}" if names else self.where_to_put(kind)
        # A loader does not know what the others want. With the official name, all three give the same advice.
        missing = dict.fromkeys(SUBFOLDERS, OFFICIAL) if wanted == OFFICIAL else {kind: wanted}
        return f"{self.download_advice(missing)}Found here: {listed}."

    def _folder_for(self, kind: str) -> str:
        name = SINGLE_FILE_FOLDERS[kind]
        # ComfyUI lists a folder's old name, such as unet, first.
        roots = sorted(self.folders.get(name, ()), key=lambda root: root.name != name)
        return str(roots[0]) if roots else f"ComfyUI's models/{name}"

    def where_to_put(self, kind: str) -> str:
        """What to do about an empty list of LoRAs or upscalers."""
        return f"Put {_ADD_ON_NAMES[kind]} in {self._folder_for(kind)}. In ComfyUI, press R to refresh the list."

    def download_advice(self, missing: Mapping[str, str]) -> str:
        """How to get the loaders' missing models, given by kind: one command for all that the pack can fetch."""
        lines = []
        fetched = {}
        for kind, name in sorted(missing.items()):
            if name == OFFICIAL or (published.comfy_file(kind, name) and relative_parts(name)):
                fetched[kind] = name
            elif name.strip():
                lines.append(
                    f"H3 Kiln cannot fetch {name:.200}: put it in {self._folder_for(kind)}, or choose another."
                )
        if not fetched:
            size = published.gigabytes(published.SETS["official"].names)
            lines.append(f"To get the official checkpoint ({size} GB), run: {_download_command([])}")
        else:
            size = published.gigabytes(fetched)
            lines.insert(0, f"To get what is missing ({size} GB), run: {_download_command(self._flags(fetched))}")
        return "".join(f"{line}\n" for line in lines)

    def _flags(self, names: Mapping[str, str]) -> list[str]:
        """Of the command that downloads just these models."""
        if set(names.values()) == {OFFICIAL}:
            return [] if names.keys() == SUBFOLDERS.keys() else ["--only", *names]
        flags = [f"--{kind}={name}" for kind, name in names.items()]
        if roots := self.folders.get("diffusers"):
            flags += ["--models-dir", str(roots[0].parent)]
        return flags


def _download_command(flags: Sequence[str]) -> str:
    """In a form that works for a plain clone, which has no `h3-kiln` on the path."""
    words = [sys.executable, str(PACK), "download", *flags]
    return subprocess.list2cmdline(words) if os.name == "nt" else shlex.join(words)


def file_folders(kind: str) -> list[str]:
    """ComfyUI's names for the folders that hold single files of that kind."""
    if kind in ADD_ON_FOLDERS:
        return [ADD_ON_FOLDERS[kind]]
    return [SINGLE_FILE_FOLDERS[kind], BUNDLES]


def is_own_folder(folder: Path) -> bool:
    """Whether it is one component's folder, and not a checkpoint's."""
    return (folder / CONFIG).exists() and not (folder / INDEX).exists()


def is_bare(folder: Path, kind: str) -> bool:
    """Whether the folder holds that component alone, as diffusers saves one."""
    try:
        return json.loads((folder / CONFIG).read_bytes())["_class_name"] == CLASSES[kind]
    except (OSError, ValueError, LookupError, TypeError, RecursionError):
        return False


def mmproj_files(encoder: Path) -> list[Path]:
    """The files beside a GGUF encoder that are named as llama.cpp names a vision tower."""
    if encoder.suffix.lower() != ".gguf":
        return []
    named = re.compile(r"(?!\.).*mmproj.*\.gguf", re.IGNORECASE)
    return sorted(path for path in encoder.parent.glob("*") if named.fullmatch(path.name))


def relative_parts(name: str) -> list[str]:
    """A name's folders and file, written on any system. Empty if it could leave the folder that it is looked up in."""
    parts = [part for part in re.split(r"[/\\]", name) if part not in ("", ".")]
    # Elsewhere than on Windows, a:b is a file's name.
    has_drive = re.match(r"[A-Za-z]:[/\\]", name) or any(os.path.splitdrive(part)[0] for part in parts)
    if has_drive or name.startswith(("/", "\\")) or ".." in parts or "\0" in name:
        return []
    return parts


def _is_checkpoint(path: Path, kind: str) -> bool:
    # Loose on purpose: the loader can then say what is wrong with the folder.
    return any(os.path.lexists(path / name) for name in (INDEX, "model_index.json", CONFIG, SUBFOLDERS[kind]))


def _child(folder: Path, name: str) -> Path | None:
    """The folder's entry of that name, in any case or encoding of accents: workflows from Windows and macOS vary."""
    if os.path.lexists(folder / name):
        return folder / name
    try:
        siblings = os.listdir(folder)
    except OSError:
        return None
    wanted = unicodedata.normalize("NFC", name).casefold()
    matches = [sibling for sibling in siblings if unicodedata.normalize("NFC", sibling).casefold() == wanted]
    return folder / matches[0] if len(matches) == 1 else None


class Stamp(NamedTuple):
    """A file as it is now."""

    path: str
    size: int
    mtime_ns: int
    ctime_ns: int


Fingerprint = tuple[Stamp, ...]


def fingerprint(location: Location, kind: str) -> Fingerprint:
    """Changes when any file that the loader may read does."""
    found = {str(path): path.stat() for path in _may_read(location.path, kind) if path.exists()}
    return tuple(Stamp(path, now.st_size, now.st_mtime_ns, now.st_ctime_ns) for path, now in sorted(found.items()))


def _may_read(path: Path, kind: str) -> list[Path]:
    if not path.is_dir():
        if kind == "encoder":
            return [path, *mmproj_files(path)]
        beside = {"lora": ADAPTER_CONFIG, "vae": CONFIG}
        return [path, path.with_name(beside[kind])] if kind in beside else [path]
    if is_own_folder(path):
        around = _may_read(path.parent, kind) if (path.parent / INDEX).exists() else []
        return [*path.glob("*"), *around]
    folders = (SUBFOLDERS[kind], "transformer", "vae", "tokenizer", "processor", "scheduler")
    return [path / INDEX, *(file for name in folders for file in (path / name).glob("*"))]
