"""The second set of weights that `nvfp4_steps` runs on: each block's qkv, out and up in nvfp4."""

import math
from typing import cast

import torch

from ...engine.blocks.nvfp4_pass import Nvfp4Matrices
from ...engine.formats import Nvfp4, matrix_from
from ...engine.formats.base import scratch_bytes
from ...engine.weights import Block, Tensors, TransformerConfig
from ..component import Component, Tick, Unit
from ..handles import TransformerHandle
from ..open import open_transformer
from .blocks import leaves

KIND = "nvfp4 weights"
MATRICES = ("qkv", "out", "up")


def nvfp4_weights(handle: TransformerHandle) -> Component:
    """They are made from the weights as the files store them, so every `precision` shares one set."""
    stored = open_transformer(handle.location).component
    units = {name: _unit(stored.units[name], handle.config) for name in handle.config.block_units}
    return Component(KIND, stored.model, Nvfp4.format, stored.files, units)


def _unit(stored: Unit, config: TransformerConfig) -> Unit:
    def prepare(device: torch.device, tick: Tick) -> Tensors:
        block = cast(Block, stored.assemble(stored.read(device, tick)))
        tensors = {}
        for name in MATRICES:
            tick()
            for leaf, tensor in Nvfp4.quantise(_dense(block, name)).items():
                tensors[f"{name}.{leaf}"] = tensor
        return tensors

    shapes = config.matrix_shapes[: len(MATRICES)]
    # The stored block, a matrix decoded and the same reordered, and the temporaries of decoding or quantising.
    scratch = stored.nbytes + stored.scratch + 4 * max(map(math.prod, shapes)) + max(map(scratch_bytes, shapes))
    return Unit(sum(map(Nvfp4.nbytes, shapes)), prepare, _assemble, scratch, prepared=True)


def _dense(block: Block, name: str) -> torch.Tensor:
    """That matrix in bf16, with the gate's rows first."""
    weight = getattr(block, name).dense()
    if name == "up" and not block.gate_first:
        return weight.roll(len(weight) // 2, dims=0)
    return weight


def _assemble(tensors: Tensors) -> Nvfp4Matrices:
    marker = {"format": Nvfp4.stored_as}
    qkv, out, up = (matrix_from(leaves(tensors, f"{name}."), marker) for name in MATRICES)
    return Nvfp4Matrices(qkv, out, up)
