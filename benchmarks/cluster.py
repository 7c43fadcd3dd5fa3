"""Two workers with a core each, against one process on one core. It needs Linux, root and two idle cores."""

import argparse
import contextlib
import os
import statistics
import tempfile
import time
from collections.abc import Callable
from pathlib import Path

import common
import psutil
import torch
from checkpoints import Recipe, build
from namespaces import NoNamespaces, isolated
from running import encode, generate

from h3_kiln.cluster.executor import ClusterExecutor
from h3_kiln.engine.progress import Progress
from h3_kiln.engine.vae.tiles import TILE, count
from h3_kiln.loaders.find import Location
from h3_kiln.loaders.open import open_transformer, open_vae
from h3_kiln.pipeline.job import Job, Result
from h3_kiln.pipeline.request import Request

# The released block's proportions at a seventh of its width.
BLOCKS = {"hidden_size": 768, "num_attention_heads": 8, "attention_head_dim": 128, "ffn_dim": 2048, "num_layers": 6}


def pin(pid: int, core: int) -> None:
    for thread in psutil.Process(pid).threads():
        os.sched_setaffinity(thread.id, {core})


def timed(work: Callable[[], object]) -> tuple[float, float]:
    """Seconds, and the cores that the whole machine kept busy."""
    psutil.cpu_percent()
    started = time.perf_counter()
    work()
    return time.perf_counter() - started, psutil.cpu_percent() * os.cpu_count() / 100


def measure(folder: Path, side: int, rounds: int) -> None:
    cores = os.sched_getaffinity(0)
    first, second = sorted(cores)[:2]
    at = Location("benchmark", build(Recipe(transformer=BLOCKS)).save(folder / "model"))
    handle = open_transformer(at)
    vae = open_vae(at)
    conditioning = encode(at.path)
    os.environ["RAY_OVERRIDE_RESOURCES"] = '{"CPU": 2}'  # so one thread a worker, on any machine
    torch.set_num_threads(1)

    def alone() -> Result:
        os.sched_setaffinity(0, {first})
        try:
            return generate(handle, vae, conditioning, Request(width=side, height=side, min_canvas=32))
        finally:
            os.sched_setaffinity(0, {first, second})

    with contextlib.closing(ClusterExecutor(2)) as group:

        def shared(batch: int) -> Result:
            request = Request(width=side, height=side, batch_size=batch, min_canvas=32)
            return group.run([Job(handle, vae, conditioning, request)], Progress())[0]

        for worker, core in zip(group.status(), (first, second), strict=True):
            pin(worker["pid"], core)
        job = alone().job  # this and the next load the weights
        shared(1)
        sent = statistics.mean(worker["sent_bytes"] for worker in group.status())
        ways = {"one process": alone, "split, 1 picture": lambda: shared(1), "spread, 2 pictures": lambda: shared(2)}
        runs = [{name: timed(work) for name, work in ways.items()} for _ in range(rounds)]

    print(f"{common.hardware()}; {job.tokens} tokens, median of {rounds} rounds\n")
    rows = []
    for name, pictures in zip(ways, (1, 1, 2), strict=True):
        gains = [pictures * run["one process"][0] / run[name][0] for run in runs]
        seconds, busy = (statistics.median(run[name][i] for run in runs) for i in (0, 1))
        rows.append([name, seconds, statistics.median(gains), f"{min(gains):.2f} to {max(gains):.2f}", busy])
    common.table(["Way", "Seconds", "Speed-up", "Range", "Busy cores"], rows)

    config, steps = handle.config, handle.grid.steps
    formula = 4 * (job.tokens * config.inner_dim * 2 / 4) * config.num_layers
    gathered = job.tokens * config.hidden_size * 2 / 2
    tiles = count(*job.canvas) * 3 * TILE**2 * 4 / 2
    measured = (sent - tiles) / steps
    figures = [measured / 1e6, formula / 1e6, gathered / 1e6, f"{measured / (formula + gathered):.4f}"]
    common.table(["MB a worker sends a step", "Attention's formula", "Last block's rows", "Ratio to both"], [figures])


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--side", type=int, default=2048)
    parser.add_argument("--rounds", type=int, default=9)
    arguments = parser.parse_args()
    try:
        with isolated(), tempfile.TemporaryDirectory() as name:
            os.environ["H3_KILN_CACHE_DIR"] = f"{name}/cache"
            measure(Path(name), arguments.side, arguments.rounds)
    except NoNamespaces as why:
        raise SystemExit(f"Ray is run only where it has no route out, and {why}.") from None
