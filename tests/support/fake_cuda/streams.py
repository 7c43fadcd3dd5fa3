"""Stand-ins for CUDA's streams and events, which notice work that is not ordered."""

import contextlib
import itertools
import threading
from collections import defaultdict

import torch


class Queues:
    """Each launch gets a number. A stream's work up to a number is safe once the host, or the reader, has waited."""

    def __init__(self):
        self.numbers, self.local = itertools.count(1), threading.local()
        self.defaults = defaultdict(lambda: Stream(self))
        self.all = []

    @property
    def device(self):
        return getattr(self.local, "device", 0)

    def index(self, device=None):
        index = device if isinstance(device, int | None) else torch.device(device).index
        return self.device if index is None else index

    def default(self, device=None):
        return self.defaults[self.index(device)]

    def current(self, device=None):
        return vars(self.local).get(self.index(device)) or self.default(device)

    def new(self, device=None):
        return Stream(self, self.index(device))

    @contextlib.contextmanager
    def using(self, stream):
        index = next((index for index, default in self.defaults.items() if default is stream), stream.index)
        before, vars(self.local)[index] = self.current(index), stream
        try:
            yield
        finally:
            vars(self.local)[index] = before

    def select(self, device):
        self.local.device = self.index(device)

    @contextlib.contextmanager
    def selecting(self, device):
        before = self.device
        self.select(device)
        try:
            yield
        finally:
            self.select(before)


class Stream:
    def __init__(self, queues, index=0):
        self.queues, self.index = queues, index
        self.last = self.finished = 0
        self.awaited = defaultdict(int)  # by other stream
        queues.all.append(self)

    def launch(self):
        self.last = next(self.queues.numbers)
        return self, self.last

    def is_after(self, launch):
        other, number = launch
        return other is self or number <= max(other.finished, self.awaited[other])

    def synchronize(self):
        self.finished = self.last

    def record_event(self):
        return Event(self, self.last)

    def wait_stream(self, other):
        self.awaited[other] = other.last


class Event:
    def __init__(self, stream, number):
        self.stream, self.number = stream, number

    def synchronize(self):
        self.stream.finished = max(self.stream.finished, self.number)
