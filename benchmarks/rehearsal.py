"""The whole model at its real size on fake CUDA tensors, with times modelled for a GB10. Nothing here is measured.

Each operation takes the longer of its arithmetic and its memory traffic, at the rates in
tests/support/fake_cuda/costs.py. The kernels are the default ones, and the weights are sparse files. The blocks
between a step's first and last are all alike, so by default one runs for all 48.
"""

import argparse
import functools
import os
import tempfile
from collections import Counter
from pathlib import Path

import common
import full_size
import rehearsing
from fake_cuda.recorder import Tally
from rehearsing import MIDDLE, PICTURE_STAGES, PROMPT_TOKENS, Report, new_prompt

from h3_kiln.engine.weights import RELEASED

LARGE = {"width": 4096, "height": 4096}
CASES: dict[str, dict[str, object]] = {
    "bf16": {},
    "bf16, LoRA": {"lora": True},
    "bf16, 1024 px reference": {"references": [1024]},
    "bf16, 2048 px reference": {"references": [2048]},
    "bf16, 4096x4096": LARGE,
    "int8": {"precision": "int8"},
    "int8, LoRA": {"precision": "int8", "lora": True},
    "int8, 1024 px reference": {"precision": "int8", "references": [1024]},
    "int8, 8 references at 1024": {"precision": "int8", "references": [1024] * 8},
    "int8, 8 references at 512": {"precision": "int8", "references": [1024] * 8, "reference_size": 512},
    "int8, 4096x4096": {"precision": "int8", **LARGE},
    "int8, prompt weights": {"precision": "int8", "prompt_weights": True},
    "int8, 3 drafts": {"precision": "int8", "draft_steps": 3},
    "int8, nvfp4_steps 3": {"precision": "int8", "nvfp4_steps": 3},
    "int8, nvfp4_steps 3, 3 drafts": {"precision": "int8", "nvfp4_steps": 3, "draft_steps": 3},
    "int8, Comfy-Org's int8 encoder": {"precision": "int8", "encoder": "int8"},
    "int8, Comfy-Org's nvfp4 encoder": {"precision": "int8", "encoder": "nvfp4"},
    "fp8": {"precision": "fp8"},
    "fp8, LoRA": {"precision": "fp8", "lora": True},
    "fp8, nvfp4_steps 3": {"precision": "fp8", "nvfp4_steps": 3},
    "fp8, nvfp4_steps 3, 3 drafts": {"precision": "fp8", "nvfp4_steps": 3, "draft_steps": 3},
}
WEIGHTED_TOKENS = 20


def rehearse(folder: Path, layers: int, case: str, forced: str) -> Report:
    options = {"width": 2048, "height": 2048} | CASES[case]
    if "encoder" in options:
        options["encoder"] = rehearsing.write_comfy_encoder(folder, options["encoder"])
    if "prompt_weights" in options:
        options["prompt"] = f"({new_prompt(WEIGHTED_TOKENS)}:1.4){new_prompt(PROMPT_TOKENS - WEIGHTED_TOKENS)}"
    report = rehearsing.rehearse(folder, forced=forced, **options)
    middle = report.tallies[MIDDLE]
    times = (RELEASED.num_layers - 2) / (layers - 2)
    middle.seconds *= times
    middle.kernels = Counter({name: seconds * times for name, seconds in middle.kernels.items()})
    report.tallies["decoding"] = whole_decoding(folder, options["width"], forced)
    return report


@functools.cache
def whole_decoding(folder: Path, side: int, forced: str) -> Tally:
    """It is slow to rehearse, and the same for all cases of a size. Their own decoder has one layer."""
    whole = folder.with_name("whole decoder")
    if not whole.exists():
        rehearsing.write(whole, layers=1, decoder_layers=full_size.VAE["decoder_num_layers"])
    report = rehearsing.rehearse(whole, encoder=folder, forced=forced, width=side, height=side, steps=1)
    return report.tallies["decoding"]


def profile(report: Report) -> str:
    """The kernels that take longest, with their seconds."""
    seconds: Counter[str] = Counter()
    for stage in PICTURE_STAGES:
        if stage in report.tallies:
            seconds += report.tallies[stage].kernels
    return ", ".join(f"{name} {time:.2f}" for name, time in seconds.most_common(14))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--layers", type=int, choices=range(3, 51), default=3, metavar="3-50", help="blocks that run")
    parser.add_argument("--cases", nargs="+", choices=CASES, default=list(CASES), metavar="CASE")
    parser.add_argument("--kernels", default="", help="forced ones, as in H3_KILN_KERNELS")
    parser.add_argument("--profile", action="store_true", help="also list each case's kernels")
    args = parser.parse_args()
    rows = []
    with tempfile.TemporaryDirectory() as scratch:
        os.environ["H3_KILN_CACHE_DIR"] = scratch
        folder = rehearsing.write(Path(scratch, "released"), args.layers)
        for case in args.cases:
            report = rehearse(folder, args.layers, case, args.kernels)
            prompt = report.total("seconds", "encoding")
            references = float(report.total("seconds", "encoding pictures"))
            decoding = report.total("seconds", "decoding")
            faults = len(report.faults) + len(report.misses)
            rows.append([case, prompt, references, report.sampling_seconds, decoding, report.seconds, faults])
            if args.profile:
                print(f"{case}: {report.seconds:.2f} s. {profile(report)}", flush=True)
    print("Modelled seconds on a GB10")
    common.table(["case", "encoder", "references", "sampling", "decoding", "picture", "faults"], rows)


if __name__ == "__main__":
    main()
