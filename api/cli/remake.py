"""The command that makes a picture again, from its record and the files that are here now."""

import os
import re
import shlex
from collections.abc import Callable, Sequence
from pathlib import Path

from ...engine.sampling.schedule import GRID_STEPS, RELEASED_SIGMAS, float32
from ...errors import KilnError
from ...loaders.comfyui import locate
from ...loaders.open import ENCODER_PRECISIONS, TRANSFORMER_PRECISIONS
from ...pipeline.pictures import outputs
from ...pipeline.pictures.labels import PROMPT_LEFT_OUT
from ...pipeline.record import Record
from ...pipeline.request import Request
from ...settings import VERSION
from .. import fields, identities
from ..labels import format_named
from ..models import VARIABLES, Lora
from .options import flag

_MODEL_KINDS = {"model": "transformer", "encoder": "encoder", "vae": "vae", "upscaler": "upscaler"}
_PRECISIONS = {"precision": TRANSFORMER_PRECISIONS, "encoder_precision": ENCODER_PRECISIONS}
_CONTROL = re.compile(r"[\x00-\x08\x0b-\x1f\x7f-\x9f]")


class Remake:
    """`notes` say what is missing or has changed, and so why `command` might give another picture."""

    def __init__(self, record: Record, picture: Path) -> None:
        self._record = record
        self._picture = picture
        self._words = ["h3-kiln", "generate"]
        self.notes: list[str] = []
        self._add_models()
        self._add_settings()
        self._add_pictures()
        self._add_format()
        self._add_prompt()
        if record.get("version") != VERSION and record.get("kernels") != "reference":
            self.notes.append(
                f"Changed: it is from H3 Kiln {record.get('version')}, and {VERSION} may round otherwise."
            )
        self.command = " ".join(map(_quoted, self._words))

    def _add(self, name: str, value: object) -> None:
        if value is True:
            self._words.append(flag(name))
            return
        text = ",".join(map(str, value)) if isinstance(value, tuple) else str(value)
        if text.startswith("-"):  # it would be taken for a flag
            self._words.append(f"{flag(name)}={text}")
        else:
            self._words += [flag(name), text]

    def _add_models(self) -> None:
        for role, kind in _MODEL_KINDS.items():
            if name := self._record.get(role):
                self._add(role, self._find_model(role, kind, name))
        for name, choices in _PRECISIONS.items():
            # Any other is a quantised file's own.
            self._add(name, self._record[name] if self._record.get(name) in choices else "auto")
        for number, entry in enumerate(self._record.get("loras", ()), 1):
            lora = Lora(*entry)
            found = lora._replace(name=self._find_model(f"lora {number}", "lora", lora.name))
            self._add("lora", ":".join(map(str, found.described())))

    def _add_settings(self) -> None:
        settings = fields.among(self._record, fields.SETTINGS)
        used = self._record.get("used", {}).get("sigmas")
        # Release 0.2 recorded only the sigmas that ran.
        is_whole = isinstance(used, list) and settings.get("denoise") == 1
        if "sigmas" not in settings and is_whole and self._had_own_sigmas(used, settings.get("steps")):
            settings["sigmas"] = used
        if settings.get("sigmas"):
            settings.pop("steps", None)
        try:
            request = Request(**settings)
        except KilnError as error:
            raise KilnError(f"{self._picture} has a record that cannot be used: {error}") from error
        # Left out, the seed would be drawn, an edit's size would follow its picture, and a LoRA might choose the steps.
        stated = ["seed", *request.changed]
        if self._record["images"] or self._record.get("start"):
            stated += ["width", "height"]
        if self._record.get("loras") and not request.sigmas:
            stated.append("steps")
        for name, value in fields.among(request.settings, stated).items():
            self._add(name, value)
        if request.sigmas:
            self._add("sigmas", request.sigmas)

    def _had_own_sigmas(self, used: Sequence[object], steps: object) -> bool:
        if len(used) - 1 != steps:
            return True
        is_old = "files" not in self._record
        return is_old and steps == GRID_STEPS and used != [float32(sigma) for sigma in RELEASED_SIGMAS]

    def _add_pictures(self) -> None:
        for number, name in enumerate(self._record["images"], 1):
            self._add("image", self._find_picture(f"image {number}", name))
        for role in ("start", "mask"):
            if name := self._record.get(role):
                self._add(role, self._find_picture(role, name))

    def _add_format(self) -> None:
        format = format_named(self._picture.suffix)
        if format in outputs.FORMATS and format != "png":
            self._add("format", format)
        if self._record.get("quality") not in (None, outputs.QUALITY):
            self._add("quality", self._record["quality"])

    def _add_prompt(self) -> None:
        prompt = self._record.get("prompt")
        if prompt is None or prompt == PROMPT_LEFT_OUT:
            self.notes.append("Missing: the prompt, which the file does not hold.")
        self._words += ["--", prompt or ""]

    def _recorded_places(self, role: str) -> list[str]:
        """Its recorded path starts from the picture's folder or, for the class, from where the program ran."""
        path = self._record.get("paths", {}).get(role)
        if not path or "\0" in path:
            return []
        starts = (self._picture.resolve().parent, Path.cwd())
        return [os.path.normpath(start / os.path.expanduser(path)) for start in starts]

    def _find_picture(self, role: str, name: str) -> str:
        places = [*self._recorded_places(role), name, str(self._picture.parent / name)]
        return self._find(role, name, places, lambda place: identities.of_picture(Path(place)))

    def _find_model(self, role: str, kind: str, name: str) -> str:
        places = [name, *self._recorded_places(role)]
        usual = os.environ.get(VARIABLES.get(role, "")) or os.environ.get(VARIABLES["model"], "")
        if Path(usual).name == name:
            places.append(usual)
        return self._find(role, name, places, lambda place: identities.of_model(locate(kind, place), kind))

    def _find(self, role: str, name: str, places: Sequence[str], identify: Callable[[str], str]) -> str:
        """The first place that has the very file, or else the first that has any."""
        wanted = self._record.get("files", {}).get(role)
        others = []
        for place in places:
            try:
                identity = identify(place)
            except (OSError, ValueError):
                continue
            if wanted in (None, identity):
                return place
            others.append(place)
        if others:
            self.notes.append(f"Changed: {role}, {others[0]}, is not the file that it was made from.")
            return others[0]
        self.notes.append(f"Missing: {role}, {name}, is not found from here. Give its path in its place.")
        return name


def _quoted(word: str) -> str:
    """For a POSIX shell. Control characters are spelled out, so that none reaches the terminal."""
    if not _CONTROL.search(word):
        return shlex.quote(word)
    escaped = word.replace("\\", "\\\\").replace("'", "\\'")
    return "$'" + _CONTROL.sub(lambda match: f"\\u{ord(match[0]):04x}", escaped) + "'"
