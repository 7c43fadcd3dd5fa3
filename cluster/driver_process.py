"""The driver's process, from the side that starts it."""

import contextlib
import importlib.util
import multiprocessing
import os
import secrets
import shutil
import subprocess
import sys
import tempfile
import weakref
from collections.abc import Iterator
from multiprocessing.connection import Connection
from pathlib import Path
from typing import Any

import psutil
import torch

from .. import settings
from ..errors import ClusterError

HERE = Path(__file__).resolve().parent
LEAVE_SECONDS = 5


def require_ray() -> None:
    if os.name != "posix":
        raise ClusterError("Several workers need Linux or macOS. On Windows, run under WSL, or without a cluster.")
    if not importlib.util.find_spec("ray"):
        raise ClusterError(
            f'Several workers need Ray, which is not installed. Run `"{sys.executable}" -m pip install '
            '"ray>=2.61,<2.62"`, or install H3 Kiln with its cluster extra.'
        )


def _environment(local: bool) -> dict[str, str]:
    environment = {**os.environ, "RAY_USAGE_STATS_ENABLED": "0"}
    if not local:
        return environment
    environment.pop("RAY_AUTH_TOKEN_PATH", None)
    return environment | {
        # Despite its name, this keeps Ray on loopback on every system.
        "RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER": "0",
        # Loopback is open to the machine's other users.
        "RAY_AUTH_MODE": "token",
        "RAY_AUTH_TOKEN": secrets.token_hex(32),
        # Ray kills workers once 95 % of memory is in use, and the pack's own budget goes up to 96 %.
        "RAY_memory_monitor_refresh_ms": "0",
        "H3_KILN_CACHE_DIR": str(settings.cache_dir().absolute()),
    }


def _descendants(process: psutil.Process) -> set[psutil.Process]:
    try:
        return set(process.children(recursive=True))
    except psutil.Error:
        return set()


def _end(driver: psutil.Popen, connection: Connection, known: set[psutil.Process], folder: str, local: bool) -> None:
    family = known | _descendants(driver)
    connection.close()
    if not local:  # it first hands its workers back to the cluster
        with contextlib.suppress(psutil.TimeoutExpired):
            driver.wait(LEAVE_SECONDS)
    for process in (*family, driver):
        with contextlib.suppress(psutil.Error):
            process.kill()
    psutil.wait_procs([driver, *family], LEAVE_SECONDS)
    shutil.rmtree(folder, ignore_errors=True)


class DriverProcess:
    """`close` ends every process that was started for it. So do garbage collection and the end of this process."""

    def __init__(self, workers: int | None, address: str | None) -> None:
        local = address is None
        # Not under TMPDIR: the paths of Ray's sockets may have about 100 characters.
        self._folder = tempfile.mkdtemp(prefix="h3-kiln-", dir="/tmp")
        self._connection, theirs = multiprocessing.Pipe()
        with theirs, Path(self._folder, "driver.log").open("wb") as output:
            self.process = psutil.Popen(
                [sys.executable, "-P", str(HERE / "ray_driver.py"), str(theirs.fileno())],
                cwd=self._folder,  # Ray puts this on the workers' import path
                env=_environment(local),
                stdin=subprocess.DEVNULL,
                stdout=output,
                stderr=output,
                pass_fds=[theirs.fileno()],
                start_new_session=True,  # Ctrl-C is for us to handle
            )
        self._family: set[psutil.Process] = set()
        self.close = weakref.finalize(self, _end, self.process, self._connection, self._family, self._folder, local)
        self.send({"workers": workers, "address": address, "gpus": torch.cuda.device_count(), "root": str(HERE.parent)})

    def note_processes(self) -> None:
        """Should the driver die, they could no longer be found through it."""
        self._family |= _descendants(self.process)

    @contextlib.contextmanager
    def _whole(self) -> Iterator[None]:
        """Half a message leaves the pipe of no use."""
        try:
            yield
        except (EOFError, OSError) as error:
            said = Path(self._folder, "driver.log").read_text(errors="replace") if self.close.alive else ""
            self.close()
            last = f" Ray said: {said.strip()[-600:]}" if said.strip() else ""
            raise ClusterError(f"The connection to Ray was lost. Check that it runs, then run again.{last}") from error
        except BaseException:
            self.close()
            raise

    def send(self, message: object) -> None:
        with self._whole():
            self._connection.send(message)

    def receive(self, seconds: float) -> tuple[str, int, Any] | None:
        if self.close.alive and not self._connection.poll(seconds):
            return None
        with self._whole():
            return self._connection.recv()
