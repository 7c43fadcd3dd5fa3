"""What gets installed, and scripts/start's decisions. scripts/try_installs.py does the slow, whole installs."""

import json
import shutil
import subprocess
import sys
import tomllib
import zipfile

import demo
import install
import pytest
from comfy_host import Comfy
from install import ROOT
from packaging.requirements import Requirement
from packaging.version import Version
from PIL import Image
from shrunk import read

from h3_kiln.libraries import LOWEST
from h3_kiln.settings import VERSION

PROJECT = tomllib.loads((ROOT / "pyproject.toml").read_text())["project"]
SHIPPED = ("api", "cluster", "engine", "loaders", "memory", "nodes", "pipeline", "miniature", "web", "workflows")


def test_the_requirements_agree_everywhere_and_leave_torch_to_the_host():
    lines = [line for line in (ROOT / "requirements.txt").read_text().splitlines() if not line.startswith("#")]
    assert lines == PROJECT["dependencies"]
    requirements = {each.name: list(each.specifier) for each in map(Requirement, lines)}
    assert not {"torch", "torchvision", "torchaudio", "numpy"} & requirements.keys()
    assert PROJECT["version"] == VERSION
    assert {bound.operator for bounds in requirements.values() for bound in bounds} == {">="}
    assert {name: Version(requirements[name][0].version) for name in LOWEST} == {
        name: Version(version) for name, version in LOWEST.items()
    }


def test_the_wheel_is_whole_and_draws_from_a_folder_of_any_name(tmp_path):
    source = tmp_path / "source"
    for folder in SHIPPED:
        shutil.copytree(ROOT / folder, source / folder, ignore=shutil.ignore_patterns("__pycache__"))
    for path in ROOT.glob("*.py"):
        shutil.copy(path, source)
    expected = {f"h3_kiln/{path.relative_to(source).as_posix()}" for path in source.rglob("*") if path.is_file()}
    for name in ("pyproject.toml", "README.md", "LICENSE"):
        shutil.copy(ROOT / name, source)
    subprocess.run([sys.executable, "-m", "build", "--wheel", "--no-isolation", "-o", tmp_path, source], check=True)
    with zipfile.ZipFile(next(tmp_path.glob("*.whl"))) as wheel:
        assert {name for name in wheel.namelist() if name.startswith("h3_kiln/")} == expected
        wheel.extractall(tmp_path / "wheel")

    # The checkout is installed as h3_kiln here, which a user's clone is not.
    (tmp_path / "sitecustomize.py").write_text("import sys\nsys.modules['h3_kiln'] = None\n")
    comfy = Comfy(tmp_path / "base", pack_name=None, env={"PYTHONPATH": str(tmp_path)})
    (tmp_path / "wheel/h3_kiln").rename(comfy.base / "custom_nodes/My Kiln-v1.2 (é)")
    with comfy:
        path = demo.draw(comfy, *demo.demo("miniature", "a green square on a black background", 5))
    with Image.open(path) as picture:
        assert picture.size == (256, 256)
        values = [node.get("widgets_values") for node in json.loads(picture.info["workflow"])["nodes"]]
    assert any(each[:1] == ["a green square on a black background"] for each in values)
    assert any(each[:3] == [256, 256, 5] for each in values)


@pytest.mark.parametrize(("model", "template"), [("miniature", "miniature_demo"), ("a/b", "text_to_image")])
def test_the_demo_takes_the_template_for_its_model(model, template):
    graph, workflow = demo.demo(model, None, None)
    expected = json.dumps([read(f"api/{template}"), read(template)]).replace(demo.OFFICIAL, model)
    assert [graph, workflow] == json.loads(expected)


def test_start_stops_where_an_nvidia_gpu_would_sit_idle():
    cpu_only = {"version": "2.14.1+cpu", "built_for_cuda": False, "gpu": False}
    assert demo.device_flags(cpu_only, []) == ["--cpu"]
    assert demo.device_flags(cpu_only | {"built_for_cuda": True, "gpu": True}, ["GPU 0: NVIDIA GB10"]) == []
    with pytest.raises(SystemExit, match="GB10.*CPU-only build.*CUDA 13"):
        demo.device_flags(cpu_only, ["GPU 0: NVIDIA GB10"])
    with pytest.raises(SystemExit, match="cannot use it.*driver"):
        demo.device_flags(cpu_only | {"built_for_cuda": True}, ["GPU 0: NVIDIA GB10"])


def test_gpus_are_read_from_nvidia_smi(tmp_path, monkeypatch):
    monkeypatch.setenv("PATH", str(tmp_path))
    assert install.nvidia_gpus() == []
    (tmp_path / "nvidia-smi").write_text("#!/bin/sh\necho 'GPU 0: NVIDIA GB10 (UUID: GPU-1)'\n")
    (tmp_path / "nvidia-smi").chmod(0o755)
    assert install.nvidia_gpus() == ["GPU 0: NVIDIA GB10"]


def test_comfyuis_requirements_go_in_without_torch(tmp_path):
    (tmp_path / "requirements.txt").write_text("torch>=2\ntorchsde\n\n#extras\ntorchvision\ncomfy-kitchen==1 # pin\n")
    assert install.host_requirements(tmp_path) == ["torchsde", "comfy-kitchen==1"]


def test_the_demo_prefers_the_users_comfyui_then_the_makers_then_the_pinned_copy(tmp_path, monkeypatch):
    makers = tmp_path / "makers"
    monkeypatch.setattr(install, "HOST", tmp_path / "host")
    monkeypatch.setattr(install, "MAKERS", makers.as_uri())
    monkeypatch.setattr(install, "PINNED", tmp_path)
    monkeypatch.delenv("COMFYUI_PATH", raising=False)
    assert install.comfyui_for_demo() == tmp_path

    (makers / "comfy").mkdir(parents=True)
    (makers / "main.py").touch()
    git = ["git", "-C", makers, "-c", "user.name=test", "-c", "user.email=test@example.com", "-c", "commit.gpgsign=0"]
    for arguments in (["init", "-q"], ["add", "main.py"], ["commit", "-qm", "Add main.py"]):
        subprocess.run([*git, *arguments], check=True)
    assert list((tmp_path / "host").iterdir()) == []
    assert install.comfyui_for_demo() == tmp_path / "host/ComfyUI" and (tmp_path / "host/ComfyUI/main.py").exists()
    assert install.comfyui_for_tests() == tmp_path

    monkeypatch.setenv("COMFYUI_PATH", str(makers))
    assert install.comfyui_for_demo() == install.comfyui_for_tests() == makers.resolve()
    monkeypatch.setenv("COMFYUI_PATH", str(makers / "comfy"))
    with pytest.raises(SystemExit, match="holds no ComfyUI"):
        install.comfyui_for_demo()
