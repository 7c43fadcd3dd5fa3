"""The parts of a cluster that need no Ray. Workers are threads here, with real gloo between them."""

import datetime
import functools
import itertools
import pickle
import sys
import tracemalloc
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
import torch.distributed as dist
from cluster_tools import sealed
from kernel_tools import Scene, peak_bytes
from running import CPU

from h3_kiln import settings
from h3_kiln.cluster import consistency, models, wire
from h3_kiln.cluster.executor import ClusterExecutor
from h3_kiln.cluster.peers import Peers, PeerStopped
from h3_kiln.cluster.ulysses import SplitBlocks, count_rounds
from h3_kiln.engine.blocks import fast_block
from h3_kiln.engine.blocks.fast_block import FastBlocks
from h3_kiln.engine.kernels.kernel_set import KernelSet
from h3_kiln.engine.kernels.probes import RandomTensors, relative_error
from h3_kiln.engine.weights import TransformerConfig
from h3_kiln.errors import BusyError, KilnError, NoRoomAtAllError, NoRoomError
from h3_kiln.loaders.safetensors.header import File
from h3_kiln.pipeline.request import Request

EIGHT_HEADS = TransformerConfig(256, 8, 128, 256, 1, 1, 24, 64)


def on_each(size, work):
    store = dist.HashStore()

    @torch.inference_mode()
    def run(rank):
        return work(Peers(rank, size, CPU, dist.ProcessGroupGloo(store, rank, size, datetime.timedelta(seconds=60))))

    with sealed(), pytest.MonkeyPatch.context() as patch, ThreadPoolExecutor(size) as pool:
        patch.setenv("GLOO_SOCKET_IFNAME", "lo")
        return list(pool.map(run, range(size)))


@pytest.mark.parametrize("precision", ["bf16", "w4a8"])
@pytest.mark.parametrize(
    ("size", "heads", "text", "target"),
    [
        (3, 5, 7, (3, 4)),
        (5, 5, 1, (1, 5)),
        (4, 5, 90, (2, 2)),
        (2, 5, 2, (3, 3)),
        (3, 11, 4, (2, 5)),
        (2, 13, 3, (4, 1)),
    ],
)
def test_rows_and_heads_need_not_divide(size, heads, text, target, precision):
    config, make = TransformerConfig(256, heads, 128, 256, 2, 1, 24, 64), RandomTensors(CPU)
    layout, kernels = make.layout(config, text, target, (2, 3)), KernelSet(precision=precision)
    blocks, modulation = [make.block(config, precision) for _ in range(2)], make.modulation(config)
    start = make.normal(layout.rows, config.hidden_size, std=0.1)

    def steps(runner):
        for _ in range(2):
            x = runner(runner(start.clone(), blocks[0], modulation, False), blocks[1], modulation, True)
        return x[layout.target_start :]

    expected = steps(FastBlocks(config, layout, kernels))
    found = on_each(size, lambda peers: steps(SplitBlocks(config, kernels, peers, layout)))
    assert relative_error(found[0], expected) < 0.01
    assert all(torch.equal(each, found[0]) for each in found)
    unmixed = functools.partial(FastBlocks(config, layout, kernels), attend=lambda q, k, v: v)
    assert relative_error(steps(unmixed), expected) > 0.1


def attending(action):
    """Kernels that call `action` before each attention."""

    class Watched(KernelSet):
        def attend(self, q, k, v):
            action()
            return super().attend(q, k, v)

    return Watched()


def test_the_next_heads_travel_while_these_are_attended_to():
    scene = Scene(config=EIGHT_HEADS)

    def work(peers):
        sent = []
        scene.run(SplitBlocks(EIGHT_HEADS, attending(lambda: sent.append(peers.sent)), peers, scene.layout))
        return [count / (peers.sent / 16) for count in sent]

    # In sixteenths: a round's q, k and v are 3, and its result 1. Two rounds have left before the first is attended to.
    assert scene.layout.rows % 2
    for found in on_each(2, work):
        assert found == pytest.approx([6, 10, 14, 15], rel=0.02)


@pytest.mark.parametrize("failing", [{0: 0}, {1: 2}, {1: 3}, {0: 1, 1: 3}])
@pytest.mark.parametrize("last", [False, True])
def test_a_failure_between_rounds_stops_all_and_spoils_no_later_block(failing, last):
    scene = Scene(config=EIGHT_HEADS)

    def work(peers):
        turns = itertools.count()

        def fail():
            if next(turns) == failing.get(peers.rank):
                raise torch.OutOfMemoryError

        blocks = SplitBlocks(EIGHT_HEADS, attending(fail), peers, scene.layout)
        with pytest.raises((torch.OutOfMemoryError, PeerStopped)) as caught, peers.together():
            scene.run(blocks, last)
            assert not last, "a spoilt block must not be gathered"
        return caught.type, scene.run(SplitBlocks(EIGHT_HEADS, KernelSet(), peers, scene.layout), last=True)

    for rank, (error, found) in enumerate(on_each(2, work)):
        assert error is (torch.OutOfMemoryError if rank in failing else PeerStopped)
        first = scene.layout.target_start
        assert relative_error(found[first:], scene.expected()[first:]) < 0.03


