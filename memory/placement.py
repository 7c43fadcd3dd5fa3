"""What one stage of the work needs, and how much of it can stay resident in a given room."""

from collections.abc import Callable, Collection, Sequence
from dataclasses import dataclass

import torch

from ..loaders.component import Component
from ..loaders.safetensors.reader import BUFFER_BYTES

_GOLDEN = 0.6180339887


def spread(names: Sequence[str]) -> list[str]:
    """An order whose every prefix is spread evenly, so that resident blocks hide the reading of streamed ones."""
    # The refiner comes last: it runs once a picture, and a block six times.
    return [
        name for *_, name in sorted((name.startswith("refiner"), i * _GOLDEN % 1, name) for i, name in enumerate(names))
    ]


@dataclass(frozen=True)
class Placement:
    resident: list[str]
    prefetch: bool
    peak: int


@dataclass(frozen=True)
class Needs:
    stage: str
    component: Component
    kept: Sequence[str]  # resident throughout
    layers: Sequence[str] = ()  # each may be streamed
    working: int = 0  # on the device
    ram: int = 0  # pictures and other results in RAM
    one_pass: bool = False  # streaming then costs no more than loading, so nothing is evicted to avoid it
    beside: Sequence[Component] = ()  # small components that are resident throughout: AdaLN tables and LoRAs
    meanwhile: int = 0  # the part of `working` that is other stages' weights, read while this one loads and runs
    advice: Callable[[int], str] = lambda room: ""  # what would fit in that room

    def size(self, names: Collection[str]) -> int:
        return sum(self.component.units[name].nbytes for name in names)

    def peak(self, resident: Collection[str], prefetch: bool, device: torch.device, have: Collection[str] = ()) -> int:
        """The most that the stage takes on the device, with these layers resident and `have` loaded already."""
        units = self.component.units
        streamed = [units[name] for name in self.layers if name not in resident]
        # The unit that runs and the next; a GPU may still be running the one before.
        depth = 1 + prefetch + (device.type == "cuda")
        window = max((depth * unit.nbytes + unit.scratch for unit in streamed), default=0)
        held = self.size([name for name in (*self.kept, *resident) if name in have])
        loading = 0
        for name in (*self.kept, *resident):
            if name not in have:
                held += units[name].nbytes
                # Writing it to the disk cache takes a copy in RAM of what is on a GPU.
                copy = units[name].nbytes if units[name].prepared and device.type != "cpu" else 0
                loading = max(loading, held + max(units[name].scratch, copy))
        return max(loading, held + window + self.working) + (BUFFER_BYTES if streamed or loading else 0)

    def companions(self) -> list["Needs"]:
        return [Needs(self.stage, component, list(component.units)) for component in self.beside]

    def whole(self, device: torch.device) -> int:
        """With everything resident."""
        return self.peak(self.layers, False, device) + sum(component.nbytes for component in self.beside)

    def least(self, device: torch.device, have: Collection[str] = ()) -> int:
        """With as much streamed as helps."""
        own = min(self.peak([], False, device, have), self.peak(self.layers, False, device, have))
        return own + sum(component.nbytes for component in self.beside)

    def place(self, room: int, device: torch.device, have: Collection[str] = ()) -> Placement | None:
        """The most layers that fit, favouring those that are there already."""
        order = sorted(spread(self.layers), key=lambda name: name not in have)
        for prefetch in (True, False):
            for count in range(len(order), -1, -1):
                if (peak := self.peak(order[:count], prefetch, device, have)) <= room:
                    return Placement(order[:count], prefetch, peak)
        return None
