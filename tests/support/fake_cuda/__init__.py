"""A GPU without the hardware. `install` changes the whole process for good, so it runs in a process of its own.

Stood in: the driver (properties, memory, streams, events), the disk's large reads, and kernels that only a GPU can run.
"""

import concurrent.futures.thread
import functools
from dataclasses import dataclass
from types import SimpleNamespace

import psutil
import torch
from torch._subclasses import fake_tensor
from torch.utils._pytree import tree_map_only

from . import costs
from .recorder import Gpu

GB = 10**9


@dataclass(frozen=True)
class Card:
    name: str
    capability: tuple
    memory: int
    integrated: bool
    ram: int = 128 * GB


GB10 = Card("NVIDIA GB10", (12, 1), 115 * GB, True)
SMALL_CARD = Card("a 12 GB card", (8, 9), 11 * GB, False, ram=64 * GB)


def install(pack, card=GB10):
    """`pack` is the name under which the pack was imported. Set the result's `card` to change cards."""
    gpu = Gpu(card.memory)
    gpu.card = card
    with gpu.fake:  # this replaces CUDA's device guard
        pass
    _driver(gpu)
    _kernels(gpu, functools.partial(__import__, fromlist=["_"]), pack)
    run = concurrent.futures.thread._WorkItem.run

    def run_on_any_thread(item):
        with gpu.active():
            run(item)

    concurrent.futures.thread._WorkItem.run = run_on_any_thread
    return gpu


def _driver(gpu):
    queues, memory = gpu.queues, psutil.virtual_memory()

    def counted(name, action=lambda: None):
        return lambda *_, **__: (gpu.events.update([name]), action())[1]

    def synchronize(device=None):
        gpu.waited("synchronize")
        for stream in queues.all:
            stream.synchronize()

    def properties(device=None):
        card = gpu.card
        sizes = {
            "total_memory": card.memory,
            "multi_processor_count": 48,
            "major": card.capability[0],
            "minor": card.capability[1],
        }
        return SimpleNamespace(name=card.name, is_integrated=card.integrated, uuid="fake", **sizes)

    def ram():
        available = gpu.card.memory - gpu.reserved if gpu.card.integrated else gpu.card.ram * 9 // 10
        return memory._replace(total=gpu.card.ram, available=available, free=available)

    generator = torch.Generator

    class CpuGenerator(generator):
        def __new__(cls, device="cpu"):
            return generator("cpu")

    pinning = SimpleNamespace(cudaHostRegister=counted("pin", int), cudaHostUnregister=counted("unpin"))
    stand_ins = {
        "_lazy_init": lambda: None,
        "is_initialized": lambda: True,
        "device_count": lambda: 2,
        "current_device": lambda: queues.device,
        "set_device": queues.select,
        "device": queues.selecting,
        "current_stream": queues.current,
        "default_stream": queues.default,
        "Stream": queues.new,
        "stream": queues.using,
        "synchronize": synchronize,
        "is_current_stream_capturing": lambda: False,
        "get_device_properties": properties,
        "get_device_name": lambda device=None: gpu.card.name,
        "get_device_capability": lambda device=None: gpu.card.capability,
        "memory_allocated": lambda device=None: gpu.allocated,
        "memory_reserved": lambda device=None: gpu.reserved,
        "memory_stats": lambda device=None: {
            "active_bytes.all.current": gpu.allocated,
            "reserved_bytes.all.current": gpu.reserved,
        },
        "mem_get_info": lambda device=None: (gpu.card.memory - gpu.reserved, gpu.card.memory),
        "empty_cache": counted("empty_cache", lambda: setattr(gpu, "reserved", gpu.allocated)),
        "reset_peak_memory_stats": counted("reset_peak_memory_stats"),
        "cudart": lambda: pinning,
    }
    vars(torch.cuda).update(stand_ins)
    fake_tensor.init_gpu_context = lambda device: None
    fake_tensor.FakeTensor.record_stream = lambda tensor, stream: gpu.allocation(tensor).recorded.add(stream)
    tensor = torch.tensor  # it would read a list's tensors behind the dispatch mode's back
    torch.tensor = lambda data, **options: tensor(
        tree_map_only(fake_tensor.FakeTensor, lambda t: t.tolist(), data), **options
    )
    torch.Generator, psutil.virtual_memory = CpuGenerator, ram


