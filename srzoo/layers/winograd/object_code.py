"""Compilation of the kernels to object code, always under Numba's default settings.

Numba takes its settings from the environment, from a file in the working directory and from
assignments to `numba.config`. Many of them change the code, and some make it crash. If any may
apply, a subprocess without them compiles the kernel.
"""

import functools
import os
import re
import subprocess
import sys
import tempfile
from pathlib import Path
from typing import Any

import llvmlite.binding as llvm

from srzoo.errors import SrzooError

KernelId = tuple[str, int]
"""The operation, "convolution" or "kernel_gradient", and the size of the convolution kernel."""

_SETTING_PREFIXES = ("NUMBA_", "LLVMLITE_", "VS_PROFILER")
_SETTINGS_FILE = Path(".numba_config.yaml")
_UNREACHABLE_SYMBOLS = re.compile(
    r"Py\w+|NRT_(Free|MemInfo_call_dtor)"
    r"|numba_(gil_ensure|gil_release|unpickle|do_raise|runtime_build_excinfo_struct)"
)
"""What Numba calls to raise exceptions and to free arrays. The kernels do neither."""


def get_kernel_name(kernel_id: KernelId) -> str:
    """Return the name of `kernel_id`, as a symbol and as an FFI target."""
    return "srzoo_{}_{}".format(*kernel_id)


def get_processor() -> tuple[str, str]:
    """Return LLVM's name and feature string for this machine's processor."""
    return llvm.get_host_cpu_name(), llvm.get_host_cpu_features().flatten()


def create_target_machine() -> llvm.TargetMachine:
    """Return LLVM's code generator for this machine's processor."""
    llvm.initialize_native_target()
    llvm.initialize_native_asmprinter()
    target = llvm.Target.from_default_triple()
    return target.create_target_machine(*get_processor(), opt=3, jit=True)


def compile_kernel(kernel_id: KernelId) -> bytes:
    """Return an object file that defines the FFI handler of `kernel_id`."""
    if _has_default_settings():
        return _compile_in_process(kernel_id)
    return _compile_in_subprocess(kernel_id)


def emit_object(handler: Any, name: str) -> bytes:
    """Return an object file that defines the Numba cfunc `handler` as `name`, and needs no Numba.

    Raises `SrzooError` if `handler` needs a symbol of Numba's runtime or of another library.
    """
    from llvmlite import ir

    module = llvm.parse_assembly(handler.inspect_llvm())
    module.get_function(handler.native_name).name = name
    stubs, stub_type = ir.Module(), ir.IntType(64)
    stubs.triple, stubs.data_layout = module.triple, module.data_layout
    for symbol in (*module.functions, *module.global_variables):
        if not symbol.is_declaration or symbol.name.startswith("llvm."):
            continue
        if not _UNREACHABLE_SYMBOLS.fullmatch(symbol.name):
            raise SrzooError(
                f"The CPU kernel {name} has the unresolved symbol {symbol.name}. Install the "
                "minimum version of Numba that srzoo requires, or upgrade srzoo."
            )
        ir.GlobalVariable(stubs, stub_type, symbol.name).initializer = stub_type(0)
    module.link_in(llvm.parse_assembly(str(stubs)))
    return create_target_machine().emit_object(module)


def _has_default_settings() -> bool:
    if any(name.startswith(_SETTING_PREFIXES) for name in os.environ) or _SETTINGS_FILE.is_file():
        return False
    return _read_default_settings() == _read_settings()


@functools.cache
def _read_default_settings() -> dict[str, Any] | None:
    """Return Numba's settings on import, or None if other code imported it under unknown ones."""
    return None if "numba" in sys.modules else _read_settings()


def _read_settings() -> dict[str, Any]:
    import numba

    return {name: value for name, value in vars(numba.config).items() if name.isupper()}


def _compile_in_process(kernel_id: KernelId) -> bytes:
    from srzoo.layers.winograd import calls, strips  # These import Numba, which is slow.

    operation, size = kernel_id
    handler = calls.compile_handler(getattr(strips, f"make_{operation}")(size))
    return emit_object(handler, get_kernel_name(kernel_id))


def _compile_in_subprocess(kernel_id: KernelId) -> bytes:
    environment = {
        name: value for name, value in os.environ.items() if not name.startswith(_SETTING_PREFIXES)
    }
    # The subprocess must import this copy of srzoo, which need not be installed.
    search_paths = (str(Path(__file__).parents[3]), *sys.path)
    environment["PYTHONPATH"] = os.pathsep.join(map(os.path.abspath, search_paths))
    script = (
        f"from {__name__} import Path, _compile_in_process\n"
        f"Path('kernel.o').write_bytes(_compile_in_process({kernel_id!r}))"
    )
    with tempfile.TemporaryDirectory() as directory:
        command = [sys.executable, "-c", script]
        process = subprocess.run(command, cwd=directory, env=environment, capture_output=True)
        if process.returncode:
            last_line = process.stderr.decode(errors="replace").strip().rpartition("\n")[2]
            raise SrzooError(
                f"Compiling the CPU kernel {get_kernel_name(kernel_id)} failed with exit status "
                f"{process.returncode}. {last_line}"
            )
        return Path(directory, "kernel.o").read_bytes()
