"""A prompt and its pictures become a conditioning."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass

import torch
from PIL import Image

from ..engine.conditioning import BOTH, Conditioning, Outline, Reference, Segment
from ..engine.pictures.references import Picture
from ..engine.progress import Progress
from ..engine.size import Size
from ..engine.text import encoder as qwen
from ..engine.text import prompt as prompts
from ..engine.weights import Tensors, Weights
from ..errors import KilnError
from ..loaders.handles import EncoderHandle
from ..memory import budget, estimates
from ..memory.disk_cache import key_for
from ..memory.encoding_cache import cached_encoding, content
from ..memory.placement import Needs
from ..memory.weight_cache import CACHE

SOFT_START_SIDE, SOFT_START_STEPS = 512, 2


@dataclass(frozen=True)
class Passage:
    """One pass through the encoder."""

    ids: list[int]
    tags: list[int]
    views: list[torch.Tensor]  # the pictures as the encoder sees them, [height, width, 3] uint8
    patches: list[int]
    stop: int | None = None


class Encoding:
    """A conditioning that is yet to be made. Its input is checked and tokenised, and no weight has been read."""

    def __init__(self, encoder: EncoderHandle, prompt: str, pictures: Sequence[Picture], soft_start: bool) -> None:
        self.encoder, self.warnings = encoder, list[str]()
        warn = self.warnings.append
        prompts.check_prompt(prompt, len(pictures))
        self.prompt = prompt
        self.warnings += prompts.foreign_syntax(prompt)
        if (pictures or soft_start) and encoder.no_vision:
            raise KilnError(f"Pictures and soft_start need the encoder's vision tower, but {encoder.no_vision}")
        sizes = [picture.sizes(encoder.limits, f"Picture {n}") for n, picture in enumerate(pictures, 1)]
        self._pictures = [(picture, Size(*size)) for picture, (size, _) in zip(pictures, sizes, strict=True)]
        for number, picture in enumerate(pictures, 1):
            if picture.transparent:
                warn(f"Picture {number} has transparency. The model sees the colours beneath it, not alpha.")

        views = [picture.resized(size) for picture, (_, size) in zip(pictures, sizes, strict=True)]
        self.passages = [self._passage(prompts.tokenize(encoder.tokenizer, prompt, warn), views)]
        if soft_start and pictures:
            warn("soft_start is for text-only pictures, and was left out because there are references.")
        elif soft_start:
            blank = torch.zeros(SOFT_START_SIDE, SOFT_START_SIDE, 3, dtype=torch.uint8)
            self.passages.insert(0, self._passage([], [blank], SOFT_START_STEPS))
        self.outline = Outline(
            encoder.identity,
            sum(len(passage.ids) for passage in self.passages),
            tuple(size for picture, size in self._pictures if picture.use == BOTH),
            Size(*pictures[0].image.size) if pictures else None,
        )

    def _passage(self, prompt_ids: list[int], views: list[torch.Tensor], stop: int | None = None) -> Passage:
        encoder = self.encoder
        patches = [encoder.image_processor().get_number_of_image_patches(*view.shape[:2], {}) for view in views]
        merged = encoder.config.vision_config.spatial_merge_size**2
        ids, tags = prompts.with_pictures(encoder.tokenizer, prompt_ids, [count // merged for count in patches])
        if max(ids) >= encoder.config.text_config.vocab_size:
            raise KilnError(f"The tokenizer does not fit the encoder {encoder.component.model}. Download both again.")
        return Passage(ids, tags, views, patches, stop)

    def conditioning(self, embed: Callable[[Passage], torch.Tensor]) -> Conditioning:
        segments = tuple(Segment(embed(each), torch.tensor(each.tags), stop=each.stop) for each in self.passages)
        references = tuple(Reference(p.resized(size), Size(*p.image.size), p.use) for p, size in self._pictures)
        return Conditioning(segments, references, self.encoder.identity, prompt=self.prompt)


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


def embed(
    encoder: EncoderHandle, passage: Passage, device: torch.device, progress: Progress, later: Sequence[Needs] = ()
) -> torch.Tensor:
    """`later` are the stages that will follow, whose weights may be read meanwhile."""

    def update(stage: str, done: int, total: int) -> None:
        if device.type == "cpu":  # bitsandbytes may repack each layer at its first pass, and malloc keeps the copies
            budget.trim()
        progress.update(stage, done, total)

    def work(weights: Weights) -> Tensors:
        images = [Image.fromarray(view.numpy()) for view in passage.views]
        vision = dict(encoder.image_processor()(images=images, return_tensors="pt")) if images else {}
        reporter = progress.replacing(update=update)
        return {"embeddings": qwen.encode(encoder.config, weights, passage.ids, vision, device, reporter)}

    key = key_for(device, encoder.component.key, passage.ids, [content(view) for view in passage.views])
    needs = encoder_needs(encoder, passage, device)
    with CACHE.lock:
        return cached_encoding(key, lambda: CACHE.run_while_loading(needs, later, device, progress, work))["embeddings"]
