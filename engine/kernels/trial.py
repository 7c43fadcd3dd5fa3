"""Trying kernels on the device: each candidate is compared with the plain one and timed."""

import functools
import itertools
import statistics
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field, replace

import torch

from ..blocks.fast_block import FastBlocks
from ..devices import out_of_memory, running_on
from ..formats import FORMATS
from ..progress import Progress
from ..weights import TransformerConfig
from . import vae_ops
from .kernel_set import CHOICES, KernelSet
from .probes import RandomTensors, race, relative_error, seconds

STAGE = "checking kernels"
MARGIN = 1.15
ROUNDS = 5
SMALL = 1024  # a narrower model has too little work to time, or to repay compiling
# About twice what a sound kernel differs by over a random block. A wrong layout, scale or sign gives 0.5 or more.
TOLERANCE = {"bf16": 0.03, "int8": 0.05, "fp8": 0.12, "nvfp4": 0.4}
LOSSY_TOLERANCE = 0.12
LORA_RANK = 32
# A new prompt brings three new attention shapes: the token refiner's, the blocks' and the last block's.
NEW_SHAPES, STEPS = 3, 6
_new_lengths = itertools.count(1)  # cuDNN keeps its plans for the life of the process

Work = Callable[[KernelSet], Callable[[], torch.Tensor]]


@dataclass
class Verdict:
    faults: dict[str, str] = field(default_factory=dict)  # why each unfit candidate is unfit
    raised: list[str] = field(default_factory=list)  # those whose fault may pass, such as a missing compiler
    seconds: dict[str, float] = field(default_factory=dict)


