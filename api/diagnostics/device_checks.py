"""What `h3-kiln doctor` looks at on the device: its memory, the system's settings, and its arithmetic."""

import importlib.util
import os
import shutil
import sysconfig
from collections.abc import Mapping
from pathlib import Path

import psutil
import torch

from ... import libraries
from ...engine.kernels.probes import RandomTensors, relative_error
from ...engine.progress import Progress
from ...engine.weights import TransformerConfig
from ...errors import KilnError
from ...loaders.models import nf4
from ...memory import budget, process_claims
from ...memory.budget import gigabytes
from ...memory.kernel_cache import choose_kernels, survey
from ...memory.kernel_settings import device_name
from ...memory.weight_cache import CACHE
from .findings import NOTE, OK, PROBLEM, WARNING, Finding, Findings

COMPACTION = Path("/proc/sys/vm/compaction_proactiveness")
NF4_LIMIT = 0.2  # nf4 itself loses about 9 %
_KERNEL_NEEDS = {"kitchen": "comfy-kitchen", "compiled": "triton, a C compiler and Python's headers"}


def check_device(device: torch.device) -> Findings:
    limits = CACHE.budget(device)
    readings = budget.read_memory(device)
    unified = limits.ram is None
    yield Finding(OK, f"{device}: {device_name(device)}, with {'unified' if unified else 'its own'} memory")
    capped = " (H3_KILN_MEMORY_GB)" if limits.is_capped else ""
    host = f"{gigabytes(readings.ram_available)} of the host's {gigabytes(readings.ram_total)} is available"
    yield Finding(OK, f"Budget: {gigabytes(limits.device)}{capped}; {host}")
    if device.type == "cpu" and not torch.cuda.is_available() and shutil.which("nvidia-smi"):
        yield Finding(
            WARNING,
            f"An NVIDIA driver is installed, but torch {torch.__version__} sees no GPU. Install a CUDA build of torch "
            "(CUDA 13 on a GB10), and check CUDA_VISIBLE_DEVICES.",
        )
    for claim in process_claims.others(budget.pool_name(device)):
        taken = claim.held + claim.working
        level = WARNING if taken > readings.ram_total // 20 else NOTE
        yield Finding(
            level, f"Another {claim} holds {gigabytes(taken)}. Share it with `generate --server`, or stop it."
        )
    if device.type == "cuda":
        yield from check_compiler()
    if device.type == "cuda" and unified:
        yield from check_unified_memory()


def check_compiler() -> Findings:
    """Triton builds a launcher in C for each kernel."""
    present = {
        "Triton": importlib.util.find_spec("triton"),
        "a C compiler": os.environ.get("CC") or shutil.which("gcc") or shutil.which("clang"),
        "Python's headers": Path(sysconfig.get_path("include"), "Python.h").exists(),
    }
    missing = [name for name, found in present.items() if not found]
    if missing:
        yield Finding(
            WARNING,
            f"The fused kernels cannot be compiled without {' and '.join(missing)}, so sampling is slower, and fp8 "
            "slower than bf16. On Ubuntu: apt install build-essential python3-dev, and pip install triton.",
        )
    else:
        yield Finding(OK, "Triton, a C compiler and Python's headers are there for the fused kernels")


def check_unified_memory() -> Findings:
    """The system's settings that are known to stall or slow a GB10."""
    swap = psutil.swap_memory().total
    if swap:
        yield Finding(
            WARNING,
            f"{swap / 1e9:.0f} GB of swap is on. On unified memory, running short then stalls for minutes or freezes "
            "the machine. Run `sudo swapoff -a`, and take the swap out of /etc/fstab.",
        )
    allocator = os.environ.get("PYTORCH_ALLOC_CONF", "") + os.environ.get("PYTORCH_CUDA_ALLOC_CONF", "")
    if "expandable_segments:True" not in allocator.replace(" ", "") and "cudaMallocAsync" not in allocator:
        yield Finding(
            WARNING,
            "CUDA's allocator may keep idle memory from the rest of the machine. Start with "
            "PYTORCH_CUDA_ALLOC_CONF=expandable_segments:True.",
        )
    memory = psutil.virtual_memory()
    if memory.free < memory.total // 10 and memory.available > memory.total // 2:
        yield Finding(
            WARNING,
            f"Only {memory.free / 1e9:.0f} GB is free, the rest being page cache, and CUDA can fail before Linux "
            "reclaims it. If it does, run `sync; echo 1 | sudo tee /proc/sys/vm/drop_caches`.",
        )
    compaction = int(COMPACTION.read_text()) if COMPACTION.exists() else 0
    if compaction:
        yield Finding(
            WARNING,
            f"Linux compacts memory in the background (vm.compaction_proactiveness is {compaction}), which others "
            "measured to slow a GB10 by a fifth at times. Run `sudo sysctl vm.compaction_proactiveness=0`, and put "
            "that setting in /etc/sysctl.d to keep it.",
        )


def _nf4_error(device: torch.device) -> float:
    """Of one random layer against the same in float32."""
    make = RandomTensors(device)
    x = make.normal(16, 256)
    weight = make.normal(128, 256)
    codes, state = libraries.bitsandbytes().functional.quantize_4bit(weight, blocksize=nf4.BLOCK, quant_type="nf4")
    with torch.inference_mode():
        layer = nf4.linear({"weight": codes, "absmax": state.absmax, "code": state.code}, tuple(weight.shape)).eval()
        return relative_error(layer(x), x.float() @ weight.float().T)


def check_nf4(device: torch.device) -> Findings:
    remedy = "Until then, set the encoder's precision to bf16, or use a quantised single file."
    try:
        error = _nf4_error(device)
    except KilnError as fault:
        yield Finding(PROBLEM, f"{fault} {remedy}")
    except Exception as fault:  # a broken native library can raise anything
        yield Finding(PROBLEM, f"nf4 fails on {device} ({fault}). Upgrade bitsandbytes. {remedy}")
    else:
        if error < NF4_LIMIT:
            yield Finding(OK, f"nf4 works on {device}")
        else:
            yield Finding(PROBLEM, f"nf4 is off by {error:.0%} on {device}. Upgrade bitsandbytes. {remedy}")


def check_kernels(device: torch.device, configs: Mapping[str, TransformerConfig]) -> Findings:
    """Each candidate against the plain one, for each precision's model. `h3-kiln tune` times them."""
    reported = set()
    for precision, config in configs.items():
        for verdict in survey(device, config, precision, Progress()):
            kernel = f"{verdict.slot}={verdict.name}"
            if verdict.slot == "matmul":
                kernel = f"{precision} {kernel}"
            if verdict.fault:
                needs = _KERNEL_NEEDS.get(verdict.name, "a newer torch")
                finding = Finding(WARNING, f"{kernel}: {verdict.fault}. It is not used; it needs {needs}.")
            else:
                finding = Finding(OK, f"{kernel} works")
            if finding not in reported:
                reported.add(finding)
                yield finding
        kernels = choose_kernels(device, config, precision, "exact", Progress())
        described = ", ".join(f"{slot}={name}" for slot, name in kernels.describe().items())
        yield Finding(OK, f"{precision} uses {described}")
        if device.type == "cuda" and precision == "bf16":
            yield from _check_lossy_attention(device, config)


def _check_lossy_attention(device: torch.device, config: TransformerConfig) -> Findings:
    for attention in ("int8", "sage", "sol"):
        try:
            choose_kernels(device, config, "bf16", attention, Progress())
            yield Finding(OK, f"attention={attention} works")
        except KilnError as error:
            yield Finding(NOTE, str(error))
