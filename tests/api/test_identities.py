"""A model's digest follows what goes into a picture, and nothing else."""

import shutil

from running import at

from h3_kiln.api.identities import of_model


def test_stray_files_beside_a_checkpoint_change_nothing(plain, tmp_path):
    folder = shutil.copytree(plain, tmp_path / "copy")
    before = of_model(at(folder), "transformer")
    (folder / "transformer").mkdir()
    for name in ("transformer_diffusers/.DS_Store", "scheduler/log.txt", "transformer/config.json"):
        (folder / name).write_text("{}")
    assert of_model(at(folder), "transformer") == before
    (folder / "scheduler/scheduler_config.json").write_text("{}")
    assert of_model(at(folder), "transformer") != before


def test_only_a_loras_own_config_counts(tmp_path):
    names = ("style.safetensors", "adapter_model.safetensors")
    for name in names:
        (tmp_path / name).write_text(name)
    style, pefts = (of_model(at(tmp_path / name), "lora") for name in names)
    (tmp_path / "adapter_config.json").write_text("{}")
    assert of_model(at(tmp_path / names[0]), "lora") == style
    assert of_model(at(tmp_path / names[1]), "lora") != pefts
