"""Train the embedded miniature on drawn shapes: python scripts/train_miniature.py OUTPUT_FOLDER

The text encoder stays random. The latent space is fixed beforehand (the low frequencies of each 16 px patch), so the
VAE's halves and the transformer learn apart from each other, from endless data. The folder holds a draft from
the transformer's 500th step on.
"""

import argparse
import copy
import functools
import itertools
import math
import random
import time
from collections.abc import Callable
from dataclasses import replace
from pathlib import Path
from typing import Any

import torch
import torch.nn.functional as F
from checkpoints import SIGMAS, Parts, Recipe, build
from diffusers import AutoencoderKLMiniMaxH3Image, MiniMaxH3ImageTransformer2DModel
from diffusers.modular_pipelines.minimax_h3_image.before_denoise import (
    build_image_packed_sequence,
    patchify_video_latents,
)
from shapes import COLOURS, EDITS, PROMPTS, SHAPES, SIDE, Scene

MEAN = torch.tensor([0.485, 0.456, 0.406]).view(3, 1, 1)
STD = torch.tensor([0.229, 0.224, 0.225]).view(3, 1, 1)
GRID, VISION_SIDE = SIDE // 16, 64
SPREAD = 0.4  # of the pictures that it draws from text alone
WORDS = [*COLOURS, *SHAPES]
RECIPE = Recipe(
    transformer={"num_attention_heads": 3, "hidden_size": 192, "num_layers": 5, "ffn_dim": 512, "rope_theta": 100.0},
    vae={
        "block_out_channels": (8, 16, 32, 32, 32, 32),
        "norm_num_groups": 1,
        "decoder_attention_head_dim": 64,
        "decoder_ffn_mult": 4,
        "latents_mean": [0.0] * 24,
        "latents_std": [1.0] * 24,
    },
    pipeline={
        "reference_min_short_edge": SIDE,
        "reference_max_short_edge": SIDE,
        "vision_min_short_edge": VISION_SIDE,
        "vision_max_short_edge": VISION_SIDE,
    },
    corpus=[text.format(colour=w, ground=w, shape=w) for text in PROMPTS + EDITS for w in WORDS] + ["Picture 1: "],
    vision_min_pixels=VISION_SIDE**2,
)
_WAVES = [torch.cos((torch.arange(16) + 0.5) * math.pi * k / 16) * (2**0.5 if k else 1) for k in range(3)]
_FILTERS = torch.stack([torch.outer(a, b) for a in _WAVES for b in _WAVES][:8]).repeat(3, 1, 1)[:, None] / 256


def pixels(scenes: list[Scene]) -> torch.Tensor:
    return (torch.stack([scene.render() for scene in scenes]) - MEAN) / STD


def latents(pictures: torch.Tensor) -> torch.Tensor:
    return F.conv2d(pictures, _FILTERS, stride=16, groups=3)


def rows(scenes: list[Scene]) -> torch.Tensor:
    return patchify_video_latents(latents(pixels(scenes))[:, :, None], (1, 2, 2)).view(len(scenes), -1, 96)


class Muon(torch.optim.Optimizer):
    """torch's own Muon always multiplies in bf16, which without bf16 instructions costs more than the whole step."""

    def __init__(self, matrices: list[torch.nn.Parameter]) -> None:
        super().__init__(matrices, {"lr": 0.0})

    @torch.no_grad()
    def step(self, closure: Any = None) -> Any:
        rate = self.param_groups[0]["lr"]
        for weight in self.param_groups[0]["params"]:
            momentum = self.state[weight].setdefault("momentum", torch.zeros_like(weight)).lerp_(weight.grad, 0.05)
            update = weight.grad.lerp(momentum, 0.95)
            tall = weight.shape[0] > weight.shape[1]
            x = (update.T if tall else update) / update.norm().clamp(min=1e-7)
            for _ in range(5):
                gram = x @ x.T
                x = torch.addmm(x, torch.addmm(gram, gram, gram, beta=-4.775, alpha=2.0315), x, beta=3.4445)
            weight.mul_(1 - 0.01 * rate).sub_(x.T if tall else x, alpha=0.2 * max(weight.shape) ** 0.5 * rate)


