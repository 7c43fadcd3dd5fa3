"""The comparison with a picture that MiniMax published together with its prompt, size and seed."""

from dataclasses import dataclass
from pathlib import Path

from huggingface_hub import hf_hub_download
from PIL import Image

from ...engine.size import Size
from ...errors import KilnError
from ...loaders.find import OFFICIAL
from ..sheet import psnr
from .findings import OK, PROBLEM, WARNING, Finding

PROMPT_FILE = "examples/revised_prompt.t2i.txt"
PICTURE_FILE = "assets/workflow_t2i.jpg"  # a reduced copy, with their hosted service's picture to its right
SIZE = Size(4736, 3552)
SEED = 42
OTHER_PORT_DB = 19.0  # what another port reached; docs/troubleshooting.md has the source
SAME_PICTURE_DB = 17.0  # the lowest that its authors saw between two sound bf16 runs


@dataclass(frozen=True)
class Example:
    prompt: str
    picture: Image.Image


def example(folder: Path | None) -> Example:
    """From a copy of the model's repository, or else from the Hub."""
    try:
        prompt_path, picture_path = (_file(folder, name) for name in (PROMPT_FILE, PICTURE_FILE))
        prompt = prompt_path.read_text("utf-8").strip()
        with Image.open(picture_path) as sheet:
            width = round(sheet.height * SIZE.width / SIZE.height)
            return Example(prompt, sheet.convert("RGB").crop((0, 0, min(width, sheet.width), sheet.height)))
    except (OSError, ValueError) as error:
        raise KilnError(
            f"MiniMax's example cannot be read ({error!s:.200}). Put {PROMPT_FILE} and {PICTURE_FILE} of {OFFICIAL} "
            "under a folder, and name it after --published."
        ) from error


def _file(folder: Path | None, name: str) -> Path:
    return folder / name if folder else Path(hf_hub_download(OFFICIAL, name))


def judge(made: Image.Image, published: Image.Image, exact: bool) -> Finding:
    """`exact` says that the models ran as MiniMax's did, in bf16 and without LoRAs."""
    decibels = psnr(made.resize(published.size, Image.Resampling.LANCZOS), published)
    text = f"{decibels:.1f} dB from the published picture, where another port reaches {OTHER_PORT_DB}."
    if decibels >= SAME_PICTURE_DB:
        return Finding(OK, text)
    if exact:
        return Finding(PROBLEM, f"{text} If the two do not show the same scene, please report this.")
    return Finding(
        WARNING, f"{text} Theirs was made in bf16: try --precision bf16 and --encoder-precision bf16, with no LoRA."
    )