def _kernels(gpu, module, pack):
    import comfy_kitchen

    reader, budget = module(f"{pack}.loaders.safetensors.reader"), module(f"{pack}.memory.budget")
    fill = reader._fill
    reader._fill = lambda file, start, view, needed: None if needed > 2**20 else fill(file, start, view, needed)
    reader.CHUNK, reader.SERIAL, reader._local = 2**28, 2**28, type(reader._local)()
    budget._cgroup_limits = lambda: ()

    def seconds(work, device):
        started = gpu.clock
        work()
        return gpu.clock - started

    for name in ("probes", "trial"):
        module(f"{pack}.engine.kernels.{name}").seconds = seconds

    # Inductor makes about one kernel of each of these functions; tests/gpu/test_sm121.py builds the real ones.
    def compiled(function):
        def run(*args):
            if function.__name__.endswith("activated"):  # a group norm reads its input twice
                args[0].sum((2, 3))
            return gpu.kernel(function.__name__, function)(*args)

        return run

    def triton_matmul(x, w, out, low, up, gates, *others):
        total = sum(tensor.sum() for tensor in (x, w, low, up, *others) if tensor is not None)
        if gates is None:
            out.copy_(total)
        else:
            out.add_(total)

    def triton_work(x, w, out, low, *_):
        work = costs.Arithmetic.at(costs.TRITON_RATES[w.dtype], 2 * len(x) * w.numel())
        if low is not None:
            work += costs.Arithmetic.at(costs.TRITON_RATES[low.dtype], 2 * low.numel() * len(w))
        return work

    def launch(programs, tiling, arguments):
        if not arguments["rank"]:
            arguments = arguments | {"low": None, "up": None}
        names = "x", "w", "out", "low", "up", "gates", "x_scale", "w_scale", "cos", "sin"
        gpu.kernel("triton matmul", triton_matmul, triton_work)(*(arguments[name] for name in names))

    module(f"{pack}.engine.kernels.compiler").compiled = compiled
    module(f"{pack}.engine.kernels.triton_linear").launch = launch

    def packed(data, quant_state, **_):
        """A FakeTensor cannot become another subclass."""
        weight = torch.nn.Parameter(data, requires_grad=False)
        weight.quant_state = quant_state
        return weight

    module("bitsandbytes.nn").Params4bit = packed

    def quantise(x, swiglu=False, dtype=torch.int8, packed=1):
        return x[:, : x.shape[1] // (1 + swiglu) // packed].to(dtype) + x.sum(1, keepdim=True).to(dtype)

    def matmul(codes, weight, dtype):
        if dtype == torch.uint8:
            return costs.nvfp4_matmul(len(codes), (len(weight), 2 * codes.shape[1]))
        return costs.Arithmetic.at(costs.VENDOR_RATES[dtype], 2 * codes.numel() * len(weight))

    gemm = gpu.kernel(
        "kitchen matmul", lambda x, weight, _: (x.sum(1, keepdim=True) + weight.sum(1)).bfloat16(), matmul
    )
    quantiser = gpu.kernel("kitchen quantise", quantise)

    def int8_linear(x, weight, *_, input_act=None, **__):
        return gemm(quantiser(x, input_act == "swiglu"), weight, torch.int8)

    def rms_rope(q, k, table, *norms, **_):
        for part, norm in zip((q, k), norms, strict=True):
            part.mul_(norm).mul_(table[..., :1, 0, 0])

    comfy_kitchen.int8_linear = comfy_kitchen.w4a8_int8_linear = int8_linear
    comfy_kitchen.quantize_nvfp4 = lambda x, scale, **_: (quantiser(x, False, torch.uint8, 2), scale)
    comfy_kitchen.scaled_mm_nvfp4 = lambda codes, weight, *_: gemm(codes, weight, torch.uint8)
    comfy_kitchen.rms_rope_split_half_ = gpu.kernel("kitchen rms_rope", rms_rope)
