"""A model as the cache sees it: units of known size that can be read, dropped and read again one by one."""

import hashlib
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from functools import cached_property
from typing import Any

import torch

from ..engine.weights import Tensors
from .safetensors.header import Entry, File
from .safetensors.reader import read

Tick = Callable[[], None]


@dataclass(frozen=True)
class Unit:
    nbytes: int
    # A slow read calls the tick often, so that it can be cancelled.
    read: Callable[[torch.device, Tick], Tensors]
    # Wraps the tensors in what the engine takes. It copies nothing.
    assemble: Callable[[Tensors], Any] = dict
    scratch: int = 0  # needed on top of nbytes while reading
    prepared: bool = False  # slow to make, so worth keeping in the disk cache


def plain_unit(
    entries: Mapping[str, Entry],
    dtypes: torch.dtype | Mapping[str, torch.dtype],
    assemble: Callable[[Tensors], Any] = dict,
) -> Unit:
    """A unit that is read as it is stored. An entry with no dtype given keeps the stored one."""
    wanted = dict.fromkeys(entries, dtypes) if isinstance(dtypes, torch.dtype) else dtypes
    nbytes = sum(entry.count * wanted.get(name, entry.dtype).itemsize for name, entry in entries.items())
    scratch = max((p.packed.scratch for entry in entries.values() for p in entry.pieces if p.packed), default=0)
    return Unit(nbytes, lambda device, _: read(entries, device, wanted), assemble, scratch)


def digest(*parts: object) -> str:
    return hashlib.sha256(repr(parts).encode()).hexdigest()[:32]


@dataclass(frozen=True, eq=False)
class Component:
    kind: str  # encoder, transformer, adaln, vae or lora
    model: str  # as the user named it
    precision: str  # never "auto"
    files: tuple[File, ...] = field(repr=False)  # all that the units depend on, configs too
    units: Mapping[str, Unit] = field(repr=False)
    options: str = ""  # anything else that changes the units

    @cached_property
    def key(self) -> str:
        return digest(self.kind, self.precision, self.options, sorted({file.identity for file in self.files}))

    @property
    def nbytes(self) -> int:
        return sum(unit.nbytes for unit in self.units.values())

    def outdated_by(self, other: "Component") -> bool:
        """Whether `other` was opened from a later version of one of this one's files."""
        theirs = {file.identity[0]: file.identity for file in other.files}
        return any(theirs.get(file.identity[0], file.identity) != file.identity for file in self.files)

    @property
    def label(self) -> str:
        return f"{self.kind} {self.model} ({self.precision})"
