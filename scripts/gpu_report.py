"""Runs the GPU tests and then the benchmark, and writes report.md: python scripts/gpu_report.py [--output FOLDER]

It installs nothing and needs no network. Without a GPU it runs what it can on the CPU.
"""

import argparse
import os
import subprocess
import sys
import time
from dataclasses import dataclass, field
from pathlib import Path

ROOT = Path(__file__).resolve().parent.parent
PINNED = ROOT / ".host/pinned"
SITE = ROOT / ".site"  # scripts/pack_offline.py puts the libraries that the machine lacks there
PYTEST = ["-m", "pytest", "-q", "-rs", "--tb=short", "-p", "no:cacheprovider"]
KERNEL_TESTS = str(ROOT / "tests/gpu/test_kernels.py")
JOB_TESTS = str(ROOT / "tests/gpu/test_whole_job.py")


@dataclass(frozen=True)
class Part:
    title: str
    arguments: list[str]  # for Python
    environment: dict[str, str] = field(default_factory=dict)


@dataclass(frozen=True)
class Outcome:
    verdict: str
    output: bytes


def parts(gpu: bool, output: Path) -> list[Part]:
    """The tests come first, since the times of wrong kernels are worth nothing."""
    bench = [str(ROOT), "bench", "--json", str(output / "bench.json")]
    if gpu:
        bench += ["--cases", "4mp", "edit", "--layers", "2"]
    else:
        bench += ["--cases", "quick", "--precisions", "bf16", "--rounds", "1"]
    if PINNED.is_dir():
        bench += ["--comfyui", str(PINNED)]
    return [
        Part("Kernels", [*PYTEST, KERNEL_TESTS]),
        # On Hopper this makes Triton use the matmul instructions and layouts that it uses on a GB10.
        Part("Triton kernels with DISABLE_MMA_V3=1", [*PYTEST, KERNEL_TESTS, "-k", "triton"], {"DISABLE_MMA_V3": "1"}),
        Part("The whole job", [*PYTEST, JOB_TESTS, "-k", "not through_comfyui"]),
        Part("A picture and an edit through ComfyUI", [*PYTEST, JOB_TESTS, "-k", "through_comfyui"]),
        Part("Benchmark", bench),
    ]


def run(part: Part, seconds: float | None) -> Outcome:
    environment = os.environ | {"PYTHONUNBUFFERED": "1"} | part.environment
    if SITE.is_dir():
        environment["PYTHONPATH"] = os.pathsep.join(filter(None, [str(SITE), os.environ.get("PYTHONPATH")]))
    try:
        finished = subprocess.run(
            [sys.executable, *part.arguments],
            env=environment,
            cwd=ROOT / "tests",
            stdout=subprocess.PIPE,
            stderr=subprocess.STDOUT,
            timeout=seconds,
        )
    except subprocess.TimeoutExpired as late:
        return Outcome("STOPPED at the time limit", late.stdout or b"")
    if finished.returncode:
        return Outcome("FAILED", finished.stdout)
    summary = finished.stdout.strip().rpartition(b"\n")[2]
    ran_nothing = b"skipped" in summary and b"passed" not in summary
    return Outcome("skipped" if ran_nothing else "passed", finished.stdout)


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--output", type=Path, default=Path("output"), help="default: output")
    parser.add_argument("--seconds", type=float, help="a limit for everything; a part that overruns is stopped")
    args = parser.parse_args()
    begun = time.monotonic()
    output = args.output.absolute()
    output.mkdir(parents=True, exist_ok=True)
    probe = Part("", ["-c", "import sys, torch; sys.exit(not torch.cuda.is_available())"])
    gpu = run(probe, None).verdict == "passed"
    lines = [f"# H3 Kiln on {'a GPU' if gpu else 'the CPU'}"]
    status = 0
    for part in parts(gpu, output):
        started = time.monotonic()
        left = None if args.seconds is None else max(begun + args.seconds - started, 1)
        outcome = run(part, left)
        if outcome.verdict not in ("passed", "skipped"):
            status = 1
        heading = f"## {part.title}: {outcome.verdict}, {time.monotonic() - started:.0f} s"
        print(heading, flush=True)
        lines += [heading, f"```\n{outcome.output.decode(errors='replace').strip()}\n```"]
        (output / "report.md").write_text("\n\n".join(lines) + "\n", encoding="utf-8")
    return status


if __name__ == "__main__":
    sys.exit(main())
