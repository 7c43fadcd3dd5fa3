"""The parts of a cluster that need no Ray. Workers are threads here, with real gloo between them."""

import datetime
import pickle
import sys
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
import torch.distributed as dist
from cluster_tools import sealed
from running import CPU

from h3_kiln.cluster import options, sameness, wire
from h3_kiln.cluster.group import Group
from h3_kiln.cluster.peers import Peers, PeerStopped
from h3_kiln.cluster.ulysses import SplitBlocks
from h3_kiln.engine.errors import KilnError
from h3_kiln.engine.fast_block import FastBlocks
from h3_kiln.engine.kernels import Kernels
from h3_kiln.engine.probes import Maker, relative_error
from h3_kiln.engine.request import Request
from h3_kiln.engine.weights import TransformerConfig


def on_each(size, work):
    store = dist.HashStore()

    @torch.inference_mode()
    def run(rank):
        return work(Peers(rank, size, CPU, dist.ProcessGroupGloo(store, rank, size, datetime.timedelta(seconds=60))))

    with sealed(), pytest.MonkeyPatch.context() as patch, ThreadPoolExecutor(size) as pool:
        patch.setenv("GLOO_SOCKET_IFNAME", "lo")
        return list(pool.map(run, range(size)))


@pytest.mark.parametrize("precision", ["bf16", "w4a8"])
@pytest.mark.parametrize(("size", "text", "target"), [(3, 7, (3, 4)), (5, 1, (1, 5)), (4, 90, (2, 2))])
def test_rows_and_heads_need_not_divide(size, text, target, precision):
    config, make = TransformerConfig(256, 5, 128, 256, 2, 1, 24, 64), Maker(CPU)
    layout, kernels = make.layout(config, text, target, (2, 3)), Kernels(precision=precision)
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
    assert relative_error(steps(FastBlocks(config, layout, kernels, lambda q, k, v: v)), expected) > 0.1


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


def test_differing_software_is_named():
    ours = sameness.software()
    sameness.check_software(dict(ours), ours, "worker 2")
    for name in ("torch", "H3 Kiln's engine/sampler.py"):
        with pytest.raises(KilnError, match=f"worker 2 differs: {name} is 0.1 there"):
            sameness.check_software(ours | {name: "0.1"}, ours, "worker 2")


@pytest.mark.parametrize(
    "asked",
    [{"workers": n} for n in (0, -1, 65, True, 2.0, "2")]
    + [{"address": a} for a in ("", "local", "host", "host:0", "host:99999", "ray://host:10001", "a b:1", "h:1\n", 5)]
    + [{"mode": "both"}],
)
def test_bad_options_are_refused_at_once(asked):
    with pytest.raises(KilnError, match=f"{next(iter(asked))} is"):
        Group(**asked)


@pytest.mark.parametrize("text", ["soon", "0", "nan", "inf"])
def test_a_bad_timeout_is_refused(monkeypatch, text):
    monkeypatch.setenv("H3_KILN_CLUSTER_TIMEOUT", text)
    with pytest.raises(KilnError, match="H3_KILN_CLUSTER_TIMEOUT"):
        options.timeout()


def test_without_ray_the_remedy_is_named(monkeypatch):
    monkeypatch.setitem(sys.modules, "ray", None)
    with pytest.raises(KilnError, match="pip install ray"):
        Group(2)
