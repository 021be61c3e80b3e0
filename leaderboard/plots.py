"""Plots, as plotly figures in JSON form."""

import json
from collections.abc import Mapping, Sequence
from html import escape
from typing import Any, NamedTuple

import plotly.graph_objects as go
from plotly.colors import qualitative

_GRID = "rgba(128, 128, 128, 0.25)"
_SYMBOLS = ("circle", "square", "diamond", "triangle-up")
_DASHES = ("solid", "dash", "dot", "dashdot")


def lines_over_tasks(
    curves: Mapping[str, Sequence[float]],
    y_title: str,
    *,
    first_task: int = 1,
    dashed: Mapping[str, Sequence[float]] | None = None,
) -> dict[str, Any]:
    """One line for each curve. The `dashed` ones are references."""
    figure = go.Figure()
    colours = qualitative.D3
    for index, (name, values) in enumerate(curves.items()):
        marker = {
            "color": colours[index % len(colours)],
            "symbol": _SYMBOLS[index // len(colours) % len(_SYMBOLS)],
        }
        _add_line(figure, name, values, first_task, mode="lines+markers", marker=marker)
    for name, values in (dashed or {}).items():
        _add_line(figure, name, values, first_task, mode="lines", line={"color": "#888", "dash": "dash"})
    tasks = max(len(trace.x) for trace in figure.data)
    return _finished(figure, {"title": "Tasks learnt", "dtick": max(1, tasks // 10)}, y_title)


class Line(NamedTuple):
    name: str
    """Lines of one name have one colour."""
    variant: str
    """Lines of one variant have one dash."""
    points: Mapping[int, float]
    is_level: bool = False
    """Drawn across the whole plot."""


def lines_over_budgets(lines: Sequence[Line], y_title: str) -> dict[str, Any]:
    figure = go.Figure()
    names, variants = (
        sorted({line.name for line in lines}),
        list(dict.fromkeys(line.variant for line in lines)),
    )
    budgets = sorted({x for line in lines if not line.is_level for x in line.points})
    for line in (line for line in lines if line.points):
        points = dict.fromkeys(budgets, *line.points.values()) if line.is_level else line.points
        colour = "#888" if line.is_level else qualitative.D3[names.index(line.name) % len(qualitative.D3)]
        variant = variants.index(line.variant) % len(_DASHES)
        figure.add_scatter(
            x=list(points),
            y=list(points.values()),
            name=escape(line.name + f", {line.variant}" * (len(variants) > 1), quote=False),
            mode="lines" if line.is_level and len(points) > 1 else "lines+markers",
            line={"color": colour, "dash": _DASHES[variant]},
            marker={"symbol": _SYMBOLS[variant], "size": 8},
        )
    x_axis = {
        "title": "Images seen",
        "type": "log",
        "tickvals": budgets,
        "tickformat": "~s",
        "hoverformat": ",",
    }
    return _finished(figure, x_axis, y_title)


def bars_by_task(bars: Mapping[str, Mapping[str, float]], y_title: str) -> dict[str, Any]:
    figure = go.Figure(layout={"colorway": qualitative.D3})
    for name, values in bars.items():
        figure.add_bar(x=list(values), y=list(values.values()), name=escape(name, quote=False))
    return _finished(figure, {"automargin": True}, y_title)


def _finished(figure: go.Figure, x_axis: dict[str, Any], y_title: str) -> dict[str, Any]:
    figure.update_layout(
        template="none",
        showlegend=True,
        hovermode="x unified",
        paper_bgcolor="rgba(0, 0, 0, 0)",
        plot_bgcolor="rgba(0, 0, 0, 0)",
        margin={"l": 56, "r": 12, "t": 12, "b": 48},
        xaxis=x_axis | {"gridcolor": _GRID, "zeroline": False},
        yaxis={"title": y_title, "gridcolor": _GRID, "zeroline": False, "hoverformat": ".3~r"},
    )
    return json.loads(figure.to_json())


def _add_line(figure: go.Figure, name: str, values: Sequence[float], first_task: int, **style: Any) -> None:
    tasks = list(range(first_task, first_task + len(values)))
    # plotly reads names as a subset of HTML.
    figure.add_scatter(x=tasks, y=list(values), name=escape(name, quote=False), **style)
