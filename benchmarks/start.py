"""How long a start takes: what this machine's CPU spends, and a GB10's start modelled from that.

    python benchmarks/start.py compile    what a first run compiles, built here for sm_121 at the released widths
    python benchmarks/start.py second     from a second process's start to its first step

`second` makes a picture with the miniature, whose weights take no time to read, and forces the compiled kernels that
a GPU would use. Its first process compiles them, which needs a C++ compiler and takes a minute or two.
"""

import argparse
import os
import tempfile
import time
import uuid
from dataclasses import dataclass

import common

DISK_RATE = 9.4 * 2**30  # bytes a second: direct reads on a GB10, as SGLang reports them
CUDA_SECONDS = 1.0  # assumed, to make the context and load the libraries' kernels
ENCODING_SECONDS = 0.2  # from the rehearsal


@dataclass(frozen=True)
class Files:
    """What a GB10 would read, and which encoder stands for it here."""

    encoder_precision: str
    encoder_bytes: float
    transformer_bytes: float


SETUPS = {
    "bf16, the nf4 encoder": Files("nf4", 15.3e9, 40.4e9),
    "int8, the nf4 encoder": Files("nf4", 15.3e9, 21.1e9),
    "int8, Comfy-Org's nvfp4 encoder": Files("bf16", 14.5e9, 21.1e9),
}


@dataclass(frozen=True)
class Start:
    """CPU seconds of each phase before the first step. The work is on one thread, so a quiet machine takes as long."""

    imports: float
    checks: float
    rest: float


def measure_start(encoder_precision: str) -> Start:
    """Call it in a new process."""
    from h3_kiln import libraries

    libraries.own_the_process()  # as the command does
    with libraries.importing():
        from h3_kiln import Kiln

    first_seen: dict[str, float] = {}

    def note(stage: str, done: int, total: int) -> None:
        if stage != "sampling" or done:
            first_seen.setdefault(stage, time.process_time())

    with Kiln("miniature", encoder_precision=encoder_precision, device="cpu") as kiln:
        imported = time.process_time()
        kiln.generate(f"a red circle {uuid.uuid4()}", width=64, height=64, min_canvas=32, progress=note)
    checks_began = first_seen["checking kernels"]
    checks = min(moment for moment in first_seen.values() if moment > checks_began) - checks_began
    return Start(imported, checks, first_seen["sampling"] - imported - checks)


def on_a_gb10(start: Start, files: Files) -> float:
    """The transformer is read beside the encoder, with half of the disk each, and then beside the checks."""
    encoder = files.encoder_bytes / DISK_RATE
    transformer_left = files.transformer_bytes / DISK_RATE - encoder
    loading_the_encoder = max(start.rest, 2 * encoder)
    return start.imports + CUDA_SECONDS + loading_the_encoder + ENCODING_SECONDS + max(start.checks, transformer_left)


def second_start(cache: str) -> None:
    os.environ["H3_KILN_CACHE_DIR"] = cache
    os.environ["H3_KILN_KERNELS"] = "pointwise=compiled,vae=compiled"
    if not os.path.isdir(os.path.join(cache, "kernels")):
        common.apart(measure_start, "nf4")
    measured = {precision: common.apart(measure_start, precision) for precision in ("nf4", "bf16")}
    rows = []
    for name, files in SETUPS.items():
        start = measured[files.encoder_precision]
        rows.append([name, start.imports, start.checks, start.rest, on_a_gb10(start, files)])
    common.table(["files", "imports, s", "checks, s", "the rest, s", "modelled for a GB10, s"], rows)


def measure_compiling(precision: str) -> list[object]:
    import sm121

    made = sm121.compile_for(precision)
    return [precision, made.graphs, len(made.shared_bytes), made.cpu_seconds]


def first_compile(cache: str) -> None:
    os.environ["H3_KILN_CACHE_DIR"] = cache
    rows = [common.apart(measure_compiling, precision) for precision in ("bf16", "int8", "fp8")]
    common.table(["precision", "graphs", "Triton kernels", "seconds of one core"], rows)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("what", choices=["compile", "second"])
    parser.add_argument("--cache", help="a cache folder to keep, so that `second` compiles only once")
    args = parser.parse_args()
    with tempfile.TemporaryDirectory() as scratch:
        measure = first_compile if args.what == "compile" else second_start
        measure(args.cache or scratch)
    print(common.hardware())


if __name__ == "__main__":
    main()
