"""What a loader returns: a model's checked description, with no weights in it."""

import math
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Any, Protocol

from ..engine.adapters import Branch
from ..engine.conditioning import EncoderIdentity
from ..engine.pictures.references import EdgeLimits
from ..engine.sampling.schedule import Grid
from ..engine.weights import Block, TransformerConfig, Weights
from .component import Component
from .find import Location

if TYPE_CHECKING:
    from transformers import BaseImageProcessor, PreTrainedTokenizerBase, Qwen3VLConfig

    from .models.adaln import TimeEmbedding


@dataclass(frozen=True, eq=False)
class EncoderHandle:
    """Units: "embedding", "layer.N" and, unless `no_vision` says why not, "vision"."""

    location: Location
    component: Component
    config: "Qwen3VLConfig" = field(repr=False)  # cut to the layers that run
    tokenizer: "PreTrainedTokenizerBase" = field(repr=False)
    image_processor: Callable[[], "BaseImageProcessor"] = field(repr=False)
    limits: EdgeLimits = field(default_factory=EdgeLimits)
    no_vision: str | None = None

    @property
    def identity(self) -> EncoderIdentity:
        return EncoderIdentity(self.component.model, self.component.precision, self.config.text_config.hidden_size)


class Adapter(Protocol):
    """A LoRA at some strength. Its tensors are a component of their own, so changing it reloads no base weights."""

    @property
    def component(self) -> Component: ...

    @property
    def strength(self) -> float: ...

    @property
    def qkv_order(self) -> str:
        """As the user gave it."""

    @property
    def few_step(self) -> str | None:
        """For a distilled LoRA, the `spacing` that it needs, or "unknown"."""

    @property
    def rank(self) -> int:
        """The most that its branches on one of a block's matrices add up to."""

    @property
    def plain(self) -> bool:
        """Whether it is a LoRA and nothing more."""

    def branches(self, weights: Weights, unit: str, block: Block) -> Iterator[tuple[str, Branch]]:
        """For that unit of the transformer, each with its part."""


@dataclass(frozen=True, eq=False)
class TransformerHandle:
    """Units: "stem", "refiner.N" and "block.N"."""

    location: Location
    component: Component
    config: TransformerConfig = field(repr=False)
    grid: Grid = field(repr=False)
    adaln: Component = field(repr=False)  # its one unit is "tables"; every precision shares it
    time_embedding: "TimeEmbedding" = field(repr=False)
    adapters: tuple[Adapter, ...] = ()
    grid_only: bool = False  # its AdaLN values are valid at the grid's sigmas alone
    few_step: str | None = None  # as an adapter's, where a few-step LoRA is merged into the weights


@dataclass(frozen=True, eq=False)
class VaeHandle:
    """Units: "decoder" and "encoder"."""

    location: Location
    component: Component
    config: Mapping[str, Any] = field(repr=False)  # AutoencoderKLMiniMaxH3Image's, with the defaults filled in

    @property
    def ratio(self) -> int:
        """Pixels to a latent pixel, along a side."""
        return math.prod(self.config["spatial_downsample_factors"])


@dataclass(frozen=True)
class Handles:
    """All the models of a job."""

    encoder: EncoderHandle
    transformer: TransformerHandle
    vae: VaeHandle
    warnings: tuple[str, ...] = ()
    upscaler: Component | None = None
