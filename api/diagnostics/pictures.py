"""The whole picture by stage, for `h3-kiln bench --picture`: from a new prompt to a PNG, with the weights loaded."""

import dataclasses
import math
import time
from collections.abc import Callable, Iterator, Mapping

import torch
from PIL import Image

from ...engine.adapters import Branch, LowRank
from ...engine.kernels.probes import RandomTensors
from ...engine.kernels.trial import LORA_RANK
from ...engine.progress import Progress
from ...engine.weights import Block, Tensors, TransformerConfig, Weights
from ...loaders.comfyui import locate
from ...loaders.component import Component, Tick, Unit
from ...loaders.handles import Handles
from ...pipeline.executor import LocalExecutor
from ...pipeline.pictures import outputs
from ...pipeline.pictures.photo import Photo
from ...pipeline.planning import Planner
from ...pipeline.request import Request, random_seed
from ..fields import request_from
from ..models import Models

PEERS = """\
Other people's published times on a GB10 at 2048x2048, each with its prompt already encoded:
  mmh3 (a Rust engine for this model), int8: 9.3 s, and 6.0 s with three drafts
  SGLang, bf16: 16.2 s, and 25.1 s for an edit; MXFP8 with FP8 attention: 11.0 s"""
CASES = ("plain", "3 drafts", "LoRA", "edit")


class _RandomLora:
    """On every layer. All blocks share its matrices, which changes no time."""

    strength = 0.01
    qkv_order = "auto"
    few_step = None
    rank = 3 * LORA_RANK
    plain = True

    def __init__(self, config: TransformerConfig) -> None:
        shapes = {}
        for part, (rows, columns) in config.part_shapes.items():
            shapes[f"{part}.down"] = (LORA_RANK, columns)
            shapes[f"{part}.up"] = (rows, LORA_RANK)

        def make(device: torch.device, tick: Tick) -> Tensors:
            return {name: RandomTensors(device).normal(*shape, std=0.02) for name, shape in shapes.items()}

        nbytes = sum(math.prod(shape) * torch.bfloat16.itemsize for shape in shapes.values())
        self.component = Component("lora", "random", "bf16", (), {"matrices": Unit(nbytes, make)}, repr(config))
        self._parts = list(config.part_shapes)

    def branches(self, weights: Weights, unit: str, block: Block) -> Iterator[tuple[str, Branch]]:
        own = weights.get("matrices")
        return ((part, LowRank(own[f"{part}.down"], own[f"{part}.up"], self.strength)) for part in self._parts)


def _request(case: str, size: str, say: Callable[[str], None]) -> Request:
    """With a prompt and a picture that no cache knows."""
    request = request_from({"prompt": f"a red circle, number {random_seed()}", "size": size, "min_canvas": 32}, say)
    if case == "3 drafts":
        return request.replace(draft_steps=3)
    if case == "edit":
        return request.replace(images=(Image.effect_noise(request.size(None), 40).convert("RGB"),))
    return request


def _seconds(handles: Handles, request: Request, device: torch.device) -> dict[str, float]:
    started = time.perf_counter()
    (result,) = LocalExecutor(device).run(Planner().plan(handles, request).jobs, Progress())
    made = time.perf_counter()
    outputs.write(Photo.of(result.pixels[0]))
    written = time.perf_counter()
    return result.seconds | {"PNG": written - made, "whole": written - started}


def measure(
    wanted: Mapping[str, object], device: torch.device, size: str, rounds: int, say: Callable[[str], None]
) -> dict[str, dict[str, float]]:
    """For each case, the seconds of its quickest run by stage."""
    plain = Models.choose(**wanted).open(locate)
    adapters = (*plain.transformer.adapters, _RandomLora(plain.transformer.config))
    adapted = dataclasses.replace(plain, transformer=dataclasses.replace(plain.transformer, adapters=adapters))
    found = {}
    for case in CASES:
        say(f"Timing the picture: {case}")
        handles = adapted if case == "LoRA" else plain
        _seconds(handles, _request(case, size, say), device)  # it loads the weights and checks the kernels
        runs = [_seconds(handles, _request(case, size, say), device) for _ in range(rounds)]
        found[case] = min(runs, key=lambda seconds: seconds["whole"])
    return found
