"""An edit with eight references at a quarter of their side, beside the same edit at full size.

Each edit has new pictures, so the text encoder and the VAE count too. The contenders take turns.
"""

import argparse
import itertools
import os
import tempfile
import time
from pathlib import Path

import common
from checkpoints import Recipe, build
from PIL import Image
from schedules import TRANSFORMER
from skimage import data

from h3_kiln import Kiln

SIDE = 1024
REFERENCES = 8
_turns = itertools.count()


def edit(kiln: Kiln, reference_size: int) -> float:
    photo = Image.fromarray(data.astronaut()).resize((SIDE, SIDE))
    images = [photo.rotate(next(_turns)) for _ in range(REFERENCES)]
    started = time.perf_counter()
    kiln.generate("a group portrait", images=images, reference_size=reference_size, min_canvas=SIDE, seed=0)
    return time.perf_counter() - started


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--rounds", type=int, default=3)
    rounds = parser.parse_args().rounds
    cases = {"full size": 0, "a quarter of the side": SIDE // 4}
    times: dict[str, list[float]] = {case: [] for case in cases}
    with tempfile.TemporaryDirectory() as name:
        os.environ["H3_KILN_CACHE_DIR"] = f"{name}/cache"
        with Kiln(build(Recipe(transformer=TRANSFORMER)).save(Path(name, "wide"))) as kiln:
            edit(kiln, 32)  # loads the weights
            for _ in range(rounds):
                for case, size in cases.items():
                    times[case].append(edit(kiln, size))
    print(common.hardware())
    common.ratios(times, "full size")


if __name__ == "__main__":
    main()
