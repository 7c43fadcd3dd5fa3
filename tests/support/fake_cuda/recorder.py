"""A dispatch mode under which CPU tensors are real and CUDA tensors are FakeTensors. It records what a GPU would do."""

import contextlib
import threading
import weakref
from collections import Counter, defaultdict
from dataclasses import dataclass, field

import torch
from torch._subclasses.fake_tensor import FakeTensor, FakeTensorMode
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_map_only

from . import costs
from .streams import Queues

aten = torch.ops.aten
SMALL = 1 << 22  # bytes. Small tensors that are not bf16 keep their values, since token ids and grids steer the code.
SCALARS = {"item", "_local_scalar_dense", "is_nonzero", "equal", "allclose"}
COPIES = {"copy_", "_to_copy", "to"}
OTHER_THREADS = "other threads"  # the tally of weights that are read and prepared meanwhile
NO_WORK = costs.Arithmetic()
ALLOCATIONS = {"empty", "empty_like", "new_empty", "empty_strided", "new_empty_strided"}


@dataclass
class Tally:
    launches: int = 0
    operations: int = 0
    nbytes: int = 0
    seconds: float = 0.0
    peak: int = 0
    waits: list = field(default_factory=list)  # operations for which the computing thread waited for the GPU
    kernels: Counter = field(default_factory=Counter)  # seconds by name


@dataclass(eq=False)
class Allocation:
    nbytes: int
    stream: object
    written: tuple | None = None
    reads: dict = field(default_factory=dict)  # the last launch of each stream
    recorded: set = field(default_factory=set)
    values: torch.UntypedStorage | None = None


@dataclass
class Fusion:
    own: set = field(default_factory=set)  # allocations that stay in registers, unless they are its result
    reads: list = field(default_factory=list)
    writes: list = field(default_factory=list)
    work: costs.Arithmetic = NO_WORK


def leaves(tree):
    if isinstance(tree, list | tuple | dict):
        return [leaf for branch in (tree.values() if isinstance(tree, dict) else tree) for leaf in leaves(branch)]
    return [tree]


def _signature(tree):
    if isinstance(tree, torch.Tensor):
        return tree.shape, tree.stride(), tree.dtype, tree.fake_device if isinstance(tree, FakeTensor) else None
    if isinstance(tree, list | tuple | dict):
        return tuple(map(_signature, tree.items() if isinstance(tree, dict) else tree))
    return type(tree), tree


def _start(tensor):
    return tensor.storage_offset() * tensor.element_size()


def fakes(tree):
    return [leaf for leaf in leaves(tree) if isinstance(leaf, FakeTensor)]


def touched(tensor):
    return (
        tensor.element_size()
        * torch.Size(n for n, step in zip(tensor.shape, tensor.stride(), strict=True) if step).numel()
    )


def _is_slice_of(part, whole):
    offset = part.storage_offset() - whole.storage_offset()
    if part.stride() != whole.stride() or offset < 0:
        return False
    for step, size, room in sorted(zip(part.stride(), part.shape, whole.shape, strict=True), reverse=True):
        first, offset = divmod(offset, step) if step else (0, offset)
        if first + size > room:
            return False
    return offset == 0


def touched_together(views):
    """The bytes of views of one allocation. A kernel fetches a value once, however often it uses it."""
    distinct = []
    for view in sorted(views, key=touched, reverse=True):
        repeated = any((view.storage_offset(), view.numel()) == (v.storage_offset(), v.numel()) for v in distinct)
        if not repeated and not any(_is_slice_of(view, other) for other in distinct):
            distinct.append(view)
    return sum(map(touched, distinct))


class _FakeMode(FakeTensorMode):
    """While one thread is inside a kernel, its tensors say that they are on the meta device. Others' must not."""

    _thread = threading.local()
    in_kernel_invocation = property(
        lambda self: getattr(self._thread, "inside", False), lambda self, value: setattr(self._thread, "inside", value)
    )


