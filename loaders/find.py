"""From the name in a workflow to the files on this machine. This needs no heavy library and no network."""

import os
import re
import shlex
import subprocess
import sys
import time
import unicodedata
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path

from ..errors import KilnError
from .published import COMFY_SETS, OFFICIAL_GB

OFFICIAL = "MiniMaxAI/MiniMax-H3-Image"
MINIATURE, MINIATURE_SIDE = "miniature", 256
MINIATURE_PATH = Path(__file__).resolve().parent.parent / "miniature"
INDEX = "modular_model_index.json"
SUBFOLDERS = {"encoder": "text_encoder", "transformer": "transformer_diffusers", "vae": "vae_diffusers"}
SINGLE_FILE_FOLDERS = {"encoder": "text_encoders", "transformer": "diffusion_models", "vae": "vae"}
ADD_ON_FOLDERS = {"lora": "loras", "upscaler": "latent_upscale_models"}  # never part of a checkpoint folder
SINGLE_FILE_FOLDERS |= ADD_ON_FOLDERS
SAFETENSORS = (".safetensors", ".sft")
MODEL_FILES = (*SAFETENSORS, ".gguf")
BUNDLES = "checkpoints"  # an all-in-one file there serves all three loaders
FOLDER_NAMES = ("diffusers", BUNDLES, *SINGLE_FILE_FOLDERS.values())
ADAPTER_CONFIG = "adapter_config.json"
MAX_DEPTH = 5


@dataclass(frozen=True)
class Location:
    name: str
    path: Path  # a checkpoint folder in the Hub's layout, or a single file
    comfyui: Path | None = None  # its tokenizer serves single files, which have none


@dataclass(frozen=True)
class ModelFolders:
    """Where models are kept: ComfyUI's folders by its own names, such as "diffusers" and "vae"."""

    folders: Mapping[str, Sequence[Path]] = field(default_factory=dict)
    comfyui: Path | None = None

    def names(self, kind: str) -> list[str]:
        if kind in ADD_ON_FOLDERS:
            return sorted(self._files(kind))
        folders = sorted(set(self._checkpoints()) - {OFFICIAL, MINIATURE})
        return [OFFICIAL, *folders, *sorted(self._files(kind)), MINIATURE]

    def find(self, kind: str, name: str) -> Location:
        """A name never leaves the model folders, but links that the user put inside them are followed."""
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
            yield from (path for path in self._under(folder, name) if not os.path.isdir(path))

    def _under(self, folder: str, name: str) -> Iterator[Path]:
        for root in self.folders.get(folder, ()):
            path: Path | None = root
            for part in name.split("/"):
                path = _child(path, part) if path else None
            if path:
                yield path

    def _official(self, kind: str) -> Iterator[Path]:
        from huggingface_hub import constants

        repository = OFFICIAL.split("/")[1].casefold()
        for name, path in sorted(self._checkpoints().items()):
            if name.casefold().split("/")[-1] in (repository, f"minimaxai--{repository}", f"minimaxai_{repository}"):
                yield path
        for hub in (Path(constants.HF_HUB_CACHE), *self.folders.get("diffusers", ())):
            cached = hub / f"models--{OFFICIAL.replace('/', '--')}"
            main = cached / "refs" / "main"
            current = main.read_text().strip() if main.is_file() else None
            # A download pinned to a revision has no `main`.
            snapshots = sorted(cached.glob("snapshots/*"), key=lambda p: (p.name != current, -p.stat().st_mtime))
            yield from (path for path in snapshots if (path / SUBFOLDERS[kind]).is_dir())
            yield from snapshots

    def _checkpoints(self) -> dict[str, Path]:
        found: dict[str, Path] = {}
        for root in self.folders.get("diffusers", ()):
            names = {name.removesuffix(f"/{INDEX}") for name in listing(root) if name.endswith(f"/{INDEX}")}
            found = {name: root / name for name in names} | found
        return found

    def _files(self, kind: str) -> list[str]:
        roots = (root for folder in file_folders(kind) for root in self.folders.get(folder, ()))
        names = dict.fromkeys(name for root in roots for name in listing(root))
        return [name for name in names if name.lower().endswith(SAFETENSORS if kind in ADD_ON_FOLDERS else MODEL_FILES)]

    def _offer(self, kind: str, wanted: str = OFFICIAL) -> str:
        names = [name for name in self.names(kind) if name != OFFICIAL or any(self._candidates(kind, name))]
        listed = ", ".join(names[:20]) + (f" and {len(names) - 20} more" if len(names) > 20 else "")
        if kind in ADD_ON_FOLDERS:
            return f"Found here: {listed or 'none'}. Such files go in ComfyUI's models/{ADD_ON_FOLDERS[kind]}."
        return f"{self.how_to_download(kind, wanted)}Found here: {listed}."

    def how_to_download(self, kind: str, name: str) -> str:
        """With a command that works for a plain clone, which has no `h3-kiln` on the path."""
        words, what = (
            [sys.executable, str(MINIATURE_PATH.parent), "download"],
            f"the official checkpoint ({OFFICIAL_GB} GB)",
        )
        if choice := next((key for key, each in COMFY_SETS.items() if each.files[kind] == Path(name).stem), None):
            models = [str(folder.parent) for folder in self.folders.get("diffusers", ())[:1]]
            words += [choice, *["--models-dir"] * len(models), *models]
            what = f"Comfy-Org's three files ({COMFY_SETS[choice].gigabytes} GB)"
        return f"To get {what}, run: {(subprocess.list2cmdline if os.name == 'nt' else shlex.join)(words)}\n"


