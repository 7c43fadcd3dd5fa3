"""What Encode hands to the Sampler. All of it lives on the CPU."""

from dataclasses import dataclass

import torch

from .size import Size

IMAGE_TAG, TEXT_TAG = 0, 1
BOTH, ENCODER_ONLY = "both", "encoder only"
USES = (BOTH, ENCODER_ONLY)
_INVISIBLE = "\u200b\u200c\u200d\u2060\ufeff"


def is_blank(prompt: str) -> bool:
    return not prompt.strip().strip(_INVISIBLE).strip()


@dataclass(frozen=True, eq=False, repr=False)
class Segment:
    embeddings: torch.Tensor  # [tokens, width], bf16
    tags: torch.Tensor  # [tokens], int64
    start: int = 0  # the first interval of the grid that it applies to, whatever the steps
    stop: int | None = None  # the interval after its last; None runs to the end
    weights: torch.Tensor | None = None  # [tokens], fp32: the prompt weights, unless all are 1

    @property
    def token_weights(self) -> torch.Tensor:
        return torch.ones(len(self.tags)) if self.weights is None else self.weights

    def covers(self, interval: int) -> bool:
        return self.start <= interval and (self.stop is None or interval < self.stop)


@dataclass(frozen=True, eq=False, repr=False)
class Reference:
    pixels: torch.Tensor  # [height, width, 3], uint8, at the size that the VAE gets
    size: Size  # the source's own
    use: str = BOTH


@dataclass(frozen=True, eq=False, repr=False)
class EncodedReference:
    """A reference that comes as a latent, as in ComfyUI's own conditioning."""

    values: torch.Tensor  # [1, channels, height, width], normalised; or, with `moments`, the VAE's own posterior
    moments: bool
    size: Size  # in pixels


@dataclass(frozen=True)
class EncoderIdentity:
    model: str
    precision: str
    width: int


@dataclass(frozen=True)
class Outline:
    """The shape of a conditioning, known before any weights are read."""

    encoder: EncoderIdentity
    tokens: int
    references: tuple[Size, ...] = ()  # of those that the VAE sees
    first_picture: Size | None = None
    blank: bool = False  # no words and no pictures
    weighted: bool = False  # whether any token has a prompt weight

    @property
    def outline(self) -> "Outline":
        return self


@dataclass(frozen=True, eq=False)
class Conditioning:
    segments: tuple[Segment, ...]  # a step reads those that cover it, one after the other
    references: tuple[Reference, ...]
    encoder: EncoderIdentity
    encoded: tuple[EncodedReference, ...] = ()  # in place of `references`
    prompt: str | None = None  # for the picture's record, where it is known
    prompt_weights: bool = False  # whether the weights in `prompt` were read as such

    @property
    def tokens(self) -> int:
        return sum(len(segment.tags) for segment in self.segments)

    @property
    def outline(self) -> Outline:
        sizes = [Size.of_pixels(reference.pixels) for reference in self.latent_references]
        sizes += [reference.size for reference in self.encoded]
        sources = [reference.size for reference in self.references] + [reference.size for reference in self.encoded]
        blank = self.prompt is not None and is_blank(self.prompt) and not sources
        weighted = any(segment.weights is not None for segment in self.segments)
        return Outline(self.encoder, self.tokens, tuple(sizes), sources[0] if sources else None, blank, weighted)

    @property
    def latent_references(self) -> list[Reference]:
        return [reference for reference in self.references if reference.use == BOTH]
