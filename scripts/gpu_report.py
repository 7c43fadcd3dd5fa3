"""Runs the GPU tests and the benchmark, and writes report.md: python scripts/gpu_report.py [--output FOLDER]

It installs nothing and needs no network. Without a GPU it runs what it can on the CPU.
"""

import argparse
import os
import subprocess
import sys
import time
from pathlib import Path

ROOT = Path(__file__).resolve().parent.parent
PINNED = ROOT / ".host/pinned"


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--output", type=Path, default=Path("output"), help="default: output")
    parser.add_argument("--seconds", type=float, default=570, help="for everything; a part that overruns is stopped")
    args = parser.parse_args()
    deadline, output = time.monotonic() + args.seconds, args.output.absolute()
    output.mkdir(parents=True, exist_ok=True)
    # scripts/pack_offline.py puts the libraries that the machine lacks in .site.
    paths = [*(str(path) for path in [ROOT / ".site"] if path.is_dir()), os.environ.get("PYTHONPATH", "")]
    environment = os.environ | {"PYTHONPATH": os.pathsep.join(filter(None, paths)), "PYTHONUNBUFFERED": "1"}
    probe = [sys.executable, "-c", "import sys, torch; sys.exit(not torch.cuda.is_available())"]
    gpu = subprocess.run(probe, env=environment).returncode == 0
    sizes = (
        ["--cases", "4mp", "edit", "--layers", "2"]
        if gpu
        else ["--cases", "quick", "--precisions", "bf16", "--rounds", "1"]
    )
    tests = ["-m", "pytest", "-q", "--tb=short", "-p", "no:cacheprovider"]
    parts = {
        "Benchmark": [ROOT, "bench", *sizes, "--json", output / "bench.json", *["--comfyui", PINNED] * PINNED.is_dir()],
        "The whole job": [*tests, ROOT / "tests/gpu/test_whole_job.py"],
        "Kernels": [*tests, ROOT / "tests/gpu/test_kernels.py"],
    }
    lines, failed = [f"# H3 Kiln on {'a GPU' if gpu else 'the CPU'}"], False
    for title, command in parts.items():
        started = time.monotonic()
        try:
            options = {"stdout": subprocess.PIPE, "stderr": subprocess.STDOUT, "timeout": max(deadline - started, 1)}
            run = subprocess.run([sys.executable, *command], env=environment, cwd=ROOT / "tests", **options)
            verdict, said = "FAILED" if run.returncode else "passed", run.stdout
        except subprocess.TimeoutExpired as late:
            verdict, said = "STOPPED at the time limit", late.stdout or b""
        failed |= verdict != "passed"
        lines += [
            f"## {title}: {verdict}, {time.monotonic() - started:.0f} s",
            f"```\n{said.decode(errors='replace').strip()}\n```",
        ]
        print(lines[-2], flush=True)
        (output / "report.md").write_text("\n\n".join(lines) + "\n")
    return int(failed)


if __name__ == "__main__":
    sys.exit(main())
