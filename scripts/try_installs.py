"""Installs the last commit each way that a user can, outside the checkout, and draws a picture with each.

    python3 scripts/try_installs.py [--lowest PYTEST_ARGUMENTS...]

It makes a new environment of about 7 GB, so it is not part of the tests. --lowest also runs the tests there, on the
lowest versions that pyproject.toml allows.
"""

import argparse
import json
import os
import subprocess
import sys
import tempfile
import tomllib
from pathlib import Path

import demo
import install
from install import ROOT, call, say
from server import Server

HOSTS_OWN = ("torch", "torchvision", "numpy")
OLDER_NUMPY = "numpy==2.2.6"  # not the newest, so that an upgrade would show
DRAW = """
import sys, h3_kiln
assert h3_kiln.__file__.startswith(sys.prefix), h3_kiln.__file__
with h3_kiln.Kiln("miniature") as kiln:
    (picture,) = kiln.generate("a red circle on a blue background", seed=1, width=256, height=256, min_canvas=32)
assert picture.size == (256, 256)
picture.save(sys.argv[1])
"""


def versions(python: Path) -> dict[str, str]:
    listing = json.loads(subprocess.check_output([python, "-m", "pip", "list", "--format=json"]))
    return {each["name"]: each["version"] for each in listing if each["name"] in HOSTS_OWN}


def try_installs(folder: Path, comfyui: Path, lowest: list[str] | None) -> None:
    python = folder / "venv/bin/python"
    pip = (python, "-m", "pip", "--quiet")
    call(sys.executable, "-m", "venv", folder / "venv")
    call(*pip, "install", *install.TORCH, OLDER_NUMPY, *install.host_requirements(comfyui))
    call(*pip, "install", "--no-deps", install.TORCHAUDIO)
    before = versions(python)

    clone = folder / "base/custom_nodes/any name.v2"
    call("git", "clone", "--quiet", ROOT, clone)
    call(*pip, "install", "-r", clone / "requirements.txt")
    if versions(python) != before:
        raise SystemExit(f"requirements.txt changed {before} to {versions(python)}.")
    with Server(comfyui, folder / "base", ["--cpu"], python=python) as server:
        demo.draw(server, *demo.demo("miniature", None, None))
    say(f"PASSED: a clone in custom_nodes, leaving {before}")

    call(*pip, "wheel", "--no-deps", "--wheel-dir", folder, clone)
    for source in (next(folder.glob("*.whl")), f"git+{ROOT.as_uri()}"):
        call(*pip, "install", source)
        call(python, "-I", "-c", DRAW, folder / "picture.png")
        call(python.with_name("h3-kiln"), "--help")
        call(*pip, "uninstall", "--yes", "comfyui-h3-kiln")
        say(f"PASSED: pip install {source}")

    if lowest is not None:
        project = tomllib.loads((clone / "pyproject.toml").read_text())["project"]
        bounded = [*project["dependencies"], *project["optional-dependencies"]["cluster"]]
        pins = [each.replace(">=", "==") for each in bounded if ">=" in each]
        checkout = clone.rename(folder / "checkout")
        call(*pip, "uninstall", "--yes", "kernels")  # it came with the newest transformers, and breaks the lowest
        call(*pip, "install", *pins, "--editable", f"{checkout}[cluster,dev]")
        os.chdir(checkout)
        os.environ["COMFYUI_PATH"] = str(comfyui)
        call(python.with_name("pytest"), *lowest)
        say(f"PASSED: the tests on {' '.join(pins)}")


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--lowest", nargs=argparse.REMAINDER)
    arguments = parser.parse_args()
    install.make_venv()
    with tempfile.TemporaryDirectory(prefix="h3-kiln-installs-") as name:
        try_installs(Path(name).resolve(), install.comfyui_for_tests(), arguments.lowest)
