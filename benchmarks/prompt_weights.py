"""What prompt weights add to sampling: blocks with and without them take turns, on this machine's default kernels."""

import argparse
import dataclasses
import statistics

import common
import torch

from h3_kiln.engine.blocks.fast_block import FastBlocks
from h3_kiln.engine.devices import find_device, running_on
from h3_kiln.engine.emphasis import emphasis_of
from h3_kiln.engine.kernels.probes import RandomTensors, seconds
from h3_kiln.engine.progress import Progress
from h3_kiln.engine.size import Size
from h3_kiln.engine.weights import RELEASED
from h3_kiln.memory.kernel_cache import choose_kernels

PROMPT_TOKENS = 200
STRENGTHENED, SUBTRACTED = 20, 5
# A quarter of the released widths. The weights' work grows with the width and the rest faster, so this overstates it.
NARROW = dataclasses.replace(RELEASED, hidden_size=1344, num_attention_heads=14, ffn_dim=3584)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--device")
    parser.add_argument("--side", type=int, help="of the picture (default: 2048 on a GPU, and 1024 elsewhere)")
    parser.add_argument("--rounds", type=int, default=15)
    args = parser.parse_args()
    device = find_device(args.device)
    config, side = (RELEASED, 2048) if device.type == "cuda" else (NARROW, 1024)
    side = args.side or side
    kernels = choose_kernels(device, config, "bf16", "exact", Progress())

    weights = torch.ones(PROMPT_TOKENS)
    weights[:STRENGTHENED] = 1.4
    weights[-SUBTRACTED:] = -1
    with running_on(device):
        make = RandomTensors(device)
        layout = make.layout(config, PROMPT_TOKENS, Size(side, side).divided(32))
        block = make.block(config, "bf16")
        modulation = make.modulation(config)
        x = make.normal(layout.rows, config.hidden_size)
        plain = FastBlocks(config, layout, kernels)
        weighted = FastBlocks(config, dataclasses.replace(layout, emphasis=emphasis_of(weights, device)), kernels)

        def timed(runner: FastBlocks) -> float:
            return seconds(lambda: runner(x.clone(), block, modulation, False), device)

        timed(weighted)  # warms up
        ratios = [timed(weighted) / timed(plain) for _ in range(args.rounds)]
    print(common.hardware(), kernels.describe())
    row = [f"{statistics.median(ratios):.3f}", f"{min(ratios):.2f} to {max(ratios):.2f}"]
    common.table(["time with weights / without, median", "range"], [row])


if __name__ == "__main__":
    main()
