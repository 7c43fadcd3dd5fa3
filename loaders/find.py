"""From the name in a workflow to the files on this machine. This needs no heavy library and no network."""

import os
import re
import unicodedata
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path

from ..errors import KilnError

OFFICIAL = "MiniMaxAI/MiniMax-H3-Image"
MINIATURE = "miniature"
MINIATURE_PATH = Path(__file__).resolve().parent.parent / "miniature"
INDEX = "modular_model_index.json"
SUBFOLDERS = {"encoder": "text_encoder", "transformer": "transformer_diffusers", "vae": "vae_diffusers"}
SINGLE_FILE_FOLDERS = {"encoder": "text_encoders", "transformer": "diffusion_models", "vae": "vae", "lora": "loras"}
SAFETENSORS = (".safetensors", ".sft")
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
        if kind == "lora":
            return sorted(self._files(kind))
        folders = sorted(set(self._checkpoints(kind)) - {OFFICIAL, MINIATURE})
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
        raise KilnError(f"The {kind} {name!r} was not found. {self._offer(kind)}")

    def _candidates(self, kind: str, name: str) -> Iterator[Path]:
        if kind != "lora":
            if name == MINIATURE:
                yield MINIATURE_PATH
            for path in self._under("diffusers", name):
                if _is_checkpoint(path, kind):
                    yield path
            if name == OFFICIAL:
                yield from self._official(kind)
        yield from (path for path in self._under(SINGLE_FILE_FOLDERS[kind], name) if not os.path.isdir(path))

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
        for name, path in sorted(self._checkpoints(kind).items()):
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

    def _checkpoints(self, kind: str) -> dict[str, Path]:
        found: dict[str, Path] = {}
        for root in self.folders.get("diffusers", ()):
            for folder, subfolders, _ in _walk(root):
                if folder != root and _is_checkpoint(folder, kind):
                    subfolders.clear()
                    if (folder / INDEX).exists():
                        found.setdefault(folder.relative_to(root).as_posix(), folder)
        return found

    def _files(self, kind: str) -> set[str]:
        return {
            (folder / name).relative_to(root).as_posix()
            for root in self.folders.get(SINGLE_FILE_FOLDERS[kind], ())
            for folder, _, names in _walk(root)
            for name in names
            if name.lower().endswith(SAFETENSORS) and not name.startswith(".")
        }

    def _offer(self, kind: str) -> str:
        names = [name for name in self.names(kind) if name != OFFICIAL or any(self._candidates(kind, name))]
        listed = ", ".join(names[:20]) + (f" and {len(names) - 20} more" if len(names) > 20 else "")
        if kind == "lora":
            return f"Found here: {listed or 'none'}. LoRAs go in ComfyUI's models/loras."
        return (
            f"Found here: {listed}. To get the official checkpoint, run `h3-kiln download`, or "
            f"`hf download {OFFICIAL}`; a folder goes under ComfyUI's models/diffusers."
        )


def relative_parts(name: str) -> list[str]:
    """A name's folders and file, written on any system. Empty if it could leave the folder that it is looked up in."""
    parts = [part for part in re.split(r"[/\\]", name) if part not in ("", ".")]
    drive = any(re.match("[A-Za-z]:", part) for part in parts)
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


def _walk(root: Path) -> Iterator[tuple[Path, list[str], list[str]]]:
    for name, subfolders, files in os.walk(root, followlinks=True):
        folder = Path(name)
        depth = len(folder.relative_to(root).parts)
        looped = any(os.path.samefile(folder, above) for above in folder.parents[:depth])
        subfolders[:] = [] if looped or depth >= MAX_DEPTH else sorted(s for s in subfolders if not s.startswith("."))
        if not looped:
            yield folder, subfolders, files


def fingerprint(location: Location, kind: str) -> tuple[tuple[str, int, int], ...]:
    """Changes when any file that the loader may read does."""
    paths = [location.path]
    if location.path.is_dir():
        folders = (SUBFOLDERS[kind], "transformer", "vae", "tokenizer", "processor", "scheduler")
        paths = [location.path / INDEX, *(path for name in folders for path in (location.path / name).glob("*"))]
    found = {str(path): path.stat() for path in paths if path.exists()}
    return tuple(sorted((path, stat.st_size, stat.st_mtime_ns) for path, stat in found.items()))
