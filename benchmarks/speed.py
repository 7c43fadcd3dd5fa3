"""The pack beside stock diffusers at the released widths, stage by stage, with peak memory and parity.

    python benchmarks/speed.py FOLDER [--layers 2] [--side 1024]

The transformer has few layers and the VAE is whole. Stock needs 51 encoder layers in memory, so the encoder has the
released hidden size but narrow layers. Weights are random, and take 8 GB in FOLDER. Where the pack widens its linear
layers to float32, stock's are widened too. Parity is checked on a small canvas, against stock as it comes.
"""

import argparse
import dataclasses
import os
import shutil
import tempfile
import time
from collections.abc import Callable
from dataclasses import dataclass, field
from pathlib import Path
from typing import NamedTuple, TypeVar

import common
import numpy as np

T = TypeVar("T")
PROMPT = "A lighthouse on a cliff at dusk, seen from the sea, with gulls. " * 2
PARITY_SIDE = 128
PICTURE_STAGES = ("encoding", "sampling", "decoding")
STAGES = ("loading", *PICTURE_STAGES)


class Cost(NamedTuple):
    seconds: float
    peak_bytes: int


@dataclass
class Run:
    """One contender's picture, and each stage's shortest time and highest peak."""

    costs: dict[str, Cost] = field(default_factory=dict)
    pixels: np.ndarray = field(default_factory=lambda: np.empty(0))
    latent: np.ndarray = field(default_factory=lambda: np.empty(0))
    kernels: dict[str, str] = field(default_factory=dict)

    def note(self, stage: str, cost: Cost) -> None:
        known = self.costs.get(stage, cost)
        self.costs[stage] = Cost(min(known.seconds, cost.seconds), max(known.peak_bytes, cost.peak_bytes))

    @property
    def picture(self) -> Cost:
        costs = [self.costs[stage] for stage in PICTURE_STAGES]
        return Cost(sum(cost.seconds for cost in costs), max(cost.peak_bytes for cost in costs))


def write(folder: Path, layers: int) -> None:
    import full_size

    text = full_size.TEXT | {"vocab_size": 512, "num_hidden_layers": 51, "intermediate_size": 256}
    text |= {"num_attention_heads": 2, "num_key_value_heads": 1}
    transformer = full_size.TRANSFORMER | {"num_layers": layers}
    recipe = dataclasses.replace(full_size.RELEASED, text=text, vision={}, transformer=transformer)
    full_size.write(folder, recipe, filled=True)


def run_stock(folder: Path, side: int, repeats: int, wide: bool = False) -> Run:
    import oracle

    base = common.memory("VmRSS")
    run = Run()

    def measured(stage: str, work: Callable[..., T]) -> Callable[..., T]:
        def call(*args: object) -> T:
            common.reset_peak()
            started = time.perf_counter()
            result = work(*args)
            run.note(stage, Cost(time.perf_counter() - started, common.memory("VmHWM") - base))
            return result

        return call

    pipe = measured("loading", oracle.stock)(folder, "nf4")
    if wide:
        common.widen(pipe)
    for stage, block in zip(PICTURE_STAGES, ("text_encoder", "denoise", "decode"), strict=True):
        kind = type(pipe.blocks.sub_blocks[block])
        kind.__call__ = measured(stage, kind.__call__)  # type: ignore[method-assign]
    for _ in range(repeats):
        run.pixels, latent = oracle.run(pipe, PROMPT, side, side)
        run.latent = latent.numpy()
    return run


def run_float32(folder: Path, side: int) -> np.ndarray:
    """diffusers' latent with its transformer in float32."""
    import oracle
    import torch

    pipe = oracle.stock(folder, "nf4")
    pipe.transformer.float()
    with torch.no_grad():
        _, latent = oracle.run(pipe, PROMPT, side, side)
    return latent.numpy()


def run_ours(folder: Path, side: int, repeats: int, kernels: str) -> Run:
    from running import make

    from h3_kiln.memory.disk_cache import ENCODINGS
    from h3_kiln.memory.encoding_cache import IN_MEMORY
    from h3_kiln.memory.weight_cache import CACHE

    base = common.memory("VmRSS")
    run = Run()
    for _ in range(repeats):
        IN_MEMORY.clear()  # diffusers encodes every time
        shutil.rmtree(ENCODINGS.folder, ignore_errors=True)
        result = make(folder, PROMPT, encoder="nf4", width=side, height=side, kernels=kernels)
        # Whatever stays beside the weights, such as the compiler, counts too.
        beside = max(common.memory("VmRSS") - base - CACHE.held(), 0)
        for name in STAGES:
            stages = [stage for stage in result.stages if stage.name.startswith(name)]
            if stages:
                peak = max(stage.peak_bytes for stage in stages) + beside
                run.note(name, Cost(sum(stage.seconds for stage in stages), peak))
        run.pixels = result.pixels[0].numpy()
        run.latent = result.latents.numpy()
        run.kernels = result.kernels
    return run


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("folder", type=Path)
    parser.add_argument("--layers", type=int, default=2)
    parser.add_argument("--side", type=int, default=1024)
    parser.add_argument("--repeats", type=int, default=2, help="the fastest of these is shown")
    args = parser.parse_args()
    model = args.folder / f"wide-{args.layers}"
    if not model.exists():
        common.apart(write, model, args.layers)
    with tempfile.TemporaryDirectory(dir=args.folder) as cache:
        os.environ["H3_KILN_CACHE_DIR"] = cache
        common.forget(model)
        fast = common.apart(run_ours, model, args.side, args.repeats, "fast")
        common.forget(model)
        stock = common.apart(run_stock, model, args.side, args.repeats, fast.kernels["dense"] == "widened")
        report(stock, fast)
        small_fast = common.apart(run_ours, model, PARITY_SIDE, 1, "fast")
        small_reference = common.apart(run_ours, model, PARITY_SIDE, 1, "reference")
    small_stock = common.apart(run_stock, model, PARITY_SIDE, 1)
    compare(small_stock, small_fast, small_reference, common.apart(run_float32, model, PARITY_SIDE))


def report(stock: Run, fast: Run) -> None:
    def row(name: str, theirs: Cost, ours: Cost) -> list[object]:
        ratio = ours.seconds / theirs.seconds
        return [name, theirs.seconds, ours.seconds, ratio, theirs.peak_bytes / 1e9, ours.peak_bytes / 1e9]

    rows = [row(stage, stock.costs[stage], fast.costs[stage]) for stage in STAGES]
    rows.append(row("picture", stock.picture, fast.picture))
    print(common.hardware(), fast.kernels)
    common.table(["stage", "stock s", "fast s", "fast / stock", "stock peak GB", "fast peak GB"], rows)


def compare(stock: Run, fast: Run, reference: Run, exact: np.ndarray) -> None:
    def error(run: Run) -> float:
        return float(np.linalg.norm(run.latent.reshape(exact.shape) - exact) / np.linalg.norm(exact))

    print("reference equals stock byte for byte:", np.array_equal(reference.pixels, stock.pixels))
    print(f"latent's distance from a float32 transformer: stock {error(stock):.5f}, fast {error(fast):.5f}")


if __name__ == "__main__":
    main()
