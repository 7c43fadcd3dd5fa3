"""The pack beside stock diffusers at the released widths, stage by stage, with peak memory and parity.

    python benchmarks/speed.py FOLDER [--layers 2] [--side 1024]

The transformer has few layers and the VAE is whole. Stock needs 51 encoder layers in memory, so the encoder has the
released hidden size but narrow layers. Weights are random, and take 8 GB in FOLDER. Where the pack widens its linear
layers to float32, stock's are widened too. Parity is checked on a small canvas, against stock as it comes.
"""

import argparse
import dataclasses
import functools
import os
import tempfile
import time
from collections.abc import Callable
from pathlib import Path
from typing import Any

import common

PROMPT = "A lighthouse on a cliff at dusk, seen from the sea, with gulls. " * 2
PARITY_SIDE = 128
STAGES = ("loading", "encoding", "sampling", "decoding")


def write(folder: Path, layers: int) -> None:
    import full_size

    text = full_size.TEXT | {"vocab_size": 512, "num_hidden_layers": 51, "intermediate_size": 256}
    text |= {"num_attention_heads": 2, "num_key_value_heads": 1}
    transformer = full_size.TRANSFORMER | {"num_layers": layers}
    recipe = dataclasses.replace(full_size.RELEASED, text=text, vision={}, transformer=transformer)
    full_size.write(folder, recipe, filled=True)


def widen(*models: Any) -> None:
    import torch

    from h3_kiln.engine.kernels.matmuls import widened

    for layer in (layer for model in models for layer in model.modules()):
        if isinstance(layer, torch.nn.Linear) and layer.weight.dtype == torch.bfloat16:
            layer.forward = functools.partial(widened, weight=layer.weight, bias=layer.bias)


def run_stock(folder: Path, side: int, repeats: int, wide: bool = False) -> dict[str, Any]:
    import oracle

    base, stages = common.memory("VmRSS"), {}

    def measured(name: str, work: Callable[..., Any]) -> Callable[..., Any]:
        def run(*args: Any) -> Any:
            common.reset_peak()
            started = time.perf_counter()
            result = work(*args)
            stages[name] = min(
                stages.get(name, (1e9, 0)), (time.perf_counter() - started, common.memory("VmHWM") - base)
            )
            return result

        return run

    pipe = measured("loading", oracle.stock)(folder, "nf4")
    if wide:
        widen(pipe.transformer, pipe.vae.decoder)
    for name, block in (("encoding", "text_encoder"), ("sampling", "denoise"), ("decoding", "decode")):
        kind = type(pipe.blocks.sub_blocks[block])
        kind.__call__ = measured(name, kind.__call__)  # type: ignore[method-assign]
    for _ in range(repeats):
        pixels, latent = oracle.run(pipe, PROMPT, side, side)
    return {"stages": stages, "pixels": pixels, "latent": latent.numpy()}


def run_float32(folder: Path, side: int) -> Any:
    import oracle
    import torch

    pipe = oracle.stock(folder, "nf4")
    pipe.transformer.float()
    with torch.no_grad():
        return oracle.run(pipe, PROMPT, side, side)[1].numpy()


def run_ours(folder: Path, side: int, repeats: int, kernels: str) -> dict[str, Any]:
    import shutil

    from running import make

    from h3_kiln.memory.disk_cache import ENCODINGS
    from h3_kiln.memory.encoding_cache import IN_MEMORY
    from h3_kiln.memory.weight_cache import CACHE

    base, stages = common.memory("VmRSS"), {}
    for _ in range(repeats):
        IN_MEMORY.clear()  # stock encodes every time
        shutil.rmtree(ENCODINGS.folder, ignore_errors=True)
        result = make(folder, PROMPT, encoder="nf4", width=side, height=side, kernels=kernels)
        # Whatever stays beside the weights, such as the compiler, counts too.
        beside = max(common.memory("VmRSS") - base - CACHE.held(), 0)
        for name in STAGES:
            if found := [stage for stage in result.stages if stage.name.startswith(name)]:
                figures = sum(stage.seconds for stage in found), max(stage.peak_bytes for stage in found) + beside
                stages[name] = min(stages.get(name, (1e9, 0)), figures)
    return {
        "stages": stages,
        "pixels": result.pixels[0].numpy(),
        "latent": result.latents.numpy(),
        "kernels": result.kernels,
    }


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
        stock = common.apart(run_stock, model, args.side, args.repeats, fast["kernels"]["dense"] == "widened")
        report(stock, fast)
        ours = [common.apart(run_ours, model, PARITY_SIDE, 1, kernels) for kernels in ("fast", "reference")]
    compare(common.apart(run_stock, model, PARITY_SIDE, 1), *ours, common.apart(run_float32, model, PARITY_SIDE))


def report(stock: dict[str, Any], fast: dict[str, Any]) -> None:
    for run in (stock, fast):
        timed = [run["stages"][name] for name in STAGES[1:]]
        run["stages"]["picture"] = sum(seconds for seconds, _ in timed), max(peak for _, peak in timed)
    print(common.hardware(), fast["kernels"])
    rows = [(name, stock["stages"][name], fast["stages"][name]) for name in (*STAGES, "picture")]
    common.table(
        ["stage", "stock s", "fast s", "fast / stock", "stock peak GB", "fast peak GB"],
        [
            (name, theirs[0], ours[0], ours[0] / theirs[0], theirs[1] / 1e9, ours[1] / 1e9)
            for name, theirs, ours in rows
        ],
    )


def compare(stock: dict[str, Any], fast: dict[str, Any], reference: dict[str, Any], exact: Any) -> None:
    errors = [
        float(((run["latent"].reshape(exact.shape) - exact) ** 2).sum() / (exact**2).sum()) ** 0.5
        for run in (stock, fast)
    ]
    print("reference equals stock byte for byte:", bool((reference["pixels"] == stock["pixels"]).all()))
    print(f"latent's distance from a float32 transformer: stock {errors[0]:.5f}, fast {errors[1]:.5f}")


if __name__ == "__main__":
    main()
