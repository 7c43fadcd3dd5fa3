"""Stand-ins for what torch asks CUDA's driver: properties, memory, streams and events."""

from types import SimpleNamespace

import psutil
import torch
from torch._subclasses import fake_tensor
from torch.utils._pytree import tree_map_only


def stand_in(gpu):
    queues, memory = gpu.queues, psutil.virtual_memory()

    def counted(name, action=lambda: None):
        def call(*_, **__):
            gpu.events[name] += 1
            return action()

        return call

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
            "regs_per_multiprocessor": 65536,
            "max_threads_per_multi_processor": 1536,
            "max_threads_per_block": 1024,
            "warp_size": 32,
            "gcnArchName": "",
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
        "_get_device_properties": properties,
        "is_bf16_supported": lambda **_: True,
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
