"""The whole model at its real size, from sparse files of zeros, under a memory cap.

    python benchmarks/full_size_run.py FOLDER [--cap 20]

It needs 15 GB of disk for the prepared encoder. Run it twice on one folder to see a second start.
"""

import argparse
import os
import time
import uuid
from pathlib import Path

import common


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("folder", type=Path)
    parser.add_argument("--cap", type=float, default=20, help="H3_KILN_MEMORY_GB")
    args = parser.parse_args()
    os.environ.update(H3_KILN_MEMORY_GB=str(args.cap), H3_KILN_CACHE_DIR=str(args.folder / "cache"))
    import full_size
    from running import make

    model = args.folder / "full-size"
    if not model.exists():
        full_size.write(model)
    base = common.memory("VmRSS")
    started = time.perf_counter()
    # A prompt never seen before, or the encoder would not run.
    result = make(model, f"a red circle {uuid.uuid4()}", encoder="nf4", width=128, height=128)
    seconds = time.perf_counter() - started
    print(common.hardware())
    common.table(
        ["stage", "seconds", "peak GB", "predicted GB"],
        [(stage.name, stage.seconds, stage.peak_bytes / 1e9, stage.predicted_bytes / 1e9) for stage in result.stages],
    )
    print(f"{common.size_of(model) / 1e9:.1f} GB of files, cap {args.cap} GB, {seconds:.0f} s in all")
    print(f"Python and the libraries took {base / 1e9:.2f} GB before the first stage")


if __name__ == "__main__":
    main()
