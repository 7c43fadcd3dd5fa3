"""Installs whatever is missing, draws one picture through ComfyUI and prints the PNG's path."""

import argparse
import json
import os
import shutil
import signal
import subprocess
import sys
from pathlib import Path

import install
from install import HOST, PYTHON, ROOT, say
from server import Refused, Server, failure, link
from template_graphs import OFFICIAL, TEMPLATES

PROBE = """
import json, torch
print(json.dumps({"version": torch.__version__, "built_for_cuda": torch.version.cuda is not None,
                  "gpu": torch.cuda.is_available() or torch.backends.mps.is_available()}))
"""


def parse_arguments() -> argparse.Namespace:
    parser = argparse.ArgumentParser(
        prog="scripts/start",
        description=__doc__,
        epilog="COMFYUI_PATH names a ComfyUI of your own. Its code and models are used, and its Python is left alone.",
    )
    parser.add_argument("--prompt", help="what to draw (default: the template's prompt)")
    parser.add_argument("--seed", type=int, help="default: the template's seed")
    parser.add_argument(
        "--model",
        nargs="?",
        const=OFFICIAL,
        default="miniature",
        help=f"a checkpoint's folder or its name in the loaders; alone, {OFFICIAL}. Nothing is downloaded",
    )
    parser.add_argument("--ui", action="store_true", help="leave ComfyUI running afterwards")
    parser.add_argument("--port", type=int, default=0, help="default: a free one")
    parser.add_argument("--cpu", action="store_true", help="use the CPU even beside a GPU")
    return parser.parse_args()


def device_flags(torch: dict, nvidia_gpus: list[str]) -> list[str]:
    """ComfyUI's flags for this machine. It stops where an NVIDIA GPU would sit idle unnoticed."""
    if torch["gpu"]:
        return []
    if not nvidia_gpus:
        return ["--cpu"]
    if torch["built_for_cuda"]:
        problem = (
            "cannot use it. Check the driver with nvidia-smi (CUDA 13 needs 580 or later) and CUDA_VISIBLE_DEVICES"
        )
    else:
        problem = (
            "is a CPU-only build. Install a CUDA build of torch and torchvision (CUDA 13 for a GB10) with "
            f"{PYTHON} -m pip, as https://pytorch.org/get-started/locally/ describes"
        )
    raise SystemExit(f"This machine has {nvidia_gpus[0]}, but torch {torch['version']} {problem}. Or pass --cpu.")


def probe_torch() -> dict:
    """What .venv's torch is, and whether it finds a GPU."""
    probe = subprocess.run([PYTHON, "-I", "-c", PROBE], capture_output=True, text=True)
    if probe.returncode:
        raise SystemExit(f"{probe.stderr}\ntorch does not import. Delete {install.VENV} and run again.")
    return json.loads(probe.stdout.splitlines()[-1])


def model_name(model: str, base: Path) -> str:
    """The name under which the loaders list `model`. A folder is linked into the model folders first."""
    folder = Path(model).expanduser()
    if model in ("miniature", OFFICIAL) or not folder.is_dir():
        return model
    name = f"linked/{folder.resolve().name}"
    link(base / "models/diffusers" / name, folder.resolve())
    return name


def model_flags(comfyui: Path, base: Path) -> list[str]:
    """Lets the loaders see that ComfyUI's own model folders too."""
    folders = {name: name for name in ("diffusers", "diffusion_models", "text_encoders", "vae", "loras")}
    config = base / "extra_model_paths.yaml"
    config.write_text(json.dumps({"comfyui": {"base_path": str(comfyui / "models"), **folders}}))
    return ["--extra-model-paths-config", str(config)]


def demo(model: str, prompt: str | None, seed: int | None) -> tuple[dict, dict]:
    """The template's API form and its workflow, which goes into the PNG, with the same values in both."""
    name = "miniature_demo" if model == "miniature" else "text_to_image"
    graph = json.loads((ROOT / f"workflows/api/{name}.json").read_text())
    workflow = json.loads((ROOT / f"workflows/{TEMPLATES[name].title}.json").read_text())
    for node in workflow["nodes"]:
        inputs = graph.get(str(node["id"]), {}).get("inputs", {})
        for key, value in {"model": model, "prompt": prompt, "seed": seed}.items():
            if key in inputs and value is not None:
                widgets = node["widgets_values"]
                widgets[widgets.index(inputs[key])] = value
                inputs[key] = value
    return graph, workflow


def draw(server: Server, graph: dict, workflow: dict) -> Path:
    """Run the graph, print what its nodes say, and return its picture."""
    entry = server.history(server.queue(graph, extra_data={"extra_pnginfo": {"workflow": workflow}}))
    if problem := failure(entry):
        raise Refused(problem)
    for output in entry["outputs"].values():
        for text in output.get("text", []):
            say(text)
    return server.files(entry)[0]


def prepare_folders(comfyui: Path, base: Path) -> None:
    """Supply the picture that the templates name, and have results saved in this checkout's output."""
    example = "input/example.png"
    if (comfyui / example).exists() and not (base / example).exists():
        shutil.copyfile(comfyui / example, base / example)
    if not (base / "output").exists():
        (ROOT / "output").mkdir(exist_ok=True)
        link(base / "output", ROOT / "output")


def main() -> None:
    arguments = parse_arguments()
    install.make_venv()
    comfyui = install.comfyui_for_demo()
    install.install(comfyui)

    base = HOST / "base"
    link(base / "custom_nodes/h3-kiln", ROOT)
    flags = ["--cpu"] if arguments.cpu else device_flags(probe_torch(), install.nvidia_gpus())
    flags += [*model_flags(comfyui, base), "--preview-method=auto"]
    graph, workflow = demo(model_name(arguments.model, base), arguments.prompt, arguments.seed)
    server = Server(comfyui, base, flags, python=PYTHON, port=arguments.port)
    prepare_folders(comfyui, base)

    signal.signal(signal.SIGTERM, lambda *_: sys.exit(143))  # so that ComfyUI ends with this script
    say(f"Starting ComfyUI from {os.path.relpath(comfyui)}. Its log is {os.path.relpath(server.log_path)}")
    try:
        with server:
            if arguments.model == "miniature":
                say("Drawing with the miniature: a stand-in that shows the pipeline working, not H3-Image's quality.")
            else:
                say(f"Drawing with {arguments.model}. The log shows the progress.")
            print(draw(server, graph, workflow).resolve(), flush=True)
            if arguments.ui:
                say(f"ComfyUI is at {server.url}. Drop that PNG on it, or open Templates. Ctrl+C ends it.")
                raise RuntimeError(f"ComfyUI ended with status {server.process.wait()}.")
    except (Refused, RuntimeError) as problem:
        raise SystemExit(f"{problem}\nComfyUI's log is {server.log_path}") from None


if __name__ == "__main__":
    try:
        main()
    except KeyboardInterrupt:
        sys.exit(130)
