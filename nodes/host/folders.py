"""ComfyUI's model, input and output folders."""

import contextlib
import glob
import os
import re
import time
from pathlib import Path
from typing import NamedTuple

import folder_paths
from comfy.cli_args import args

from ...engine.size import Size
from ...errors import KilnError
from ...loaders.find import FOLDER_NAMES, ModelFolders, fingerprint, relative_parts
from ...pipeline.pictures.images import SUFFIXES

DEFAULT_STEM = "h3-kiln"
MAX_NAME_BYTES = 220  # a file system takes 255, and a counter and an ending follow
SEED = "%seed%"
NO_SIZE = Size(0, 0)
CLOCK = {"%year%": "%Y", "%month%": "%m", "%day%": "%d", "%hour%": "%H", "%minute%": "%M", "%second%": "%S"}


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


class Place(NamedTuple):
    """Where a save node writes."""

    folder: Path
    stem: str
    counter: int  # the next free number
    subfolder: str


def _date_part(letters: re.Match[str], now: time.struct_time) -> str:
    digits = len(letters[0])
    if letters[0].startswith("y"):
        return str(now.tm_year)[-digits:]
    values = {"M": now.tm_mon, "d": now.tm_mday, "h": now.tm_hour, "m": now.tm_min, "s": now.tm_sec}
    return f"{values[letters[0][0]]:0{digits}}"


def _dated(prefix: str) -> str:
    """With core's %year% and the like, and %date:yyyy-MM-dd%, which the frontend fills in only for core's nodes."""
    now = time.localtime()
    for name, code in CLOCK.items():
        prefix = prefix.replace(name, time.strftime(code, now))

    def date(pattern: re.Match[str]) -> str:
        return re.sub("yyyy|yy|MM?|dd?|hh?|mm?|ss?", lambda letters: _date_part(letters, now), pattern[1])

    return re.sub(r"%date:([^%]+)%", date, prefix)


def _outside(prefix: str) -> KilnError:
    return KilnError(f"filename_prefix is {prefix!r:.200}. Give a name inside the output folder.")


def _split(prefix: str) -> tuple[str, str]:
    """The subfolder and the start of the name. A prefix that ends in a folder gets the usual name."""
    if re.search(r"[\x00-\x1f\ud800-\udfff]", prefix):
        raise KilnError(
            f"filename_prefix is {prefix!r:.200}, with a character that no file's name can hold. Retype it."
        )
    subfolder, stem = os.path.split(_dated(prefix))
    if stem.strip() in ("", ".", ".."):
        subfolder = os.path.join(subfolder, stem.strip())
        stem = DEFAULT_STEM
    longest = max(len(part.encode()) for part in (*Path(subfolder).parts, stem))
    if longest > MAX_NAME_BYTES:
        raise KilnError(f"filename_prefix has a name of {longest} bytes, and at most {MAX_NAME_BYTES} fit. Shorten it.")
    root = Path(folder_paths.get_output_directory()).resolve()
    folder = (root / subfolder).resolve()
    if not folder.is_relative_to(root):
        raise _outside(prefix)
    return "/".join(folder.relative_to(root).parts), stem


def with_seed(prefix: str, seed: int | None) -> str:
    if SEED in prefix and seed is None:
        raise KilnError(
            f"filename_prefix has {SEED}, but only pictures straight from the Sampler or Stitch know their seed. "
            "Leave it out."
        )
    return prefix.replace(SEED, str(seed))


def output_place(prefix: str, size: Size = NO_SIZE, numbered: bool = True) -> Place:
    """As core's Save Image reads a prefix. The counter, if it is `numbered`, takes a listing of the folder."""
    prefix = with_seed(prefix, None).replace("%width%", str(size.width)).replace("%height%", str(size.height))
    subfolder, stem = _split(prefix)
    output = folder_paths.get_output_directory()
    folder = Path(output, subfolder)
    try:
        folder.mkdir(parents=True, exist_ok=True)
        if not numbered:
            return Place(folder, stem, 0, subfolder)
        _, _, counter, _, _ = folder_paths.get_save_image_path(os.path.join(subfolder, stem), output)
    except OSError as error:
        raise KilnError(
            f"{subfolder!r:.200} cannot be written to ({error.strerror}). Change filename_prefix."
        ) from error
    return Place(folder, stem, counter, subfolder)


def saved_pictures(prefix: str) -> list[Path]:
    """The pictures that lie where Save Image would write with this prefix and a name."""
    subfolder, _ = _split(prefix)
    pattern = re.sub("%seed%|%width%|%height%", "*", glob.escape(subfolder))
    found = Path(folder_paths.get_output_directory()).glob(os.path.join(pattern, "*"))
    return [path for path in found if path.suffix.lower() in SUFFIXES]


def input_pictures() -> list[str]:
    """The pictures that lie in the input folder itself."""
    folder = Path(folder_paths.get_input_directory())
    return sorted(path.name for path in folder.glob("*") if path.suffix.lower() in SUFFIXES and path.is_file())


def input_file(name: str) -> Path:
    """By the name that Load Image would know it by, which may end in [output] or [temp]."""
    with contextlib.suppress(ValueError, AttributeError, OSError):  # it is no name, or it leads out of the folder
        path = Path(folder_paths.get_annotated_filepath(name))
        if path.is_file():
            return path
    raise KilnError(f"{name!r:.200} is not in ComfyUI's input folder. Upload it, or choose another file.")


def saves_metadata() -> bool:
    return not args.disable_metadata


def input_folder(name: str) -> Path:
    if not (parts := relative_parts(name)):
        raise KilnError(f"folder is {name!r:.200}. Put the pictures in a folder inside ComfyUI's input, and name that.")
    return Path(folder_paths.get_input_directory(), *parts)
