"""Other H3 Kiln processes on this machine: a lock around loading, and a record of the memory that each claims."""

import atexit
import contextlib
import json
import os
import sys
import tempfile
import time
from collections.abc import Callable, Iterator
from dataclasses import asdict, dataclass
from pathlib import Path

import psutil
from filelock import FileLock, Timeout

from .. import files
from ..engine.progress import log
from ..errors import BusyError

# Not under TMPDIR or the cache folder, which differ between users and services.
FOLDER = Path("/tmp" if os.name == "posix" else tempfile.gettempdir()) / "h3-kiln-processes"
STALLED_SECONDS = 120


@dataclass(frozen=True)
class Claim:
    pid: int
    started: float
    program: str
    pool: str  # from `budget.pool_name`
    held: int
    working: int  # promised to the stage now running, and perhaps not yet allocated
    loading: float = 0  # while it holds the lock: the time of its last progress

    def is_alive(self) -> bool:
        """The start time tells the process from a later one with the same id."""
        return psutil.pid_exists(self.pid) and abs(psutil.Process(self.pid).create_time() - self.started) <= 2

    def __str__(self) -> str:
        return f"H3 Kiln process ({self.program}, pid {self.pid})"


def _folder() -> Path:
    FOLDER.mkdir(exist_ok=True)
    if FOLDER.is_symlink():
        raise OSError("it is a link")
    with contextlib.suppress(PermissionError):  # it is another user's
        FOLDER.chmod(0o1777)  # as /tmp: all users share the memory, but none can replace another's claim
    return FOLDER


def _acquire(pool: str, waiting: Callable[[str], None]) -> contextlib.AbstractContextManager[object]:
    """The lock, held. Waits for as long as its holder makes progress."""
    seen: Claim | str | None = None
    deadline = 0.0
    while True:
        try:
            return FileLock(_folder() / f"{pool}.lock", mode=0o666).acquire(timeout=0.25)
        except Timeout:
            pass
        except (OSError, NotImplementedError) as error:
            log.warning("H3 Kiln: cannot lock %s (%s). Do not load in two processes at once.", FOLDER, error)
            return contextlib.nullcontext()
        holder = next((claim for claim in others(pool) if claim.loading), "H3 Kiln process")
        if str(holder) != str(seen):
            log.warning("H3 Kiln: waiting for another %s to finish loading.", holder)
        if holder != seen:  # a claim changes with each unit that is loaded
            seen = holder
            deadline = time.monotonic() + STALLED_SECONDS
        if time.monotonic() > deadline:
            raise BusyError(
                f"Another {holder} is loading weights and has made no progress in {STALLED_SECONDS} s. "
                "Resume it or end it, then run again."
            )
        waiting(f"another {holder}")


@contextlib.contextmanager
def loading_lock(pool: str, waiting: Callable[[str], None]) -> Iterator[None]:
    """Lets one process at a time load into a pool.

    `waiting` is called with the holder's description while another process has the lock. It may raise to cancel.
    """
    with _acquire(pool, waiting):
        yield


def publish(pool: str, held: int, working: int, loading: bool = False) -> None:
    """Tell other processes what this one holds, and what its stage has yet to take."""
    with contextlib.suppress(OSError):  # loading_lock has already reported it
        path = _folder() / f"{os.getpid()}-{pool}.json"
        if held == working == 0:
            path.unlink(missing_ok=True)
            return
        claim = Claim(
            pid=os.getpid(),
            started=psutil.Process().create_time(),
            program=Path(sys.argv[0]).name,  # the name only: its arguments may hold a key or a prompt
            pool=pool,
            held=held,
            working=working,
            loading=time.time() if loading else 0,
        )
        with files.atomic_write(path) as draft:
            draft.write_text(json.dumps(asdict(claim)))
            draft.chmod(0o644)


def others(pool: str) -> list[Claim]:
    """Other processes' claims on that pool. Those of processes that have ended are deleted."""
    claims = []
    for path in FOLDER.glob("*.json"):
        with contextlib.suppress(OSError, ValueError, TypeError, psutil.Error):
            claim = Claim(**json.loads(path.read_text()))
            if not claim.is_alive():
                path.unlink()
            elif claim.pid != os.getpid() and claim.pool == pool and claim.held + claim.working > 0:
                claims.append(claim)
    return claims


@atexit.register
def _withdraw() -> None:
    for path in FOLDER.glob(f"{os.getpid()}-*.json"):
        with contextlib.suppress(OSError):
            path.unlink()
