"""The files under a model folder. ComfyUI asks several times a prompt, so the answer is kept until a folder changes."""

import os
import time
from dataclasses import dataclass
from pathlib import Path

INDEX = "modular_model_index.json"  # marks a checkpoint's folder, whose subfolders hold no other models
MAX_DEPTH = 5
SETTLING_NS = 2 * 10**9  # the coarsest tick of a file system's clock


def _modified(folder: str) -> int | None:
    return os.stat(folder).st_mtime_ns if os.path.isdir(folder) else None


@dataclass(frozen=True)
class _Listing:
    names: list[str]
    times: dict[str, int | None]  # when each folder in it last changed

    @property
    def current(self) -> bool:
        return all(_modified(folder) == when for folder, when in self.times.items())


_kept: dict[tuple[Path, str], _Listing] = {}


def listing(root: Path, suffix: str = "") -> list[str]:
    """The sorted names, relative to `root`, of the files that end in `suffix`. Hidden ones are left out."""
    kept = _kept.get((root, suffix))
    if kept and kept.current:
        return kept.names
    settled = time.time_ns() - SETTLING_NS
    found = _walk(root, suffix)
    # A folder that has only just changed could change again within the same tick.
    if all(when is None or when < settled for when in found.times.values()):
        _kept[root, suffix] = found
    return found.names


def _walk(root: Path, suffix: str) -> _Listing:
    names = []
    times = {str(root): _modified(str(root))}
    for folder, subfolders, files in os.walk(root, followlinks=True):
        times[folder] = _modified(folder)
        parts = Path(folder).relative_to(root).parts
        if any(os.path.samefile(folder, above) for above in Path(folder).parents[: len(parts)]):  # a link that loops
            subfolders.clear()
            continue
        names += ["/".join((*parts, file)) for file in files if file.endswith(suffix) and not file.startswith(".")]
        subfolders[:] = [subfolder for subfolder in subfolders if not subfolder.startswith(".")]
        if len(parts) >= MAX_DEPTH or (parts and INDEX in files):
            subfolders.clear()
    return _Listing(sorted(names), times)
