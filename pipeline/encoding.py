"""A prompt and its pictures become a conditioning."""

from collections.abc import Sequence
from dataclasses import dataclass

import torch
from PIL import Image

from ..engine.conditioning import BOTH, Conditioning, Reference, Segment
from ..engine.pictures.references import Picture
from ..engine.progress import Progress
from ..engine.text import encoder as qwen
from ..engine.text import prompt as prompts
from ..engine.weights import Tensors
from ..errors import KilnError
from ..loaders.handles import EncoderHandle
from ..memory import budget, estimates
from ..memory.disk_cache import key_for
from ..memory.encoding_cache import ENCODING_CACHE, content
from ..memory.placement import Needs
from ..memory.weight_cache import CACHE
from .job import Outline

SOFT_START_SIDE, SOFT_START_STEPS = 512, 2


@dataclass(frozen=True)
class _Passage:
    """One pass through the encoder."""

    ids: list[int]
    tags: list[int]
    views: Sequence[torch.Tensor]  # the pictures as the encoder sees them, [height, width, 3] uint8
    patches: Sequence[int]
    stop: int | None = None


@dataclass
class _Trimming(Progress):
    """On some CPUs bitsandbytes repacks each layer at its first pass, and the copies would pile up in malloc."""

    inner: Progress

    def update(self, stage: str, done: int, total: int) -> None:
        budget.trim()
        self.inner.update(stage, done, total)


class Encoding:
    """Making one checks and tokenises the input, and reads no weights. Calling it encodes."""

    def __init__(
        self, encoder: EncoderHandle, prompt: str, pictures: Sequence[Picture], soft_start: bool, progress: Progress
    ) -> None:
        self.encoder, self.progress = encoder, progress
        prompts.check_prompt(prompt, len(pictures))
        if (pictures or soft_start) and encoder.no_vision:
            raise KilnError(f"Pictures and soft_start need the encoder's vision tower, but {encoder.no_vision}")
        sizes = [picture.sizes(encoder.limits, f"Picture {n}") for n, picture in enumerate(pictures, 1)]
        self._pictures = [(picture, size) for picture, (size, _) in zip(pictures, sizes, strict=True)]
        for number, picture in enumerate(pictures, 1):
            if picture.transparent:
                progress.warn(f"Picture {number} has transparency. The model sees the colours beneath it, not alpha.")
        views = [picture.resized(size) for picture, (_, size) in zip(pictures, sizes, strict=True)]
        self._passages = [self._passage(prompts.tokenize(encoder.tokenizer, prompt, progress), views)]
        if soft_start and pictures:
            progress.warn("soft_start is for text-only pictures, and was left out because there are references.")
        elif soft_start:
            side = SOFT_START_SIDE
            self._passages.insert(
                0, self._passage([], [torch.zeros(side, side, 3, dtype=torch.uint8)], SOFT_START_STEPS)
            )
        self.outline = Outline(
            encoder.identity,
            sum(len(passage.ids) for passage in self._passages),
            tuple(size for picture, size in self._pictures if picture.use == BOTH),
            pictures[0].image.size if pictures else None,
        )

    def _passage(self, prompt_ids: list[int], views: Sequence[torch.Tensor], stop: int | None = None) -> _Passage:
        patches = [self.encoder.image_processor().get_number_of_image_patches(*view.shape[:2], {}) for view in views]
        merged = self.encoder.config.vision_config.spatial_merge_size**2
        ids, tags = prompts.with_pictures(self.encoder.tokenizer, prompt_ids, [count // merged for count in patches])
        if max(ids) >= self.encoder.config.text_config.vocab_size:
            raise KilnError(
                f"The tokenizer does not fit the encoder {self.encoder.component.model}. Download both again."
            )
        return _Passage(ids, tags, views, patches, stop)

    def needs(self, device: torch.device) -> Needs:
        return self._needs(self._passages[-1], device)

    def _needs(self, passage: _Passage, device: torch.device) -> Needs:
        component, config = self.encoder.component, self.encoder.config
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

    def _segment(self, passage: _Passage, device: torch.device) -> Segment:
        def run() -> Tensors:
            with CACHE.hold(self._needs(passage, device), device, self.progress) as weights:
                images = [Image.fromarray(view.numpy()) for view in passage.views]
                vision = dict(self.encoder.image_processor()(images=images, return_tensors="pt")) if images else {}
                trimming = _Trimming(self.progress) if device.type == "cpu" else self.progress
                embeddings = qwen.encode(self.encoder.config, weights, passage.ids, vision, device, trimming)
            return {"embeddings": embeddings}

        key = key_for(device, self.encoder.component.key, passage.ids, [content(view) for view in passage.views])
        return Segment(ENCODING_CACHE.through(key, run)["embeddings"], torch.tensor(passage.tags), stop=passage.stop)

    def __call__(self, device: torch.device) -> Conditioning:
        segments = tuple(self._segment(passage, device) for passage in self._passages)
        references = tuple(Reference(p.resized(size), p.image.size, p.use) for p, size in self._pictures)
        return Conditioning(segments, references, self.encoder.identity)