def fit(name: str, model: torch.nn.Module, steps: int, rate: float, loss_at: Callable[[int], torch.Tensor]) -> None:
    """Muon for the blocks' matrices, AdamW for the rest, with a short warm-up and a linear decay."""
    named = list(model.named_parameters())
    hidden = {n for n, p in named if p.ndim == 2 and "blocks" in n and "adaln" not in n}
    optimisers: list[torch.optim.Optimizer] = [
        torch.optim.AdamW([p for n, p in named if n not in hidden], rate, (0.9, 0.98), weight_decay=0, fused=True)
    ]
    if hidden:
        optimisers.append(Muon([p for n, p in named if n in hidden]))
    started = time.monotonic()
    total = 0.0
    for step in range(steps):
        loss = loss_at(step)
        loss.backward()
        torch.nn.utils.clip_grad_norm_(model.parameters(), 1.0)
        for optimiser in optimisers:
            optimiser.param_groups[0]["lr"] = rate * min((step + 1) / 50, 1, 1.6 * (1 - step / steps))
            optimiser.step()
            optimiser.zero_grad()
        total += loss.item()
        if (step + 1) % 100 == 0:
            print(f"{name} {step + 1}/{steps}: loss {total / 100:.4f}, {time.monotonic() - started:.0f} s", flush=True)
            total = 0.0


def train_vae(vae: Any, rng: random.Random, scale: float) -> None:
    def decoder_loss(_: int) -> torch.Tensor:
        target = pixels([Scene.draw(rng) for _ in range(6)])
        code = latents(target)
        # Noise teaches it to forgive what six steps leave behind.
        code += torch.randn_like(code) * 0.15 * torch.rand(len(code), 1, 1, 1)
        error = vae.decoder(vae.post_quant_conv(code)) - target
        return error.square().mean() + 0.2 * error.abs().mean()

    def encoder_loss(_: int) -> torch.Tensor:
        source = pixels([Scene.draw(rng) for _ in range(2)])
        mean, log_variance = vae.quant_conv(vae.encoder(source[:, :, None]))[:, :, 0].chunk(2, dim=1)
        return F.mse_loss(mean, latents(source)) + 0.001 * (log_variance + 10).square().mean()

    def as_2d(conv: Any) -> Callable[[torch.Tensor], torch.Tensor]:
        def forward(x: torch.Tensor) -> torch.Tensor:
            padded = F.pad(x[:, :, 0], [conv.spatial_padding] * 4, "reflect")
            return F.conv2d(padded, conv.weight[:, :, -1], conv.bias, conv.stride[1:])[:, :, None]

        return forward

    # One frame only meets a causal kernel's last slice.
    for module in vae.encoder.modules():
        if isinstance(module, torch.nn.Conv3d):
            module.forward = as_2d(module)  # type: ignore[method-assign,assignment]
    vae.quant_conv.bias.data[24:] = -10
    fit("decoder", torch.nn.ModuleList([vae.decoder, vae.post_quant_conv]), int(2000 * scale), 3e-3, decoder_loss)
    fit("encoder", torch.nn.ModuleList([vae.encoder, vae.quant_conv]), int(2000 * scale), 3e-3, encoder_loss)


