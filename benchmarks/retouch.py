"""The time and peak memory of one masked edit, in a small 16-bit photo and in a large one.

    .venv/bin/python benchmarks/retouch.py [--size 8256x5504] [--format tiff] [--rounds 3]

Both photos are Display P3 TIFFs with the same masked patch, so the model has the same work. Each runs in
a process of its own. Reading is of the photo and its mask, and writing includes putting the patch into the photo.
"""

import argparse
import statistics
import tempfile
import time
from pathlib import Path
from typing import NamedTuple

from common import apart, hardware, memory, reset_peak, table

SMALL = "1024x768"
PATCH = (300, 300, 400, 400)


class Measured(NamedTuple):
    reading: float
    editing: float
    writing: float
    peak: int
    pixels: int  # bytes


def prepare(folder: Path, size: str) -> None:
    from photos import deep_pixels, deep_tiff, white_on_black

    width, height = map(int, size.split("x"))
    (folder / f"{size}.tif").write_bytes(deep_tiff(deep_pixels(width, height, 3)))
    white_on_black((width, height), PATCH).save(folder / f"{size}.png")


def measure(folder: Path, size: str, format: str, rounds: int) -> Measured:
    from h3_kiln.api.models import Models
    from h3_kiln.api.runner import Runner
    from h3_kiln.engine.progress import Progress
    from h3_kiln.errors import unwrap
    from h3_kiln.pipeline.pictures import outputs
    from h3_kiln.pipeline.pictures.inputs import read_inputs
    from h3_kiln.pipeline.request import Request

    runner = Runner(Models.choose(model="miniature"), "cpu")
    request = Request(prompt="a red circle", images=(folder / f"{size}.tif",), mask=folder / f"{size}.png")
    request = request.replace(min_canvas=32)

    def once() -> Measured:
        reset_peak()
        started = time.perf_counter()
        pixels = read_inputs(request, print).photo.pixels.nbytes
        read = time.perf_counter()
        (made,) = map(unwrap, runner.make([request], Progress()))  # which reads them again
        edited = time.perf_counter()
        (folder / "result").write_bytes(outputs.write(made.picture(0), format))
        reading = read - started
        return Measured(reading, edited - read - reading, time.perf_counter() - edited, memory("VmHWM"), pixels)

    once()  # loads the weights
    runs = [once() for _ in range(rounds)]
    return Measured(*map(statistics.median, zip(*runs, strict=True)))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--size", default="8256x5504")
    parser.add_argument("--format", default="tiff", choices=("tiff", "png"))
    parser.add_argument("--rounds", type=int, default=3)
    args = parser.parse_args()
    results = {}
    with tempfile.TemporaryDirectory() as folder:
        for size in (SMALL, args.size):
            prepare(Path(folder), size)
            results[size] = apart(measure, Path(folder), size, args.format, args.rounds)
    print(hardware())
    rows = [(size, *each[:3], each.peak / 1e9, each.pixels / 1e9) for size, each in results.items()]
    table(("Photo", "Reading, s", "Between, s", "Writing, s", "Peak, GB", "Its pixels, GB"), rows)
    small, large = results.values()
    print(f"The large photo adds {(large.peak - small.peak - large.pixels) / 1e9:.2f} GB beyond its own pixels.")
    print(f"Between reading and writing it takes {large.editing / small.editing:.2f} times as long.")


if __name__ == "__main__":
    main()
