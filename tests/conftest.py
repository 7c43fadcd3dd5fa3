"""Loads the repository root as the package `h3_kiln`, offline and with cache and settings folders of its own."""

import atexit
import importlib.util
import os
import shutil
import sys
import tempfile

import pytest
from comfy_host import Comfy
from install import ROOT, comfyui_for_tests

for name in [name for name in os.environ if name.startswith("H3_KILN_")]:
    del os.environ[name]
os.environ["HF_HUB_OFFLINE"] = "1"
os.environ["H3_KILN_CACHE_DIR"] = tempfile.mkdtemp(prefix="h3-kiln-cache-")
os.environ["XDG_CONFIG_HOME"] = tempfile.mkdtemp(prefix="h3-kiln-config-")  # where `h3-kiln tune` keeps its choices
for name in ("H3_KILN_CACHE_DIR", "XDG_CONFIG_HOME"):
    atexit.register(shutil.rmtree, os.environ[name], ignore_errors=True)

spec = importlib.util.spec_from_file_location("h3_kiln", ROOT / "__init__.py", submodule_search_locations=[str(ROOT)])
sys.modules["h3_kiln"] = importlib.util.module_from_spec(spec)
spec.loader.exec_module(sys.modules["h3_kiln"])

pytest_plugins = ["model_fixtures"]


@pytest.fixture(scope="session", autouse=True)
def own_claims(tmp_path_factory):
    """Other processes' claims would count against the memory that a test fakes."""
    from h3_kiln.memory import process_claims

    process_claims.FOLDER = tmp_path_factory.mktemp("processes")


@pytest.fixture(scope="session")
def comfyui_path():
    return comfyui_for_tests()


@pytest.fixture(scope="session")
def comfy(tmp_path_factory):
    """The shared server. Link checkpoints into `comfy.base / "models/diffusers"`."""
    extra_nodes = {"patch_nodes.py": (ROOT / "tests/support/patch_nodes.py").read_text()}
    with Comfy(tmp_path_factory.mktemp("comfy"), args=["--preview-method", "auto"], extra_nodes=extra_nodes) as server:
        yield server
