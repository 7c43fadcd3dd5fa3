"""Holding weights: who waits for whom, whose weights a close frees, and reading ahead."""

import threading
import time
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
from running import CPU, PROMPT, SMALL

from h3_kiln import Kiln
from h3_kiln.engine.progress import Progress
from h3_kiln.loaders.component import Component, Unit
from h3_kiln.memory import budget, stages
from h3_kiln.memory.placement import Needs
from h3_kiln.memory.stage_stats import STAGE_STATS

pytestmark = pytest.mark.usefixtures("empty_cache")


def needs_of(kind, reads=None):
    """A stage of four small units. Each read adds its thread's name to `reads`."""

    def read(device, tick):
        if reads is not None:
            reads.append(threading.current_thread().name)
        return {"weight": torch.zeros(250)}

    units = {f"unit.{index}": Unit(1000, read) for index in range(4)}
    return Needs(kind, Component(kind, "toy", "bf16", (), units), [], list(units))


def wait_until(condition):
    deadline = time.monotonic() + 30
    while not condition():
        assert time.monotonic() < deadline
        time.sleep(0.01)


def run_stage(needs, device):
    with stages.holding(needs, device, Progress()):
        pass
    return [stage.name for stage in STAGE_STATS.close_run({})]


def test_a_stage_waits_only_for_one_in_the_same_memory(monkeypatch, empty_cache):
    elsewhere = torch.device("cpu", 1)
    monkeypatch.setattr(budget, "pool_name", str)
    with ThreadPoolExecutor(2) as pool:
        with stages.holding(needs_of("transformer"), CPU, Progress()):
            waiting = pool.submit(run_stage, needs_of("encoder"), CPU)
            assert pool.submit(run_stage, needs_of("vae"), elsewhere).result(30) == ["loading the vae", "vae"]
            assert pool.submit(empty_cache.describe).result(30)
            assert not waiting.done()
        assert waiting.result(30) == ["loading the encoder", "encoder"]


def test_later_weights_are_read_on_another_thread_but_not_in_a_retry(empty_cache):
    reads = []
    later = needs_of("transformer", reads)
    attempts = []

    def attempt():
        with stages.holding(needs_of("encoder"), CPU, Progress(), [later]):
            attempts.append(1)
            if len(attempts) == 1:
                wait_until(lambda: empty_cache.held() == 8000)
                raise torch.OutOfMemoryError("CUDA out of memory.")

    stages.retry_once(attempt)
    assert len(attempts) == 2
    assert len(reads) == 4
    assert all(name.startswith("h3-kiln-preload") for name in reads)
    assert [part["kind"] for part in empty_cache.describe()] == ["encoder"]


def test_weights_are_read_beside_other_work_and_not_again_by_their_stage(empty_cache):
    reads = []
    needs = needs_of("transformer", reads)
    with stages.reading_meanwhile(needs, 10**6, CPU, Progress()), stages.room_for_work(10**6, CPU):
        wait_until(lambda: empty_cache.held() == 4000)
    run_stage(needs, CPU)
    assert len(reads) == 4


def test_closing_a_kiln_frees_only_what_no_other_uses(plain, sharded, empty_cache):
    def held():
        return {(part["kind"], part["model"]): part["units_read"] for part in empty_cache.describe()}

    first, twin, other = (Kiln(model, encoder_precision="bf16", device="cpu") for model in (plain, plain, sharded))
    for kiln in (first, twin, other):
        kiln.generate(PROMPT, **SMALL)
    before = held()
    first.close()
    assert held() == before
    twin.close()
    assert held() == {key: reads for key, reads in before.items() if key[1] == "sharded"}
    other.close()
    assert held() == {}
