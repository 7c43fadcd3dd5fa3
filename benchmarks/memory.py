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
from typing import NamedTuple

import common


class Shape(NamedTuple):
    divisor: int  # of every released width
    layers: int
    vae_layers: int


class Case(NamedTuple):
    model: str
    side: int = 512
    kernels: str = "fast"
    edit: bool = False


class Peak(NamedTuple):
    stage: str
    predicted: int
    measured: int


class Growth(NamedTuple):
    peak: int
    left: int  # after Unload
    picture: str  # its digest


class Load(NamedTuple):
    seconds: float
    nbytes: int


MODELS = {"eighth": Shape(8, 8, 4), "quarter": Shape(4, 14, 4), "half": Shape(2, 4, 8)}
CASES = [
    *map(Case, MODELS),
    Case("eighth", side=2048),
    Case("quarter", edit=True),
    Case("quarter", kernels="reference"),
]


def write(folder: Path, name: str) -> None:
    import full_size

    over, layers, vae_layers = MODELS[name]
    wide = ("hidden_size", "ffn_dim", "num_attention_heads", "time_embed_hidden_dim", "time_embed_dim")
    transformer = full_size.TRANSFORMER | {"num_layers": layers}
    transformer |= {width: full_size.TRANSFORMER[width] // over for width in wide}
    text = {"hidden_size": 2048 // over, "intermediate_size": 10240 // over, "num_attention_heads": 24 // over}
    text |= {"head_dim": 128, "vocab_size": 151936}
    vae = full_size.VAE | {"decoder_num_layers": vae_layers, "decoder_num_attention_heads": 32 // over}
    vae |= {"block_out_channels": [2 * width // over for width in full_size.VAE["block_out_channels"]]}
    recipe = dataclasses.replace(full_size.RELEASED, text=text, vision={}, transformer=transformer, vae=vae)
    full_size.write(folder, recipe, filled=True)


def stages(folder: Path, case: Case) -> list[Peak]:
    from PIL import Image
    from running import make

    from h3_kiln.engine.pictures.references import Picture

    side = case.side
    images = [Picture(Image.effect_noise((side, side), 60).convert("RGB"), side)] if case.edit else []
    result = make(folder, f"{time.time()} " * 10, images, "nf4", width=side, height=side, kernels=case.kernels)
    return [Peak(stage.name, stage.predicted_bytes, stage.peak_bytes) for stage in result.stages]


def predictions(models: dict[str, Path]) -> None:
    rows = []
    for case in CASES:
        peaks = common.apart(stages, models[case.model], case)
        ratios = [peak.predicted / peak.measured for peak in peaks]
        measured = max(peak.measured for peak in peaks)
        predicted = max(peak.predicted for peak in peaks)
        label = f"{case.side} px {case.kernels}" + (" edit" if case.edit else "")
        rows.append(
            (case.model, label, measured / 1e9, predicted / 1e9, predicted / measured, min(ratios), max(ratios))
        )
        print(case.model, label, peaks, flush=True)
    common.table(["width", "case", "peak GB", "predicted GB", "ratio", "lowest stage", "highest stage"], rows)


def grow(folder: Path, cap: float | None) -> Growth:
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
    return Growth(peak, common.memory("VmRSS") - base, digest)


def load_stock(folder: Path) -> Load:
    import torch
    from diffusers import MiniMaxH3ImageTransformer2DModel

    base = common.memory("VmRSS")
    started = time.perf_counter()
    model = MiniMaxH3ImageTransformer2DModel.from_pretrained(folder / "transformer_diffusers", dtype=torch.bfloat16)
    for weight in model.parameters():  # it maps the files, and reads them only when they are used
        weight.data.view(-1)[::1024].sum()
    return Load(time.perf_counter() - started, common.memory("VmRSS") - base)


def growth(folder: Path) -> None:
    files = common.size_of(folder / "transformer_diffusers")
    free = common.apart(grow, folder, None)
    capped = common.apart(grow, folder, files / 3e9)
    same = free.picture == capped.picture
    print(f"The transformer's files are {files / 1e9:.2f} GB; same bytes under the cap: {same}")
    rows = [
        ("diffusers, loading alone", common.apart(load_stock, folder).nbytes / files),
        ("loading and running", free.peak / files),
        ("after Unload", free.left / files),
        ("with a cap of 0.33", capped.peak / files),
    ]
    common.table(["growth of the process", "share of the files"], rows)


def load_ours(folder: Path) -> Load:
    from running import CPU, at

    from h3_kiln.engine.progress import Progress
    from h3_kiln.loaders.open import open_transformer
    from h3_kiln.memory.placement import Needs
    from h3_kiln.memory.stages import holding

    component = open_transformer(at(folder)).component
    started = time.perf_counter()
    with holding(Needs("", component, list(component.units)), CPU, Progress()):
        return Load(time.perf_counter() - started, component.nbytes)


def read_direct(folder: Path, threads: int) -> Load:
    """Into buffers that are used again, as dd does."""

    def stripe(first: int) -> int:
        buffer = mmap.mmap(-1, 2**24)
        total = 0
        for path in (folder / "transformer_diffusers").glob("*.safetensors"):
            file = os.open(path, os.O_RDONLY | os.O_DIRECT)
            offsets = range(first * len(buffer), path.stat().st_size, threads * len(buffer))
            total += sum(os.preadv(file, [buffer], offset) for offset in offsets)
            os.close(file)
        return total

    started = time.perf_counter()
    with ThreadPoolExecutor(threads) as pool:
        total = sum(pool.map(stripe, range(threads)))
    return Load(time.perf_counter() - started, total)


def loading(folder: Path) -> None:
    common.apart(load_ours, folder)  # prepares the tables
    ways = {
        "direct read, 1 thread": lambda: read_direct(folder, 1),
        "direct read, 4 threads": lambda: read_direct(folder, 4),
        "H3 Kiln": lambda: common.apart(load_ours, folder),
        "from_pretrained": lambda: common.apart(load_stock, folder),
    }
    runs: dict[str, list[Load]] = {name: [] for name in ways}
    for _ in range(3):
        for name, way in ways.items():
            common.forget(folder)
            runs[name].append(way())
    best = {name: min(found) for name, found in runs.items()}
    rows = [(name, load.nbytes / 1e9, load.seconds, load.nbytes / 1e9 / load.seconds) for name, load in best.items()]
    common.table(["reader", "GB", "seconds", "GB/s"], rows)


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
