"""Schedules, prompt weights, KSampler and the PNG at 2048x2048, each as a ratio within one run.

The pictures go through ComfyUI's queue to a saved file, on four random blocks whose attention is about a tenth of
their work, as in the real model. The contenders take turns.
"""

import argparse
import io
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
from h3_kiln.pipeline.pictures.photo import Photo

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
    weighted = "a (red circle:1.4) on a (blue:-1) background"
    encode = node("H3KilnEncode", encoder=["encoder", 0], prompt=weighted, prompt_weights=True)
    found["prompt weights"] = ours() | {"encode": encode}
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


def compare_pngs(photo: Image.Image, rounds: range) -> None:
    def pillows() -> bytes:
        file = io.BytesIO()
        photo.save(file, "png")
        return file.getvalue()

    def ours() -> bytes:
        return outputs.write(Photo.of(photo))

    times: dict[str, list[float]] = {"Pillow's PNG": [], "ours": []}
    for _ in rounds:
        times["Pillow's PNG"].append(timed(pillows))
        times["ours"].append(timed(ours))
    common.ratios(times, "Pillow's PNG")
    print(f"Ours is {len(ours()) / len(pillows()):.2f} of its size")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--rounds", type=int, default=3)
    rounds = range(1, 1 + parser.parse_args().rounds)
    smooth = np.array(Image.fromarray(data.astronaut()).resize((SIDE, SIDE), Image.Resampling.LANCZOS))
    photo = Image.fromarray((smooth + np.random.default_rng(0).normal(0, 2, smooth.shape)).clip(0, 255).astype("uint8"))
    print(common.hardware())
    compare_pngs(photo, rounds)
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
    common.ratios(times, "6 steps")


if __name__ == "__main__":
    main()
