"""Importing libraries without the optional dependencies that they import eagerly.

Measured in CPU time, nibabel imports in 0.12 s without pydicom and in 0.30 s with it, and
tensorboardX in 0.07 s without google.cloud and in 0.34 s with it. Only a command may do this: a
library must not disable those features in its user's process.
"""

import importlib
import sys

OPTIONAL_DEPENDENCIES = {"nibabel": ["pydicom"], "tensorboardX": ["torch", "boto3", "google.cloud"]}
"""The packages that each library imports if installed, for features that srzoo does not use."""


def import_without_optional_dependencies(*libraries: str) -> None:
    """Import `libraries` with their `OPTIONAL_DEPENDENCIES` hidden, which stay importable."""
    for library in libraries:
        hidden_names = [name for name in OPTIONAL_DEPENDENCIES[library] if name not in sys.modules]
        sys.modules.update(dict.fromkeys(hidden_names))  # type: ignore[arg-type]
        try:
            importlib.import_module(library)
        finally:
            for name in hidden_names:
                del sys.modules[name]