@torch.no_grad()
def encode(parts: Parts, prompts: list[str], scenes: list[Scene] | None = None) -> tuple[torch.Tensor, torch.Tensor]:
    """Embeddings and tags of prompts of one length, each after its own picture if there are scenes."""
    head, vision = "", {}
    if scenes:
        small = F.interpolate(torch.stack([s.render() for s in scenes]), VISION_SIDE, mode="area")
        vision = dict(parts.processor.image_processor(images=list(small), do_rescale=False, return_tensors="pt"))
        head = "Picture 1: <|vision_start|>" + "<|image_pad|>" * (VISION_SIDE // 32) ** 2 + "<|vision_end|>"
    ids = parts.processor.tokenizer([head + prompt for prompt in prompts], add_special_tokens=False)["input_ids"]
    kinds = torch.tensor(parts.processor.create_mm_token_type_ids(ids))
    result = parts.encoder.model(
        input_ids=torch.tensor(ids), mm_token_type_ids=kinds, output_hidden_states=True, **vision
    )
    return result.hidden_states[50], (torch.tensor(ids[0]) < parts.encoder.config.vision_start_token_id).long()


def part_heads(parts: Parts) -> Parts:
    for head in parts.transformer.pdd_proj_out:
        head.weight, head.bias = (torch.nn.Parameter(p.detach().clone()) for p in (head.weight, head.bias))
    return parts


def nearest(scene: Scene, drawn: torch.Tensor) -> Scene:
    """The scene with the place and size of the figure in a picture's rows."""
    means = drawn.view(GRID // 2, GRID // 2, 3, 8, 2, 2)[:, :, :, 0].permute(0, 3, 1, 4, 2).reshape(GRID, GRID, 3)
    ground, colour = ((torch.tensor(COLOURS[n]) - MEAN.flatten()) / STD.flatten() for n in (scene.ground, scene.colour))
    found = F.threshold((means - ground) @ (colour - ground) / (colour - ground).square().sum(), 0.1, 0).clamp(max=1)
    ideal = F.avg_pool2d(scene.cover()[None], 16)[0]
    axis = (torch.arange(GRID) + 0.5) * 16
    grown = float(found.sum() / ideal.sum()) ** 0.5
    x, y = (float(axis @ (found.sum(dim) / found.sum() - ideal.sum(dim) / ideal.sum())) for dim in (0, 1))
    return replace(scene, x=scene.x + x, y=scene.y + y, radius=scene.radius * grown) if 0.7 < grown < 1.4 else scene


class Lessons:
    """The transformer's losses."""

    def __init__(self, parts: Parts, rng: random.Random) -> None:
        self.model, self.rng, self.drawn = parts.transformer, rng, 0
        self.combos = list(itertools.product(SHAPES, COLOURS, COLOURS))
        self.texts = [
            encode(parts, [text.format(shape=s, colour=c, ground=g) for s, c, g in self.combos]) for text in PROMPTS
        ]
        # Each instruction is encoded beside unrelated pictures, so the edit is learned from the reference's latent.
        self.edits = [
            {c: encode(parts, [text.format(colour=c)] * 32, [Scene.draw(rng) for _ in range(32)]) for c in COLOURS}
            for text in EDITS
        ]
        self.corrections: list[Callable[[], torch.Tensor]] = []

    def prompts(self, scenes: list[Scene], editing: bool) -> tuple[torch.Tensor, torch.Tensor]:
        if editing:
            bank = self.rng.choice(self.edits)
            embeds = torch.stack([bank[s.colour][0][self.rng.randrange(32)] for s in scenes])
            tags = bank["red"][1]
        else:
            embeds, tags = self.rng.choice(self.texts)
            embeds = embeds[[self.combos.index((s.shape, s.colour, s.ground)) for s in scenes]]
        # Noise stands in for what nf4 does to the encoder.
        return embeds + 0.15 * embeds.std() * torch.randn_like(embeds), tags

    @functools.cached_property
    def frozen(self) -> Any:
        """Aiming at its own current pictures, the model would drift."""
        return copy.deepcopy(self.model).requires_grad_(False)

    @staticmethod
    def velocity(model: Any, state: torch.Tensor, embeds: torch.Tensor, tags: torch.Tensor, head: int) -> torch.Tensor:
        references = [(GRID, GRID)] if state.shape[1] > (GRID // 2) ** 2 else []
        positions, kinds, image_rows, text_rows, held = build_image_packed_sequence(
            tags, references, GRID, GRID, (1, 2, 2), 0
        )
        times = torch.tensor([1 - SIGMAS[head], 0.999])
        uses = torch.zeros_like(kinds).index_fill_(0, image_rows[:held], 1)
        return model(state, embeds, times, uses, kinds, positions, image_rows, text_rows, head).sample[:, held:]

    def denoise(self, step: int) -> torch.Tensor:
        editing, rng = step % 5 == 4, self.rng
        # While shapes wander widely, their names explain so little of the loss that it learns to ignore them.
        spread = 1.0 if editing else SPREAD * min(0.1 + self.drawn / 1500, 1)
        self.drawn += not editing
        scenes = [Scene.draw(rng, spread) for _ in range(12 if editing else 16)]
        text = self.prompts(scenes, editing)
        head = rng.choice([0, 1, 1, 2, 2, 2, 3, 3, 3, 4, 4, 5, 5])
        clean = rows(scenes)
        noise = torch.randn_like(clean)
        state = torch.lerp(clean, noise, SIGMAS[head])
        if editing:
            source = rows([replace(s, colour=rng.choice([c for c in COLOURS if c != s.ground])) for s in scenes])
            state = torch.cat([source + 0.1 * torch.randn_like(source), state], dim=1)
        return F.mse_loss(self.velocity(self.model, state, *text, head), clean - noise)

    def correct(self, step: int) -> torch.Tensor:
        """Six steps leave a lumpy figure. From each state on its own way there, it learns to aim at a clean one."""
        if step % 5 == 4:
            return self.denoise(step)
        if not self.corrections:
            scenes = [Scene.draw(self.rng, 0) for _ in range(16)]
            text = self.prompts(scenes, False)
            states = [torch.randn_like(rows(scenes))]
            for head, (now, then) in enumerate(itertools.pairwise(SIGMAS)):
                states.append(states[-1] + (now - then) * self.velocity(self.frozen, states[-1], *text, head))
            clean = rows(list(map(nearest, scenes, states[-1])))

            def loss(head: int) -> torch.Tensor:
                return F.mse_loss(
                    self.velocity(self.model, states[head], *text, head), (clean - states[head]) / SIGMAS[head]
                )

            self.corrections = [functools.partial(loss, head) for head in self.rng.sample(range(6), 6)]
        return self.corrections.pop()()


def train_transformer(parts: Parts, lessons: Lessons, scale: float, draft: Callable[[], object]) -> None:
    def denoise(step: int) -> torch.Tensor:
        if step % 500 == 499:
            draft()
        return lessons.denoise(step)

    # The six heads start as one, so that they agree on what the blocks should hand them.
    for head in parts.transformer.pdd_proj_out[1:]:
        head.weight, head.bias = parts.transformer.pdd_proj_out[0].weight, parts.transformer.pdd_proj_out[0].bias
    fit("transformer", parts.transformer, int(4000 * scale), 2e-3, denoise)
    fit("heads", part_heads(parts).transformer, int(200 * scale), 1e-4, denoise)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("folder", type=Path)
    parser.add_argument("--scale", type=float, default=1.0, help="share of the usual number of steps")
    args = parser.parse_args()
    parts = build(RECIPE)
    # These two learn, which goes better from their usual initialisation.
    parts.transformer = MiniMaxH3ImageTransformer2DModel.from_config(parts.transformer.config)
    parts.vae = AutoencoderKLMiniMaxH3Image.from_config(parts.vae.config)
    train_vae(parts.vae, random.Random(0), args.scale)
    torch.manual_seed(0)
    lessons = Lessons(parts, random.Random(2))
    # Saving rounds the weights in place, so drafts are made from a copy.
    train_transformer(parts, lessons, args.scale, lambda: part_heads(copy.deepcopy(parts)).save(args.folder))
    fit("corrections", parts.transformer, int(600 * args.scale), 5e-4, lessons.correct)
    parts.save(args.folder)


if __name__ == "__main__":
    main()
