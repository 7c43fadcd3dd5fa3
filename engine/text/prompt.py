"""The prompt: its checks, and stock's tokens for it."""

import re
from collections.abc import Callable, Sequence
from typing import Any

from ...errors import KilnError
from ..conditioning import IMAGE_TAG, TEXT_TAG
from ..pictures.references import MAX_PICTURES

MAX_TOKENS = 4096
MAX_CHARACTERS = 1_000_000
_MARKER = re.compile(r"<\|(?:vision_(?:start|end|pad)|image_pad|video_pad)\|>")
_PICTURE = re.compile(r"< ?picture ?(\d{1,9}) ?>", re.IGNORECASE)


# Other programs' prompt syntax, and what to do instead. A weight follows no digit, so that 10:30 and 16:9 pass.
_FOREIGN = {
    r"\([^(]{0,200}[^\d\s(:]:(?:-?\d(?:\.\d+)?|\.\d+| [01]\.\d)\)": "This model has no weights: say it in words",
    r"<(?:lora|lyco|hypernet):[^<>]{1,200}>": "To use a LoRA, add it with the LoRA node or --lora",
    r"\bembedding:[\w./\\-]{1,200}": "This model has no embeddings: describe what it stands for",
    r"(?!(?-i:<Picture \d+>))< ?(?:picture|image|img|photo)[ _]?\d{1,9} ?>": "To name a picture, write <Picture 1>",
}


def foreign_syntax(prompt: str) -> list[str]:
    found = {remedy: re.search(pattern, prompt, re.IGNORECASE) for pattern, remedy in _FOREIGN.items()}
    return [f"The prompt's {match[0]:.80} is taken as written. {remedy}." for remedy, match in found.items() if match]


def check_prompt(prompt: object, pictures: int) -> None:
    if not isinstance(prompt, str):
        raise KilnError(f"The prompt must be text, not {type(prompt).__name__}.")
    if len(prompt) > MAX_CHARACTERS:
        raise KilnError(f"The prompt has {len(prompt):,} characters; the limit is {MAX_CHARACTERS:,}. Shorten it.")
    if not prompt.strip().strip("\u200b\u200c\u200d\u2060\ufeff").strip():
        raise KilnError("The prompt is blank. Describe the picture, or the change to make.")
    if broken := re.search("[\ud800-\udfff]", prompt):
        raise KilnError(f"The prompt has half of a Unicode character at position {broken.start() + 1}. Retype it.")
    if pictures > MAX_PICTURES:
        raise KilnError(f"There are {pictures} pictures, and the model takes {MAX_PICTURES}. Remove some.")
    if marker := _MARKER.search(prompt):
        raise KilnError(
            f"The prompt holds {marker[0]}, a vision marker that the encoder keeps for itself. Remove it; "
            "to name a picture, write <Picture 1>."
        )
    for named in _PICTURE.finditer(prompt):
        if not 1 <= int(named[1]) <= pictures:
            there = {0: "no picture is", 1: "only Picture 1 is"}.get(pictures, f"only Pictures 1 to {pictures} are")
            raise KilnError(f"The prompt names {named[0]}, but {there} given. Add that picture, or change the prompt.")


def tokenize(tokenizer: Any, prompt: str, warn: Callable[[str], None]) -> list[int]:
    ids = tokenizer(prompt, add_special_tokens=False, verbose=False)["input_ids"]
    if len(ids) > MAX_TOKENS:
        ending = tokenizer.decode(ids[MAX_TOKENS - 12 : MAX_TOKENS])
        warn(
            f"The prompt has {len(ids)} tokens and was cut to the first {MAX_TOKENS}, after {ending!r}. "
            "Shorten it to choose what is kept."
        )
    return ids[:MAX_TOKENS]


def with_pictures(tokenizer: Any, prompt_ids: list[int], picture_tokens: Sequence[int]) -> tuple[list[int], list[int]]:
    """Ids and tags, with a labelled vision block for each picture before the prompt."""
    start, pad, end = tokenizer.convert_tokens_to_ids(["<|vision_start|>", "<|image_pad|>", "<|vision_end|>"])
    ids: list[int] = []
    tags: list[int] = []
    for number, count in enumerate(picture_tokens, 1):
        label = tokenizer(f"Picture {number}: ", add_special_tokens=False)["input_ids"]
        ids += [*label, start, *[pad] * count, end]
        tags += [TEXT_TAG] * len(label) + [IMAGE_TAG] * (count + 2)
    return ids + prompt_ids, tags + [TEXT_TAG] * len(prompt_ids)