class Gpu:
    def __init__(self, capacity):
        self.capacity, self.queues, self.lock = capacity, Queues(), threading.RLock()
        self.fake = _FakeMode(allow_non_fake_inputs=True, allow_fallback_kernels=False)
        self.allocated = self.reserved = 0
        self.clock = 0.0  # modelled seconds so far
        self._allocations, self._answers, self._fusion = {}, {}, None
        self.restart()

    def restart(self):
        self.stage, self.faults, self.tallies = "", [], defaultdict(Tally)
        self.events, self.computing_thread = Counter(), threading.get_ident()
        self.compiled = []  # (stage, name) of each new graph or Triton kernel

    @property
    def tally(self):
        return self.tallies[self.stage]

    @contextlib.contextmanager
    def active(self):
        """Dispatch modes belong to a thread, so each thread that uses the GPU enters this."""
        torch._C._set_only_lift_cpu_tensors(True)
        with _Mode(self):
            yield

    def waited(self, name):
        if threading.get_ident() == self.computing_thread:
            self.tally.waits.append(name)

    def allocation(self, tensor):
        storage = tensor.untyped_storage()
        if storage._cdata not in self._allocations:
            made = self._allocations[storage._cdata] = Allocation(0, self.queues.current(tensor.fake_device))
            weakref.finalize(storage, self._free, storage._cdata)
            self._fusion.own.add(made) if self._fusion else self._take(made, storage.nbytes())
        return self._allocations[storage._cdata]

    def _take(self, allocation, nbytes):
        if self.allocated + nbytes > self.capacity:
            raise torch.OutOfMemoryError("CUDA out of memory.")
        allocation.nbytes, self.allocated = nbytes, self.allocated + nbytes
        self.reserved, self.tally.peak = max(self.reserved, self.allocated), max(self.tally.peak, self.allocated)

    def _free(self, key):
        gone = self._allocations.pop(key)
        self.allocated -= gone.nbytes
        if any(not gone.stream.is_after(use) and stream not in gone.recorded for stream, use in gone.reads.items()):
            self.faults.append(f"{self.stage}: memory was freed while another stream could still be using it")

    def launch(self, name, reads, writes, work=NO_WORK, stream=None, traffic=None):
        """`traffic` is in bytes, for an operation that touches less than the whole of its tensors."""
        if fusion := self._fusion:
            fusion.reads += [tensor for tensor in reads if self.allocation(tensor) not in fusion.own]
            fusion.writes += [tensor for tensor in writes if self.allocation(tensor) not in fusion.own]
            fusion.work += work
            return
        stream = stream or self.queues.current((reads + writes)[0].fake_device)
        launch, nbytes = stream.launch(), 0
        for group in (reads, writes):
            views = defaultdict(list)
            for tensor in group:
                views[self.allocation(tensor)].append(tensor)
            for allocation, tensors in views.items():
                if allocation.written and not stream.is_after(allocation.written):
                    self.faults.append(f"{self.stage}: {name} races with another stream")
                allocation.reads[stream] = launch
                allocation.written = launch if group is writes else allocation.written
                nbytes += min(touched_together(tensors), allocation.nbytes)
        nbytes = traffic or nbytes
        seconds = costs.seconds(work, nbytes)
        self.clock += seconds
        tally = self.tally if threading.get_ident() == self.computing_thread else self.tallies[OTHER_THREADS]
        tally.launches += 1
        tally.operations += work.operations
        tally.nbytes += nbytes
        tally.seconds += seconds
        tally.kernels[name] += seconds

    def kernel(self, name, function, arithmetic=None):
        """`function` as one launch of an extension, which reads each input once and writes each result once.

        `arithmetic(*args)` gives its work where the function's own torch calls do not show it.
        """

        def run(*args, **kwargs):
            if not (inputs := fakes((args, kwargs))) or self._fusion:
                return function(*args, **kwargs)
            with self.lock:
                self.check_current(name, inputs)
                fusion = self._fusion = Fusion()
                try:
                    result = function(*args, **kwargs)
                finally:
                    self._fusion = None
                made = [tensor for tensor in fakes(result) if self.allocation(tensor) in fusion.own]
                for allocation, tensor in {self.allocation(tensor): tensor for tensor in made}.items():
                    self._take(allocation, tensor.untyped_storage().nbytes())
                work = arithmetic(*args) if arithmetic else fusion.work
                self.launch(name, fusion.reads, fusion.writes + made, work)
            return result

        return run

    def check_current(self, name, tensors):
        if tensors[0].fake_device.index != self.queues.device:
            self.faults.append(
                f"{self.stage}: {name} runs on cuda:{self.queues.device} with {tensors[0].fake_device}'s tensors"
            )

    def _values(self, tensor):
        known = self.allocation(tensor).values
        if known is None:
            return None
        return torch.empty(0, dtype=tensor.dtype).set_(known, tensor.storage_offset(), tensor.shape, tensor.stride())

    def _remember(self, tensor, values):
        allocation, nbytes = self.allocation(tensor), tensor.untyped_storage().nbytes()
        if (
            allocation.values is None
            and nbytes <= SMALL
            and tensor.dtype in (torch.int64, torch.int32, torch.bool, torch.float32)
        ):
            allocation.values = torch.UntypedStorage(nbytes)
            self._values(tensor).copy_(values)

    def _for_real(self, func, args, kwargs):
        """The result on the CPU, if the values of all the inputs are known."""
        if func.namespace != "aten" or any(self.allocation(t).values is None for t in fakes((args, kwargs))):
            return None
        if any(isinstance(leaf, torch.Tensor) and leaf.nbytes > SMALL for leaf in leaves(args)):
            return None
        args, kwargs = tree_map_only(FakeTensor, self._values, (args, kwargs))
        args, kwargs = tree_map_only(torch.device, lambda _: torch.device("cpu"), (args, kwargs))
        return func(*args, **kwargs)

    def dispatch(self, func, args, kwargs):
        name, inputs = func._opname, fakes((args, kwargs))
        if name in SCALARS:
            self.launch(name, inputs, [])
            self._wait(name, inputs[0])
            known = self._for_real(func, args, kwargs)
            return (
                known if known is not None else name != "item" and name != "_local_scalar_dense" or _unknown(inputs[0])
            )
        if name == "record_stream":
            return None
        hosts = [t for t in leaves(args) if isinstance(t, torch.Tensor) and not isinstance(t, FakeTensor) and t.ndim]
        if hosts and inputs and name not in COPIES and not name.startswith("index"):
            self.faults.append(f"{self.stage}: {name} mixes a CPU tensor with CUDA tensors")
        if len({tensor.fake_device for tensor in inputs}) > 1:
            self.faults.append(f"{self.stage}: {name} mixes GPUs")
        result = self._shapes(func, args, kwargs)
        outputs = fakes(result)
        changed = [arg for spec, arg in _arguments(func, args, kwargs) if spec.alias_info and spec.alias_info.is_write]
        changed = fakes(changed)
        old = {tensor.untyped_storage()._cdata for tensor in inputs}
        new = [tensor for tensor in outputs if tensor.untyped_storage()._cdata not in old]
        if name == "copy_" and not isinstance(args[0], FakeTensor) or new and new[0].fake_device.type == "cpu":
            return self._download(func, args, kwargs, result)
        if not new and not changed:
            return result  # a view
        for tensor in new:
            self.allocation(tensor)
        if name in ALLOCATIONS:
            return result
        small = all(tensor.nbytes <= SMALL and tensor.dtype != torch.bfloat16 for tensor in new + changed)
        known = (
            self._for_real(func, args, kwargs) if small and torch.Tag.nondeterministic_seeded not in func.tags else None
        )
        for tensor in changed if known is None else ():
            self.allocation(tensor).values = None
        for tensor, values in zip(outputs, leaves(known), strict=True) if known is not None and new else ():
            self._remember(tensor, values)
        stream = None
        if func.namespace != "aten":
            self.check_current(name, inputs)
            stream = (
                self.queues.default(inputs[0].fake_device) if name == "quantize_4bit" else None
            )  # as bitsandbytes does
        reads = inputs[name in ("copy_", "fill_", "zero_", "normal_") :]
        reads = [tensor for tensor in reads if tensor is not kwargs.get("out")]
        if name in ("index", "index_select", "embedding"):  # they read only what they return
            reads = new
        traffic = 2 * touched(inputs[-1]) if name == "index_put_" and inputs[-1].ndim == inputs[0].ndim > 1 else None
        work = costs.arithmetic(name, args, outputs[0] if outputs else None)
        self.launch(name, reads, new + changed, work, stream, traffic)
        if hosts and not _non_blocking(func, args, kwargs):
            self._wait(f"{name} from the CPU", (new + changed)[0])
        return result

    def _wait(self, name, tensor):
        self.queues.current(tensor.fake_device).synchronize()
        self.waited(name)

    def _download(self, func, args, kwargs, result):
        source = fakes(args)[0]
        self.launch("download", [source], [])
        if not _non_blocking(func, args, kwargs):
            self._wait("a copy to the CPU", source)
        if (known := self._for_real(func, args, kwargs)) is not None:
            return known if func._opname == "copy_" else known.clone()
        if func._opname == "copy_":
            return args[0]
        return torch.zeros(result.shape, dtype=result.dtype)

    def _shapes(self, func, args, kwargs):
        name = func._opname
        if name == "copy_" and not isinstance(args[0], FakeTensor):
            return args[0]
        if name == "scaled_dot_product_attention":  # choosing a backend asks the driver
            q, _, v = args[:3]
            with self.fake:
                return q.new_empty(q.shape[0], q.shape[2], q.shape[1], v.shape[3]).transpose(1, 2)
        masked = name == "index" and any(index is not None and index.dtype == torch.bool for index in args[1])
        if (
            masked
            or name in ("nonzero", "repeat_interleave", "masked_select", "argwhere")
            and len(fakes(args)) > (name == "repeat_interleave" and func._overloadname == "self_int")
        ):
            self._wait(name, fakes(args)[0])  # the shape depends on the values
            known = tree_map_only(
                FakeTensor,
                lambda t: torch.zeros(t.shape, dtype=t.dtype) if self._values(t) is None else self._values(t),
                args,
            )
            shaped, device = func(*known, **kwargs), fakes(args)[0].fake_device
            with self.fake:
                return torch.empty(shaped.shape, dtype=shaped.dtype, device=device)
        return self._traced(func, args, kwargs)

    def _traced(self, func, args, kwargs):
        """FakeTensorMode's answer. It takes a millisecond, so a single result is remembered by the inputs' shapes."""
        tensors = [leaf for leaf in leaves((args, kwargs)) if isinstance(leaf, torch.Tensor)]
        key = func, _signature((args, kwargs)), self.queues.device
        if key not in self._answers:
            args = tree_map_only(torch.Tensor, self._as_fake, args)
            with self.fake:
                result = func(*args, **kwargs)
            if isinstance(result, FakeTensor) and torch.Tag.inplace_view not in func.tags:
                shared = (
                    i for i, t in enumerate(tensors) if t.untyped_storage()._cdata == result.untyped_storage()._cdata
                )
                base = next(shared, None)
                offset = result.storage_offset() * result.element_size() - (
                    0 if base is None else _start(tensors[base])
                )
                layout = result.shape, result.stride(), result.dtype, result.device
                self._answers[key] = base, base is not None and result is tensors[base], offset, *layout
            return result
        base, same, offset, shape, stride, dtype, device = self._answers[key]
        if same:
            return tensors[base]
        if base is None:
            return FakeTensor(self.fake, torch.empty_strided(shape, stride, dtype=dtype, device="meta"), device)
        place = tensors[base].untyped_storage(), (_start(tensors[base]) + offset) // dtype.itemsize, shape, stride
        with torch.inference_mode(tensors[base].is_inference()):
            return FakeTensor(self.fake, torch.empty(0, dtype=dtype, device="meta").set_(*place), device)

    def _as_fake(self, tensor):
        """FakeTensorMode would compute with real inputs."""
        if isinstance(tensor, FakeTensor):
            return tensor
        with self.fake:
            return torch.empty_strided(tensor.shape, tensor.stride(), dtype=tensor.dtype, device="cpu")


def _unknown(tensor):
    """A check's answer is taken to be the good one: no error, and all finite."""
    return tensor.dtype == torch.bool or 0.0


def _arguments(func, args, kwargs):
    specs = func._schema.arguments
    return [*zip(specs, args, strict=False), *((spec, kwargs[spec.name]) for spec in specs if spec.name in kwargs)]


def _non_blocking(func, args, kwargs):
    return any(spec.name == "non_blocking" and value for spec, value in _arguments(func, args, kwargs))


class _Mode(TorchDispatchMode):
    def __init__(self, gpu):
        super().__init__()
        self.gpu = gpu

    def __torch_dispatch__(self, func, types, args=(), kwargs=None):
        kwargs = kwargs or {}
        if func.namespace == "prim":
            return func(*args, **kwargs)
        if kwargs.get("pin_memory"):
            kwargs = kwargs | {"pin_memory": False}
        given = leaves((args, kwargs))
        if not any(
            isinstance(leaf, FakeTensor) or (isinstance(leaf, torch.device) and leaf.type == "cuda") for leaf in given
        ):
            return func(*args, **kwargs)
        with self.gpu.lock:
            return self.gpu.dispatch(func, args, kwargs)
