"""Stand-ins for the disk's large reads, and for GPU kernels. Each touches the memory that the real one does."""

import functools

import torch

from . import costs


def stand_in(gpu, module):
    """`module` imports a module of the pack."""
    _disk(module("loaders.safetensors.reader"))
    module("memory.budget")._cgroup_limits = lambda: ()
    module("engine.kernels.table").kitchen_runs_on_cuda = lambda: True
    _bitsandbytes()
    _kitchen(gpu)

    def seconds(work, device):
        started = gpu.clock
        work()
        return gpu.clock - started

    module("engine.kernels.probes").seconds = seconds


def _disk(reader):
    fill = reader._fill
    reader._fill = lambda file, start, view, needed: None if needed > 2**20 else fill(file, start, view, needed)
    reader.CHUNK = reader.SERIAL = 2**28
    reader._local = type(reader._local)()


def _bitsandbytes():
    import bitsandbytes.nn

    def packed(data, quant_state, **_):
        """A FakeTensor cannot become another subclass."""
        weight = torch.nn.Parameter(data, requires_grad=False)
        weight.quant_state = quant_state
        return weight

    bitsandbytes.nn.Params4bit = packed


def _read_all(*tensors):
    return sum(tensor.sum() for tensor in tensors if tensor is not None)


def _kitchen(gpu):
    import comfy_kitchen

    @functools.partial(gpu.kernel, "kitchen quantise")
    def quantise(x, columns, dtype):
        return x[:, :columns].to(dtype) + _read_all(x).to(dtype)

    def product(codes, weight, *scales):
        return (codes.sum(1, keepdim=True) + weight.sum(1) + _read_all(*scales)).bfloat16()

    def int8_work(codes, weight):
        return costs.Arithmetic.at(costs.VENDOR_RATES[torch.int8], 2 * codes.numel() * len(weight))

    def nvfp4_work(codes, weight, *scales):
        return costs.nvfp4_matmul(len(codes), (len(weight), 2 * codes.shape[1]))

    def int8_linear(x, weight, *_, input_act=None, **__):
        columns = x.shape[1] // 2 if input_act == "swiglu" else x.shape[1]
        return gpu.kernel("kitchen int8 matmul", product, int8_work)(quantise(x, columns, torch.int8), weight)

    def quantize_nvfp4(x, scale, **_):
        """Two codes to a byte, and a byte of scale for each 16."""
        codes = x.shape[1] // 2
        both = quantise(x, codes + x.shape[1] // 16, torch.uint8)
        return both[:, :codes], both[:, codes:]

    def scaled_mm_nvfp4(codes, weight, scale, weight_scale, blocks, weight_blocks, **_):
        matmul = gpu.kernel("kitchen nvfp4 matmul", product, nvfp4_work)
        return matmul(codes, weight, blocks, weight_blocks.view(torch.uint8))

    def rms_rope(q, k, table, *norms, **_):
        for part, norm in zip((q, k), norms, strict=True):
            part.mul_(norm).mul_(table[..., :1, 0, 0])

    comfy_kitchen.int8_linear = comfy_kitchen.w4a8_int8_linear = int8_linear
    comfy_kitchen.quantize_nvfp4 = quantize_nvfp4
    comfy_kitchen.scaled_mm_nvfp4 = scaled_mm_nvfp4
    comfy_kitchen.rms_rope_split_half_ = gpu.kernel("kitchen rms_rope", rms_rope)


def triton_matmul(gpu, arguments):
    def run(x, w, out, low, up, gates, *others):
        total = _read_all(x, w, low, up, *others)
        if gates is None:
            out.copy_(total)
        else:
            out.add_(total)

    def work(x, w, out, low, *_):
        total = costs.Arithmetic.at(costs.TRITON_RATES[w.dtype], 2 * len(x) * w.numel())
        if low is not None:
            total += costs.Arithmetic.at(costs.TRITON_RATES[low.dtype], 2 * low.numel() * len(w))
        return total

    if not arguments["rank"]:
        arguments = arguments | {"low": None, "up": None}
    names = "x", "w", "out", "low", "up", "gates", "x_scale", "w_scale", "cos", "sin"
    gpu.kernel("triton matmul", run, work)(*(arguments[name] for name in names))


def triton_quantise(gpu, arguments):
    def run(codes, scales, *inputs):
        total = _read_all(*inputs)
        codes.copy_(total)
        scales.copy_(total)

    names = "codes", "scales", "x", "norm", "modulation", "kinds"
    gpu.kernel("triton quantise", run)(*(arguments[name] for name in names))
