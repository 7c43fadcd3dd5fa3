"""What one stage of the work needs, and how much of it can stay resident in a given room."""

from collections.abc import Callable, Collection, Sequence
from dataclasses import dataclass

import torch

from ..loaders.component import Component
from ..loaders.safetensors.reader import BUFFER_BYTES

_GOLDEN = 0.6180339887


def spread(names: Sequence[str]) -> list[str]:
    """An order whose every prefix is spread evenly, so that resident blocks hide the reading of streamed ones."""
    position = {name: index * _GOLDEN % 1 for index, name in enumerate(names)}
    # The refiner comes last: it runs once a picture, and a block six times.
    return sorted(names, key=lambda name: (name.startswith("refiner"), position[name]))


@dataclass(frozen=True)
class Placement:
    resident: list[str]  # of the layers; the others are streamed
    prefetch: bool  # whether a streamed layer is fetched while the one before it runs
    peak: int


@dataclass(frozen=True)
class Needs:
    """The weights and the working memory of one stage, such as sampling."""

    stage: str
    component: Component
    kept: Sequence[str]  # resident throughout
    layers: Sequence[str] = ()  # each may be streamed
    working: int = 0  # on the device
    ram: int = 0  # pictures and other results in RAM
    one_pass: bool = False  # streaming then costs no more than loading, so nothing is evicted to avoid it
    beside: Sequence[Component] = ()  # small components that are resident throughout: AdaLN tables and LoRAs
    advice: Callable[[int], str] = lambda room: ""  # what would fit in that room

    @property
    def description(self) -> str:
        return f"{self.stage.capitalize()} with the {self.component.label}"

    def size(self, names: Collection[str]) -> int:
        return sum(self.component.units[name].nbytes for name in names)

    def peak(self, resident: Collection[str], prefetch: bool, device: torch.device, have: Collection[str] = ()) -> int:
        """The most that the stage takes on the device, with these layers resident and `have` loaded already."""
        units = self.component.units
        streamed = [units[name] for name in self.layers if name not in resident]
        in_flight = 2 if prefetch else 1
        if device.type == "cuda":
            in_flight += 1  # a GPU may still be running the unit before
        window = max((in_flight * unit.nbytes + unit.scratch for unit in streamed), default=0)

        wanted = [*self.kept, *resident]
        held = self.size([name for name in wanted if name in have])
        while_loading = 0
        for unit in (units[name] for name in wanted if name not in have):
            held += unit.nbytes
            # Writing it to the disk cache takes a copy in RAM of what is on a GPU.
            copy = unit.nbytes if unit.prepared and device.type != "cpu" else 0
            while_loading = max(while_loading, held + max(unit.scratch, copy))
        buffers = BUFFER_BYTES if streamed or while_loading else 0
        return max(while_loading, held + window + self.working) + buffers

    def companions(self) -> list["Needs"]:
        """The components of `beside`, each as a stage that only loads it."""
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
                peak = self.peak(order[:count], prefetch, device, have)
                if peak <= room:
                    return Placement(order[:count], prefetch, peak)
        return None
