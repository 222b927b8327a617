"""Imports point one way, and what must be quick does not load torch."""

import ast
import subprocess
import sys

import pytest
from support import ROOT

MAY_IMPORT = {
    "configs": set(),
    "model": {"configs"},
    "data": {"configs"},
    "parallel": {"configs", "model"},
    "checkpoint": {"configs", "model", "data", "parallel"},
    "infer": {"configs", "model", "data", "parallel", "checkpoint"},
    "train": {"configs", "model", "data", "parallel", "checkpoint", "infer"},
    "launch": {"configs", "data", "parallel", "checkpoint", "train"},
    "scaling": {"configs", "data", "parallel", "checkpoint", "train", "launch"},
}


def imported_packages(path):
    for node in ast.walk(ast.parse(path.read_text())):
        if isinstance(node, ast.ImportFrom) and node.level == 2:
            yield from [node.module.split(".")[0]] if node.module else [alias.name for alias in node.names]
        elif isinstance(node, ast.Import | ast.ImportFrom):
            assert "manyheads" not in ast.unparse(node), f"{path} should import relatively"


@pytest.mark.parametrize("package", MAY_IMPORT)
def test_imports_point_one_way(package):
    imported = {name for path in (ROOT / package).glob("*.py") for name in imported_packages(path)}
    assert imported <= MAY_IMPORT[package]


def test_the_model_knows_no_process_groups():
    assert not [path for path in (ROOT / "model").glob("*.py") if "distributed" in path.read_text()]


def test_configs_launchers_and_checks_do_not_load_torch():
    modules = [
        f"{path.parent.name}.{path.stem}"
        for name in ("configs", "launch", "cli")
        for path in (ROOT / name).glob("[!_]*.py")
    ]
    modules += ["train.preflight", "train.dry_run", "train.inspection"]
    program = f"import sys, {', '.join(f'manyheads.{name}' for name in modules)}; sys.exit('torch' in sys.modules)"
    assert subprocess.run([sys.executable, "-P", "-c", program]).returncode == 0
