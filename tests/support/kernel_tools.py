"""What the kernel tests share between the CPU and the GPU."""

import itertools
from dataclasses import replace

import torch

from h3_kiln.engine.adapters import LowRank
from h3_kiln.engine.blocks.stock_block import StockBlocks
from h3_kiln.engine.formats import to_matrix
from h3_kiln.engine.formats.base import Scaled
from h3_kiln.engine.kernels.probes import RandomTensors
from h3_kiln.engine.size import Size
from h3_kiln.engine.weights import TransformerConfig

CPU = torch.device("cpu")
TINY = TransformerConfig(
    64, 2, 64, 128, num_layers=1, num_refiner_layers=1, in_channels=24, text_dim=64, rope_freq_dim=8
)
PARTS = ("q", "k", "v", "out", "value", "gate", "down")
# One linear layer on Gaussian data: weights alone, and weights with activations.
ERRORS = {"int8": (0.009, 0.0125), "fp8": (0.027, 0.037), "nvfp4": (0.095, 0.134)}
# One block against diffusers' on the same weights, by the format of its activations.
BLOCK_BOUNDS = {"bf16": 0.03, "int8": 0.05, "fp8": 0.12, "nvfp4": 0.4}
LOSSY_ATTENTION_BOUND = 0.12

quantised = to_matrix


def project(kernels, x, matrix):
    return kernels.project(Scaled(x), matrix).plain()


class Scene:
    """A random block and an edit's layout, with what diffusers makes of them."""

    def __init__(self, precision="bf16", config=TINY, device=CPU, side=6, text=5, adapted=(), seed=0):
        self.config = config
        make = RandomTensors(device, seed)
        self.layout = make.layout(config, text, Size(side, side), Size(3, 2))
        self.modulation = make.modulation(config)
        self.x = make.normal(self.layout.rows, config.hidden_size, std=0.1)
        block = make.block(config, precision)
        branches = {}
        for part in adapted:
            rows, columns = config.part_shapes[part]
            branches[part] = [
                LowRank(make.normal(rank, columns, std=columns**-0.5), make.normal(rows, rank, std=rank**-0.5), scale)
                for rank, scale in ((4, 0.8), (3, -0.5))
            ]
        self.block = replace(block, branches=branches)

    def run(self, runner, last=False):
        return runner(self.x.clone(), self.block, self.modulation, last)

    def expected(self):
        return self.run(StockBlocks(self.config, self.layout))


def peak_bytes(work):
    """The most that torch's CPU allocator holds during `work`, beyond what it held before."""
    with torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.CPU], profile_memory=True) as profile:
        work()
    events = [event for event in profile.profiler.kineto_results.events() if event.name() == "[memory]"]
    return max(itertools.accumulate(event.nbytes() for event in sorted(events, key=lambda event: event.start_ns())))


def use_portable_matmuls(monkeypatch):
    """torch's own 8-bit matmuls for oneDNN's, which on some CPUs saturate (int8) or are missing or slow (fp8)."""

    def without_onednn(matmul):
        def call(*arguments, **options):
            torch.backends.mkldnn.enabled = False
            try:
                return matmul(*arguments, **options)
            finally:
                torch.backends.mkldnn.enabled = True

        return call

    for name in ("_int_mm", "_scaled_mm"):
        monkeypatch.setattr(torch, name, without_onednn(getattr(torch, name)))


def use_decoded_nvfp4_matmul(monkeypatch):
    """A CPU has no 4-bit matmul, so comfy-kitchen's own decoder stands in for that one instruction."""
    import comfy_kitchen

    def matmul(a, b, scale_a, scale_b, blocks_a, blocks_b, alpha=None):
        left = comfy_kitchen.dequantize_nvfp4(a, torch.ones(()), blocks_a, torch.float32)
        right = comfy_kitchen.dequantize_nvfp4(b, torch.ones(()), blocks_b, torch.float32)
        return (left @ right.T * (scale_a * scale_b if alpha is None else alpha)).bfloat16()

    monkeypatch.setattr(comfy_kitchen, "scaled_mm_nvfp4", matmul)
