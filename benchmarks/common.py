"""What the benchmarks share. Each measurement runs in a process of its own, so that peaks do not mix."""

import functools
import multiprocessing
import os
import platform
import re
import statistics
import sys
from collections.abc import Callable, Iterable, Mapping, Sequence
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path
from typing import Any

os.environ.setdefault("HF_HUB_OFFLINE", "1")
os.environ.setdefault("TQDM_DISABLE", "1")
ROOT = Path(__file__).resolve().parent.parent
sys.path[:0] = [str(ROOT / "scripts"), str(ROOT / "tests/support")]


def apart(function: Callable[..., Any], *args: Any) -> Any:
    with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as pool:
        return pool.submit(function, *args).result()


def memory(field: str) -> int:
    """This process's VmRSS or VmHWM (its peak), in bytes."""
    return 1024 * int(re.findall(rf"{field}:\s*(\d+)", Path("/proc/self/status").read_text())[0])


def reset_peak() -> None:
    Path("/proc/self/clear_refs").write_text("5")


def size_of(folder: Path) -> int:
    return sum(path.stat().st_size for path in folder.rglob("*.safetensors"))


def forget(folder: Path) -> None:
    """Drop a folder's files from the page cache, for a cold start."""
    for path in folder.rglob("*.safetensors"):
        with path.open("rb") as file:
            os.fdatasync(file.fileno())
            os.posix_fadvise(file.fileno(), 0, 0, os.POSIX_FADV_DONTNEED)


def widen(pipe: Any) -> None:
    """Makes the bf16 linear layers of diffusers' transformer and decoder compute in float32, as the pack's do."""
    import torch

    from h3_kiln.engine.kernels.matmuls import widened

    for layer in (*pipe.transformer.modules(), *pipe.vae.decoder.modules()):
        if isinstance(layer, torch.nn.Linear) and layer.weight.dtype == torch.bfloat16:
            layer.forward = functools.partial(widened, weight=layer.weight, bias=layer.bias)


def hardware() -> str:
    import torch

    names = re.findall(r"model name\s*: (.*)", Path("/proc/cpuinfo").read_text()) or [platform.machine()]
    return f"{names[0]}, {torch.get_num_threads()} threads, load {os.getloadavg()[0]:.1f}, torch {torch.__version__}"


def table(header: Iterable[str], rows: Iterable[Iterable[object]]) -> None:
    names = list(header)
    for row in (names, ["---"] * len(names), *rows):
        print("| " + " | ".join(f"{cell:.2f}" if isinstance(cell, float) else str(cell) for cell in row) + " |")
    print(flush=True)


def ratios(times: Mapping[str, Sequence[float]], base: str) -> None:
    """Prints each case's seconds, and its ratio to the `base` case of the same round."""
    rows = []
    for case, own in times.items():
        each = [one / other for one, other in zip(own, times[base], strict=True)]
        rows.append([case, statistics.median(own), statistics.median(each), f"{min(each):.2f} to {max(each):.2f}"])
    table(["", "median s", f"/ {base}", "range"], rows)
