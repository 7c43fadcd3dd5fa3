"""What a GPU would compile. Dynamo really traces each function and tests its guards, and Triton's own rules say which
launches need another kernel. Each is then recorded as one launch, which is about what Inductor makes of a graph.

Set `gpu.builder` to have them built too, as sm121.py does.
"""

import contextlib
import functools
from unittest import mock

import torch
from torch.utils._python_dispatch import _disable_current_modes

from . import kernels
from .triton_target import variant


class _GraphFitsError(Exception):
    """Stands for running the graph, which only a GPU could."""


def stand_in(gpu, module):
    gpu.builder = None
    _graphs(gpu, module("engine.kernels.compiler"))
    _triton(gpu, module)


def _graphs(gpu, compiler):
    real = compiler.compiled.__wrapped__

    @functools.cache
    def compiled(function):
        def backend(graph, inputs, options=None):
            gpu.compiled.append((gpu.stage, function.__name__))
            if gpu.builder:
                gpu.builder.graph(graph, inputs, options)
            return fits

        def recorded(through_dynamo):
            def call(*arguments):
                # Dynamo does not trace under a dispatch mode.
                with contextlib.suppress(_GraphFitsError), _disable_current_modes():
                    return through_dynamo(*arguments)
                return gpu.kernel(function.__name__, function)(*arguments)

            return call

        build, look_up = torch.compile, torch._dynamo.run
        with (
            mock.patch("torch.compile", lambda traced, **rest: recorded(build(traced, backend=backend, **rest))),
            mock.patch("torch._dynamo.run", lambda traced: recorded(look_up(traced))),
        ):
            return real(function)

    def fits(*_):
        raise _GraphFitsError

    compiler.compiled = compiled


class _Pointer:
    """A tensor as Triton's launcher sees it. Allocations are aligned, so only the offset counts."""

    def __init__(self, tensor):
        self.dtype = tensor.dtype
        self._offset = tensor.storage_offset() * tensor.element_size()

    def data_ptr(self):
        return self._offset


def _triton(gpu, module):
    known = set()

    def note(name, kernel, arguments, **options):
        given = {key: _Pointer(value) if torch.is_tensor(value) else value for key, value in arguments.items()}
        source, parsed = variant(kernel, given, **options)
        key = (source.hash(), *options.values())
        if key not in known:
            known.add(key)
            gpu.compiled.append((gpu.stage, name))
            if gpu.builder:
                gpu.builder.kernel(name, source, parsed)

    def launch_matmul(programs, tiling, arguments):
        kernel = module("engine.kernels.triton_matmul").kernel
        note("triton matmul", kernel, arguments, num_warps=tiling.warps, num_stages=tiling.stages)
        kernels.triton_matmul(gpu, arguments)

    def launch_quantise(rows, warps, arguments):
        note("triton quantise", quantiser.kernel, arguments, num_warps=warps)
        kernels.triton_quantise(gpu, arguments)

    quantiser = module("engine.kernels.triton_quantise")
    quantiser.launch = launch_quantise
    module("engine.kernels.triton_linear").launch = launch_matmul
