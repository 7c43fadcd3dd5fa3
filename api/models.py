"""Which models to use, and where they are when ComfyUI is not there to say."""

import os
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING, Any, Self

from ..errors import KilnError
from ..loaders.find import MINIATURE, OFFICIAL, SAFETENSORS, SINGLE_FILE_FOLDERS, Location, ModelFolders
from ..loaders.open import (
    ENCODER_PRECISIONS,
    TRANSFORMER_PRECISIONS,
    check_choice,
    open_encoder,
    open_transformer,
    open_vae,
)

if TYPE_CHECKING:
    from ..loaders.handles import EncoderHandle, TransformerHandle, VaeHandle

SETTINGS = {name: f"H3_KILN_{name.upper()}" for name in ("model", "encoder", "vae", "precision", "encoder_precision")}
_OLD_NAMES = {"clip": "text_encoders", "unet": "diffusion_models"}  # ComfyUI still looks there
MAX_LORAS = 32


@dataclass(frozen=True)
class Models:
    model: str
    encoder: str
    vae: str
    precision: str = "auto"
    encoder_precision: str = "auto"
    loras: tuple[tuple[str, float], ...] = ()

    @classmethod
    def choose(cls, **given: Any) -> Self:
        """What is not given comes from the environment. A model that is given brings its own encoder and VAE."""
        if unknown := given.keys() - {*SETTINGS, "loras"}:
            raise KilnError(f"Models have no {min(unknown)[:80]!r}. Give any of {', '.join(SETTINGS)} and loras.")
        loras = _loras(given.pop("loras", None) or ())
        chosen = {name: _text(name, value) for name, value in given.items() if value is not None}
        if chosen.get("model", served := os.environ.get(SETTINGS["model"], "").strip()) == served:
            chosen = {
                name: text for name, key in SETTINGS.items() if (text := os.environ.get(key, "").strip())
            } | chosen
        model = chosen.setdefault("model", OFFICIAL)
        if model.lower().endswith(SAFETENSORS) and not {"encoder", "vae"} <= chosen.keys():
            raise KilnError(
                f"{model} is a single file, which holds only the transformer. Name an encoder and a vae too "
                "(--encoder and --vae, or H3_KILN_ENCODER and H3_KILN_VAE)."
            )
        models = cls(**{"encoder": model, "vae": model} | chosen, loras=loras)
        check_choice("precision", models.precision, TRANSFORMER_PRECISIONS)
        check_choice("encoder_precision", models.encoder_precision, ENCODER_PRECISIONS)
        return models

    def open(
        self, find: Callable[[str, str], Location], warn: Callable[[str], None]
    ) -> tuple["EncoderHandle", "TransformerHandle", "VaeHandle"]:
        """Checks the files' headers, and reads no weights."""
        places = find("encoder", self.encoder), find("transformer", self.model), find("vae", self.vae)
        loras = [(find("lora", name), strength) for name, strength in self.loras]
        transformer = open_transformer(places[1], self.precision)
        from ..loaders.lora.adapter import with_lora

        for place, strength in loras:
            transformer = with_lora(transformer, place, strength, warn=warn)
        return open_encoder(places[0], self.encoder_precision), transformer, open_vae(places[2])

    def by_name(self, find: Callable[[str, str], Location]) -> "Models":
        """With the names that a workflow would use in place of paths."""
        names = (
            find(*pair).name for pair in (("transformer", self.model), ("encoder", self.encoder), ("vae", self.vae))
        )
        model, encoder, vae = names
        loras = tuple((find("lora", name).name, strength) for name, strength in self.loras)
        return Models(model, encoder, vae, self.precision, self.encoder_precision, loras)


def _text(name: str, value: object) -> str:
    if isinstance(value, os.PathLike):
        return os.path.abspath(os.path.expanduser(value))
    if not isinstance(value, str) or not value.strip():
        raise KilnError(f"{name} is {value!r:.80}. Give it as text, or leave it out.")
    return value


def _loras(given: Any) -> tuple[tuple[str, float], ...]:
    """From a name, a mapping of names to strengths, or a list of names and (name, strength) pairs."""
    items = list(given.items()) if isinstance(given, Mapping) else given if isinstance(given, list | tuple) else [given]
    if len(items) > MAX_LORAS:
        raise KilnError(f"There are {len(items)} LoRAs, and the limit is {MAX_LORAS}. Leave some out.")
    loras = []
    for item in items:
        name, strength = item if isinstance(item, list | tuple) and len(item) == 2 else (item, 1.0)
        if isinstance(strength, bool) or not isinstance(strength, int | float) or not abs(strength) < 1e6:
            raise KilnError(f"A LoRA's strength is {strength!r:.80}. Give a number, such as 1.0.")
        loras.append((_text("A LoRA's name", name), float(strength)))
    return tuple(loras)


def comfyui_folder() -> Path | None:
    """The ComfyUI that COMFYUI_PATH names, or that holds this pack or the current folder."""
    if named := os.environ.get("COMFYUI_PATH"):
        if not (folder := Path(named).expanduser()).is_dir():
            raise KilnError(f"COMFYUI_PATH is {named}, which is not a folder. Mend it or unset it.")
        return folder
    above = (*Path(__file__).absolute().parents, Path.cwd(), *Path.cwd().parents)
    return next((f for f in above if (f / "custom_nodes").is_dir() and (f / "models").is_dir()), None)


def model_folders() -> ModelFolders:
    """ComfyUI's model folders, if there is a ComfyUI. The Hugging Face cache and the miniature are always there."""
    if (root := comfyui_folder()) is None:
        return ModelFolders()
    folders = {name: [root / "models" / name] for name in ("diffusers", *SINGLE_FILE_FOLDERS.values())}
    for old, name in _OLD_NAMES.items():
        folders[name].append(root / "models" / old)
    if (extra := root / "extra_model_paths.yaml").is_file():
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
        raise KilnError(f"{file} cannot be read ({error}). Mend it after ComfyUI's example file.") from error


def locate(kind: str, name: str) -> Location:
    """A path, or else a name as a loader node would take it."""
    models, path = model_folders(), Path(os.path.abspath(os.path.expanduser(name)))
    if name in (OFFICIAL, MINIATURE) or not os.path.exists(path):
        if os.path.isabs(name) or name.startswith(("~", "./", "../")):
            raise KilnError(f"The {kind} {name} does not exist. Check the path.")
        return models.find(kind, name)
    roots = models.folders.get("diffusers" if path.is_dir() else SINGLE_FILE_FOLDERS[kind], ())
    inside = (path.relative_to(root).as_posix() for root in roots if root in path.parents)
    cached = f"models--{OFFICIAL.replace('/', '--')}" in path.parts and path.parent.name == "snapshots"
    return Location(OFFICIAL if cached else next(inside, path.name), path, models.comfyui)
