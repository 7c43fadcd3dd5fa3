"""Finding ComfyUI and its model folders from outside ComfyUI."""

import os
from pathlib import Path

from ..errors import KilnError
from .find import CACHE_FOLDER, FOLDER_NAMES, MINIATURE, OFFICIAL, Location, ModelFolders, file_folders

_OLD_NAMES = {"clip": "text_encoders", "unet": "diffusion_models"}  # ComfyUI still looks there


def comfyui_folder(near: Path | None = None) -> Path | None:
    """The ComfyUI that COMFYUI_PATH names, or else the one that holds `near`, this pack or the current folder."""
    if named := os.environ.get("COMFYUI_PATH"):
        if not (folder := Path(named).expanduser()).is_dir():
            raise KilnError(f"COMFYUI_PATH is {named}, which is not a folder. Correct it or unset it.")
        return folder
    above_near = near.absolute().parents if near else ()
    for folder in (*above_near, *Path(__file__).absolute().parents, Path.cwd(), *Path.cwd().parents):
        if (folder / "custom_nodes").is_dir() and (folder / "models").is_dir():
            return folder
    return None


def model_folders(models: Path | None = None) -> ModelFolders:
    """Those under `models`, or else ComfyUI's. The Hugging Face cache and the miniature are always there."""
    root = comfyui_folder()
    if models:
        return ModelFolders(_folders_under(models), root)
    if not root:
        return ModelFolders()
    folders = _folders_under(root / "models")
    if (extra := root / "extra_model_paths.yaml").is_file():
        _add_extra_paths(extra, folders)
    return ModelFolders(folders, root)


def _folders_under(models: Path) -> dict[str, list[Path]]:
    folders = {name: [models / name] for name in FOLDER_NAMES}
    for old, name in _OLD_NAMES.items():
        folders[name].append(models / old)
    return folders


def _add_extra_paths(file: Path, folders: dict[str, list[Path]]) -> None:
    """Add the folders that ComfyUI's extra_model_paths.yaml lists, in its order."""
    import yaml

    try:
        sections = yaml.safe_load(file.read_bytes()) or {}
        for section in filter(None, sections.values()):
            base = file.parent / os.path.expandvars(os.path.expanduser(section.get("base_path", "")))
            for name, lines in section.items():
                known = folders.get(_OLD_NAMES.get(name, name))
                if known is None:
                    continue
                for line in filter(None, lines.split("\n")):
                    known.insert(0 if section.get("is_default") else len(known), base / line)
    except (yaml.YAMLError, AttributeError, TypeError) as error:
        raise KilnError(f"{file} cannot be read ({error}). Compare it with ComfyUI's example file.") from error


def locate(kind: str, name: str) -> Location:
    """The model at a path, or else of a name as a loader node would take it."""
    models = model_folders()
    path = Path(os.path.abspath(os.path.expanduser(name)))
    if name not in (OFFICIAL, MINIATURE) and os.path.exists(path):
        return Location(_name_of(path, kind, models), path, models.comfyui)
    if os.path.isabs(name) or name.startswith(("~", "./", "../")):
        raise KilnError(f"The {kind} {name} does not exist. Check the path.")
    return models.find(kind, name)


def _name_of(path: Path, kind: str, models: ModelFolders) -> str:
    """What a workflow would call the model at that path."""
    if CACHE_FOLDER in path.parts and path.parent.name == "snapshots":
        return OFFICIAL
    folders = ["diffusers", *file_folders(kind)] if path.is_dir() else file_folders(kind)
    for folder in folders:
        for root in models.folders.get(folder, ()):
            if root in path.parents:
                return path.relative_to(root).as_posix()
    return path.name
