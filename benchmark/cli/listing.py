"""`clbench list`."""

import json
from typing import Annotated

import typer

import clbench
from clbench.cli.output import print_table
from clbench.errors import unknown_name

_COLUMNS = {
    "methods": ("name", "origin", "description"),
    "benchmarks": ("name", "version", "backbone", "description"),
    "suites": ("name", "benchmarks", "description"),
    "backbones": ("name", "pretraining", "description"),
}


def list_(
    kind: Annotated[str, typer.Argument(metavar="methods|benchmarks|suites|backbones", show_default=False)],
    as_json: Annotated[bool, typer.Option("--json", help="An array of objects, each with a name.")] = False,
) -> None:
    """List the methods, benchmarks, suites or backbones."""
    if kind not in _COLUMNS:
        raise unknown_name("list", kind, _COLUMNS)
    items = getattr(clbench, f"list_{kind}")()
    if as_json:
        print(json.dumps(items, indent=1))
        return
    columns = _COLUMNS[kind]
    print_table(
        [name.title() for name in columns], ([_cell(item[name]) for name in columns] for item in items)
    )
    if kind == "methods":
        for add_on in clbench.list_add_ons():
            print(f"\nAdd-on METHOD+{add_on['name']}: {add_on['description']}")


def _cell(value: object) -> str:
    return "\n".join(value) if isinstance(value, list) else str(value)
