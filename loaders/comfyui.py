"""Finding ComfyUI and its model folders from outside ComfyUI."""

import os
from pathlib import Path

from ..errors import KilnError
from .find import FOLDER_NAMES, MINIATURE, OFFICIAL, Location, ModelFolders, file_folders

_OLD_NAMES = {"clip": "text_encoders", "unet": "diffusion_models"}  # ComfyUI still looks there


def comfyui_folder(near: Path | None = None) -> Path | None:
    """The ComfyUI that COMFYUI_PATH names, or else the one that holds `near`, this pack or the current folder."""
    if named := os.environ.get("COMFYUI_PATH"):
        if not (folder := Path(named).expanduser()).is_dir():
            raise KilnError(f"COMFYUI_PATH is {named}, which is not a folder. Correct it or unset it.")
        return folder
    above = (f for path in (near, Path(__file__), Path("any")) if path for f in path.absolute().parents)
    return next((f for f in above if (f / "custom_nodes").is_dir() and (f / "models").is_dir()), None)


def model_folders(models: Path | None = None) -> ModelFolders:
    """Those under `models`, or else ComfyUI's. The Hugging Face cache and the miniature are always there."""
    root = comfyui_folder()
    if not (base := models or (root and root / "models")):
        return ModelFolders()
    folders = {name: [base / name] for name in FOLDER_NAMES}
    for old, name in _OLD_NAMES.items():
        folders[name].append(base / old)
    if root and not models and (extra := root / "extra_model_paths.yaml").is_file():
        _add_extra_paths(extra, folders)
    return ModelFolders(folders, root)


def _add_extra_paths(file: Path, folders: dict[str, list[Path]]) -> None:
    import yaml

    try:
        for section in filter(None, (yaml.safe_load(file.read_bytes()) or {}).values()):
            base = file.parent / os.path.expandvars(os.path.expanduser(section.get("base_path", "")))
            for name, lines in section.items():
                if (known := folders.get(_OLD_NAMES.get(name, name))) is not None:
                    for line in filter(None, lines.split("\n")):
                        known.insert(0 if section.get("is_default") else len(known), base / line)
    except (yaml.YAMLError, AttributeError, TypeError) as error:
        raise KilnError(f"{file} cannot be read ({error}). Compare it with ComfyUI's example file.") from error


def locate(kind: str, name: str) -> Location:
    """A path, or else a name as a loader node would take it."""
    models, path = model_folders(), Path(os.path.abspath(os.path.expanduser(name)))
    if name in (OFFICIAL, MINIATURE) or not os.path.exists(path):
        if os.path.isabs(name) or name.startswith(("~", "./", "../")):
            raise KilnError(f"The {kind} {name} does not exist. Check the path.")
        return models.find(kind, name)
    folders = ["diffusers"] if path.is_dir() else file_folders(kind)
    roots = [root for folder in folders for root in models.folders.get(folder, ())]
    inside = (path.relative_to(root).as_posix() for root in roots if root in path.parents)
    cached = f"models--{OFFICIAL.replace('/', '--')}" in path.parts and path.parent.name == "snapshots"
    return Location(OFFICIAL if cached else next(inside, path.name), path, models.comfyui)
