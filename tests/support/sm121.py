"""Builds all that the kernel checks would compile on a GB10, with no GPU present. Call it in a process of its own.

Inductor generates Triton source from the fake GPU's graphs at the released widths, and Triton compiles for sm_121.
"""

import functools
import os
import resource
import sys
import tempfile
from dataclasses import dataclass

import full_size
import rehearsing
import torch
from diffusers import AutoencoderKLMiniMaxH3Image
from fake_cuda.triton_target import build
from torch._inductor import async_compile, codecache, compile_fx, config
from torch._inductor.runtime import triton_helpers
from torch._inductor.runtime.hints import DeviceProperties
from triton.compiler import ASTSource

from h3_kiln.engine.progress import Progress
from h3_kiln.engine.weights import RELEASED
from h3_kiln.memory.kernel_cache import choose_kernels


@dataclass
class Compilation:
    kernels: dict  # the choice
    notes: tuple  # on candidates that failed
    graphs: int
    shared_bytes: dict  # of each Triton kernel, Inductor's and the pack's own
    cpu_seconds: float


class Builder:
    def __init__(self):
        self.graphs = 0
        self.shared_bytes = {}

    def graph(self, graph, inputs, options):
        self.graphs += 1
        async_compile.AsyncCompile.triton = self._generated
        compile_fx.compile_fx(graph, inputs, config_patches=options)

    def _generated(self, name, source, device_str="cuda"):
        tuner = getattr(codecache.PyCodeCache.load(source), name)
        chosen, meta = tuner.configs[0], tuner.triton_meta
        source = ASTSource(tuner.fn, meta["signature"], meta["constants"] | chosen.kwargs)
        self.kernel(name, source, {"num_warps": chosen.num_warps})

    def kernel(self, name, source, options):
        self.shared_bytes[f"{len(self.shared_bytes)} {name}"] = build(source, options).metadata.shared


@functools.cache
def _stand_in_for_the_driver():
    compile_fx._check_triton_bf16_support = lambda graph: None
    DeviceProperties.create = classmethod(lambda cls, device: cls("cuda", 0, 48, 121, 12, 65536, 1536, 1024, 32))
    for module in [module for name, module in sys.modules.items() if name.startswith("torch.") and module]:
        for name, value in (("has_triton", True), ("triton_hash_with_backend", "sm_121")):
            if name in vars(module):
                setattr(module, name, lambda value=value: value)
    triton_helpers.set_driver_to_gpu = lambda: None
    config.compile_threads = 1
    config.force_disable_caches = True


def _cpu_seconds():
    """With those of ptxas."""
    usages = map(resource.getrusage, (resource.RUSAGE_SELF, resource.RUSAGE_CHILDREN))
    return sum(usage.ru_utime + usage.ru_stime for usage in usages)


def compile_for(precision, lora=False):
    """What an earlier call has built is not built again."""
    gpu = rehearsing.gpu()
    _stand_in_for_the_driver()
    gpu.builder = builder = Builder()
    with torch.device("meta"):
        vae = AutoencoderKLMiniMaxH3Image(**full_size.VAE).config
    started = _cpu_seconds()
    with tempfile.TemporaryDirectory() as cache, gpu.active():
        os.environ["H3_KILN_CACHE_DIR"] = cache
        kernels = choose_kernels(torch.device("cuda", 0), RELEASED, precision, "exact", Progress(), lora=lora, vae=vae)
    seconds = _cpu_seconds() - started
    return Compilation(kernels.describe(), kernels.notes, builder.graphs, builder.shared_bytes, seconds)
