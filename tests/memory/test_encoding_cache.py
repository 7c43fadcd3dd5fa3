"""What reaches the disk: nothing that saw a picture, and no prompt of a service's clients."""

import pytest
import torch
from PIL import Image
from running import PROMPT, SMALL

from h3_kiln import Kiln, settings
from h3_kiln.files import DRAFT_PREFIX
from h3_kiln.memory import encoding_cache
from h3_kiln.memory.disk_cache import ENCODINGS

pytestmark = pytest.mark.usefixtures("empty_cache")


def stored():
    return {path for path in settings.cache_dir().rglob("*") if path.is_file()}


@pytest.fixture
def kiln(sharded):
    with Kiln(sharded, encoder_precision="bf16", device="cpu") as opened:
        yield opened


@pytest.mark.parametrize("use", ["images", "start"])
def test_another_picture_adds_no_file_and_the_same_one_is_not_encoded_again(kiln, use):
    def stages_for(colour):
        stages = set()
        picture = {use: Image.new("RGB", (64, 64), colour)}
        if use == "start":
            picture["denoise"] = 0.5
        kiln.generate(PROMPT, **picture, **SMALL, progress=lambda stage, *_: stages.add(stage))
        return {stage for stage in stages if "encod" in stage}

    stages_for("red")
    before = stored()
    assert stages_for("blue")
    assert stored() == before
    assert not stages_for("blue")


def test_a_prompt_is_saved_unless_the_process_serves_others(kiln):
    kiln.generate(PROMPT, **SMALL)
    assert len(ENCODINGS.groups()) == 1
    before = stored()
    encoding_cache.keep_prompts_off_disk()
    kiln.generate("a client's prompt", **SMALL)
    assert stored() == before


def test_encodings_of_earlier_versions_go_at_the_next_start(sharded):
    old = settings.cache_dir() / "encodings"
    for name in ("0123456789abcdef" * 2, f"{DRAFT_PREFIX}half-written", "the user's own"):
        (old / name).mkdir(parents=True)
        torch.save(torch.zeros(1), old / name / "encoding.safetensors")
    Kiln(sharded, device="cpu").close()
    assert [path.name for path in old.iterdir()] == ["the user's own"]
