"""Writes pages and the files they need, so that they work from disk with no network."""

from collections.abc import Iterator, Mapping
from contextlib import contextmanager, suppress
from importlib.metadata import version
from importlib.util import find_spec
from pathlib import Path
from typing import Any
from urllib.parse import quote

from filelock import FileLock
from jinja2 import Environment, FileSystemLoader, StrictUndefined

from clbench.files import atomic_path, remove_leftovers, write_text
from clbench.leaderboard.export import FORMATS
from clbench.leaderboard.table import Table, page_of

_TEMPLATE_FOLDER = Path(__file__).parent / "templates"
_ASSETS = ("style.css", "site.js")
_LIST_OF_PAGES = ".pages"


def _downloads(table: Table) -> list[tuple[str, str, str]]:
    return [
        (
            kind.title,
            f"{table.name}.{kind.suffix}",
            "data:text/plain;charset=utf-8," + quote(kind.render(table)),
        )
        for kind in FORMATS.values()
    ]


_TEMPLATES = Environment(
    loader=FileSystemLoader(_TEMPLATE_FOLDER),
    autoescape=True,
    undefined=StrictUndefined,
    trim_blocks=True,
    lstrip_blocks=True,
)
_TEMPLATES.globals |= {"page_of": page_of, "downloads": _downloads}


def write_page(path: Path, template: str, **content: Any) -> Path:
    with _writing(path.parent) as plotly:
        _write(path, template, plotly, content)
    return path


def write_pages(folder: Path, pages: Mapping[str, tuple[str, dict[str, Any]]]) -> None:
    """Pages that an earlier call wrote and this one does not are removed. No other file is."""
    with _writing(folder) as plotly:
        for name, (template, content) in pages.items():
            _write(folder / name, template, plotly, content)
        with suppress(OSError, ValueError):
            earlier = set((folder / _LIST_OF_PAGES).read_text(encoding="utf-8").split())
            for stale in (path for path in folder.glob("*.html") if path.name in earlier - pages.keys()):
                stale.unlink()
        write_text(folder / _LIST_OF_PAGES, "\n".join(pages), durable=False)


@contextmanager
def _writing(folder: Path) -> Iterator[str]:
    """One process at a time, so that any temporary file is the remains of a kill."""
    folder.mkdir(parents=True, exist_ok=True)
    with FileLock(folder / ".lock"):
        remove_leftovers(folder)
        yield _write_assets(folder)


def _write(path: Path, template: str, plotly: str, content: Mapping[str, Any]) -> None:
    write_text(path, _TEMPLATES.get_template(template).render(plotly=plotly, **content), durable=False)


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
