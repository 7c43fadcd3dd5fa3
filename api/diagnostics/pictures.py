"""The whole picture by stage, for `h3-kiln bench --picture`: from a new prompt to a PNG, with the weights loaded."""

import dataclasses
import time
from collections.abc import Callable, Iterator, Mapping
from typing import Any

import torch
from PIL import Image

from ...engine.adapters import Branch, LowRank
from ...engine.kernels.probes import RandomTensors
from ...engine.kernels.trial import LORA_RANK
from ...engine.progress import Progress
from ...engine.weights import Block, Tensors, TransformerConfig, Weights
from ...loaders.comfyui import locate
from ...loaders.component import Component, Tick, Unit
from ...pipeline.executor import LocalExecutor
from ...pipeline.pictures import outputs
from ...pipeline.planning import Planner
from ...pipeline.request import random_seed
from ..fields import request_from
from ..models import Models

PEERS = """\
Other people's published times on a GB10 at 2048x2048, each with its prompt already encoded:
  mmh3, int8: 9.3 s, and 6.0 s with three drafts
  SGLang, bf16: 16.2 s, and 25.1 s for an edit; MXFP8 with FP8 attention: 11.0 s"""


class _RandomLora:
    """On every layer. All blocks share its matrices, which changes no time."""

    strength, few_step, rank, plain = 0.01, None, 3 * LORA_RANK, True

    def __init__(self, config: TransformerConfig) -> None:
        shapes = {f"{part}.down": (LORA_RANK, columns) for part, (_, columns) in config.part_shapes.items()}
        shapes |= {f"{part}.up": (rows, LORA_RANK) for part, (rows, _) in config.part_shapes.items()}

        def make(device: torch.device, tick: Tick) -> Tensors:
            return {name: RandomTensors(device).normal(*shape, std=0.02) for name, shape in shapes.items()}

        unit, self._parts = Unit(sum(2 * a * b for a, b in shapes.values()), make), list(config.part_shapes)
        self.component = Component("lora", "random", "bf16", (), {"matrices": unit}, repr(config))

    def branches(self, weights: Weights, unit: str, block: Block) -> Iterator[tuple[str, Branch]]:
        own = weights.get("matrices")
        return ((part, LowRank(own[f"{part}.down"], own[f"{part}.up"], self.strength)) for part in self._parts)


def measure(
    wanted: Mapping[str, Any], device: torch.device, size: str, rounds: int, say: Callable[[str], None]
) -> dict[str, dict[str, float]]:
    """For each case, the seconds of its quickest run by stage."""
    plain = Models.choose(**wanted).open(locate)
    model = dataclasses.replace(
        plain.transformer, adapters=(*plain.transformer.adapters, _RandomLora(plain.transformer.config))
    )

    def once(case: str) -> dict[str, float]:
        # A prompt and a picture that no cache knows.
        fields = {"prompt": f"a red circle, number {random_seed()}", "size": size, "min_canvas": 32}
        request = request_from(fields | {"draft_steps": 3 * (case == "3 drafts")}, say)
        if case == "edit":
            request = request.replace(images=(Image.effect_noise(request.size(None), 40).convert("RGB"),))
        handles, started = (
            dataclasses.replace(plain, transformer=model) if case == "LoRA" else plain,
            time.perf_counter(),
        )
        (result,) = LocalExecutor(device).run([Planner()(handles, request)], Progress())
        made = time.perf_counter()
        outputs.encode(result.images[0])
        return result.seconds | {"PNG": time.perf_counter() - made, "whole": time.perf_counter() - started}

    found = {}
    for case in ("plain", "3 drafts", "LoRA", "edit"):
        say(f"Timing the picture: {case}")
        found[case] = min([once(case) for _ in range(1 + rounds)][1:], key=lambda seconds: seconds["whole"])
    return found
