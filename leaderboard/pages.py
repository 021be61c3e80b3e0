"""Writes pages and the files they need, so that they work from disk with no network."""

import filecmp
import shutil
from collections import defaultdict
from collections.abc import Iterator, Mapping
from contextlib import contextmanager, suppress
from functools import cache
from importlib.metadata import version
from importlib.util import find_spec
from pathlib import Path
from typing import Any

from filelock import FileLock
from jinja2 import Environment, FileSystemLoader, StrictUndefined

from clbench.files import atomic_path, remove_leftovers, write_text
from clbench.leaderboard.export import FORMATS, for_file
from clbench.leaderboard.table import Table, page_of, tables_in
from clbench.results.rounding import rounded
from clbench.toml_files import read_toml

_TEMPLATE_FOLDER = Path(__file__).parent / "templates"
_ASSETS = ("style.css", "plots.js", "tables.js", "site.js")
MANUAL = "manual/index.html"
_LIST_OF_PAGES = ".pages"


@cache
def _terms() -> dict[str, str]:
    return read_toml(_TEMPLATE_FOLDER / "terms.toml")


def meanings_of(table: Table) -> dict[str, str]:
    known = _terms() | dict(table.meanings)
    return {column: known[column] for column in table.columns if column in known}


def _glossary(content: Mapping[str, Any]) -> list[tuple[str, str]]:
    """The headings of a page's tables. Those that mean the same share a line."""
    headings: dict[str, dict[str, None]] = defaultdict(dict)
    for table in tables_in(dict(content)):
        for heading, meaning in meanings_of(table).items():
            headings[meaning][heading] = None
    return [("; ".join(alike), meaning) for meaning, alike in headings.items()]


def _downloads(table: Table) -> dict[str, Any]:
    found = {}
    for name, kind in FORMATS.items():
        parts = kind.parts(table)
        mark = for_file(parts.joined(), name).removesuffix(parts.joined())
        found[kind.title] = parts._replace(head=mark + parts.head)._asdict() | {
            "file": f"{table.name}.{kind.suffix}"
        }
    return found


_TEMPLATES = Environment(
    loader=FileSystemLoader(_TEMPLATE_FOLDER),
    autoescape=True,
    undefined=StrictUndefined,
    trim_blocks=True,
    lstrip_blocks=True,
)
_TEMPLATES.globals |= {"page_of": page_of, "downloads": _downloads, "meanings_of": meanings_of}
_TEMPLATES.filters["rounded"] = rounded


def write_page(path: Path, template: str, **content: Any) -> Path:
    with _writing(path.parent) as plotly:
        _write(path, template, {"plotly": plotly}, content)
    return path


def write_pages(
    folder: Path,
    pages: Mapping[str, tuple[str, dict[str, Any]]],
    files: Mapping[str, Path] | None = None,
    repository: str = "",
) -> None:
    """`files` are copied in. Only what an earlier call wrote, and this one does not, is removed."""
    with _writing(folder) as plotly:
        shared = {"plotly": plotly, "repository": repository, "manual": MANUAL * (folder / MANUAL).is_file()}
        for name, (template, content) in pages.items():
            _write(folder / name, template, shared, content)
        for name, source in (files or {}).items():
            if not ((folder / name).is_file() and filecmp.cmp(source, folder / name, shallow=False)):
                with atomic_path(folder / name, durable=False) as temporary:
                    shutil.copyfile(source, temporary)
        written = [*pages, *(files or {})]
        with suppress(OSError, ValueError):
            stale = set((folder / _LIST_OF_PAGES).read_text(encoding="utf-8").split()) - set(written)
            for path in [*folder.glob("*.html"), *folder.glob("files/*")]:
                if path.relative_to(folder).as_posix() in stale:
                    path.unlink()
        write_text(folder / _LIST_OF_PAGES, "\n".join(written), durable=False)


@contextmanager
def _writing(folder: Path) -> Iterator[str]:
    """One process at a time, so that any temporary file is the remains of a kill."""
    folder.mkdir(parents=True, exist_ok=True)
    with FileLock(folder / ".lock"):
        remove_leftovers(folder)
        yield _write_assets(folder)


def _write(path: Path, template: str, shared: Mapping[str, str], content: Mapping[str, Any]) -> None:
    write_text(path, render(template, {**shared, **content}), durable=False)


def render(template: str, content: Mapping[str, Any]) -> str:
    defaults = {"repository": "", "manual": "", "notices": [], "glossary": _glossary(content)}
    return _TEMPLATES.get_template(template).render(defaults | dict(content))


def _write_assets(folder: Path) -> str:
    """Returns the name of plotly's script."""
    for name in _ASSETS:
        write_text(folder / name, (_TEMPLATE_FOLDER / name).read_text(encoding="utf-8"), durable=False)
    script, library = folder / f"plotly-{version('plotly')}.min.js", find_spec("plotly")
    assert library is not None
    # Read from where it lies, because importing plotly would take longer than the whole site.
    source = (Path(str(library.origin)).parent / "package_data" / "plotly.min.js").read_bytes()
    if not script.exists() or script.read_bytes() != source:
        with atomic_path(script, durable=False) as temporary:
            temporary.write_bytes(source)
    return script.name
