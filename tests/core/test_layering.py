"""Imports point down only."""

import ast
from pathlib import Path

import jaxrl_bmdp

ROOT = Path(jaxrl_bmdp.__file__).parent
LAYERS = [
    {"_utils"},
    {"io"},
    {"core"},
    {"envs"},
    {"representation"},
    {"analysis"},
    {"block", "pomdp"},
    {"plot", "benchmark"},
    {"__init__"},
    {"cli"},
    {"__main__"},
]
RANKS = {package: rank for rank, packages in enumerate(LAYERS) for package in packages}


def list_imported_packages(path):
    for node in ast.walk(ast.parse(path.read_text(encoding="utf-8"))):
        names = []
        if isinstance(node, ast.Import):
            names = [alias.name for alias in node.names]
        elif isinstance(node, ast.ImportFrom):
            assert node.level == 0, f"{path} has a relative import"
            names = [f"{node.module}.{alias.name}" for alias in node.names]
        for root, package, *_ in (f"{name}.__init__".split(".") for name in names):
            if root == ROOT.name:
                yield package if package in RANKS else "__init__"


def test_every_import_is_from_the_same_package_or_a_lower_layer():
    violations = [
        f"{path.relative_to(ROOT)} imports {imported}"
        for path in ROOT.rglob("*.py")
        for package in [path.relative_to(ROOT).parts[0].removesuffix(".py")]
        for imported in list_imported_packages(path)
        if imported != package and RANKS[imported] >= RANKS[package]
    ]
    assert violations == []
