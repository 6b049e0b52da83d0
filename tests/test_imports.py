"""Import rules that the import-linter contracts cannot express."""

import ast
import subprocess
import sys
from pathlib import Path

import rkspaces

ROOT = Path(rkspaces.__file__).parent
OPTIONAL_PACKAGES = {"sklearn", "matplotlib", "tqdm", "dask", "distributed", "pandas", "polars", "pyarrow", "xarray"}


def list_imports(tree):
    """Return the dotted names that the statements below `tree` import, with a leading dot if relative."""
    names = []
    for node in ast.walk(tree):
        if isinstance(node, ast.Import):
            names += [alias.name for alias in node.names]
        elif isinstance(node, ast.ImportFrom):
            names += [f"{'.' * node.level}{node.module or ''}.{alias.name}" for alias in node.names]
    return names


def parse_modules():
    return {path.relative_to(ROOT): ast.parse(path.read_text(encoding="utf-8")) for path in ROOT.rglob("*.py")}


def test_import_loads_no_optional_package():
    script = f"import sys, rkspaces; print(*{OPTIONAL_PACKAGES} & set(sys.modules))"
    assert subprocess.check_output([sys.executable, "-c", script], text=True).split() == []


def test_functions_import_only_optional_packages():
    violations = []
    for path, tree in parse_modules().items():
        functions = [node for node in ast.walk(tree) if isinstance(node, ast.FunctionDef)]
        names = [name for function in functions for name in list_imports(function)]
        violations += [f"{path}: {name}" for name in names if name.partition(".")[0] not in OPTIONAL_PACKAGES]
    assert violations == []


def test_only_linalg_imports_scipy_linalg():
    modules = parse_modules()
    importers = [
        path for path in modules if any(name.startswith("scipy.linalg") for name in list_imports(modules[path]))
    ]
    assert {path.parts[0] for path in importers} == {"linalg"}
