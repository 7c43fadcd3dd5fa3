"""The lock around loading, held by a real second process."""

import contextlib
import subprocess
import sys

import pytest
from running import encode, make

from h3_kiln.engine.progress import Progress
from h3_kiln.errors import BusyError
from h3_kiln.memory import process_claims

HOLDER = """
import json, os, sys, filelock, psutil
folder, pool = sys.argv[1:]
os.makedirs(folder, exist_ok=True)
claim = dict(pid=os.getpid(), started=psutil.Process().create_time(), program="other.py", pool=pool)
with filelock.FileLock(f"{folder}/{pool}.lock"):
    with open(f"{folder}/{os.getpid()}-{pool}.json", "w") as file:
        json.dump(claim | dict(held=1, working=1, loading=1.0), file)
    print(flush=True)
    sys.stdin.read()
"""


@pytest.fixture
def held(tmp_path, monkeypatch, empty_cache):
    monkeypatch.setattr(process_claims, "FOLDER", tmp_path / "processes")
    monkeypatch.setattr(process_claims, "STALLED_SECONDS", 0.5)

    @contextlib.contextmanager
    def held(pool="host"):
        command = [sys.executable, "-c", HOLDER, process_claims.FOLDER, pool]
        with subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE) as other:
            other.stdout.readline()
            yield other.pid

    return held


def test_a_stuck_holder_is_named_and_given_up_on(plain, held):
    stages = []
    with held() as pid, pytest.raises(BusyError, match=rf"\(other.py, pid {pid}\) is loading.*end it"):
        encode(plain, progress=Progress().replacing(update=lambda stage, *_: stages.append(stage)))
    assert set(stages) == {f"waiting for another H3 Kiln process (other.py, pid {pid})"}


def test_cancel_ends_the_wait(plain, held):
    def cancel(*_):
        raise InterruptedError

    with held(), pytest.raises(InterruptedError):
        encode(plain, progress=Progress().replacing(update=cancel))


def test_only_loading_into_the_same_memory_waits(plain, held):
    with held("another-gpu"):
        first = make(plain)
    with held():
        assert make(plain, "a new prompt").pixels.shape == first.pixels.shape
