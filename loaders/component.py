"""A model as the cache sees it: units of known size that can be read, dropped and read again one by one."""

import hashlib
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from functools import cached_property

import torch

from ..engine.weights import Tensors
from .safetensors.header import Entry, File
from .safetensors.reader import Dtypes, dtypes_of, read

Tick = Callable[[], None]


@dataclass(frozen=True)
class Unit:
    """Weights that are read and dropped together, such as a block's."""

    nbytes: int
    # A slow read calls the tick often, so that it can be cancelled.
    read: Callable[[torch.device, Tick], Tensors]
    # Wraps the tensors in what the engine takes. It copies nothing.
    assemble: Callable[[Tensors], object] = dict
    scratch: int = 0  # needed on top of nbytes while reading
    prepared: bool = False  # slow to make, so worth keeping in the disk cache


def plain_unit(entries: Mapping[str, Entry], dtypes: Dtypes, assemble: Callable[[Tensors], object] = dict) -> Unit:
    """A unit that is read as it is stored, or only converted."""
    wanted = dtypes_of(entries, dtypes)
    nbytes = sum(entry.count * wanted[name].itemsize for name, entry in entries.items())
    scratch = max((entry.scratch for entry in entries.values()), default=0)
    return Unit(nbytes, lambda device, _: read(entries, device, wanted), assemble, scratch)


def digest(*parts: object) -> str:
    """A short name for these values, the same in every process."""
    return hashlib.sha256(repr(parts).encode()).hexdigest()[:32]


@dataclass(frozen=True, eq=False)
class Component:
    """A model's units, and all that decides their contents."""

    kind: str  # encoder, transformer, adaln, vae or lora
    model: str  # as the user named it
    precision: str  # never "auto"
    files: tuple[File, ...] = field(repr=False)  # all that the units depend on, configs too
    units: Mapping[str, Unit] = field(repr=False)
    options: str = ""  # anything else that changes the units

    @cached_property
    def key(self) -> str:
        """Equal for components whose units hold the same bytes."""
        return digest(self.kind, self.precision, self.options, sorted({file.identity for file in self.files}))

    @property
    def nbytes(self) -> int:
        return sum(unit.nbytes for unit in self.units.values())

    def outdated_by(self, other: "Component") -> bool:
        """Whether `other` was opened from a later version of one of this one's files."""
        theirs = {file.real_path: file.identity for file in other.files}
        shared = [file for file in self.files if file.real_path in theirs]
        return any(file.identity != theirs[file.real_path] for file in shared)

    @property
    def label(self) -> str:
        return f"{self.kind} {self.model} ({self.precision})"
