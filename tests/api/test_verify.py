"""`h3-kiln verify`: it passes sound files, and each kind of fault fails it."""

import getpass
import hashlib
import json
import shutil
from pathlib import Path
from types import SimpleNamespace

import pytest
import torch
from api_tools import command, opened
from PIL import Image

from h3_kiln import Kiln
from h3_kiln.api.diagnostics import published
from h3_kiln.api.diagnostics.comparisons import row_error
from h3_kiln.engine.kernels import pointwise, vae_ops
from h3_kiln.engine.size import Size
from h3_kiln.loaders import checksums
from h3_kiln.loaders.models import adaln, nf4
from h3_kiln.settings import VERSION

VAE = "vae_diffusers/diffusion_pytorch_model.safetensors"


@pytest.fixture
def verify(tmp_path, capsys, empty_cache):
    def run(model, *flags):
        flags += ("--device", "cpu", "-o", tmp_path / "made.png", "--json", tmp_path / "report.json")
        status = command("verify", "--model", model, "--size", "96x64", *flags)
        report = json.loads((tmp_path / "report.json").read_text())
        failed = [
            title for title, found in report["sections"].items() if "PROBLEM" in [each["level"] for each in found]
        ]
        assert report["passed"] == (status == 0) == (not failed)
        return SimpleNamespace(failed=failed, out=capsys.readouterr().out)

    return run


@pytest.mark.parametrize("flags", [(), ("--precision", "int8", "--encoder-precision", "bf16")])
def test_sound_files_pass(verify, sharded, tmp_path, flags):
    run = verify(sharded, *flags)
    assert run.failed == [], run.out
    assert run.out.count("against diffusers'") == 5 and "against transformers': identical" in run.out
    assert "published" in run.out
    assert run.out.count("identical") >= (3 if flags else 6)
    assert all(f"{stage}: " in run.out for stage in ("loading the encoder", "sampling", "decoding"))
    assert opened((tmp_path / "made.png").read_bytes()).size == (96, 64)


def test_quantised_single_files_pass(verify, files):
    run = verify(files.dit_as("int8")[0], "--encoder", files.encoder_as("int8")[0], "--vae", files.vae)
    assert run.failed == [], run.out
    assert "against diffusers'" not in run.out


@pytest.mark.parametrize("record", ["published list", "cache blob", "local download"])
def test_a_changed_byte_fails_and_the_report_names_no_user(verify, plain, tmp_path, monkeypatch, record):
    monkeypatch.setattr(getpass, "getuser", lambda: "alice")
    folder = shutil.copytree(plain, tmp_path / "alice/model")
    data = bytearray((folder / VAE).read_bytes())
    checksum = hashlib.sha256(data).hexdigest()
    if record == "published list":
        monkeypatch.setattr(checksums, "PUBLISHED", tmp_path / "list.txt")
        checksums.PUBLISHED.write_text(f"{checksum} {len(data)} {Path(VAE).name}\n")
    elif record == "cache blob":
        (folder / VAE).symlink_to((folder / VAE).rename(tmp_path / checksum))
    else:
        (note := folder / f".cache/huggingface/download/{VAE}.metadata").parent.mkdir(parents=True)
        note.write_text(f"{'8' * 40}\n{checksum}\n1700000000.0\n")
    assert checksums.expected(folder / VAE) == checksums.measure(folder / VAE, hashlib.sha256())
    data[-4] ^= 1
    (folder / VAE).write_bytes(data)
    run = verify(folder)
    assert run.failed == ["Checksums"] and f"USER/model/{VAE} has SHA-256" in run.out
    assert "alice" not in run.out + (tmp_path / "report.json").read_text()


@pytest.mark.parametrize(
    ("module", "name", "spoil", "section"),
    [
        (pointwise, "_partners", lambda real: lambda x, half: x.clone(), "Transformer"),
        (adaln, "Timesteps", lambda real: lambda width, **_: real(width, False, 0), "Transformer"),
        (nf4, "quantise", lambda real: lambda *a: (made := real(*a)) | {"absmax": made["absmax"].flip(0)}, "Encoder"),
        (vae_ops, "_gated", lambda real: lambda y, bias: real(y.flip(-1), bias), "VAE"),
    ],
    ids=["rotary", "time embedding", "nf4", "swiglu"],
)
def test_a_wrong_kernel_fails(verify, plain, monkeypatch, module, name, spoil, section):
    monkeypatch.setattr(module, name, spoil(getattr(module, name)))
    assert verify(plain).failed == [section]


def test_a_few_huge_rows_do_not_hide_a_fault_in_the_others():
    expected = torch.ones(100, 8)
    expected[0] = 4e6  # as in the released transformer
    found = expected.clone()
    found[1:] *= 1.5
    assert row_error(found, expected) == pytest.approx(0.5, abs=0.01)


def test_the_published_example_is_made_and_compared_with_the_left_picture(verify, plain, tmp_path, monkeypatch):
    monkeypatch.setattr(published, "SIZE", Size(128, 96))
    with Kiln(plain, encoder_precision="bf16", device="cpu") as kiln:
        right, wrong = kiln.generate("a feast", seed=42, batch_size=2, width=128, height=96, min_canvas=32)
    sheet = Image.new("RGB", (260, 96))
    sheet.paste(right)
    sheet.paste(wrong, (132, 0))
    for name in (published.PROMPT_FILE, published.PICTURE_FILE):
        (tmp_path / "hub" / name).parent.mkdir(parents=True)
    (tmp_path / "hub" / published.PROMPT_FILE).write_text("a feast\n")
    sheet.save(tmp_path / "hub" / published.PICTURE_FILE, quality=95, subsampling=0)

    run = verify(plain, "--encoder-precision", "bf16", "--published", tmp_path / "hub")
    assert run.failed == []
    assert "dB from the published picture" in run.out
    assert opened((tmp_path / "made-published.png").read_bytes()).tobytes() == right.tobytes()
    theirs = published.example(tmp_path / "hub").picture
    assert [published.judge(wrong, theirs, exact).level for exact in (True, False)] == ["PROBLEM", "warning"]


def test_an_example_that_cannot_be_had_is_refused_before_any_work(plain, tmp_path, capsys):
    assert command("verify", "--model", plain, "-o", tmp_path / "made.png", "--published") == 1  # the tests are offline
    assert "name it after --published" in capsys.readouterr().err
    assert not (tmp_path / "made.png").exists()


def test_the_version(capsys):
    with pytest.raises(SystemExit, match="0"):
        command("--version")
    assert capsys.readouterr().out == f"h3-kiln {VERSION}\n"
