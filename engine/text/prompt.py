"""The prompt: its checks, and the tokens that diffusers gives it."""

import re
from collections.abc import Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING

from ...errors import KilnError
from ..conditioning import IMAGE_TAG, TEXT_TAG, is_blank
from ..pictures.references import MAX_PICTURES
from .weights import WeightedText

if TYPE_CHECKING:
    from transformers import PreTrainedTokenizerBase

MAX_TOKENS = 4096
MAX_CHARACTERS = 1_000_000
BLANK = "The prompt is blank. Describe the picture, or the change to make."
_MARKER = re.compile(r"<\|(?:vision_(?:start|end|pad)|image_pad|video_pad)\|>")
_PICTURE = re.compile(r"< ?picture ?(\d{1,9}) ?>", re.IGNORECASE)

# A weight follows no digit, so that 10:30 and 16:9 pass.
_WEIGHT = r"\([^(]{0,200}[^\d\s(:]:(?:-?\d(?:\.\d+)?|\.\d+| [01]\.\d)\)"
# Other programs' prompt syntax, and what to do instead.
_FOREIGN = {
    r"<(?:lora|lyco|hypernet):[^<>]{1,200}>": "To use a LoRA, add it with the LoRA node or --lora",
    r"\bembedding:[\w./\\-]{1,200}": "This model has no embeddings: describe what it stands for",
    r"(?!(?-i:<Picture \d+>))< ?(?:picture|image|img|photo)[ _]?\d{1,9} ?>": "To name a picture, write <Picture 1>",
}


@dataclass(frozen=True)
class Tokens:
    ids: list[int]
    tags: list[int]
    weights: list[float]

    def __add__(self, other: "Tokens") -> "Tokens":
        return Tokens(self.ids + other.ids, self.tags + other.tags, self.weights + other.weights)

    def __len__(self) -> int:
        return len(self.ids)

    @property
    def weighted(self) -> bool:
        return any(weight != 1 for weight in self.weights)


def unweighted(ids: list[int], tag: int = TEXT_TAG) -> Tokens:
    return Tokens(ids, [tag] * len(ids), [1.0] * len(ids))


def foreign_syntax(prompt: str, prompt_weights: bool = False) -> list[str]:
    """Warnings about what other programs would read as an instruction, and the model reads as text."""
    remedies = dict(_FOREIGN)
    if not prompt_weights:
        remedies[_WEIGHT] = "To read it as a weight, turn on prompt_weights"
    warnings = []
    for pattern, remedy in remedies.items():
        if match := re.search(pattern, prompt, re.IGNORECASE):
            warnings.append(f"The prompt's {match[0]:.80} is taken as written. {remedy}.")
    return warnings


def check_prompt(prompt: object, pictures: int, may_be_blank: bool = False) -> None:
    """Refuses a prompt that cannot be encoded with that many pictures."""
    if not isinstance(prompt, str):
        raise KilnError(f"The prompt must be text, not {type(prompt).__name__}.")
    if len(prompt) > MAX_CHARACTERS:
        raise KilnError(f"The prompt has {len(prompt):,} characters; the limit is {MAX_CHARACTERS:,}. Shorten it.")
    if is_blank(prompt) and not may_be_blank:
        raise KilnError(BLANK)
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


def tokenize(tokenizer: "PreTrainedTokenizerBase", prompt: WeightedText) -> Tokens:
    """Refuses a prompt above the model's limit, whose end diffusers would cut off."""
    encoded = tokenizer(prompt.text, add_special_tokens=False, return_offsets_mapping=True, verbose=False)
    ids = encoded["input_ids"]
    if len(ids) > MAX_TOKENS:
        ending = tokenizer.decode(ids[MAX_TOKENS - 12 : MAX_TOKENS])
        raise KilnError(
            f"The prompt has {len(ids):,} tokens, and the model takes {MAX_TOKENS:,}. Shorten it: the limit falls "
            f"after {ending!r}.",
            "prompt",
        )
    return Tokens(ids, [TEXT_TAG] * len(ids), prompt.token_weights(encoded["offset_mapping"]))


def vision_blocks(tokenizer: "PreTrainedTokenizerBase", lengths: Sequence[int]) -> Tokens:
    """What comes before the prompt: for each picture a label, and that many places for its features."""
    start, pad, end = tokenizer.convert_tokens_to_ids(["<|vision_start|>", "<|image_pad|>", "<|vision_end|>"])
    tokens = unweighted([])
    for number, length in enumerate(lengths, 1):
        label = tokenizer(f"Picture {number}: ", add_special_tokens=False)["input_ids"]
        tokens += unweighted(label) + unweighted([start, *[pad] * length, end], IMAGE_TAG)
    return tokens
