import errno
import os
import shutil
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import bitsandbytes
import pytest
import torch
from running import CPU, make
from safetensors.torch import save_file

from h3_kiln import libraries, settings
from h3_kiln.files import DRAFT_PREFIX
from h3_kiln.loaders.component import digest
from h3_kiln.loaders.models import nf4
from h3_kiln.loaders.safetensors import reader
from h3_kiln.loaders.safetensors.header import read_header
from h3_kiln.memory import disk_cache
from h3_kiln.memory.disk_cache import ENCODINGS, PREPARED, key_for

pytestmark = pytest.mark.usefixtures("empty_cache")
TENSORS = {"a": torch.arange(50_000, dtype=torch.int16), "b": torch.ones(3, dtype=torch.uint8)}


@pytest.fixture
def bytes_read(monkeypatch):
    """Bytes read from each file, counted on the way to the real reader."""
    counts, fill = {}, reader._fill

    def counting(file, start, view, needed):
        counts[file.path] = counts.get(file.path, 0) + needed
        fill(file, start, view, needed)

    monkeypatch.setattr(reader, "_fill", counting)
    return counts


def test_a_second_start_quantises_and_folds_nothing(plain, empty_cache, bytes_read):
    first = make(plain, encoder="nf4", precision="int8")
    before = dict(bytes_read)
    empty_cache.release()
    shutil.rmtree(ENCODINGS.folder)
    bytes_read.clear()
    assert torch.equal(make(plain, encoder="nf4", precision="int8").pixels, first.pixels)
    for path in ("text_encoder/model.safetensors", "transformer_diffusers/diffusion_pytorch_model.safetensors"):
        assert bytes_read[plain / path] < 0.4 * before[plain / path]


def test_a_known_prompt_needs_no_encoder_after_a_restart(plain, empty_cache):
    first = make(plain)
    empty_cache.release()
    assert torch.equal(make(plain).pixels, first.pixels)
    assert {part["kind"] for part in empty_cache.describe()} == {"transformer", "adaln", "vae"}


