"""Other H3 Kiln processes on this machine: one lock across checking and loading, and a note of what each holds."""

import atexit
import contextlib
import json
import os
import sys
import tempfile
from collections.abc import Callable, Iterator
from dataclasses import asdict, dataclass
from pathlib import Path

import psutil
from filelock import FileLock, Timeout

from ..engine.progress import log

# Not under TMPDIR or the cache folder, which differ between users and services.
FOLDER = Path("/tmp" if os.name == "posix" else tempfile.gettempdir()) / "h3-kiln-processes"


@dataclass(frozen=True)
class Claim:
    pid: int
    started: float
    program: str
    pool: str  # "host", or a discrete device
    held: int
    working: int  # promised to the stage now running, and perhaps not yet allocated


def _folder() -> Path:
    with contextlib.suppress(FileExistsError):
        FOLDER.mkdir()
        FOLDER.chmod(0o777)  # every user's processes share the one memory
    return FOLDER


@contextlib.contextmanager
def loading_lock(waiting: Callable[[], None]) -> Iterator[None]:
    """`waiting` is called while another process has the lock, and may raise to give up."""
    with contextlib.ExitStack() as stack:
        while True:
            try:
                stack.enter_context(FileLock(_folder() / "loading.lock", mode=0o666).acquire(timeout=0.25))
                break
            except Timeout:
                waiting()
            except (OSError, NotImplementedError) as error:
                log.warning("H3 Kiln: cannot lock %s (%s). Do not load in two processes at once.", FOLDER, error)
                break
        yield


def publish(pool: str, held: int, working: int) -> None:
    with contextlib.suppress(OSError):  # loading_lock has already said so
        path = _folder() / f"{os.getpid()}.json"
        if not held + working:
            path.unlink(missing_ok=True)
            return
        # The program's name only: its arguments may hold a key or a prompt.
        claim = Claim(os.getpid(), psutil.Process().create_time(), Path(sys.argv[0]).name, pool, held, working)
        handle, draft = tempfile.mkstemp(dir=FOLDER)
        with open(handle, "w") as file:
            json.dump(asdict(claim), file)
        os.chmod(draft, 0o644)
        os.replace(draft, path)


def others(pool: str) -> list[Claim]:
    claims = []
    for path in FOLDER.glob("*.json"):
        with contextlib.suppress(OSError, ValueError, TypeError, psutil.Error):
            claim = Claim(**json.loads(path.read_text()))
            if not psutil.pid_exists(claim.pid) or abs(psutil.Process(claim.pid).create_time() - claim.started) > 2:
                path.unlink()
            elif claim.pid != os.getpid() and claim.pool == pool and claim.held + claim.working > 0:
                claims.append(claim)
    return claims


atexit.register(publish, "", 0, 0)
