"""Seeded property tests for the header and tensor readers, with safetensors' own reader as the judge."""

import json
import os
import pickle
import random
import threading
import time
import timeit
from concurrent.futures import ThreadPoolExecutor
from unittest import mock

import pytest
import safetensors
import torch

from h3_kiln.errors import KilnError
from h3_kiln.loaders.safetensors import reader
from h3_kiln.loaders.safetensors.header import DTYPES, concat, read_header
from h3_kiln.loaders.safetensors.reader import read

CPU = torch.device("cpu")
MAX_HEADER_BYTES, MAX_TENSORS = 16 * 2**20, 50_000  # as docs/model-files.md gives them
EMPTY = {"dtype": "U8", "shape": [0], "data_offsets": [0, 0]}
LIES = [-1, 0, 1, 3, 2**31, 2**61, 2**63, 2**64, 10**400, 1.5, float("inf"), "7", None, True, [], {}, [[]], ""]


def draw(rng):
    """A header and its data. Nothing is padded, so odd lengths leave later tensors misaligned."""
    header, data = {}, b""
    for i in range(rng.randint(1, 6)):
        kind = rng.choice([kind for kind in DTYPES if kind != "BOOL"])
        shape = [rng.choice([0, 1, 3, 7, 37, 37]) for _ in range(rng.randint(0, 3))]
        body = rng.randbytes(torch.Size(shape).numel() * DTYPES[kind].itemsize)
        header[f"t{i}"] = {"dtype": kind, "shape": shape, "data_offsets": [len(data), len(data) + len(body)]}
        data += body
    return header, data


def empties(count):
    return {str(i): EMPTY for i in range(count)}


def write(path, header, data, length=None):
    text = header if isinstance(header, bytes) else json.dumps(header).encode()
    path.write_bytes((len(text) if length is None else length).to_bytes(8, "little") + text + data)
    return path


def raw(tensor):
    return tensor.reshape(-1).view(torch.uint8).numpy().tobytes() if tensor.numel() else b""


def agree(path):
    """Either a KilnError that names the file, or exactly what safetensors reads. Says which."""
    try:
        tensors = read(read_header(path).tensors, CPU)
    except KilnError as error:
        assert str(path) in str(error) and len(str(error)) < 600
        return False
    theirs = {name: (t["shape"], bytes(t["data"])) for name, t in safetensors.deserialize(path.read_bytes())}
    assert {name: (list(t.shape), raw(t)) for name, t in tensors.items()} == theirs
    return True


def test_misaligned_tensors_are_read_exactly(tmp_path, monkeypatch):
    monkeypatch.setattr(reader, "CHUNK", 8192)
    rng, misaligned = random.Random(0), 0
    for _ in range(60):
        path = write(tmp_path / "file", *draw(rng))
        assert agree(path)
        misaligned += sum(e.pieces[0].offset % e.dtype.itemsize > 0 for e in read_header(path).tensors.values())
    assert misaligned > 30


def test_slices_and_joins_are_converted_on_the_way(tmp_path, monkeypatch):
    monkeypatch.setattr(reader, "CHUNK", 4096)
    rng, table = random.Random(1), torch.randn(97, 53, generator=torch.Generator().manual_seed(0))
    for lead in range(8):
        header = {
            "hint": {"dtype": "U8", "shape": [lead], "data_offsets": [0, lead]},
            "table": {"dtype": "F32", "shape": [97, 53], "data_offsets": [lead, lead + table.nbytes]},
        }
        entry = read_header(write(tmp_path / "file", header, bytes(lead) + raw(table))).tensors["table"]
        spans = [sorted(rng.sample(range(98), 2)) for _ in range(4)]
        expected = torch.cat([table[a:b] for a, b in spans])
        first, last = sorted(rng.sample(range(len(expected) + 1), 2))
        cut = concat([entry.rows(a, b) for a, b in spans]).rows(first, last)
        assert torch.equal(read({"x": cut}, CPU, torch.bfloat16)["x"], expected[first:last].bfloat16())


def test_lying_shapes_offsets_and_types(tmp_path):
    rng, refused = random.Random(2), 0
    for _ in range(1500):
        header, data = draw(rng)
        spec = header[rng.choice(list(header))]
        key = rng.choice(["dtype", "shape", "data_offsets"])
        if key != "dtype" and spec[key] and rng.random() < 0.7:
            for i in rng.choices(range(len(spec[key])), k=2):
                spec[key][i] = rng.choice(LIES)
        else:
            spec[key] = rng.choice(LIES)
        refused += not agree(write(tmp_path / "file", header, data))
    assert refused > 1200


def test_lying_lengths_cuts_and_flipped_bytes(tmp_path):
    rng, path = random.Random(3), tmp_path / "file"
    for _ in range(200):
        header, data = draw(rng)
        length = len(json.dumps(header))
        lie = rng.choice([0, 1, length - 1, length + 1, length + len(data) + 1, 2**40, 2**64 - 1])
        assert not agree(write(path, header, data, lie))
        whole = write(path, header, data).read_bytes()
        for damaged in (whole[: rng.randrange(len(whole))], whole + b"\0"):
            path.write_bytes(damaged)
            assert not agree(path)
        at = rng.randrange(8 + length)
        path.write_bytes(whole[:at] + rng.randbytes(1) + whole[at + 1 :])
        agree(path)