def flip(path):
    data = bytearray(path.read_bytes())
    data[-len(data) // 3] ^= 4
    path.write_bytes(data)


def test_damaged_entries_are_made_again(plain, empty_cache, caplog):
    first = make(plain, encoder="nf4")
    empty_cache.release()
    layers = sorted(PREPARED.folder.glob("*/layer.*"))
    for path in (layers[0], *PREPARED.folder.glob("*/tables.*"), *ENCODINGS.folder.glob("*/*")):
        flip(path)
    os.truncate(layers[1], 100)
    shutil.copy(layers[3], layers[2])  # whole, but another layer's
    assert torch.equal(make(plain, encoder="nf4").pixels, first.pixels)
    assert caplog.text.count("damaged cache entry") == 5


def test_changed_files_or_libraries_are_never_served_stale(plain, tmp_path, monkeypatch):
    copy = shutil.copytree(plain, tmp_path / "copy")
    first = make(copy)
    index = copy / "modular_model_index.json"
    index.write_text(index.read_text().replace("0.75", "0.70"))
    assert not torch.equal(make(copy).pixels, first.pixels)
    key = key_for(CPU, "model")
    monkeypatch.setattr(libraries, "version", lambda name: "99")
    assert key_for(CPU, "model") != key


@pytest.mark.parametrize("fault", ["unwritable", "full"])
def test_a_disk_that_takes_nothing_costs_only_time(plain, tmp_path, empty_cache, monkeypatch, caplog, fault):
    expected = make(plain, encoder="nf4")
    empty_cache.release()
    folder = tmp_path / fault
    if fault == "unwritable":
        folder.write_text("a file where the folder should be")
    else:

        def fill_up(tensors, path, metadata):
            Path(path).write_bytes(b"half")
            raise OSError(errno.ENOSPC, "No space left on device")

        monkeypatch.setattr(disk_cache, "save_file", fill_up)
    monkeypatch.setenv("H3_KILN_CACHE_DIR", str(folder))
    assert torch.equal(make(plain, encoder="nf4").pixels, expected.pixels)
    assert caplog.text.count("prepared cannot be written") == 1
    assert not list(tmp_path.rglob(f"{DRAFT_PREFIX}*"))


def test_the_bound_evicts_the_least_recently_used_and_nothing_of_the_users(monkeypatch):
    monkeypatch.setenv("H3_KILN_CACHE_GB", "0.00035")
    (PREPARED.folder / "mine").mkdir(parents=True)
    a, b, c, d = map(digest, "abcd")
    for age, group in enumerate((a, b, c)):
        PREPARED.save(group, "x", TENSORS)
        os.utime(PREPARED.folder / group, (age, age))
    assert PREPARED.load(a, "x", CPU) is not None
    PREPARED.save(d, "x", TENSORS)
    assert set(PREPARED.groups()) == {a, c, d}
    for item in "yzw":
        PREPARED.save(d, item, TENSORS)
    assert sorted(path.stem for path in PREPARED.folder.glob("*/*")) == ["x", "y", "z"]
    assert sum(PREPARED.groups().values()) <= settings.cache_bound()
    assert (PREPARED.folder / "mine").is_dir()


def test_writers_and_readers_at_once_see_an_entry_whole_or_not_at_all():
    def use(_):
        PREPARED.save(digest("shared"), "x", TENSORS)
        found = PREPARED.load(digest("shared"), "x", CPU)
        return found is None or torch.equal(found["a"], TENSORS["a"])

    with ThreadPoolExecutor(4) as pool:
        assert all(pool.map(use, range(60)))
    assert not list(PREPARED.folder.rglob(f"{DRAFT_PREFIX}*"))


def test_quantising_in_pieces_gives_bitsandbytes_own_bits(tmp_path):
    weight = torch.randn(500, 5120, generator=torch.Generator().manual_seed(0)).bfloat16()
    save_file({"w": weight}, tmp_path / "w")
    entry = read_header(tmp_path / "w").tensors["w"]
    ours = nf4.quantise(entry, CPU, lambda: None)
    packed, state = bitsandbytes.functional.quantize_4bit(weight, blocksize=64, quant_type="nf4")
    assert torch.equal(ours["weight"], packed)
    assert torch.equal(ours["absmax"], state.absmax)
    assert sum(tensor.nbytes for tensor in ours.values()) == nf4.nbytes(entry)


@pytest.mark.parametrize("words", [1, 512, disk_cache.CHECKSUM_WIDTH])
def test_swapped_blocks_fail_the_checksum(words):
    PREPARED.save(digest("swap"), "x", {"a": TENSORS["a"]})
    path, size = PREPARED.path(digest("swap"), "x"), 8 * words
    data = path.read_bytes()
    start = len(data) - TENSORS["a"].nbytes
    first, second = (data[start + i * size : start + (i + 1) * size] for i in range(2))
    path.write_bytes(data[:start] + second + first + data[start + 2 * size :])
    assert PREPARED.load(digest("swap"), "x", CPU) is None


def test_entries_of_the_first_format_are_not_read(plain, empty_cache, monkeypatch):
    """They may hold what a race between CUDA streams left."""
    with monkeypatch.context() as patch:
        patch.setattr(disk_cache, "FORMAT", 1)
        make(plain, encoder="nf4")
    empty_cache.release()
    old = {*PREPARED.groups()}, {*ENCODINGS.groups()}
    make(plain, encoder="nf4")
    assert [len(store.groups()) for store in (PREPARED, ENCODINGS)] == [2 * len(groups) for groups in old]


def test_a_new_prompt_does_not_scan_the_saved_ones(monkeypatch):
    scans, groups = [], disk_cache.Store.groups
    monkeypatch.setattr(disk_cache.Store, "groups", lambda store: scans.append(1) or groups(store))
    for number in range(50):
        ENCODINGS.save(digest(number), "encoding", TENSORS)
    assert len(scans) == 1


def test_what_a_killed_writer_left_is_removed_later():
    old, recent = (PREPARED.folder / f"{DRAFT_PREFIX}{name}" for name in ("old", "recent"))
    for folder in (old, recent):
        folder.mkdir(parents=True)
        (folder / ".tmp1234").write_text("half")
    os.utime(old, (0, 0))
    PREPARED.through(digest("any"), "x", CPU, lambda: TENSORS)
    assert (old.exists(), recent.exists()) == (False, True)


def test_a_file_replaced_by_one_of_the_same_size_and_time_is_another_model(plain, tmp_path, empty_cache):
    copy = shutil.copytree(plain, tmp_path / "copy")
    path, first = copy / "transformer_diffusers/diffusion_pytorch_model.safetensors", make(copy)
    before, data = path.stat(), bytearray(path.read_bytes())
    data[-60_000:-30_000] = data[-30_000:]
    path.write_bytes(data)
    os.utime(path, ns=(before.st_atime_ns, before.st_mtime_ns))
    second = make(copy)
    assert [part["kind"] for part in empty_cache.describe()].count("transformer") == 1
    assert not torch.equal(second.pixels, first.pixels)
    assert torch.equal(second.pixels, make(shutil.copytree(copy, tmp_path / "fresh")).pixels)