def file_folders(kind: str) -> list[str]:
    return [SINGLE_FILE_FOLDERS[kind], *[BUNDLES] * (kind in SUBFOLDERS)]


def relative_parts(name: str) -> list[str]:
    """A name's folders and file, written on any system. Empty if it could leave the folder that it is looked up in."""
    parts = [part for part in re.split(r"[/\\]", name) if part not in ("", ".")]
    # Elsewhere than on Windows, a:b is a file's name.
    drive = re.match(r"[A-Za-z]:[/\\]", name) or any(os.path.splitdrive(part)[0] for part in parts)
    return [] if ".." in parts or drive or name.startswith(("/", "\\")) or "\0" in name else parts


def _is_checkpoint(path: Path, kind: str) -> bool:
    # Loose on purpose: the loader can then say what is wrong with the folder.
    return any(os.path.lexists(path / name) for name in (INDEX, "model_index.json", SUBFOLDERS[kind]))


def _child(folder: Path, name: str) -> Path | None:
    """Windows and macOS match names whatever their case or accents' encoding, and their workflows rely on it."""
    if os.path.lexists(folder / name):
        return folder / name
    try:
        siblings = os.listdir(folder)
    except OSError:
        return None
    wanted = unicodedata.normalize("NFC", name).casefold()
    matches = [sibling for sibling in siblings if unicodedata.normalize("NFC", sibling).casefold() == wanted]
    return folder / matches[0] if len(matches) == 1 else None


def _modified(folder: str) -> int | None:
    return os.stat(folder).st_mtime_ns if os.path.isdir(folder) else None


_listings: dict[tuple[Path, str], tuple[dict[str, int | None], list[str]]] = {}


def listing(root: Path, suffix: str = "") -> list[str]:
    """The files under a folder. ComfyUI asks several times a prompt, so it is kept until a folder changes."""
    times, names = _listings.get((root, suffix), ({}, []))
    if times and all(_modified(folder) == when for folder, when in times.items()):
        return names
    times, names, settled = {str(root): _modified(str(root))}, [], time.time_ns() - 2 * 10**9
    for name, subfolders, files in os.walk(root, followlinks=True):
        parts = Path(name).relative_to(root).parts
        looped = any(os.path.samefile(name, above) for above in Path(name).parents[: len(parts)])
        deeper = not looped and len(parts) < MAX_DEPTH and not (parts and INDEX in files)
        subfolders[:] = [subfolder for subfolder in subfolders if deeper and not subfolder.startswith(".")]
        times[name] = _modified(name)
        names += [
            "/".join((*parts, file))
            for file in files
            if not looped and not file.startswith(".") and file.endswith(suffix)
        ]
    names.sort()
    # A folder that has only just changed could change again within the same tick of its file system's clock.
    _listings[root, suffix] = (times, names) if all((when or 0) < settled for when in times.values()) else ({}, [])
    return names


def fingerprint(location: Location, kind: str) -> tuple[tuple[str, int, int, int], ...]:
    """Changes when any file that the loader may read does."""
    paths = [location.path, *[location.path.with_name(ADAPTER_CONFIG)] * (kind == "lora")]
    if location.path.is_dir():
        folders = (SUBFOLDERS[kind], "transformer", "vae", "tokenizer", "processor", "scheduler")
        paths = [location.path / INDEX, *(path for name in folders for path in (location.path / name).glob("*"))]
    found = {str(path): path.stat() for path in paths if path.exists()}
    return tuple(sorted((path, stat.st_size, stat.st_mtime_ns, stat.st_ctime_ns) for path, stat in found.items()))
