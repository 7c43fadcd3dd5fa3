"""The whole model at its real size on fake CUDA tensors, with times modelled for a GB10. Nothing here is measured.

Each operation takes the longer of its arithmetic at the GB10's published ceilings and its memory traffic at 273 GB/s
(tests/support/fake_cuda/costs.py). The pack's Triton matmul is assumed to reach the ceiling. In the cases named for
torch's matmul it reaches half, so that the trial sets it aside. The weights are sparse files.
"""

import argparse
import os
import tempfile
from collections import Counter
from pathlib import Path

import common
import rehearsing
from rehearsing import STEPS

CASES = {
    "bf16": {},
    "bf16, LoRA": {"lora": True},
    "bf16, edit": {"edit": True},
    "fp8": {"precision": "fp8"},
    "fp8, LoRA": {"precision": "fp8", "lora": True},
    "fp8, 3 drafts": {"precision": "fp8", "draft_steps": 3},
    "bf16, torch's matmul": {"triton_speed": 0.5},
    "bf16, torch's matmul, LoRA": {"triton_speed": 0.5, "lora": True},
    "fp8, torch's matmul": {"precision": "fp8", "triton_speed": 0.5},
    "fp8, torch's matmul, LoRA": {"precision": "fp8", "triton_speed": 0.5, "lora": True},
    "int8": {"precision": "int8"},
    "int8, LoRA": {"precision": "int8", "lora": True},
}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--layers", type=int, default=50)
    parser.add_argument("--side", type=int, default=2048)
    parser.add_argument("--cases", nargs="+", choices=CASES, default=list(CASES))
    parser.add_argument("--profile", action="store_true", help="also list each case's kernels")
    args, rows = parser.parse_args(), []
    with tempfile.TemporaryDirectory() as name:
        os.environ["H3_KILN_CACHE_DIR"] = name
        folder = rehearsing.write(Path(name, "released"), args.layers)
        for case in args.cases:
            options = dict(CASES[case])
            rehearsing.set_triton_speed(options.pop("triton_speed", 1.0))
            loading = options | {
                "edit": False,
                "draft_steps": 0,
                "steps": 1,
                "width": 64,
                "height": 64,
                "min_canvas": 32,
            }
            rehearsing.rehearse(folder, **loading)
            report = rehearsing.rehearse(folder, width=args.side, height=args.side, **options)
            groups = ["encoding"], ["encoding pictures"], ["sampling", STEPS], ["decoding"]
            seconds = [float(report.total("seconds", *group)) for group in groups]
            work = report.total("operations", "sampling", STEPS) / 1e12
            rows.append([case, *seconds, sum(seconds), round(work), len(report.faults)])
            if args.profile:
                kernels = sum(
                    (tally.kernels for stage, tally in report.tallies.items() if stage in sum(groups, [])), Counter()
                )
                print(
                    case,
                    report.kernels,
                    ", ".join(f"{name} {time:.2f}" for name, time in kernels.most_common(14)),
                    flush=True,
                )
    print(f"Modelled seconds on a GB10, {args.layers} blocks at {args.side}x{args.side}")
    common.table(["case", "prompt", "references", "sampling", "decoding", "picture", "TFLOP", "faults"], rows)


if __name__ == "__main__":
    main()
