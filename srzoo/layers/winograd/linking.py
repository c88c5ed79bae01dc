"""Registering the compiled kernels with XLA.

Numba takes seconds to compile them, and half a second to load them from its own cache. So their
object code is cached on disk, and loaded by llvmlite alone.
"""

import ctypes
import functools
import importlib.metadata
import sys
import threading
from pathlib import Path

import jax
import llvmlite
import llvmlite.binding as llvm
import numpy as np

from srzoo.cache import get_cache_directory, make_cache_key, read_cache, write_cache
from srzoo.errors import SrzooError, summarise_error
from srzoo.layers.winograd.abi import API_VERSION
from srzoo.layers.winograd.object_code import (
    KernelId,
    compile_kernel,
    create_target_machine,
    get_kernel_name,
    get_processor,
)

_engines: dict[KernelId, llvm.ExecutionEngine] = {}
"""These own the machine code, so they must live as long as the process."""
_lock = threading.Lock()


def link_kernel(kernel_id: KernelId) -> str:
    """Register `kernel_id` as an FFI target, unless it is one already, and return its name."""
    name = get_kernel_name(kernel_id)
    with _lock:
        if kernel_id not in _engines:
            if not (code := read_cache(path := get_cache_directory() / f"{name}-{hash_inputs()}")):
                write_cache(path, code := compile_kernel(kernel_id))
            _engines[kernel_id] = register_handler(name, code)
    return name


def get_linked_kernels() -> list[KernelId]:
    """Return the kernels that another process must link before it loads this one's executables."""
    return list(_engines)


@functools.cache
def hash_inputs() -> str:
    """Return a digest of all that determines the kernels' code. Numba's settings never do."""
    target = get_processor(), llvm.get_default_triple()
    compilers = importlib.metadata.version("numba"), llvmlite.__version__, llvm.llvm_version_info
    inputs = target, compilers, np.__version__, sys.version_info[:2]
    return make_cache_key(inputs, Path(__file__).parent.glob("*.py"))


def register_handler(name: str, code: bytes) -> llvm.ExecutionEngine:
    """Register the function `name` of the object file `code` with XLA, and return its owner."""
    engine = llvm.create_mcjit_compiler(llvm.parse_assembly(""), create_target_machine())
    engine.add_object_file(llvm.ObjectFileRef.from_data(code))
    engine.finalize_object()
    if not (address := engine.get_function_address(name)):
        raise SrzooError(
            f"The symbol {name} of a CPU kernel is unresolved. Delete {get_cache_directory()} to "
            "compile it again."
        )
    jax.local_devices(backend="cpu")  # Without a backend, JAX would defer XLA's version check.
    try:
        jax.ffi.register_ffi_target(name, jax.ffi.pycapsule(ctypes.c_void_p(address)), "cpu")
    except jax.errors.JaxRuntimeError as error:
        raise SrzooError(
            f"JAX {jax.__version__} refuses srzoo's CPU kernels, which are for version "
            f"{'.'.join(map(str, API_VERSION))} of XLA's foreign function interface. Install a "
            f"version of JAX that srzoo requires, or upgrade srzoo. {summarise_error(error)}."
        ) from error
    return engine
