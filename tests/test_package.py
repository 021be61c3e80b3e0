import tomllib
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


def test_every_public_name_loads_and_is_in_the_manual():
    manual = (ROOT / "docs" / "api.md").read_text()
    assert [name for name in clbench.__all__ if not (getattr(clbench, name) and f":: {name}" in manual)] == []