def test_the_limits_on_a_header_are_exact(tmp_path):
    path = tmp_path / "file"
    os.truncate(write(path, b"{", b"", 2**32), 2**32 + 8)
    with pytest.raises(KilnError, match=f"the limit is {MAX_HEADER_BYTES:,}"):
        read_header(path)
    most = empties(MAX_TENSORS) | {"__metadata__": {"note": json.dumps(EMPTY)}}
    assert len(read_header(write(path, most, b"")).tensors) == MAX_TENSORS
    too_many = json.dumps(empties(MAX_TENSORS + 1)).encode()
    for header in (too_many, too_many.replace(b"data_", rb"data\u005f")):
        with pytest.raises(KilnError) as caught:
            read_header(write(path, header, b""))
        assert str(caught.value) == (
            f"{path} lists {MAX_TENSORS + 1:,} tensors; the limit is {MAX_TENSORS:,}. Choose another file."
        )


def test_huge_headers_are_refused_sooner_than_the_largest_good_one_is_read(tmp_path):
    def cost(work, path):
        # timeit stops the garbage collector, whose cost depends on the tests that ran before.
        return min(timeit.repeat(lambda: work(path), timer=time.thread_time, repeat=2, number=1))

    allowed = cost(read_header, write(tmp_path / "good", empties(MAX_TENSORS), b"")) / 2
    for header in (
        b'{"a":' + b"[" * 10**6,
        b'{"a":{"dtype":"U8","shape":[' + b"9" * 10**6 + b'],"data_offsets":[0,0]}}',
        {"a": {**EMPTY, "shape": [2**61] * 10**5}},
        {"a": {**EMPTY, "shape": [2**61, 2**61, 0]}},
        {"a" * 10**6: {**EMPTY, "dtype": "F4"}},
        empties(4 * MAX_TENSORS),
    ):
        path = write(tmp_path / "file", header, b"")
        assert not agree(path)
        assert cost(agree, path) < allowed


class Trap:
    def __init__(self, path):
        self.path = path

    def __reduce__(self):
        return os.mkdir, (str(self.path),)


def test_other_formats_are_named_and_nothing_is_unpickled(tmp_path):
    path, trap = tmp_path / "model.safetensors", Trap(tmp_path / "sprung")
    torch.save(trap, path)
    others = [(path.read_bytes(), "a pickle"), *((pickle.dumps(trap, n), "a pickle") for n in range(2, 6))]
    others += [(b"GGUF\x03" + bytes(99), "GGUF"), (b"GGUF\x03\0\0\0{" + bytes(99), "GGUF"), (b"", "is empty")]
    others += [(b"version https://git-lfs.github.com/spec/v1\n", "git lfs pull"), (b"<!doctype html>", "web page")]
    for data, what in others:
        path.write_bytes(data)
        with pytest.raises(KilnError, match=what):
            read_header(path)
    assert not trap.path.exists()


def test_a_length_that_looks_like_another_format_is_still_read(tmp_path):
    for length in (ord("<"), 0x0280, 0x0480):
        header = b'{"a":{"dtype":"U8","shape":[1],"data_offsets":[0,1]}}'.ljust(length)
        assert agree(write(tmp_path / "file", header, b"x"))


def test_a_file_that_changes_after_its_header_is_read_is_refused(tmp_path):
    header = {"a": {"dtype": "U8", "shape": [4], "data_offsets": [0, 4]}}
    tensors = read_header(write(tmp_path / "file", header, b"abcd")).tensors
    os.truncate(tmp_path / "file", 10)
    with pytest.raises(KilnError, match="changed after it was opened"):
        read(tensors, CPU)


@pytest.mark.skipif(not os.path.isdir("/proc/self/task"), reason="counts threads through /proc")
def test_converting_leaves_no_openmp_team_under_the_readers(tmp_path):
    """With more such threads than cores, every later CPU operation in the process is slower."""
    values = torch.randn(3 * reader.CHUNK // 4 + 5)
    entry = {"dtype": "F32", "shape": [len(values)], "data_offsets": [0, 4 * len(values)]}
    save = write(tmp_path / "a.safetensors", json.dumps({"t": entry}).encode().ljust(201), raw(values))  # misaligned
    with ThreadPoolExecutor(reader.THREADS) as fresh, mock.patch.object(reader, "_pool", fresh):
        before = set(os.listdir("/proc/self/task"))
        converted = read(read_header(save).tensors, CPU, torch.bfloat16)["t"]
        added = set(os.listdir("/proc/self/task")) - before
        assert added and added <= {str(thread.native_id) for thread in threading.enumerate()}
    assert torch.equal(converted, values.bfloat16())
