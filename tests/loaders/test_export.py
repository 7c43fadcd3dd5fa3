"""`h3-kiln export`, and the file that release 0.2.0 wrote with it."""

import os
import signal
from pathlib import Path

import pytest
import torch
from api_tools import command
from bitsandbytes.functional import QuantState, dequantize_4bit
from oracle import distance
from running import CPU, at, encode
from safetensors.torch import load_file

from h3_kiln.loaders.open import open_encoder
from h3_kiln.loaders.single_file import export

# Written by 0.2.0's `h3-kiln export` from a random encoder of width 16, with the embeddings that 0.2.0 got from it.
FROZEN = Path(__file__).parents[1] / "frozen/export-0.2"


def embeddings(path, encoder="auto"):
    return encode(path, encoder=encoder).segments[0].embeddings


def test_a_released_export_opens_whole_and_is_written_again_as_it_was(tmp_path):
    released, expected = FROZEN / "encoder.safetensors", load_file(FROZEN / "embeddings.safetensors")["embeddings"]
    assert open_encoder(at(released)).component.precision == "nf4"
    # bitsandbytes has other kernels for other CPUs.
    assert distance(embeddings(released), expected) < 0.1 < 0.5 < distance(embeddings(released).flip(0), expected)

    assert command("export", tmp_path / "again.safetensors", "--encoder", released) == 0
    again, before = load_file(tmp_path / "again.safetensors"), load_file(released)
    assert again.keys() == before.keys() and all(torch.equal(again[name], before[name]) for name in before)


def test_export_writes_the_packs_nf4_encoder_as_one_file(files, capsys):
    path = files.root / "exported.safetensors"
    assert command("export", path, "--encoder", files.folder) == 0
    assert "NOTICE" in capsys.readouterr().out
    assert torch.equal(embeddings(path), embeddings(files.folder, "nf4"))
    tensors, name = load_file(path), "model.language_model.layers.49.mlp.up_proj.weight"
    state = QuantState.from_dict({key: t for key, t in tensors.items() if key.startswith(f"{name}.")}, CPU)
    assert distance(dequantize_4bit(tensors[name], state), files.encoder["model.layers.49.mlp.up_proj.weight"]) < 0.12
    assert not any("layers.50" in key for key in tensors) and command("export", path, "--encoder", files.folder) == 1


@pytest.mark.skipif(os.name == "nt", reason="Windows ends a process without a signal")
def test_a_stopped_export_leaves_nothing_and_what_a_killed_one_leaves_is_named(tmp_path, capsys, monkeypatch):
    seen = []

    def stop(tensors, shapes):
        seen.extend(path.name for path in tmp_path.glob("[!.]*"))
        signal.raise_signal(signal.SIGTERM)

    with monkeypatch.context() as patch:
        patch.setattr(export, "_as_bitsandbytes", stop)
        assert command("export", tmp_path / "a.safetensors", "--encoder", "miniature") == 130
    (draft,) = seen  # what SIGKILL would have left
    assert f"Writing {tmp_path / draft}" in capsys.readouterr().err and not any(tmp_path.iterdir())

    other = tmp_path / draft.replace("a.", "b.", 1)
    for path in (tmp_path / draft, other):
        path.write_bytes(b"left")
    assert command("export", tmp_path / "a.safetensors", "--encoder", "miniature") == 0
    said = capsys.readouterr().err
    assert f"{draft}, 0.0 GB. It is replaced" in said and f"{other}, 0.0 GB. Delete it" in said
    assert sorted(tmp_path.iterdir()) == [tmp_path / "a.safetensors", other]
