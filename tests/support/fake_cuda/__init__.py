"""A GPU without the hardware. `install` changes the whole process for good, so it runs in a process of its own.

Stood in: the driver, the disk's large reads, and kernels that only a GPU can run. torch's tracer is the real one.
"""

import concurrent.futures.thread
import importlib
from dataclasses import dataclass

from . import compiling, driver, kernels
from .recorder import Gpu

GB = 10**9


@dataclass(frozen=True)
class Card:
    name: str
    capability: tuple
    memory: int
    integrated: bool
    ram: int = 128 * GB


GB10 = Card("NVIDIA GB10", (12, 1), 115 * GB, True)
SMALL_CARD = Card("a 12 GB card", (8, 9), 11 * GB, False, ram=64 * GB)


def install(pack, card=GB10):
    """`pack` is the name under which the pack was imported. Set the result's `card` to change cards."""
    gpu = Gpu(card.memory)
    gpu.card = card
    with gpu.fake:  # this replaces CUDA's device guard
        pass

    def module(name):
        return importlib.import_module(f"{pack}.{name}")

    driver.stand_in(gpu)
    kernels.stand_in(gpu, module)
    compiling.stand_in(gpu, module)
    run = concurrent.futures.thread._WorkItem.run

    def run_on_any_thread(item):
        with gpu.active():
            run(item)

    concurrent.futures.thread._WorkItem.run = run_on_any_thread
    return gpu
