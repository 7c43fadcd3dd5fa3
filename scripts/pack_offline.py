"""Packs the libraries that scripts/gpu_report.py needs on a machine with no network.

    there$ python -m pip freeze > have.txt
    here$  .venv/bin/python scripts/pack_offline.py have.txt --python 3.12 --machine x86_64 --cuda 130
    there$ tar xf offline.tar.xz && python scripts/gpu_report.py      (in a copy of this repository)

The machine needs its own torch and torchvision. The other libraries are packed at the versions in .venv.
"""

import argparse
import re
import shutil
import subprocess
import sys
import tarfile
import tempfile
from importlib import metadata
from pathlib import Path

from install import PINNED, ROOT, host_requirements, pinned_comfyui
from packaging.requirements import Requirement
from packaging.utils import canonicalize_name

FOR_TESTS = ("pytest", "accelerate")
NOT_NEEDED = ("torch", "torchvision", "numpy", "comfyui-frontend-package", "comfyui-embedded-docs")


def missing(wanted: list[str], have: dict[str, str]) -> dict[str, str]:
    """The libraries to pack, with their versions. In `have`, an empty version stands for any."""
    found = {}
    waiting = [Requirement(line) for line in wanted]
    while waiting:
        need = waiting.pop()
        name = canonicalize_name(need.name)
        if name in found or name in NOT_NEEDED:
            continue
        if need.marker and not need.marker.evaluate({"extra": ""}):
            continue
        if name in have and (not have[name] or need.specifier.contains(have[name], prereleases=True)):
            continue
        found[name] = metadata.version(name)
        waiting += map(Requirement, metadata.requires(name) or [])
    return found


def install(versions: dict[str, str], site: str, python: str, machine: str) -> None:
    """Installs another machine's wheels into the folder `site`."""
    platforms = [f"--platform=manylinux_2_{minor}_{machine}" for minor in range(17, 40)]
    platforms.append(f"--platform=manylinux2014_{machine}")
    pip = [sys.executable, "-m", "pip", "install", "-q", "--no-deps", "--no-compile", "--only-binary=:all:"]
    pinned = [f"{name}=={version}" for name, version in versions.items()]
    subprocess.run([*pip, "--target", site, "--python-version", python, *platforms, *pinned], check=True)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("have", type=Path, help="the machine's pip freeze")
    parser.add_argument("--python", default="3.12")
    parser.add_argument("--machine", default="x86_64", help="aarch64 for a GB10")
    parser.add_argument("--cuda", default="130", help="torch's CUDA there; bitsandbytes' other builds are left out")
    parser.add_argument("--comfyui", action="store_true", help="also ComfyUI and its libraries, which are much larger")
    parser.add_argument("--output", type=Path, default=Path("offline.tar.xz"))
    args = parser.parse_args()
    have = {
        canonicalize_name(name): version
        for name, version in re.findall(r"^([\w.-]+)(?:==(\S+))?", args.have.read_text(), re.M)
    }
    wanted = [line for line in (ROOT / "requirements.txt").read_text().splitlines() if not line.startswith("#")]
    wanted += FOR_TESTS
    if args.comfyui:
        wanted += [*host_requirements(pinned_comfyui()), "torchaudio"]
    packed = missing(wanted, have)
    with tempfile.TemporaryDirectory() as site, tarfile.open(args.output, "w:xz") as archive:
        install(packed, site, args.python, args.machine)
        for path in Path(site).glob("bitsandbytes/libbitsandbytes_*"):
            if not path.stem.endswith(("_cpu", f"_cuda{args.cuda}")):
                path.unlink()
        shutil.rmtree(Path(site, "bin"), ignore_errors=True)
        archive.add(site, ".site")
        if args.comfyui:
            archive.add(PINNED, ".host/pinned", filter=lambda entry: None if "__pycache__" in entry.name else entry)
    print(f"{args.output}: {args.output.stat().st_size / 2**20:.1f} MiB, with {', '.join(sorted(packed))}")


if __name__ == "__main__":
    main()
