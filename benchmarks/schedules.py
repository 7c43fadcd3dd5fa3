"""Schedules, KSampler and the PNG at 2048x2048, each as a ratio within one run.

The pictures go through ComfyUI's queue to a saved file, on four random blocks whose attention is about a tenth of
their work, as in the real model. The contenders take turns.
"""

import argparse
import io
import statistics
import tempfile
import time
from collections.abc import Callable
from pathlib import Path

import common
import numpy as np
from checkpoints import Recipe, build
from comfy_host import Comfy
from core_graphs import ksampler
from PIL import Image
from running import graph, node
from skimage import data

from h3_kiln.pipeline.pictures import outputs

SIDE = 2048
TRANSFORMER = {
    "hidden_size": 1024,
    "num_attention_heads": 1,
    "attention_head_dim": 128,
    "ffn_dim": 2816,
    "num_layers": 4,
}


def graphs(seed: int) -> dict[str, dict]:
    def ours(steps: int = 6, draft_steps: int = 0, **inputs: object) -> dict:
        nodes = graph("wide", encoder="bf16", width=SIDE, height=SIDE, seed=seed, schedule=["schedule", 0], **inputs)
        return nodes | {"schedule": node("H3KilnSchedule", steps=steps, draft_steps=draft_steps, method="euler")}

    found = {"6 steps": ours(), "3 steps": ours(3), "3 drafts": ours(draft_steps=3)}
    found["denoise 0.5"] = ours(start=["start", 0], denoise=0.5) | {"start": node("LoadImage", image="start.png")}
    found["KSampler"] = {
        name: each for name, each in ksampler("wide", side=SIDE, seed=seed).items() if name != "latent"
    }
    for nodes in found.values():
        nodes["save"]["class_type"] = "H3KilnSave"
    return found


def timed(work: Callable[..., object], *arguments: object) -> float:
    started = time.perf_counter()
    if error := getattr(work(*arguments), "error", None):
        raise SystemExit(error)
    return time.perf_counter() - started


def report(times: dict[str, list[float]]) -> None:
    base, rows = next(iter(times)), []
    for case, own in times.items():
        ratios = [one / other for one, other in zip(own, times[base], strict=True)]
        rows.append(
            [case, statistics.median(own), statistics.median(ratios), f"{min(ratios):.2f} to {max(ratios):.2f}"]
        )
    common.table(["", "median s", f"/ {base}", "range"], rows)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--rounds", type=int, default=3)
    rounds = range(1, 1 + parser.parse_args().rounds)
    smooth = np.array(Image.fromarray(data.astronaut()).resize((SIDE, SIDE), Image.Resampling.LANCZOS))
    photo = Image.fromarray((smooth + np.random.default_rng(0).normal(0, 2, smooth.shape)).clip(0, 255).astype("uint8"))
    print(common.hardware())
    usual, ours = io.BytesIO(), outputs.encode(photo)
    photo.save(usual, "png")
    ways = {"Pillow's PNG": lambda: photo.save(io.BytesIO(), "png"), "ours": lambda: outputs.encode(photo)}
    report({name: [timed(way) for _ in rounds] for name, way in ways.items()})
    print(f"Ours is {len(ours) / usual.tell():.2f} of its size")
    with tempfile.TemporaryDirectory() as name:
        build(Recipe(transformer=TRANSFORMER)).save(Path(name, "models/diffusers/wide"))
        with Comfy(Path(name), env={"H3_KILN_CACHE_DIR": f"{name}/cache"}) as server:
            server.upload(photo, "start.png")
            timed(server.run, graphs(0)["denoise 0.5"])  # loads the weights, and encodes the prompt and the start
            times: dict[str, list[float]] = {case: [] for case in graphs(0)}
            for seed in rounds:
                for case, nodes in graphs(seed).items():
                    time.sleep(1)  # ComfyUI collects garbage after a job
                    times[case].append(timed(server.run, nodes))
    report(times)


if __name__ == "__main__":
    main()
