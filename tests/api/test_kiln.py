"""The Python class. test_routes.py compares it with the other doors."""

import json

import pytest
from api_tools import noise, pixels
from running import PROMPT, SMALL, make

from h3_kiln import Kiln, KilnError
from h3_kiln.api.models import Models
from h3_kiln.loaders.comfyui import locate
from h3_kiln.pipeline import executor


@pytest.fixture
def kiln(sharded):
    with Kiln(sharded, device="cpu") as made:
        yield made


def stages_of(kiln, prompts):
    stages = []
    pictures = kiln.generate(prompts, seed=3, **SMALL, progress=lambda stage, *_: stages.append(stage))
    kept = [stage for stage in stages if stage in ("encoding", "sampling")]
    return pictures, [stage for n, stage in enumerate(kept) if not n or kept[n - 1] != stage]


def test_a_list_is_encoded_before_it_is_sampled(empty_cache, kiln, sharded):
    pictures, stages = stages_of(kiln, ["a cat", "a dog"])
    assert stages == ["encoding", "sampling"]
    expected = [pixels(make(sharded, prompt, encoder="auto", seed=3).images[0]) for prompt in ("a cat", "a dog")]
    assert list(map(pixels, pictures)) == expected and expected[0] != expected[1]


def test_a_long_list_goes_in_windows(empty_cache, kiln, monkeypatch):
    monkeypatch.setattr(executor, "WINDOW_BYTES", 1)
    assert stages_of(kiln, ["a cat", "a dog"])[1] == ["encoding", "sampling"] * 2


def test_a_bad_prompt_or_size_is_refused_before_any_weight_is_read(empty_cache, kiln, monkeypatch):
    with pytest.raises(KilnError, match="blank"):
        kiln.generate(["a cat", ""], **SMALL)
    monkeypatch.setenv("H3_KILN_MEMORY_GB", "0.1")
    with pytest.raises(KilnError, match="H3_KILN_MEMORY_GB"):
        kiln.generate("a cat", width=4096, height=4096, progress=lambda *_: pytest.fail("it started"))
    assert empty_cache.held() == 0


def test_a_drawn_seed_can_be_used_again(kiln):
    _, second = kiln.generate(PROMPT, batch_size=2, **SMALL)
    assert pixels(kiln.generate(PROMPT, seed=second.info["seed"], **SMALL)[0]) == pixels(second)


def test_the_callback_can_cancel_and_close_frees_everything(empty_cache, kiln):
    def cancel(stage, done, total):
        if stage == "sampling":
            raise InterruptedError

    with pytest.raises(InterruptedError):
        kiln.generate(PROMPT, **SMALL, progress=cancel)
    assert kiln.generate(PROMPT, images=noise(), width=48, min_canvas=32)[0].size == (48, 32)
    assert empty_cache.held()
    kiln.close()
    assert empty_cache.held() == 0
    with pytest.raises(KilnError, match="closed"):
        kiln.generate(PROMPT)


def test_closing_one_kiln_leaves_anothers_weights(empty_cache, kiln, sharded, plain):
    kiln.generate(PROMPT, **SMALL)
    held = empty_cache.held()
    for model in (sharded, plain):
        with Kiln(model, device="cpu") as other:
            other.generate(PROMPT, **SMALL)
        assert empty_cache.held() == held > 0


def test_none_is_absent_and_a_negative_prompt_is_told_what_to_do(kiln):
    (picture,) = kiln.generate(PROMPT, seed=None, steps=None, negative_prompt="", **SMALL)
    assert json.loads(picture.info["h3-kiln"])["steps"] == 6
    with pytest.raises(KilnError, match="prompt_weights"):
        kiln.generate(PROMPT, negative_prompt="blur")
    with pytest.raises(KilnError, match="no setting stpes"):
        kiln.generate(PROMPT, stpes=4)


def test_precisions_and_loras_reach_the_engine(sharded, tmp_path):
    import torch
    from safetensors.torch import save_file

    layer, generator = "transformer.transformer_blocks.0.attn.to_v", torch.Generator().manual_seed(0)
    shapes = {f"{layer}.lora_A.weight": (4, 192), f"{layer}.lora_B.weight": (128, 4)}
    save_file({k: torch.randn(s, generator=generator) for k, s in shapes.items()}, lora := tmp_path / "a.safetensors")

    def picture(**options):
        with Kiln(sharded, precision="int8", encoder_precision="bf16", device="cpu", **options) as kiln:
            return pixels(kiln.generate(PROMPT, seed=0, **SMALL)[0])

    expected = pixels(make(sharded, precision="int8").images[0])
    assert picture(loras={lora: 0}) == expected != picture(loras=[lora])


@pytest.mark.parametrize(
    ("options", "reason"),
    [
        ({"model": "absent"}, "Found here: .*miniature"),
        ({"model": "/no/such/folder"}, "does not exist"),
        ({"model": "dit.safetensors"}, "dit.safetensors. was not found"),
        ({"precision": "fp4"}, "Choose one of"),
        ({"device": "gpu"}, "cannot be used"),
        ({"loras": [("a", "strong")]}, "strength"),
        ({"workers": 0}, "workers is 0"),
        ({"workers": 2, "device": "cpu"}, "Leave out device"),
        ({"cluster_mode": "split"}, "no cluster"),
    ],
)
def test_bad_options(options, reason):
    with pytest.raises(KilnError, match=reason):
        Kiln(**{"model": "miniature"} | options)


def test_the_environment_refines_only_its_own_model(monkeypatch):
    for name, value in {"MODEL": "a", "VAE": "v", "PRECISION": "int8"}.items():
        monkeypatch.setenv(f"H3_KILN_{name}", value)
    assert Models.choose() == Models.choose(model="a") == Models("a", "a", "v", "int8")
    assert Models.choose(precision="fp8") == Models("a", "a", "v", "fp8")
    assert Models.choose(model="b") == Models("b", "b", "b")


def test_names_are_found_in_comfyuis_folders(sharded, tmp_path, monkeypatch):
    monkeypatch.setenv("COMFYUI_PATH", str(tmp_path))
    (tmp_path / "models/unet/h3").mkdir(parents=True)
    (file := tmp_path / "models/unet/h3/dit.safetensors").touch()
    (tmp_path / "extra_model_paths.yaml").write_text(
        f"disk:\n  base_path: {sharded.parent}\n  diffusers: |\n    x\n    .\n"
    )
    assert locate("transformer", "h3/dit.safetensors") == locate("transformer", str(file))
    assert locate("vae", "sharded").path == sharded
