"""A prompt and its pictures become a conditioning."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass

import torch
from PIL import Image

from ..engine.conditioning import BOTH, Conditioning, Outline, Reference, Segment, is_blank
from ..engine.formats import FORMATS
from ..engine.kernels.kernel_set import KernelSet
from ..engine.pictures.references import Picture
from ..engine.progress import Progress
from ..engine.size import Size
from ..engine.text import encoder as qwen
from ..engine.text import prompt as prompts
from ..engine.text.weights import WeightedText, doubts, parse_weights
from ..engine.weights import Tensors
from ..errors import KilnError
from ..loaders.handles import EncoderHandle
from ..memory import budget, estimates, stages
from ..memory.disk_cache import key_for
from ..memory.encoding_cache import Source, cached_encoding, content
from ..memory.kernel_cache import choose_kernels
from ..memory.placement import Needs

SOFT_START_SIDE, SOFT_START_STEPS = 512, 2


@dataclass(frozen=True)
class Passage:
    """One pass through the encoder."""

    ids: list[int]
    views: list[torch.Tensor]  # the pictures as the encoder sees them, [height, width, 3] uint8
    patches: list[int]  # of each view


@dataclass(frozen=True)
class _PlannedSegment:
    """A `Segment` but for its embeddings."""

    passage: Passage
    tokens: prompts.Tokens
    stop: int | None

    def finished(self, embeddings: torch.Tensor) -> Segment:
        weights = torch.tensor(self.tokens.weights) if self.tokens.weighted else None
        return Segment(embeddings, torch.tensor(self.tokens.tags), stop=self.stop, weights=weights)


class Encoding:
    """A conditioning that is yet to be made. Its input is checked and tokenised, and no weight has been read."""

    def __init__(
        self,
        encoder: EncoderHandle,
        prompt: str,
        pictures: Sequence[Picture],
        soft_start: bool,
        prompt_weights: bool = False,
    ) -> None:
        """The prompt may be blank, as in ComfyUI's own nodes: with pictures alone, or as a negative prompt."""
        self.encoder = encoder
        self.prompt = prompt
        self.prompt_weights = prompt_weights
        text = _read(prompt, len(pictures), prompt_weights)
        self.phrases = text.phrases
        self.warnings = _warnings(text, pictures, soft_start, prompt_weights)
        if (pictures or soft_start) and encoder.no_vision:
            raise KilnError(f"Pictures and soft_start need the encoder's vision tower, but {encoder.no_vision}")
        tokens = prompts.tokenize(encoder.tokenizer, text)
        if not tokens and not pictures:
            tokens = prompts.unweighted([encoder.tokenizer.pad_token_id])  # as ComfyUI encodes an empty prompt

        self._pictures: list[tuple[Picture, Size]] = []  # each with the size at which the VAE gets it
        views = []
        for number, picture in enumerate(pictures, 1):
            for_vae, for_encoder = picture.sizes(encoder.limits, f"Picture {number}")
            self._pictures.append((picture, Size(*for_vae)))
            views.append(picture.resized(for_encoder))

        self._segments = [self._plan(views, tokens)]
        if soft_start and not pictures:
            blank = torch.zeros(SOFT_START_SIDE, SOFT_START_SIDE, 3, dtype=torch.uint8)
            self._segments.insert(0, self._plan([blank], prompts.unweighted([]), SOFT_START_STEPS))
        self.outline = Outline(
            encoder.identity,
            tokens=sum(len(segment.tokens) for segment in self._segments),
            references=tuple(size for picture, size in self._pictures if picture.use == BOTH),
            first_picture=Size(*pictures[0].image.size) if pictures else None,
            blank=is_blank(prompt) and not pictures,
            weighted=tokens.weighted,
        )

    @property
    def passages(self) -> list[Passage]:
        return [segment.passage for segment in self._segments]

    def _plan(self, views: list[torch.Tensor], text: prompts.Tokens, stop: int | None = None) -> _PlannedSegment:
        encoder = self.encoder
        patches = [encoder.image_processor().get_number_of_image_patches(*view.shape[:2], {}) for view in views]
        merged = encoder.config.vision_config.spatial_merge_size**2
        tokens = prompts.vision_blocks(encoder.tokenizer, [count // merged for count in patches]) + text
        if max(tokens.ids) >= encoder.config.text_config.vocab_size:
            raise KilnError(f"The tokenizer does not fit the encoder {encoder.component.model}. Download both again.")
        return _PlannedSegment(Passage(tokens.ids, views, patches), tokens, stop)

    def conditioning(self, embed: Callable[[Passage], torch.Tensor]) -> Conditioning:
        """Made with `embed`, which runs the encoder."""
        segments = tuple(segment.finished(embed(segment.passage)) for segment in self._segments)
        references = tuple(
            Reference(picture.resized(size), Size(*picture.image.size), picture.use) for picture, size in self._pictures
        )
        return Conditioning(
            segments, references, self.encoder.identity, prompt=self.prompt, prompt_weights=self.prompt_weights
        )


def _read(prompt: str, pictures: int, prompt_weights: bool) -> WeightedText:
    """The prompt as the encoder is to see it, checked."""
    prompts.check_prompt(prompt, pictures, may_be_blank=True)
    if not prompt_weights:
        return WeightedText(prompt)
    text = parse_weights(prompt)
    prompts.check_prompt(
        text.text, pictures, may_be_blank=True
    )  # taking brackets out may have joined a marker's halves
    return text


def _warnings(text: WeightedText, pictures: Sequence[Picture], soft_start: bool, prompt_weights: bool) -> list[str]:
    warnings = prompts.foreign_syntax(text.text, prompt_weights)
    if prompt_weights:
        warnings += doubts(text)
    for number, picture in enumerate(pictures, 1):
        if picture.transparent:
            warnings.append(f"Picture {number} has transparency. The model sees the colours beneath it, not alpha.")
    if soft_start and pictures:
        warnings.append("soft_start is for text-only pictures, and was left out because there are references.")
    return warnings


def encoder_needs(encoder: EncoderHandle, passage: Passage, device: torch.device) -> Needs:
    component, config = encoder.component, encoder.config
    return Needs(
        "encoding",
        component,
        kept=["vision"] if passage.views else [],
        layers=["embedding", *qwen.LAYER_UNITS],
        working=estimates.encoding(config, len(passage.ids), passage.patches, component.precision, device),
        ram=2 * len(passage.ids) * config.text_config.hidden_size,
        one_pass=True,
        advice=lambda _: "Fewer or smaller pictures, a shorter prompt and the nf4 encoder need less.",
    )


def encoder_kernels(encoder: EncoderHandle, device: torch.device, progress: Progress) -> KernelSet | None:
    """The checked kernels for an encoder in a format that has a matmul of its own."""
    precision = encoder.component.precision
    if precision not in FORMATS or FORMATS[precision].activations not in ("int8", "nvfp4"):
        return None
    kernels = choose_kernels(device, None, precision, "exact", progress)
    for note in kernels.notes:
        progress.warn(note)
    return kernels


def embed(
    encoder: EncoderHandle, passage: Passage, device: torch.device, progress: Progress, later: Sequence[Needs] = ()
) -> torch.Tensor:
    """The encoder's output for a passage. The weights of the `later` stages may be read meanwhile."""

    def update(stage: str, done: int, total: int) -> None:
        if device.type == "cpu":  # bitsandbytes may repack each layer at its first pass, and malloc keeps the copies
            budget.trim()
        progress.update(stage, done, total)

    def attempt() -> Tensors:
        with stages.holding(encoder_needs(encoder, passage, device), device, progress, later) as held:
            images = [Image.fromarray(view.numpy()) for view in passage.views]
            vision = dict(encoder.image_processor()(images=images, return_tensors="pt")) if images else {}
            reporter = progress.replacing(update=update)
            state = qwen.encode(encoder.config, held.weights, passage.ids, vision, device, reporter, kernels=kernels)
            return {"embeddings": state}

    kernels = encoder_kernels(encoder, device, progress)
    chosen = kernels.describe() if kernels else None
    key = key_for(device, encoder.component.key, chosen, passage.ids, [content(view) for view in passage.views])
    source: Source = "picture" if any(view.any() for view in passage.views) else "prompt"  # soft start's is blank
    return cached_encoding(key, lambda: stages.retry_once(attempt), source)["embeddings"]
