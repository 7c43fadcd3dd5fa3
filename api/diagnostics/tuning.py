"""The races behind `h3-kiln tune`: each slot's candidates, on random weights at a picture's real row count."""

import functools
import itertools
import statistics
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager
from dataclasses import dataclass, replace

import torch

from ...engine.blocks.fast_block import FastBlocks
from ...engine.devices import running_on
from ...engine.formats import matrix_bytes
from ...engine.kernels import table, trial
from ...engine.kernels.kernel_set import KernelSet
from ...engine.kernels.probes import RandomTensors, race, seconds
from ...engine.kernels.table import Target
from ...engine.progress import Progress
from ...engine.size import Size
from ...errors import NoRoomError
from ...memory import budget, estimates, kernel_cache, stages

TEXT_ROWS = 200
MARGIN = 1.03  # by which another candidate has to beat the table's, since less may be noise
# A new prompt brings three new attention shapes: the token refiner's, the blocks' and the last block's.
NEW_SHAPES = 3
STEPS = 6

Contender = Callable[[KernelSet], Callable[[], object]]  # gives the work that is timed


@dataclass(frozen=True)
class Race:
    slot: str
    seconds: dict[str, float]  # of each candidate that passed its check
    faults: dict[str, str]  # of the others
    default: str  # the table's choice

    @property
    def winner(self) -> str:
        fastest = min(self.seconds, key=self.seconds.__getitem__)
        return fastest if self.seconds[fastest] * MARGIN < self.seconds[self.default] else self.default


class Tuner:
    """For a transformer, at a picture of that many rows across and down."""

    def __init__(self, target: Target, picture: Size, rounds: int, progress: Progress) -> None:
        assert target.transformer is not None
        self._target = target
        self._config = target.transformer
        self._picture = picture
        self._rounds = rounds
        self._progress = progress
        self._make = RandomTensors(target.device)
        self._new_lengths = itertools.count(1)
        self.rows = TEXT_ROWS + picture.area

    def races(self) -> Iterator[Race]:
        """One for each slot that has a choice, each with the earlier ones' winners."""
        target = self._target
        with self._room(), kernel_cache.checks(target, self._progress) as checker, running_on(target.device):
            kernels = target.unchosen
            for slot in target.slots:
                if slot == "epilogue":  # the pack's matmul enters with its best tiling
                    ours = kernels.using("epilogue", "triton")
                    if "triton" in table.offered(slot, target, kernels) and not checker.fault(slot, ours):
                        tilings = self._race("tiling", ours, checker)
                        kernels = kernels.using("tiling", tilings.winner)
                        yield tilings
                names = table.offered(slot, target, kernels)
                if len(names) == 1:
                    kernels = kernels.using(slot, names[0])
                elif slot != "tiling":
                    result = self._race(slot, kernels, checker)
                    kernels = kernels.using(slot, result.winner)
                    yield result

    def _room(self) -> AbstractContextManager[None]:
        target, config = self._target, self._config
        hungriest = replace(target.unchosen, dense="widened")
        needed = estimates.sampling(config, self.rows, target.precision, hungriest, target.device)
        # A block, the bf16 weights that it is made from, and two copies of the sequence.
        needed += sum(
            matrix_bytes(shape, target.precision) + matrix_bytes(shape, "bf16") for shape in config.matrix_shapes
        )
        needed += 4 * self.rows * config.hidden_size
        room = budget.budget(target.device).device
        if needed > room:
            raise NoRoomError(
                f"Tuning needs {budget.gigabytes(needed)} and {budget.gigabytes(room)} is available. "
                "Close other programs, or ask for a smaller --size."
            )
        return stages.room_for_work(needed, target.device)

    def _race(self, slot: str, kernels: KernelSet, checker: kernel_cache.Checker) -> Race:
        fit: dict[str, KernelSet] = {}
        faults = {}
        for name in table.offered(slot, self._target, kernels):
            candidate = kernels.using(slot, name)
            if fault := checker.fault(slot, candidate):
                faults[name] = fault
            else:
                fit[name] = candidate
        contender = self._contender(slot)
        runs = {name: contender(candidate) for name, candidate in fit.items()}
        for run in runs.values():  # the first call may plan or allocate, which would put it out of the race
            seconds(run, self._target.device)
        times = race(runs, self._target.device, self._rounds)
        if "cudnn" in times:
            times["cudnn"] += self._planning_seconds(fit["cudnn"])
        default = next(name for name in table.preferred(slot, self._target, kernels) if name in fit)
        return Race(slot, times, faults, default)

    def _contender(self, slot: str) -> Contender:
        if slot == "dense":
            x = self._make.normal(self.rows, self._config.inner_dim)
            weight = self._make.normal(self._config.hidden_size, self._config.inner_dim)
            return lambda kernels: functools.partial(kernels.linear, x, weight)
        if slot == "sdpa":
            return self._attention(self.rows)
        if slot == "vae":
            assert self._target.decoder is not None
            probe = trial.decoder_probe(self._make, self._target.decoder)
            return lambda kernels: functools.partial(probe, kernels)
        return self._block("bf16" if slot == "pointwise" else self._target.precision)

    def _attention(self, rows: int) -> Contender:
        config = self._config
        q, k, v = self._make.normal(rows, 3, config.num_attention_heads, config.attention_head_dim).unbind(1)
        return lambda kernels: functools.partial(kernels.attend, q, k, v)

    def _block(self, precision: str) -> Contender:
        make, config = self._make, self._config
        layout = make.layout(config, TEXT_ROWS, self._picture)
        modulation = make.modulation(config)
        block = make.block(config, precision)
        if self._target.lora:
            block = replace(block, branches=make.lora(config, trial.LORA_RANK, trial.LORA_SCALE))
        x = make.normal(layout.rows, config.hidden_size)

        def contender(kernels: KernelSet) -> Callable[[], torch.Tensor]:
            blocks = FastBlocks(config, layout, kernels)
            return lambda: blocks(x.clone(), block, modulation, False)

        return contender

    def _planning_seconds(self, kernels: KernelSet) -> float:
        """One attention's share of what cuDNN spends on planning a new prompt's shapes."""
        delays = []
        for _ in range(NEW_SHAPES):
            run = self._attention(self.rows + next(self._new_lengths))(kernels)
            first = seconds(run, self._target.device)
            delays.append(first - seconds(run, self._target.device))
        return NEW_SHAPES * max(statistics.median(delays), 0) / (STEPS * self._config.num_layers)
