"""Executables on disk, looked up without the tracing that JAX's persistent cache requires.

They are stored in that cache's directory, from which JAX already loads machine code.
"""

import functools
import os
import pickle
import platform
import re
import secrets
import sys
from collections.abc import Callable
from pathlib import Path

import flax
import jax
import numpy as np
from jax.experimental import serialize_executable

from srzoo.cache import make_cache_key, read_cache, write_cache
from srzoo.layers.winograd.linking import get_linked_kernels, link_kernel
from srzoo.models import Network

PACKAGE_DIRECTORY = Path(__file__).parent.parent
_UNKEYED_SETTINGS = re.compile(r"cache|log_|logging|traceback|num_cpu_devices")
"""The JAX settings that cannot change an executable. All others are in the cache key."""


@functools.cache
def hash_environment() -> str:
    """Return a digest of the processor, the library versions and all of srzoo's source files."""
    processor = platform.node(), np.show_config(mode="dicts").get("SIMD Extensions")
    versions = [library.__version__ for library in (jax, jax.lib, flax, np)]
    inputs = processor, versions, os.environ.get("XLA_FLAGS")
    return make_cache_key(inputs, PACKAGE_DIRECTORY.rglob("*.py"))


def _is_built_in(cls: type) -> bool:
    """Return whether `cls` is defined in srzoo's source files, which the cache key covers."""
    name = cls.__module__
    return name.startswith("srzoo.") and getattr(sys.modules[name], cls.__name__, None) is cls


def load_or_compile(
    function: Callable,
    arguments: tuple,
    module: Network,
    job_name: str,
    compile_fn: Callable[[jax.stages.Lowered], jax.stages.Compiled],
) -> jax.stages.Compiled:
    """Return the cached executable for `function`, or compile it with `compile_fn`.

    The cache key covers `module`, `job_name` and the shapes of `arguments`, so `function` must
    depend on nothing else. Only CPU executables of built-in modules are cached.
    """
    config, (leaves, tree) = jax.config.values, jax.tree.flatten(arguments)
    directory = config["jax_compilation_cache_dir"]
    devices = sorted(leaves[0].devices(), key=lambda device: device.id)
    is_local = directory and "://" not in directory
    if not (is_local and devices[0].platform == "cpu" and _is_built_in(type(module))):
        return compile_fn(jax.jit(function).lower(*arguments))
    shapes = [(leaf.shape, leaf.dtype) for leaf in leaves]
    settings = sorted(item for item in config.items() if not _UNKEYED_SETTINGS.search(item[0]))
    key = (hash_environment(), module, job_name, tree, shapes, devices, settings)
    if content := read_cache(path := Path(directory, f"srzoo-{make_cache_key(key)}")):
        kernel_ids, code, input_tree, output_tree = pickle.loads(content)
        for kernel_id in kernel_ids:
            link_kernel(kernel_id)
        return serialize_executable.deserialize_and_load(
            code, input_tree, output_tree, None, devices
        )

    def call_function(*args: object) -> object:
        return function(*args)

    # An executable from JAX's persistent cache loses its machine code when it is serialised again,
    # so a unique name forces a miss in that cache.
    call_function.__name__ = f"srzoo_{secrets.token_hex(8)}"
    executable = compile_fn(jax.jit(call_function).lower(*arguments))
    serialized = serialize_executable.serialize(executable)
    write_cache(path, pickle.dumps((get_linked_kernels(), *serialized)))
    return executable
