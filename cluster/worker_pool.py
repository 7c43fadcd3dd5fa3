"""Running workers, as the executor sees them: tasks go out, and progress, results and losses come back."""

import collections
import contextlib
import itertools
import os
import time
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from typing import NamedTuple

import torch

from .. import settings
from ..engine.progress import Progress, log
from ..errors import ClusterError, KilnError
from . import consistency, wire
from .driver_process import DriverProcess
from .wire import Plain

STARTING = "starting the workers"
START_SECONDS = 300
TICK_SECONDS = 0.1
SILENT_SECONDS = 2  # a sound worker answers four times a second
SHARED_SETTINGS = ("H3_KILN_MEMORY_GB", "H3_KILN_KERNELS")  # for a host that has no value of its own


class Update(NamedTuple):
    """The arguments of `Progress.update`."""

    stage: str
    done: int
    total: int


@dataclass(eq=False)
class Member:
    rank: int
    ip: str
    pid: int
    device: str = ""
    lost: bool = False

    def __str__(self) -> str:
        return f"worker {self.rank + 1} ({self.ip}, pid {self.pid})"


@dataclass(eq=False)
class Assignment:
    """One task on one worker."""

    member: Member
    number: int
    heard: float
    moved: float
    shared: bool
    ticks: int = 0
    waiting: bool = False
    update: Update | None = None
    sampled: float = 0.0
    result: Plain | None = None
    fault: str | None = None  # how the worker was lost
    stopped: str | None = None  # by another worker's doing


@dataclass
class Bar:
    """One worker's own progress, until several pictures are being sampled. Then one bar stands for them all."""

    tasks: int
    done: int = 0
    _highest: int = 0  # it does not go back when a picture is redone

    def show(self, assignments: Sequence[Assignment]) -> Update | None:
        sampled = sum(assignment.sampled for assignment in assignments)
        if self.tasks > 1 and (sampled or self._highest):
            self._highest = max(self._highest, 1, int(100 * (self.done + sampled)))
            return Update("sampling", self._highest, 100 * self.tasks)
        return next((assignment.update for assignment in assignments if assignment.update), None)


