"""Linux network namespaces with no route out, for running Ray in tests and benchmarks."""

import contextlib
import ctypes
import os
import shutil
import subprocess
import sys
from collections.abc import Iterator

CLONE_NEWNET = 0x40000000


class NoNamespaces(Exception):
    """Why none can be made here."""


def _call(name: str, *arguments: int) -> None:
    if getattr(ctypes.CDLL(None, use_errno=True), name)(*arguments):
        raise NoNamespaces(f"network namespaces need root or CAP_SYS_ADMIN ({os.strerror(ctypes.get_errno())})")


def ip(command: str) -> str:
    return subprocess.run(["ip", *command.split()], check=True, capture_output=True, text=True).stdout


@contextlib.contextmanager
def isolated() -> Iterator[None]:
    """Moves this thread, and all that it starts, to a new namespace that has only loopback."""
    if sys.platform != "linux" or not shutil.which("ip"):
        raise NoNamespaces("network namespaces need Linux and iproute2")
    with open("/proc/thread-self/ns/net") as before:
        _call("unshare", CLONE_NEWNET)
        try:
            ip("link set lo up")
            yield
        finally:
            _call("setns", before.fileno(), CLONE_NEWNET)
