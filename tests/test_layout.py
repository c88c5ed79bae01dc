"""The package layout: imports go down the table in docs/models.md, never up."""

import ast
import re
from pathlib import Path

import pytest

ROOT = Path(__file__).parent.parent
TABLE = (ROOT / "docs/models.md").read_text().partition("## Package layout")[2]
PACKAGES = re.findall(r"^\| `(?:srzoo/)?(\w+)/` \|", TABLE, re.MULTILINE)


def list_imported_packages(path):
    """Return the first name below `srzoo` of each import in the source file at `path`."""
    modules = []
    for node in ast.walk(ast.parse(path.read_text())):
        if isinstance(node, ast.Import):
            modules += [alias.name for alias in node.names]
        elif isinstance(node, ast.ImportFrom):
            modules += [f"{node.module}.{alias.name}" for alias in node.names]
    return {module.split(".")[1] for module in modules if module.startswith("srzoo.")}


def test_layout_table_lists_every_package():
    packages = [path.name for path in (ROOT / "srzoo").iterdir() if any(path.glob("*.py"))]
    assert sorted(PACKAGES) == sorted(packages)


@pytest.mark.parametrize("package", PACKAGES)
def test_package_imports_only_lower_layers(package):
    higher_layers = set(PACKAGES[: PACKAGES.index(package)])
    for path in (ROOT / "srzoo" / package).rglob("*.py"):
        assert not higher_layers & list_imported_packages(path), path


def test_root_modules_import_no_package():
    for path in (ROOT / "srzoo").glob("[!_]*.py"):
        assert not set(PACKAGES) & list_imported_packages(path), path
