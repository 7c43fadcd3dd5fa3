"""ComfyUI's model, input and output folders."""

from pathlib import Path

import folder_paths

from ...errors import KilnError
from ...loaders.find import SINGLE_FILE_FOLDERS, ModelFolders, fingerprint, relative_parts

SAVED_SUFFIX = ".h3kiln.safetensors"


def model_folders() -> ModelFolders:
    names = ("diffusers", *SINGLE_FILE_FOLDERS.values())
    folders = {name: [Path(path) for path in folder_paths.get_folder_paths(name)] for name in names}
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


def new_conditioning_path(prefix: str) -> tuple[Path, str]:
    """The next free name under the output folder, and its subfolder there."""
    folder, stem, counter, subfolder, _ = folder_paths.get_save_image_path(prefix, folder_paths.get_output_directory())
    return Path(folder, f"{stem}_{counter:05}_{SAVED_SUFFIX}"), subfolder


def _saved_roots() -> list[Path]:
    return [Path(folder_paths.get_input_directory()), Path(folder_paths.get_output_directory())]


def conditioning_names() -> list[str]:
    # Two levels only: output folders grow large, and this runs whenever the node list is asked for.
    paths = [
        (root, path) for root in _saved_roots() for depth in ("", "*/") for path in root.glob(f"{depth}*{SAVED_SUFFIX}")
    ]
    return sorted({path.relative_to(root).as_posix() for root, path in paths})


def conditioning_path(name: str) -> Path:
    parts = relative_parts(name)
    for root in _saved_roots() if parts else ():
        if root.joinpath(*parts).is_file():
            return root.joinpath(*parts)
    raise KilnError(f"The conditioning {name!r} is not in ComfyUI's input or output folder. Copy it into input.")
