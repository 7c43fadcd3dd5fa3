"""Compiles Triton kernels for a GB10 with no GPU present."""

import functools

import triton
from triton.backends.compiler import GPUTarget
from triton.compiler import ASTSource, make_backend
from triton.runtime.jit import create_function_from_signature

TARGET = GPUTarget("cuda", 121, 32)


@functools.cache
def _binder(kernel):
    return create_function_from_signature(kernel.signature, kernel.params, make_backend(TARGET))


def variant(kernel, arguments, **options):
    """What a launch with those arguments would compile, by Triton's own rules: its source and its options."""
    bound, specialisation, options = _binder(kernel)(**arguments, **options)
    backend = make_backend(TARGET)
    parsed, signature, constants, attributes = kernel._pack_args(backend, options, bound, specialisation, options)
    return ASTSource(kernel, signature, constants, attributes), vars(parsed)


def build(source, options):
    compiled = triton.compile(source, TARGET, options)
    assert ".target sm_121" in compiled.asm["ptx"]
    return compiled
