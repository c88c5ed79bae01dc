import subprocess
import sys

PROGRAM = """
import sys
from srzoo.cli.imports import import_without_optional_dependencies
import_without_optional_dependencies("nibabel", "tensorboardX")
assert not {"torch", "pydicom"} & set(sys.modules)
import pydicom, srzoo.runs.events
"""


def test_import_without_optional_dependencies_restores_sys_modules():
    subprocess.run([sys.executable, "-c", PROGRAM], check=True)
