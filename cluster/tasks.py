"""What a worker can be asked to do. Arguments and results are plain; see wire.py."""

import datetime
import functools
import os
import socket
from collections.abc import Mapping

import psutil
import torch
import torch.distributed as dist

from .. import settings
from ..engine.progress import Progress
from ..memory import budget
from ..memory.encoding_cache import keep_prompts_off_disk, remove_old_encodings
from ..memory.weight_cache import CACHE
from ..pipeline import needs, transformer
from ..pipeline.encoding import Passage, embed
from ..pipeline.executor import Sharing, run_job
from . import consistency, models, wire
from .peers import Peers
from .ulysses import SplitBlocks
from .wire import Plain

# A worker may wait long for another to load. Hangs are found by the worker pool, which can tell whose they are.
COLLECTIVE_TIMEOUT = datetime.timedelta(days=1)


class Tasks:
    def __init__(self) -> None:
        self.device = torch.device("cpu")
        self.peers = Peers(0, 1, self.device)
        self._store: dist.Store | None = None

    def software(self, progress: Progress) -> Plain:
        return consistency.software()

    def settle(
        self, progress: Progress, gpu: bool, ip: str, neighbours: int, cores: int, defaults: Mapping[str, str]
    ) -> Plain:
        """Take a share of a host that has `neighbours` workers in all."""
        keep_prompts_off_disk()  # a worker cannot know whose they are
        for name, value in defaults.items():
            os.environ.setdefault(name, value)
        remove_old_encodings()
        self.device = torch.device("cuda", 0) if gpu else torch.device("cpu")
        physical_cores = min(cores, psutil.cpu_count(logical=False) or cores)
        torch.set_num_threads(max(1, physical_cores // neighbours))
        cap = settings.memory_cap()
        if cap is None and neighbours > 1 and budget.is_unified(self.device):
            readings = budget.read_memory(self.device)
            cap = readings.ram_total - budget.ram_reserve(readings)
        if cap is not None:
            os.environ["H3_KILN_MEMORY_GB"] = repr(cap / neighbours / 1e9)
        # Left alone, gloo goes by the host's name, which often stands for loopback or for the slow network.
        for interface, addresses in psutil.net_if_addrs().items():
            if any(address.address == ip for address in addresses):
                os.environ.setdefault("GLOO_SOCKET_IFNAME", interface)
                os.environ.setdefault("NCCL_SOCKET_IFNAME", interface)
        return {"device": torch.cuda.get_device_name(self.device) if gpu else "CPU"}

    def host(self, progress: Progress, ip: str, size: int) -> Plain:
        """Open the place where the workers meet, on Ray's address only. torch would listen on all."""
        listener = socket.create_server((ip, 0), family=socket.AF_INET6 if ":" in ip else socket.AF_INET)
        port = listener.getsockname()[1]
        self._store = dist.TCPStore(ip, port, size, True, wait_for_workers=False, master_listen_fd=listener.detach())
        return {"port": port}

    def join(self, progress: Progress, ip: str, port: int, rank: int, size: int) -> Plain:
        backend = "cpu:gloo,cuda:nccl" if self.device.type == "cuda" else "gloo"
        store = self._store or dist.TCPStore(ip, port, size)
        dist.init_process_group(backend, store=store, rank=rank, world_size=size, timeout=COLLECTIVE_TIMEOUT)
        self.peers = Peers(rank, size, self.device)
        return {}

    def status(self, progress: Progress) -> Plain:
        return {"models": CACHE.describe(), "memory_cap_bytes": settings.memory_cap(), "sent_bytes": self.peers.sent}

    def embed(self, progress: Progress, encoder: models.Description, passage: Plain) -> Plain:
        return {"embeddings": embed(models.reopen_encoder(encoder), Passage(**passage), self.device, progress)}

    def check(self, progress: Progress, job: Plain) -> Plain:
        needs.check(wire.to_job(job), self.device)
        return {}

    def choose(self, progress: Progress, job: Plain) -> Plain:
        kernels = transformer.kernels_for(wire.to_job(job).workload, self.device, progress)
        return {"kernels": kernels.describe() if kernels else None}

    def picture(self, progress: Progress, job: Plain, kernels: Mapping[str, str] | None, split: bool) -> Plain:
        """`kernels` are another worker's choice, and are checked on this one's device."""
        opened = wire.to_job(job)
        sharing = None
        if split:
            runner = functools.partial(SplitBlocks, opened.transformer.config, peers=self.peers)
            sharing = Sharing(runner, self.peers.share)
        result = run_job(opened, self.device, progress, kernels, sharing)
        if split and self.peers.rank:
            return {}  # the first worker has the same
        return wire.from_result(result)