def test_a_worker_needs_about_one_machines_memory(monkeypatch):
    monkeypatch.setattr(fast_block, "CHUNK_ROWS", 200)  # as in a large picture, where attention sets the peak
    scene, kernels = Scene(config=EIGHT_HEADS, side=40), KernelSet("widened")
    alone = peak_bytes(lambda: scene.run(FastBlocks(EIGHT_HEADS, scene.layout, kernels)))

    def work(peers):
        block = functools.partial(scene.run, SplitBlocks(EIGHT_HEADS, kernels, peers, scene.layout))
        return block() if peers.rank else peak_bytes(block)

    assert on_each(2, work)[0] <= 1.05 * alone


@pytest.mark.parametrize(
    ("heads", "rows", "rounds"),
    [(28, 4296, 4), (28, 16584, 4), (28, 1224, 1), (7, 4296, 1), (7, 16584, 4), (1, 10**5, 1)],
)
def test_a_gpus_rounds_are_few_enough_to_keep_it_busy(heads, rows, rounds):
    assert count_rounds(heads, rows, torch.device("cuda")) == rounds


@pytest.mark.parametrize("failing", [{0: 0}, {2: 1}, {1: 3}, {0: 1, 1: 1}, {0: 1, 2: 2}])
def test_workers_leave_together_and_stay_in_step(failing):
    def work(peers):
        with pytest.raises((KilnError, PeerStopped)) as caught, peers.together():
            for turn in range(4):
                if failing.get(peers.rank) == turn:
                    raise KilnError("no room")
                if turn < 3:
                    peers.gather(torch.zeros(2), [2] * 3)
        return caught.type, peers.gather(torch.tensor([peers.rank]), [1] * 3).tolist()

    first = min(failing.values())
    expected = [(KilnError if failing.get(rank) == first else PeerStopped, [0, 1, 2]) for rank in range(3)]
    assert on_each(3, work) == expected


def test_our_classes_cannot_cross():
    with pytest.raises(pickle.UnpicklingError):
        wire.loads(wire.dumps({"request": Request()}))


@pytest.mark.parametrize("kind", [KilnError, NoRoomError, NoRoomAtAllError, BusyError])
def test_an_error_crosses_with_its_class_and_so_its_status(kind):
    error = KilnError.from_data(wire.loads(wire.dumps(kind("No room.", "width").to_data())))
    assert (type(error), str(error), error.field) == (kind, "No room.", "width")


def test_a_large_gguf_is_compared_without_reading_it_whole(tmp_path):
    def digest(name, changed):
        with (tmp_path / name).open("wb") as file:
            file.truncate(20 * 2**30)  # sparse
            file.seek(2**33)
            file.write(changed * 2**23)  # less than any one matrix
        return models._digest(File.at(tmp_path / name))

    tracemalloc.start()
    first = digest("a.gguf", b"")
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert peak < 2**20
    assert first == digest("b.gguf", b"") != digest("c.gguf", b"x")


def test_differing_software_is_named():
    ours = consistency.software()
    consistency.check_software(dict(ours), ours, "worker 2")
    for name in ("torch", "H3 Kiln's engine/formats/int8.py"):
        with pytest.raises(KilnError, match=f"worker 2 differs: {name} is 0.1 there"):
            consistency.check_software(ours | {name: "0.1"}, ours, "worker 2")


@pytest.mark.parametrize(
    "asked",
    [{"workers": n} for n in (0, -1, 65, True, 2.0, "2")]
    + [{"address": a} for a in ("", "local", "host", "host:0", "host:99999", "ray://host:10001", "a b:1", "h:1\n", 5)]
    + [{"mode": "both"}],
)
def test_bad_options_are_refused_at_once(asked):
    with pytest.raises(KilnError, match=f"{next(iter(asked))} is"):
        ClusterExecutor(**asked)


@pytest.mark.parametrize("text", ["soon", "0", "nan", "inf"])
def test_a_bad_timeout_is_refused(monkeypatch, text):
    monkeypatch.setenv("H3_KILN_CLUSTER_TIMEOUT", text)
    with pytest.raises(KilnError, match="H3_KILN_CLUSTER_TIMEOUT"):
        settings.cluster_timeout()


def test_without_ray_the_remedy_is_named(monkeypatch):
    monkeypatch.setitem(sys.modules, "ray", None)
    with pytest.raises(KilnError, match="pip install .ray>="):
        ClusterExecutor(2)
