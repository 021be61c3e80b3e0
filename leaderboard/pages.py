"""Writes a page and the script it needs, so that it works from disk with no network."""

from pathlib import Path
from typing import Any

from jinja2 import Environment, FileSystemLoader, StrictUndefined
from plotly.offline import get_plotlyjs, get_plotlyjs_version

from clbench.files import write_text

_TEMPLATES = Environment(
    loader=FileSystemLoader(Path(__file__).parent / "templates"),
    autoescape=True,
    undefined=StrictUndefined,
    trim_blocks=True,
    lstrip_blocks=True,
)


def write_page(path: Path, template: str, **content: Any) -> Path:
    script = path.with_name(f"plotly-{get_plotlyjs_version()}.min.js")
    if not script.exists():
        write_text(script, get_plotlyjs())
    write_text(path, _TEMPLATES.get_template(template).render(plotly=script.name, **content))
    return path
