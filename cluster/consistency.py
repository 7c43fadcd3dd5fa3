"""Each worker runs its own copy of the code. This refuses any that differs."""

import hashlib
from collections.abc import Mapping
from pathlib import Path

from .. import libraries
from ..errors import KilnError

ROOT = Path(__file__).resolve().parent.parent
LIBRARIES = ("torch", "diffusers", "transformers")
WORKER_CODE = ("*.py", *(f"{name}/**/*.py" for name in ("cluster", "pipeline", "memory", "loaders", "engine")))
LISTED = 4  # differences that a message names


def software() -> dict[str, str]:
    """The pack goes by its files, since two clones with one version number can be many commits apart."""
    found = {name: libraries.version(name) for name in LIBRARIES}
    for path in sorted(path for pattern in WORKER_CODE for path in ROOT.glob(pattern)):
        digest = hashlib.sha256(path.read_text("utf-8").encode()).hexdigest()
        found[f"H3 Kiln's {path.relative_to(ROOT).as_posix()}"] = digest[:8]
    return found


def check_software(theirs: Mapping[str, str], ours: Mapping[str, str], worker: str) -> None:
    differences = [
        f"{name} is {theirs.get(name, 'missing')} there and {ours.get(name, 'missing')} here"
        for name in differing(theirs, ours)[:LISTED]
    ]
    if differences:
        raise KilnError(
            f"The software of {worker} differs: {'; '.join(differences)}. Install the same versions on every host."
        )


def differing(first: Mapping[str, str], second: Mapping[str, str]) -> list[str]:
    """The names that the two do not agree on."""
    return [name for name in {**first, **second} if first.get(name) != second.get(name)]
