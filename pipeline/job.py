"""A request put to particular models: its sizes, its checks and its needs, all from headers alone."""

import dataclasses
import math
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from functools import cached_property

import torch

from ..engine.conditioning import Conditioning, EncoderIdentity
from ..engine.kernels.kernel_set import KernelSet
from ..engine.vae.autoencoder import ratio
from ..errors import KilnError
from ..loaders.handles import TransformerHandle, VaeHandle
from ..loaders.open import open_transformer
from ..memory import budget, estimates
from ..memory.placement import Needs
from ..memory.weight_cache import CACHE
from .request import Request

Size = tuple[int, int]


@dataclass(frozen=True)
class Outline:
    """The shape of a conditioning, known before any weights are read."""

    encoder: EncoderIdentity
    tokens: int
    references: tuple[Size, ...] = ()  # (width, height) of those that the VAE sees
    first_picture: Size | None = None

    @classmethod
    def of(cls, conditioning: Conditioning) -> "Outline":
        sizes = tuple((r.pixels.shape[1], r.pixels.shape[0]) for r in conditioning.latent_references)
        first = conditioning.references[0].size if conditioning.references else None
        return cls(conditioning.encoder, conditioning.tokens, sizes, first)


def vae_needs(vae: VaeHandle, half: str, size: Size, fast: bool, device: torch.device, ram: int = 0) -> Needs:
    stage, predict = (
        ("decoding", estimates.decoding) if half == "decoder" else ("encoding pictures", estimates.vae_encoding)
    )
    work = predict(vae.config, size, fast, device)
    return Needs(stage, vae.component, [half], working=work, ram=ram, advice=lambda _: "A smaller picture needs less.")


@dataclass(frozen=True)
class Job:
    transformer: TransformerHandle
    vae: VaeHandle
    outline: Outline
    request: Request
    device: torch.device

    @property
    def fast(self) -> bool:
        return self.request.kernels == "fast"

    @property
    def multiple(self) -> int:
        return ratio(self.vae.config) * self.transformer.config.patch_size[2]

    @cached_property
    def size(self) -> Size:
        return self.request.size(self.outline.first_picture)

    @cached_property
    def canvas(self) -> Size:
        return self.request.canvas(self.size, self.multiple)

    @property
    def latent(self) -> Size:
        """(height, width)"""
        return self.canvas[1] // ratio(self.vae.config), self.canvas[0] // ratio(self.vae.config)

    @property
    def tokens(self) -> int:
        sizes = (*self.outline.references, self.canvas)
        return self.outline.tokens + sum((w // self.multiple) * (h // self.multiple) for w, h in sizes)

    @property
    def operations(self) -> float:
        """Floating-point operations in the blocks' matmuls and attention."""
        c = self.transformer.config
        block = self.tokens * (c.hidden_size * (8 * c.inner_dim + 6 * c.ffn_dim) + 4 * self.tokens * c.inner_dim)
        return float(block * c.num_layers * self.transformer.schedule.steps * self.request.batch_size)

    def sampling(self, kernels: KernelSet | None) -> Needs:
        config, component = self.transformer.config, self.transformer.component
        work = estimates.sampling(config, self.tokens, component.precision, kernels, self.device)
        latents = 8 * config.in_channels * math.prod(self.latent) * self.request.batch_size
        layers = [*config.block_units, *config.refiner_units]
        advice = self._advice(lambda job: job.sampling(kernels))
        return Needs("sampling", component, ["tables", "stem"], layers, work, latents, advice=advice)

    def decoding(self) -> Needs:
        results = estimates.results(self.size, self.request.batch_size)
        needs = vae_needs(self.vae, "decoder", self.canvas, self.fast, self.device, results)
        # The floats are made once decoding is over, so in one pool they take its working memory's place.
        shared = estimates.floats(self.size, self.request.batch_size) if budget.is_unified(self.device) else 0
        return dataclasses.replace(needs, working=max(needs.working - shared, 0), advice=self._advice(Job.decoding))

    def check_inputs(self) -> None:
        """What any machine would refuse."""
        self.request.size(self.outline.first_picture)
        config, encoder, name = self.transformer.config, self.outline.encoder, self.transformer.component.model
        if encoder.width != config.text_dim:
            raise KilnError(
                f"The encoder {encoder.model} gives embeddings of width {encoder.width}, but the transformer {name} "
                f"takes width {config.text_dim}. Choose the same model in both loaders."
            )
        if self.vae.config["latent_channels"] != config.in_channels:
            raise KilnError(
                f"The VAE {self.vae.component.model} has {self.vae.config['latent_channels']} latent channels, but the "
                f"transformer {name} has {config.in_channels}. Choose the same model in both loaders."
            )

    def check(self, kernels: KernelSet | None = None) -> None:
        """All that can be refused without reading a weight."""
        self.check_inputs()
        sampling = self.sampling(kernels or (KernelSet() if self.fast else None))
        loras = sum(unit.nbytes for lora in self.transformer.adapters for unit in lora.component.units.values())
        stages = [dataclasses.replace(sampling, working=sampling.working + loras), self.decoding()]
        stages += [vae_needs(self.vae, "encoder", size, self.fast, self.device) for size in self.outline.references]
        for needs in stages:
            CACHE.check(needs, self.device)

    def _advice(self, stage: Callable[["Job"], Needs]) -> Callable[[int], str]:
        def advise(room: int) -> str:
            def fits(job: Job) -> bool:
                return stage(job).least(self.device) + stage(job).ram <= room

            found = [next((text for text, job in way if fits(job)), None) for way in self._smaller()]
            return f"It would fit with {', or '.join(filter(None, found))}." if any(found) else ""

        return advise

    def _smaller(self) -> Sequence[Iterator[tuple[str, "Job"]]]:
        """Ways to need less, each from its mildest form on."""

        def asking(**changes: object) -> Job:
            return dataclasses.replace(self, request=dataclasses.replace(self.request, **changes))  # type: ignore[arg-type]

        def sizes() -> Iterator[tuple[str, Job]]:
            for step in range(1, 16):
                width, height = (max(32, math.ceil(side * 0.8**step / 32) * 32) for side in self.canvas)
                least = min(self.request.min_canvas, math.isqrt(width * height))
                text = f"{width}x{height}" + (f" and min_canvas {least}" if least < self.request.min_canvas else "")
                if max(width, height) <= 8 * min(width, height):
                    yield text, asking(width=width, height=height, min_canvas=least)

        def references() -> Iterator[tuple[str, Job]]:
            for count in reversed(range(len(self.outline.references))):
                outline = dataclasses.replace(self.outline, references=self.outline.references[:count])
                yield f"fewer references ({count})", dataclasses.replace(self, outline=outline)

        def precisions() -> Iterator[tuple[str, Job]]:
            for precision in ("int8", "nvfp4"):
                try:
                    handle = open_transformer(self.transformer.location, precision)
                except KilnError:  # a quantised file has one precision
                    continue
                yield f"precision {precision}", dataclasses.replace(self, transformer=handle)

        batches = ((f"batch_size {n}", asking(batch_size=n)) for n in range(self.request.batch_size - 1, 0, -1))
        return sizes(), batches, references(), precisions()
