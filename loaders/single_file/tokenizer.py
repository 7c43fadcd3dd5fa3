"""The tokenizer that a single-file encoder lacks: a downloaded copy of the official one, or ComfyUI's."""

import os
from collections.abc import Iterator
from pathlib import Path

from transformers import Qwen2Tokenizer

from ...errors import KilnError
from ..comfyui import comfyui_folder
from ..find import TOKENIZER_FOLDER, Location
from ..models.checkpoint import blaming
from ..safetensors.header import File

_IN_COMFYUI = "comfy/text_encoders/qwen25_tokenizer"
# The official tokenizer is Qwen's with these added, in this order.
_ADDED = ["<d>", "</d>", "<|cutoff|>", "<|lyrics_start|>", "<|lyrics_end|>", "<|caption_start|>", "<|caption_end|>"]


def _folders(location: Location) -> Iterator[Path]:
    """Where it may be, in order of preference."""
    yield from (folder / TOKENIZER_FOLDER for folder in location.path.absolute().parents)
    if root := location.comfyui or comfyui_folder(near=location.path):
        yield root / _IN_COMFYUI


def find_tokenizer(location: Location, vocabulary: int) -> tuple[Qwen2Tokenizer, list[File]]:
    """The tokenizer and the files that it came from."""
    folder = next(filter(os.path.isdir, _folders(location)), None)
    if folder is None:
        raise KilnError(
            f"{location.path} holds no tokenizer, and no ComfyUI was found to lend one. Set COMFYUI_PATH, or put the "
            f"official tokenizer/ beside the file as {TOKENIZER_FOLDER}/ (`h3-kiln download tokenizer` does)."
        )
    # Without these, transformers would quietly make a tokenizer that knows no word.
    words = ["tokenizer.json"] if (folder / "tokenizer.json").exists() else ["vocab.json", "merges.txt"]
    files = [File.at(folder / name) for name in ("tokenizer_config.json", *words)]
    with blaming(folder):
        tokenizer = Qwen2Tokenizer.from_pretrained(folder, local_files_only=True)
    if folder.name != TOKENIZER_FOLDER:
        tokenizer.add_tokens(_ADDED, special_tokens=True)
    if len(tokenizer) > vocabulary:
        raise KilnError(
            f"{folder} has {len(tokenizer)} tokens, but {location.path} knows {vocabulary}. "
            f"Put that encoder's own tokenizer beside it as {TOKENIZER_FOLDER}/."
        )
    return tokenizer, files
