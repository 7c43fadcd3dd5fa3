"""ComfyUI's model, input and output folders."""

import re
import time
from pathlib import Path

import folder_paths
from comfy.cli_args import args

from ...errors import KilnError
from ...loaders.find import FOLDER_NAMES, ModelFolders, fingerprint, listing, relative_parts

SAVED_SUFFIX = ".h3kiln.safetensors"


def model_folders() -> ModelFolders:
    folders = {name: [Path(path) for path in folder_paths.get_folder_paths(name)] for name in FOLDER_NAMES}
    return ModelFolders(folders, Path(folder_paths.__file__).parent)


def validate_name(kind: str, name: str | None) -> bool | str:
    """For validate_inputs, in place of ComfyUI's own check, which would refuse a name saved on another system."""
    try:
        if name is not None:  # None is a linked input
            model_folders().find(kind, name)
    except KilnError as error:
        return str(error)
    return True


def files_of(kind: str, name: str | None) -> object:
    """For fingerprint_inputs. NaN makes ComfyUI run the node again."""
    try:
        return repr(fingerprint(model_folders().find(kind, name or ""), kind))
    except (KilnError, OSError):
        return float("nan")


def _dated(prefix: str) -> str:
    """The frontend fills in %date:yyyy-MM-dd% only for core's own save nodes."""
    now = time.localtime()
    values = {"M": now.tm_mon, "d": now.tm_mday, "h": now.tm_hour, "m": now.tm_min, "s": now.tm_sec}

    def part(letters: re.Match[str]) -> str:
        return (
            str(now.tm_year)[-len(letters[0]) :]
            if letters[0][0] == "y"
            else f"{values[letters[0][0]]:0{len(letters[0])}}"
        )

    return re.sub(r"%date:([^%]+)%", lambda date: re.sub("yyyy|yy|MM?|dd?|hh?|mm?|ss?", part, date[1]), prefix)


def output_place(prefix: str, width: int = 0, height: int = 0) -> tuple[Path, str, int, str]:
    """As core's Save Image: the folder, the name's start, the next free number, and the subfolder."""
    try:
        folder, stem, counter, subfolder, _ = folder_paths.get_save_image_path(
            _dated(prefix), folder_paths.get_output_directory(), width, height
        )
    except Exception as error:  # core raises a bare Exception for a path that leaves the folder
        raise KilnError(f"filename_prefix is {prefix!r:.200}. Give a name inside the output folder.") from error
    return Path(folder), stem, counter, subfolder


def saves_metadata() -> bool:
    return not args.disable_metadata


def input_folder(name: str) -> Path:
    if not (parts := relative_parts(name)):
        raise KilnError(f"folder is {name!r:.200}. Put the pictures in a folder inside ComfyUI's input, and name that.")
    return Path(folder_paths.get_input_directory(), *parts)


def _saved_roots() -> list[Path]:
    return [Path(folder_paths.get_input_directory()), Path(folder_paths.get_output_directory())]


def conditioning_names() -> list[str]:
    return sorted({name for root in _saved_roots() for name in listing(root, SAVED_SUFFIX)})


def conditioning_path(name: str | None) -> Path:
    if not isinstance(name, str) or not name:
        raise KilnError("No conditioning is chosen. Make one with H3 Kiln Save Conditioning, then press R to refresh.")
    parts = relative_parts(name)
    for root in _saved_roots() if parts else ():
        if root.joinpath(*parts).is_file():
            return root.joinpath(*parts)
    raise KilnError(f"The conditioning {name!r} is not in ComfyUI's input or output folder. Copy it into input.")