class WorkerPool:
    def __init__(self, workers: int | None, address: str | None, progress: Progress) -> None:
        self.members: list[Member] = []
        self._numbers = itertools.count()
        self._running: dict[int, Assignment] = {}  # by rank
        self._shown = Update(STARTING, 0, 1)
        self._said: set[str] = set()
        self._starting = True
        self._clock = 0.0  # the seconds spent listening
        self._listened = time.monotonic()
        self.driver = DriverProcess(workers, address)
        try:
            self._start(progress)
        except BaseException:
            self.driver.close()
            raise
        self._starting = False

    @property
    def whole(self) -> bool:
        return self.driver.close.alive and not any(member.lost for member in self.members)

    @property
    def alive(self) -> list[Member]:
        return [member for member in self.members if not member.lost]

    def _start(self, progress: Progress) -> None:
        ours = consistency.software()
        deadline = time.monotonic() + START_SECONDS
        while not (message := self.driver.receive(TICK_SECONDS)):
            progress.update(*self._shown)
            if time.monotonic() > deadline:
                raise ClusterError(f"Ray did not start the workers in {START_SECONDS} s. Check it with `ray status`.")
        kind, _, places = message
        if kind == "refused":
            raise ClusterError(places)
        self.driver.note_processes()
        self.members = [Member(rank, place["ip"], place["pid"]) for rank, place in enumerate(places)]
        for member, place in zip(self.members, places, strict=True):
            if "fault" in place:
                raise ClusterError(f"H3 Kiln cannot be loaded by {member}: {place['fault']}")
        for member, theirs in zip(self.members, self.on_all("software", {}, progress), strict=True):
            consistency.check_software(theirs, ours, str(member))
        if torch.cuda.device_count() and not places[0]["gpu"]:
            progress.warn("Ray knows of no GPU, so the workers run on CPUs. Start it with --num-gpus.")
        defaults = {name: os.environ[name] for name in SHARED_SETTINGS if name in os.environ}
        shares = [
            {name: place[name] for name in ("gpu", "ip", "cores")}
            | {"neighbours": sum(other["node"] == place["node"] for other in places), "defaults": defaults}
            for place in places
        ]
        for member, found in zip(self.members, self.on_each("settle", shares, progress), strict=True):
            member.device = found["device"]
        meeting: Plain = {"ip": self.members[0].ip, "size": len(places)}
        meeting |= self.on_each("host", [meeting], progress)[0]
        self.on_each("join", [meeting | {"rank": member.rank} for member in self.members], progress)

    def answers(self, progress: Progress) -> bool:
        """Whether every worker is still there, and done with anything that was cancelled. A new run begins with it."""
        self._said = set()
        self._shown = Update("reaching the workers", 0, 1)
        with contextlib.suppress(ClusterError):
            return self.whole and bool(self.on_all("status", {}, progress))
        return False

    def on_all(self, task: str, arguments: Plain, progress: Progress) -> list[Plain]:
        return self.on_each(task, [arguments] * len(self.members), progress)

    def on_each(self, task: str, arguments: Sequence[Plain], progress: Progress, bar: Bar | None = None) -> list[Plain]:
        """The first workers get one each, all at once. If one is lost so is the run, and the pool is closed."""
        assignments: list[Assignment] = []
        with self._cancelling():
            try:
                for member, each in zip(self.members, arguments, strict=False):
                    assignments.append(self._send(member, task, each, progress.wants_preview and not member.rank))
            except BaseException:  # some would wait for the rest for ever
                self.driver.close()
                raise
            while self._running and not any(assignment.fault for assignment in assignments):
                self._listen(progress, lambda: (bar or Bar(1)).show(assignments[:1]))
        faults = [f"{each.member} {each.fault}" for each in assignments if each.fault]
        if not faults:
            stopped = [each for each in assignments if each.result is None]
            faults = [f"{each.member} lost touch with the others ({each.stopped})" for each in stopped]
        if faults:
            self.driver.close()
            raise _lost(faults)
        return [assignment.result or {} for assignment in assignments]

    def split(self, task: str, arguments: Sequence[Plain], progress: Progress) -> list[Plain]:
        """The tasks' results. They run one after the other, and all workers take part in each."""
        bar = Bar(len(arguments))
        results = []
        for each in arguments:
            results.append(self.on_each(task, [each] * len(self.members), progress, bar)[0])
            bar.done += 1
        return results

    def ask(self, task: str, arguments: Plain, progress: Progress) -> Plain:
        """The result of one task on the first worker that is alive."""
        return self.spread(task, [arguments], progress)[0]

    def spread(self, task: str, arguments: Sequence[Plain], progress: Progress) -> list[Plain]:
        """The tasks' results, in order. Each worker that is alive takes the next task when it is free."""
        waiting = collections.deque(range(len(arguments)))
        out: dict[Assignment, int] = {}
        results: dict[int, Plain] = {}
        faults: list[str] = []
        bar = Bar(len(arguments))
        with self._cancelling():
            while waiting or out:
                if not self.alive:
                    self.driver.close()
                    raise _lost(faults or ["no worker is left"])
                for member in self.alive:
                    if waiting and member.rank not in self._running:
                        index = waiting.popleft()
                        preview = progress.wants_preview and member is self.alive[0]
                        out[self._send(member, task, arguments[index], preview)] = index
                self._listen(progress, lambda: bar.show(list(out)))
                for assignment in [assignment for assignment in out if assignment.member.rank not in self._running]:
                    index = out.pop(assignment)
                    if assignment.result is not None:
                        bar.done += 1
                        results[index] = assignment.result
                        continue
                    waiting.appendleft(index)
                    faults.append(f"{assignment.member} {assignment.fault}")
                    if self.alive:
                        progress.warn(f"{_sentence(faults[-1])}. Another worker takes over what it was doing.")
        return [results[index] for index in range(len(arguments))]

    @contextlib.contextmanager
    def _cancelling(self) -> Iterator[None]:
        """Whatever still runs at the end is told to stop. It does so within a block, and nobody waits for that."""
        try:
            yield
        finally:
            running, self._running = self._running, {}
            with contextlib.suppress(ClusterError):
                for rank in running:
                    self.driver.send((rank, wire.dumps({"cancel": True})))

    def _send(self, member: Member, task: str, arguments: Plain, preview: bool) -> Assignment:
        number = next(self._numbers)
        message = {"number": number, "task": task, "arguments": arguments, "preview": preview}
        self.driver.send((member.rank, wire.dumps(message)))
        self._running[member.rank] = Assignment(member, number, self._clock, self._clock, bool(arguments.get("split")))
        return self._running[member.rank]

    def _lose(self, member: Member, fault: str) -> None:
        member.lost = True
        if assignment := self._running.pop(member.rank, None):
            assignment.fault = fault
        self.driver.send((member.rank, None))

    def _listen(self, progress: Progress, shown: Callable[[], Update | None]) -> None:
        """Take in one message, or wait a moment. The user's `update` is called either way, so that Cancel is heard."""

        def show(always: bool = False) -> None:
            before = self._shown
            self._shown = shown() or before
            if always or self._shown != before:
                progress.update(*self._shown)

        match self.driver.receive(TICK_SECONDS):
            case ("died", rank, why) if rank in self._running:
                log.warning("H3 Kiln: Ray's report on %s: %s", self.members[rank], why)
                self._lose(self.members[rank], "died (killed, out of memory, or its host is gone)")
            case ("answer", rank, data) if rank in self._running:
                assignment = self._running[rank]
                answer = wire.loads(data)
                if answer["number"] == assignment.number:
                    self._repeat(assignment, answer["events"], progress, show)
                    self._take(assignment, answer)
        self._find_hung()
        show(always=True)

    def _repeat(
        self, assignment: Assignment, events: Sequence[tuple], progress: Progress, show: Callable[[], None]
    ) -> None:
        for kind, *details in events:
            if kind == "update":
                assignment.update = Update(*details)
                if assignment.update.stage == "sampling":
                    assignment.sampled = assignment.update.done / assignment.update.total
                show()
            elif kind == "preview":
                progress.preview(wire.to_image(details[0]))
            elif kind == "log":
                log.log(details[0], "%s [%s]", details[1], assignment.member)
            elif details[0] not in self._said:  # every worker would give the same warning
                self._said.add(details[0])
                say = progress.warn if kind == "warn" else progress.inform
                say(details[0])

    def _take(self, assignment: Assignment, answer: Plain) -> None:
        member = assignment.member
        assignment.heard = self._clock
        if (answer["ticks"], answer["waiting"]) != (assignment.ticks, assignment.waiting):
            assignment.moved = self._clock
            assignment.ticks = answer["ticks"]
            assignment.waiting = answer["waiting"]
        if "refused" in answer:
            refusal = answer["refused"]
            raise KilnError.from_data(refusal | {"message": f"On {member}: {refusal['message']}"})
        if "failed" in answer:
            self._lose(member, f"failed ({answer['failed']})")
        elif "result" in answer or "stopped" in answer:
            assignment.result = answer.get("result")
            assignment.stopped = answer.get("stopped")
            del self._running[member.rank]
        else:
            self.driver.send((member.rank, wire.dumps({"number": assignment.number})))

    def _find_hung(self) -> None:
        limit = START_SECONDS if self._starting else settings.cluster_timeout()
        # Only time spent listening counts: this process may itself have been suspended.
        before = self._listened
        self._listened = time.monotonic()
        self._clock += min(self._listened - before, 1.0)
        now = self._clock
        running = list(self._running.values())
        late = [assignment for assignment in running if now - assignment.moved > limit]
        # All who share a picture stall together, and the one that no longer answers may not be the first to be late.
        suspects = running if late and late[0].shared else late
        silent = [assignment for assignment in suspects if now - assignment.heard > min(limit / 2, SILENT_SECONDS)]
        # One that waits for another is not to blame, unless all do: then the network between them has failed.
        hung = silent or [assignment for assignment in late if not assignment.waiting]
        if not hung and late == running:
            hung = late
        for assignment in hung:
            self._lose(assignment.member, f"hung: it made no progress in {limit:g} s (H3_KILN_CLUSTER_TIMEOUT)")


def _sentence(text: str) -> str:
    return text[:1].upper() + text[1:]


def _lost(faults: Sequence[str]) -> ClusterError:
    return ClusterError(f"{_sentence('; '.join(faults))}. Run again, which starts the workers afresh.")
