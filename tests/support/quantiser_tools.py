"""The pack's Triton quantiser without a GPU. All but `spills` need a process that has TRITON_INTERPRET=1."""

import re
import subprocess
import tempfile
from unittest import mock

import torch
from kernel_tools import CPU

from h3_kiln.engine.formats.base import rotate
from h3_kiln.engine.kernels.pointwise import Eager
from h3_kiln.engine.kernels.probes import RandomTensors


def against_three_passes(width, modulated):
    """The largest difference of a code, the share of codes that differ, and the largest relative one of a scale."""
    from h3_kiln.engine.kernels import triton_quantise

    make = RandomTensors(CPU)
    x = make.normal(5, width)
    x[1] *= 4e6
    plain = x.float()
    if modulated:
        kinds = torch.tensor([9, 0, 5, 2, 2, 1])[1:]
        norm = make.normal(width, mean=1, std=0.5)
        modulation = make.normal(6, 6, width, std=0.5)[:, 3:]
        shift, scale, _ = modulation[kinds].float().unbind(1)
        plain = torch.nn.functional.rms_norm(plain, [width], norm.float(), 1e-5) * (1 + scale) + shift
        found = triton_quantise.modulate(x, norm, modulation, kinds, 1e-5)
    else:
        found = triton_quantise.quantise(x)
    expected = Eager().quantise(rotate(plain, 256), "int8")
    off = (found.values.int() - expected.values.int()).abs()
    return int(off.max()), float(off.float().mean()), float((found.rows / expected.rows - 1).abs().max())


def odd_rows():
    from h3_kiln.engine.kernels import triton_quantise

    x = RandomTensors(CPU).normal(3, 512)
    x[0] = 0
    x[1, 300] = torch.nan
    found = triton_quantise.quantise(x).plain()
    return {"zeros": not found[0].any(), "NaN": bool(found[1].isnan().all()), "others": bool(found[2].isfinite().all())}


def spills(width, modulated):
    """The instructions that move registers to memory and back, in a build for sm_121."""
    import triton
    import triton_builds

    from h3_kiln.engine.kernels import triton_quantise

    x = torch.empty(4296, width, dtype=torch.bfloat16, device="meta")
    with mock.patch.object(triton_quantise, "launch") as launch:
        if modulated:
            triton_quantise.modulate(x, x[0], x[:18].view(6, 3, width), x.new_empty(len(x), dtype=torch.int64), 1e-5)
        else:
            triton_quantise.quantise(x)
    _, warps, arguments = launch.call_args.args
    built = triton_builds.build(*triton_builds.variant(triton_quantise.kernel, arguments, num_warps=warps))
    with tempfile.NamedTemporaryFile(suffix=".cubin") as file:
        file.write(built.asm["cubin"])
        file.flush()
        listing = subprocess.check_output([triton.knobs.nvidia.nvdisasm.path, "-c", file.name], text=True)
    return len(re.findall(r"\b(STL|LDL)", listing))
