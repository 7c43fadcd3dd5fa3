"""Builds the block's Triton kernels for a GB10 with no GPU present: python sm121.py PRECISION...

Inductor generates them from fake CUDA tensors at the released widths, and Triton compiles for a named target.
"""

import functools
import json
import sys
from dataclasses import replace
from types import SimpleNamespace

import conftest  # noqa: F401 (it loads the pack)
import torch
import triton
from torch._inductor import async_compile, codecache, compile_fx, config
from torch._inductor.runtime import triton_helpers
from torch._inductor.runtime.hints import DeviceProperties
from torch._subclasses import fake_tensor
from triton.backends.compiler import GPUTarget

from h3_kiln.engine.adapters import LowRank
from h3_kiln.engine.blocks.fast_block import FastBlocks
from h3_kiln.engine.formats import FORMATS, matrix_from
from h3_kiln.engine.kernels import triton_linear, vae_ops
from h3_kiln.engine.kernels.kernel_set import KernelSet
from h3_kiln.engine.layout import Layout
from h3_kiln.engine.weights import RELEASED, Block, Dense

TARGET, ROWS = GPUTarget("cuda", 121, 32), 4296
built = {}


def build(name, kernel, signature, constants, aligned=None, **options):
    compiled = triton.compile(triton.compiler.ASTSource(kernel, signature, constants, aligned), TARGET, options)
    assert ".target sm_121" in compiled.asm["ptx"]
    built[f"{len(built)} {name}"] = {"cubin": len(compiled.asm["cubin"]), "shared": compiled.metadata.shared}


def build_inductors(self, name, source, device_str="cuda"):
    tuner = getattr(codecache.PyCodeCache.load(source), name)
    chosen, meta = tuner.configs[0], tuner.triton_meta
    build(name, tuner.fn, meta["signature"], meta["constants"] | chosen.kwargs, num_warps=chosen.num_warps)


def build_ours(programs, tiling, arguments):
    """The matmul has tests of its own."""


def stand_in_for_the_driver():
    gb10 = SimpleNamespace(
        name="GB10", major=12, minor=1, multi_processor_count=48, gcnArchName="", total_memory=128 * 10**9
    )
    vars(gb10).update(
        regs_per_multiprocessor=65536, max_threads_per_multi_processor=1536, warp_size=32, max_threads_per_block=1024
    )
    torch.cuda.get_device_properties = torch.cuda._get_device_properties = lambda device=None: gb10
    torch.cuda.get_device_capability = lambda device=None: (12, 1)
    torch.cuda.device_count, torch.cuda.is_bf16_supported = lambda: 1, lambda **_: True
    compile_fx._check_triton_bf16_support = lambda graph: None
    torch.cuda._lazy_init = lambda: None
    torch.cuda.current_device = lambda: 0
    DeviceProperties.create = classmethod(lambda cls, device: cls("cuda", 0, 48, 121, 12, 65536, 1536, 1024, 32))
    fake_tensor.init_gpu_context = lambda device: None
    for module in [module for name, module in sys.modules.items() if name.startswith("torch.") and module]:
        for name, value in (("has_triton", True), ("triton_hash_with_backend", "sm_121")):
            if name in vars(module):
                setattr(module, name, lambda value=value: value)
    triton_helpers.set_driver_to_gpu = lambda: None
    async_compile.AsyncCompile.triton, triton_linear.launch = build_inductors, build_ours
    config.compile_threads, config.force_disable_caches = 1, True


def generate_only(graph, inputs, options):
    compile_fx.compile_fx(graph, inputs, config_patches=options)
    return graph


def run(precision):
    def empty(*shape, dtype=torch.bfloat16):
        return torch.empty(shape, dtype=dtype, device="cuda:0")

    def matrix(shape):
        if precision == "bf16":
            return Dense(empty(*shape))
        form = FORMATS[precision]
        return matrix_from(
            {name: empty(*size, dtype=dtype) for name, (size, dtype) in form.storage(*shape).items()},
            form.marker(shape[1]) | {"convrot": False},
        )

    c = RELEASED
    norms = (empty(size) for size in (c.hidden_size,) * 2 + (c.attention_head_dim,) * 2)
    block = Block(*norms, *map(matrix, c.matrix_shapes), gate_first=precision != "bf16")
    tables = (empty(ROWS, 96, dtype=torch.float32) for _ in range(2))
    layout = Layout(*tables, empty(ROWS, dtype=torch.int64), ((0, ROWS, 0),), 200, 200)
    kernels = KernelSet(pointwise="compiled", matmul="torch", precision=precision, device="cuda")
    lora = {part: [LowRank(empty(32, k), empty(n, 32), 1.0)] for part, (n, k) in c.part_shapes.items()}
    for epilogue, branches in (("separate", {}), ("triton", lora if precision == "fp8" else {})):
        blocks = FastBlocks(c, layout, kernels.using("epilogue", epilogue), lambda q, k, v: torch.empty_like(q))
        blocks(empty(ROWS, c.hidden_size), replace(block, branches=branches), empty(3, 6, c.hidden_size), False)


def run_vae():
    call, empty = vae_ops.runner("compiled"), functools.partial(torch.empty, dtype=torch.bfloat16, device="cuda:0")
    x, wide, channels = empty(8, 261, 1024), empty(1024).float(), empty(128).half()
    call(vae_ops.add_norm, x.float(), x, empty(1024), wide, wide, 1e-5)
    call(vae_ops.rotated, x, empty(1024), empty(261, 24), empty(261, 24), 16, 1e-5)
    call(vae_ops.gated, empty(8, 261, 8192), empty(8192))
    tile = empty(8, 128, 256, 256, dtype=torch.float16, memory_format=torch.channels_last)
    call(vae_ops.activated, tile, channels, 32, channels, channels, 1e-6, "reflect")
    call(vae_ops.add_activated, tile, tile.clone(), channels, 32, channels, channels, 1e-6, "reflect")


if __name__ == "__main__":
    real = torch.compile
    torch.compile = lambda function, **settings: real(function, backend=generate_only, **settings)
    with fake_tensor.FakeTensorMode(allow_non_fake_inputs=True), torch.inference_mode():
        stand_in_for_the_driver()
        for precision in sys.argv[1:]:
            run(precision)
        run_vae()
    print(json.dumps(built))
