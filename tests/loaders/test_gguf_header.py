"""The GGUF header's reader: the gguf package's is the judge of sound files, and damaged ones are refused quickly."""

import random
import time
import tracemalloc

import gguf
import gguf_files
import pytest
import torch

from h3_kiln.errors import KilnError
from h3_kiln.loaders.safetensors.reader import read
from h3_kiln.loaders.single_file.parts import header_at

CPU = torch.device("cpu")
MOST_BYTES = 40e6
MOST_SECONDS = 2  # of this thread's own time


def describe(writer):
    writer.add_name("a model")
    writer.add_token_list([f"word {n}" for n in range(20)])
    writer.add_token_types(list(range(20)))
    writer.add_token_scores([0.5] * 20)
    writer.add_bool("flag", True)


@pytest.fixture
def sound(tmp_path):
    shapes = {"a.weight": (4, 256), "b.weight": (32, 16), "c.weight": (3, 5), "c.bias": (3,)}
    tensors = {name: torch.randn(shape) for name, shape in shapes.items()}
    kinds = {"a.weight": "IQ2_S", "b.weight": "Q8_0", "c.weight": "F16"}
    gguf_files.write(tmp_path / "file.gguf", tensors, kinds.get, reshaped=["b.weight"], describe=describe)
    return tmp_path / "file.gguf"


def refused(path):
    """Whether reading the header gives an error, which must be a short one that names the file. Either is cheap."""
    tracemalloc.start()
    started = time.thread_time()
    try:
        header_at(path)
        return False
    except KilnError as error:
        assert str(path) in str(error) and len(str(error)) < 600
        return True
    finally:
        peak = tracemalloc.get_traced_memory()[1]
        tracemalloc.stop()
        assert peak < MOST_BYTES and time.thread_time() - started < MOST_SECONDS


def test_tensors_lie_where_the_gguf_package_finds_them(sound):
    header = header_at(sound)
    theirs = {tensor.name: (tensor.data_offset, tensor.n_bytes) for tensor in gguf.GGUFReader(sound).tensors}
    first = {name: entry.pieces[0] for name, entry in header.tensors.items()}
    stored = {name: piece.packed.stored["weight"].pieces[0] if piece.packed else piece for name, piece in first.items()}
    assert {name: (piece.offset, piece.nbytes) for name, piece in stored.items()} == theirs
    assert header.tensors["b.weight"].shape == (32, 16) and header.markers["a"]["type"] == "IQ2_S"
    assert header.metadata == {"general.architecture": "hyvid", "general.name": "a model", "flag": "True"}


@pytest.mark.parametrize(
    "field", ["tokenizer.ggml.tokens", "tokenizer.ggml.token_type", "comfy.gguf.orig_shape.b.weight"]
)
@pytest.mark.parametrize("size", [None, 20 * 10**9], ids=["small", "20 GB"])
def test_a_list_whose_length_has_one_damaged_byte_is_refused(sound, field, size):
    whole = sound.read_bytes()
    length_at = whole.index(field.encode()) + len(field) + 8
    for byte in range(8):
        with sound.open("wb") as file:
            file.write(whole[: length_at + byte] + b"\x7f" + whole[length_at + byte + 1 :])
            file.truncate(size)  # the rest is a hole
        assert refused(sound)


def test_any_damage_to_the_header_is_refused_or_harmless(sound):
    rng, whole = random.Random(0), sound.read_bytes()
    header_end = gguf.GGUFReader(sound).data_offset
    refusals = 0
    for _ in range(600):
        data = bytearray(whole)
        for _ in range(rng.choice([1, 1, 3])):
            data[rng.randrange(4, header_end)] = rng.choice([0, 1, 8, 9, 127, 255, rng.randrange(256)])
        sound.write_bytes(data)
        if refused(sound):
            refusals += 1
        else:
            read(header_at(sound).tensors, CPU)
    assert 200 < refusals < 560


def test_a_file_cut_anywhere_is_refused(sound):
    whole = sound.read_bytes()
    last = gguf.GGUFReader(sound).tensors[-1]
    for size in range(4, last.data_offset + last.n_bytes, 7):
        sound.write_bytes(whole[:size])
        with pytest.raises(KilnError, match="cut off.*Download it again"):
            header_at(sound)
