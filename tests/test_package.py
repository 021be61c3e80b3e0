import ast
import tomllib
from importlib import import_module
from pathlib import Path

import clbench

ROOT = Path(__file__).parents[1]


def test_every_sub_package_is_listed_for_the_wheel():
    setuptools = tomllib.loads((ROOT / "pyproject.toml").read_text())["tool"]["setuptools"]
    found = {
        ".".join([package, *path.parent.relative_to(ROOT / folder).parts])
        for package, folder in setuptools["package-dir"].items()
        for path in (ROOT / folder).rglob("*.py")
    }
    assert found == set(setuptools["packages"])


def test_the_lazy_names_are_those_that_type_checkers_see():
    tree = ast.parse((ROOT / "benchmark" / "__init__.py").read_text())
    imports = [node for node in ast.walk(tree) if isinstance(node, ast.ImportFrom)]
    typed = {
        alias.name: node.module
        for node in imports
        if node.module.startswith("clbench")
        for alias in node.names
    }
    assert set(clbench.__all__) == set(typed)
    assert all(getattr(clbench, name) is getattr(import_module(home), name) for name, home in typed.items())