class Trial:
    """The candidates for one device, model and precision. Without `config`, only the VAE's are tried."""

    def __init__(
        self,
        device: torch.device,
        config: TransformerConfig | None,
        precision: str,
        progress: Progress,
        lora: bool = False,
    ) -> None:
        self.device, self.config, self.precision, self.progress, self.lora = device, config, precision, progress, lora
        self.cuda = device.type == "cuda"
        self.small = config is None or config.hidden_size < SMALL
        self.plain = KernelSet(precision=precision, device=device.type, sdpa="widened" if config else "native")
        self.slots = (
            ["dense", "vae"] if config is None else [s for s in CHOICES if s != "matmul" or precision != "bf16"]
        )
        self._attention_rows, self._attention_heads = (4100, 16) if self.cuda else (1030, 2)

    def candidates(self, slot: str, kernels: KernelSet) -> list[str]:
        """In order of preference. The last is the plain one."""
        if slot == "dense":
            return ["native", "widened"]
        if slot == "sdpa":
            offered = {"cuda": ["cudnn", "flash", "efficient"], "mps": ["sliced"]}.get(self.device.type, ["native"])
            return [*offered, "widened"]
        if slot == "vae":
            return ["compiled", "eager"] if self.cuda and (self.config is None or not self.small) else ["eager"]
        if slot == "epilogue":
            ours = self.precision == "bf16" or (self.precision in ("fp8", "int8") and kernels.matmul != "decoded")
            usable = ours and kernels.pointwise == "compiled" and self.cuda and torch.version.hip is None
            return [*["triton"] * usable, "separate"]
        # On some AMD cards comfy-kitchen's Triton kernels hang instead of raising.
        kitchen = self.cuda and torch.version.hip is None
        if slot == "pointwise":
            return ["eager"] if self.small or not self.cuda else ["compiled", *["kitchen"] * kitchen, "eager"]
        assert self.config is not None
        if any(size % 16 for shape in self.config.matrix_shapes for size in shape):
            return ["decoded"]
        # A CPU's fp8 matmul is a reference loop that takes minutes. Its int8 one needs timing unless bf16 is quick.
        cpu = self.device.type == "cpu" and self.precision != "fp8" and (kernels.dense == "native" or not self.small)
        runs = {"kitchen": kitchen, "torch": self.cuda or cpu}
        return [*filter(runs.get, FORMATS[self.precision].matmuls), "decoded"]

    def _attention_work(self, rows: int) -> Work:
        assert self.config is not None
        shape = rows, 3, self._attention_heads, self.config.attention_head_dim
        q, k, v = RandomTensors(self.device).normal(*shape).unbind(1)
        return lambda kernels: functools.partial(kernels.attend, q[3:], k, v)

    def _vae_work(self) -> Work:
        """Each of its kernels once, at the released widths."""
        make = RandomTensors(self.device)
        x, up, bias, tile = (
            make.normal(8, 261, 1024),
            make.normal(8, 261, 8192),
            make.normal(1024),
            make.normal(8, 128, 64, 64),
        )
        turn, tile, channels = make.normal(2, 261, 24), tile.half(), make.normal(128).half()

        def run(kernels: KernelSet) -> torch.Tensor:
            call = vae_ops.runner(kernels.vae)
            results = [
                call(vae_ops.add_norm, x.float(), x, bias, bias.float(), bias.float(), 1e-5),
                call(vae_ops.rotated, x, bias, *turn, 16, 1e-5),
                call(vae_ops.gated, up, bias.repeat(8)),
                call(vae_ops.add_activated, tile, tile, channels, 32, channels, channels, 1e-6, "reflect")[1],
                call(vae_ops.add_padded, tile, tile, channels, "reflect"),
            ]
            return torch.cat([result[-1].flatten().float() for result in results])

        return lambda kernels: functools.partial(run, kernels)

    def work(self, slot: str) -> Work:
        make, config = RandomTensors(self.device), self.config
        if slot == "dense":
            side = 4096 if self.cuda else 1024
            x, weight = make.normal(side // 2, side), make.normal(side, side)
            return lambda kernels: functools.partial(kernels.linear, x, weight)
        if slot == "vae":
            return self._vae_work()
        if slot in ("sdpa", "attention"):
            return self._attention_work(self._attention_rows)
        assert config is not None
        # A GPU runs a block of the model's own widths, which also compiles all that the model will need.
        if not self.cuda and not self.small:
            heads = max(1, SMALL // config.attention_head_dim)
            config = replace(config, hidden_size=2 * SMALL, num_attention_heads=heads, ffn_dim=2 * SMALL)
        side = 6 if self.small else 44 if self.cuda else 28
        layout, modulation = make.layout(config, 13, (side, side), (3, 5)), make.modulation(config)
        block = make.block(config, self.precision, shared=True)
        block = replace(block, branches=make.lora(config, LORA_RANK, 0.3) if self.lora else {})
        x = make.normal(layout.rows, config.hidden_size, std=0.1)  # small, so that the block's own work is what shows

        def work(kernels: KernelSet) -> Callable[[], torch.Tensor]:
            blocks = FastBlocks(config, layout, kernels)
            return lambda: blocks(x.clone(), block, modulation, False)

        return work

    def _planning_seconds(self, kernels: KernelSet) -> float:
        """What new attention shapes cost a picture (cuDNN builds a plan for each), as one probe's share."""
        assert self.config is not None
        runs = (self._attention_work(self._attention_rows + next(_new_lengths))(kernels) for _ in range(3))
        first_call = statistics.median(seconds(run, self.device) - seconds(run, self.device) for run in runs)
        probes_a_picture = STEPS * self.config.num_layers * self.config.num_attention_heads / self._attention_heads
        return NEW_SHAPES * max(first_call, 0) / probes_a_picture

    def _compare(self, slot: str, kernels: KernelSet, name: str, work: Work, expected: torch.Tensor) -> str | None:
        run = work(candidate := kernels.using(slot, name))
        first = run()
        limit = (
            LOSSY_TOLERANCE
            if slot == "attention"
            else TOLERANCE[candidate.activations if slot in ("matmul", "epilogue") else "bf16"]
        )
        if (off := relative_error(first, expected)) > limit:
            return f"it differs from the plain one by {off:.1%}"
        return None if torch.equal(first, run()) else "it does not repeat its own result"

    def contest(self, slot: str, kernels: KernelSet, names: Sequence[str], timed: bool) -> Verdict:
        """`slot` is one of `slots`, or "attention" for the lossy kinds."""
        with running_on(self.device):
            work, verdict = self.work(slot), Verdict()
            plain = "exact" if slot == "attention" else self.candidates(slot, kernels)[-1]
            expected = work(kernels.using(slot, plain))()
            for name in names:
                self.progress.update(STAGE, [*self.slots, "attention"].index(slot), len(self.slots))
                try:
                    if fault := self._compare(slot, kernels, name, work, expected):
                        verdict.faults[name] = fault
                except Exception as error:  # compilers and extensions raise every kind
                    if out_of_memory(error):
                        raise
                    summary = str(error).strip().partition("\n")[0][:200]
                    verdict.faults[name] = f"it raises {type(error).__name__}: {summary}"
                    verdict.raised.append(name)
            if timed:
                fit = {name: kernels.using(slot, name) for name in names if name not in verdict.faults}
                verdict.seconds = self._time(slot, fit, work)
            for name, time in verdict.seconds.items():
                # Our own matmul replaces nearly all of a block's work, so it has to win outright.
                if (ratio := time / min(verdict.seconds.values())) > (1 if name == "triton" else MARGIN):
                    verdict.faults[name] = f"it takes {ratio:.2f} times as long as the fastest"
            return verdict

    def _time(self, slot: str, candidates: dict[str, KernelSet], work: Work) -> dict[str, float]:
        runs = {name: work(kernels) for name, kernels in candidates.items()}
        times = race(runs, self.device, ROUNDS)
        # A close result is timed again, since the choice is kept and decides the picture's last bits.
        if any(MARGIN < time / min(times.values()) < 2 for time in list(times.values())[:-1]):
            times = {name: min(time, times[name]) for name, time in race(runs, self.device, 2 * ROUNDS).items()}
        if slot == "sdpa" and "cudnn" in times:
            times["cudnn"] += self._planning_seconds(candidates["cudnn"])
        return times
