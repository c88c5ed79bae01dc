import shutil
import subprocess

import jax
import pytest

from srzoo.layers.winograd import abi

STRUCTS = {
    "XLA_FFI_Api_Version": abi.VERSION,
    "XLA_FFI_Buffer": abi.BUFFER,
    "XLA_FFI_Args": abi.ARGS,
    "XLA_FFI_Rets": abi.RETS,
    "XLA_FFI_CallFrame": abi.CALL_FRAME,
    "XLA_FFI_InternalExtension": abi.EXTENSION,
    "XLA_FFI_Metadata_Extension": abi.METADATA_EXTENSION,
    "XLA_FFI_Metadata": abi.METADATA,
}


@pytest.mark.skipif(not shutil.which("cc"), reason="The header needs a C compiler")
def test_abi_matches_jaxlib_header():
    major_version, minor_version = abi.API_VERSION
    conditions = [
        f"XLA_FFI_API_MAJOR == {major_version}",
        f"XLA_FFI_API_MINOR >= {minor_version}",
        f"XLA_FFI_Extension_Metadata == {abi.METADATA_EXTENSION_TYPE}",
    ]
    for struct_name, struct in STRUCTS.items():
        for field_name, (dtype, offset) in struct.fields.items():
            conditions.append(f"offsetof({struct_name}, {field_name}) == {offset}")
            conditions.append(f"sizeof((({struct_name}*)0)->{field_name}) == {dtype.itemsize}")
    source = '#include "xla/ffi/api/c_api.h"\n' + "".join(
        f'static_assert({condition}, "{condition}");\n' for condition in conditions
    )
    command = ["cc", "-fsyntax-only", "-I", jax.ffi.include_dir(), "-x", "c++", "-"]
    process = subprocess.run(command, input=source, capture_output=True, text=True)
    assert process.returncode == 0, process.stderr
