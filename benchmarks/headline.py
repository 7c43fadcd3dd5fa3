"""A picture through ComfyUI's queue beside stock diffusers, on a checkpoint whose mix of stages is the real model's.

The transformer has 21 blocks of the released proportions at a fifth of the width, with random weights, so sampling is
over nine tenths of the work. Each picture has a new prompt and ends as a PNG on disk. The contenders take turns.
Ours is timed from the POST to ComfyUI's report of success, and stock from its call to its saved PNG.
Where the pack widens its linear layers to float32, stock's are widened too, by the same function.
"""

import argparse
import tempfile
import time
from pathlib import Path

import common
import oracle
import torch
from checkpoints import Recipe, build
from comfy_host import Comfy
from PIL import Image
from running import graph, node
from safetensors.torch import save_file

HIDDEN, HEADS, FFN, LAYERS = 1024, 11, 2816, 21
TRANSFORMER = {"hidden_size": HIDDEN, "num_attention_heads": HEADS, "attention_head_dim": 128, "ffn_dim": FFN}
TRANSFORMER |= {"num_layers": LAYERS, "num_refiner_layers": 1, "time_embed_dim": HIDDEN // 2, "rope_freq_dim": 16}
VAE = {
    "decoder_num_layers": 6,
    "decoder_num_attention_heads": 4,
    "decoder_attention_head_dim": 64,
    "decoder_ffn_mult": 4,
}
PROMPT = "a red circle on a blue background, number {}"
CASES = {"bf16": {}, "int8": {"precision": "int8"}, "bf16, LoRA": {"lora": True}}


def write_lora(path: Path, rank: int) -> None:
    inner = 128 * HEADS
    shapes = {
        "attn.qkv_proj": (3 * inner, HIDDEN),
        "attn.out_proj": (HIDDEN, inner),
        "mlp.fc1": (2 * FFN, HIDDEN),
        "mlp.fc2": (HIDDEN, FFN),
    }
    tensors = {}
    for block in range(LAYERS):
        for name, (rows, columns) in shapes.items():
            tensors[f"blocks.{block}.{name}.lora_A.weight"] = torch.randn(rank, columns) / columns**0.5
            tensors[f"blocks.{block}.{name}.lora_B.weight"] = torch.randn(rows, rank) / 20
    path.parent.mkdir(parents=True)
    save_file(tensors, path)


def ours(server: Comfy, prompt: str, lora: bool = False, **settings: object) -> float:
    nodes = graph("wide", prompt, **settings)
    nodes["save"]["class_type"] = "H3KilnSave"
    if lora:
        nodes["lora"] = node("H3KilnLoRA", transformer=["transformer", 0], lora="style.safetensors", strength=1.0)
        nodes["sampler"]["inputs"]["transformer"] = ["lora", 0]
    started = time.time()
    result = server.events(nodes).result  # as the canvas waits. Polling would take a core from this contender alone.
    if result.error:
        raise SystemExit(result.error)
    return result.finished - started


def stock(pipe: object, prompt: str, path: Path, **size: int) -> float:
    started = time.time()
    Image.fromarray(oracle.run(pipe, prompt, **size)[0]).save(path, compress_level=4)  # Save Image's level
    return time.time() - started


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--width", type=int, default=768)
    parser.add_argument("--height", type=int, default=512)
    parser.add_argument("--rounds", type=int, default=5)
    parser.add_argument("--cases", nargs="+", choices=CASES, default=list(CASES))
    args = parser.parse_args()
    size = {"width": args.width, "height": args.height}
    with tempfile.TemporaryDirectory() as name:
        base = Path(name)
        folder = build(Recipe(transformer=TRANSFORMER, vae=VAE)).save(base / "models/diffusers/wide")
        write_lora(base / "models/loras/style.safetensors", 32)
        pipe = oracle.stock(folder, "nf4")
        with Comfy(base, env={"H3_KILN_CACHE_DIR": str(base / "cache")}) as server:
            ways = {case: lambda prompt, case=case: ours(server, prompt, **size, **CASES[case]) for case in args.cases}
            for way in reversed(ways.values()):
                way("to load the weights")
            last = server.get("/h3-kiln/status")["last_run"]
            if last["kernels"]["dense"] != "native":
                common.widen(pipe)
            ways["stock"] = lambda prompt: stock(pipe, prompt, base / "stock.png", **size)
            ways["stock"]("to warm up")
            times: dict[str, list[float]] = {case: [] for case in ways}
            for turn in range(args.rounds):
                for number, (case, way) in enumerate(ways.items()):
                    time.sleep(1)  # ComfyUI collects garbage after a job
                    times[case].append(way(PROMPT.format(f"{turn}{number}")))
    print(common.hardware(), last["kernels"])
    common.ratios(times, "stock")


if __name__ == "__main__":
    main()
