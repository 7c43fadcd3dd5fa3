"""Predicted memory against measured, the process's growth, and loading speed.

    python benchmarks/memory.py FOLDER [predictions] [growth] [loading]

Weights are random, and take 10 GB in FOLDER, which should be on the disk that you want to measure.
"""

import argparse
import dataclasses
import hashlib
import mmap
import os
import shutil
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Any

import common

# Every width is the released one over this, with this many transformer layers and VAE layers.
MODELS = {"eighth": (8, 8, 4), "quarter": (4, 14, 4), "half": (2, 4, 8)}


def write(folder: Path, name: str) -> None:
    import full_size

    over, layers, vae_layers = MODELS[name]
    wide = ("hidden_size", "ffn_dim", "num_attention_heads", "time_embed_hidden_dim", "time_embed_dim")
    transformer = {k: v // over if k in wide else v for k, v in full_size.TRANSFORMER.items()} | {"num_layers": layers}
    text = {"hidden_size": 2048 // over, "intermediate_size": 10240 // over, "num_attention_heads": 24 // over}
    text |= {"head_dim": 128, "vocab_size": 151936}
    vae = full_size.VAE | {"decoder_num_layers": vae_layers, "decoder_num_attention_heads": 32 // over}
    vae |= {"block_out_channels": [2 * width // over for width in full_size.VAE["block_out_channels"]]}
    recipe = dataclasses.replace(full_size.RELEASED, text=text, vision={}, transformer=transformer, vae=vae)
    full_size.write(folder, recipe, filled=True)


def stages(folder: Path, side: int, kernels: str, edit: bool) -> list[tuple[str, int, int]]:
    from PIL import Image
    from running import make

    from h3_kiln.engine.pictures.references import Picture

    images = [Picture(Image.effect_noise((side, side), 60).convert("RGB"), side)] * edit
    result = make(folder, f"{time.time()} " * 10, images, "nf4", width=side, height=side, kernels=kernels)
    return [(stage.name, stage.predicted_bytes, stage.peak_bytes) for stage in result.stages]


def predictions(models: dict[str, Path]) -> None:
    cases = [(name, 512, "fast", False) for name in models]
    cases += [("eighth", 2048, "fast", False), ("quarter", 512, "fast", True), ("quarter", 512, "reference", False)]
    rows = []
    for name, side, kernels, edit in cases:
        found = common.apart(stages, models[name], side, kernels, edit)
        ratios = [predicted / peak for _, predicted, peak in found]
        peak, predicted = max(stage[2] for stage in found), max(stage[1] for stage in found)
        label = f"{side} px {kernels}{' edit' * edit}"
        rows.append((name, label, peak / 1e9, predicted / 1e9, predicted / peak, min(ratios), max(ratios)))
        print(name, label, [(stage, round(p / 1e6), round(m / 1e6)) for stage, p, m in found], flush=True)
    common.table(["width", "case", "peak GB", "predicted GB", "ratio", "lowest stage", "highest stage"], rows)


def grow(folder: Path, cap: float | None) -> dict[str, Any]:
    from running import encode, make

    from h3_kiln.memory.weight_cache import CACHE

    make(folder.with_name("eighth"))  # pages the libraries in
    conditioning = encode(folder)
    CACHE.release()
    os.environ["H3_KILN_MEMORY_GB"] = str(cap or "")
    base = common.memory("VmRSS")
    result = make(folder, conditioning=conditioning, width=256, height=256)
    peak = max(stage.peak_bytes for stage in result.stages)
    CACHE.release()
    digest = hashlib.sha256(result.pixels.numpy().data).hexdigest()
    return {"peak": peak, "left": common.memory("VmRSS") - base, "picture": digest}


def load_stock(folder: Path) -> tuple[float, int]:
    import torch
    from diffusers import MiniMaxH3ImageTransformer2DModel

    base, started = common.memory("VmRSS"), time.perf_counter()
    model = MiniMaxH3ImageTransformer2DModel.from_pretrained(folder / "transformer_diffusers", dtype=torch.bfloat16)
    for weight in model.parameters():  # it maps the files, and reads them only when they are used
        weight.data.view(-1)[::1024].sum()
    return time.perf_counter() - started, common.memory("VmRSS") - base


def growth(folder: Path) -> None:
    files = common.size_of(folder / "transformer_diffusers")
    free, capped = common.apart(grow, folder, None), common.apart(grow, folder, files / 3e9)
    same = free["picture"] == capped["picture"]
    print(f"The transformer's files are {files / 1e9:.2f} GB; same bytes under the cap: {same}")
    rows = [
        ("stock, loading alone", common.apart(load_stock, folder)[1] / files),
        ("loading and running", free["peak"] / files),
        ("after Unload", free["left"] / files),
        ("with a cap of 0.33", capped["peak"] / files),
    ]
    common.table(["growth of the process", "share of the files"], rows)


def load_ours(folder: Path) -> tuple[float, int]:
    from running import CPU, at

    from h3_kiln.engine.progress import Progress
    from h3_kiln.loaders.open import open_transformer
    from h3_kiln.memory.placement import Needs
    from h3_kiln.memory.weight_cache import CACHE

    component = open_transformer(at(folder)).component
    started = time.perf_counter()
    CACHE.run(Needs("", component, list(component.units)), CPU, Progress(), lambda _: None)
    return time.perf_counter() - started, CACHE.held()


def read_direct(folder: Path, threads: int) -> tuple[float, int]:
    """Into buffers that are used again, as dd does."""

    def stripe(first: int) -> int:
        buffer, total = mmap.mmap(-1, 2**24), 0
        for path in (folder / "transformer_diffusers").glob("*.safetensors"):
            file = os.open(path, os.O_RDONLY | os.O_DIRECT)
            offsets = range(first * len(buffer), path.stat().st_size, threads * len(buffer))
            total += sum(os.preadv(file, [buffer], offset) for offset in offsets)
            os.close(file)
        return total

    started = time.perf_counter()
    with ThreadPoolExecutor(threads) as pool:
        total = sum(pool.map(stripe, range(threads)))
    return time.perf_counter() - started, total


def loading(folder: Path) -> None:
    common.apart(load_ours, folder)  # prepares the tables
    ways = {
        "direct read, 1 thread": lambda: read_direct(folder, 1),
        "direct read, 4 threads": lambda: read_direct(folder, 4),
        "H3 Kiln": lambda: common.apart(load_ours, folder),
        "from_pretrained": lambda: common.apart(load_stock, folder),
    }
    runs: dict[str, list[tuple[float, int]]] = {name: [] for name in ways}
    for _ in range(3):
        for name, way in ways.items():
            common.forget(folder)
            runs[name].append(way())
    best = {name: min(found) for name, found in runs.items()}
    common.table(["reader", "GB", "seconds", "GB/s"], [(k, n / 1e9, s, n / 1e9 / s) for k, (s, n) in best.items()])


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("folder", type=Path)
    parser.add_argument("parts", nargs="*", default=["predictions", "growth", "loading"])
    args = parser.parse_args()
    models = {name: args.folder / name for name in MODELS}
    for name, folder in models.items():
        if not folder.exists():
            common.apart(write, folder, name)
    os.environ["H3_KILN_CACHE_DIR"] = str(args.folder / "cache")
    shutil.rmtree(args.folder / "cache", ignore_errors=True)
    if "predictions" in args.parts:
        predictions(models)
    if "growth" in args.parts:
        growth(models["quarter"])
    if "loading" in args.parts:
        loading(models["half"])
    print(common.hardware())


if __name__ == "__main__":
    main()
