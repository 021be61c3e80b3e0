"""Plots, as plotly figures in JSON form."""

import json
from collections.abc import Mapping, Sequence
from html import escape
from typing import Any

import plotly.graph_objects as go
from plotly.colors import qualitative

_GRID = "rgba(128, 128, 128, 0.25)"
_SYMBOLS = ("circle", "square", "diamond", "triangle-up")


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
    figure.update_layout(
        template="none",
        showlegend=True,
        hovermode="x unified",
        paper_bgcolor="rgba(0, 0, 0, 0)",
        plot_bgcolor="rgba(0, 0, 0, 0)",
        margin={"l": 56, "r": 12, "t": 12, "b": 48},
        xaxis={"title": "Tasks learnt", "dtick": max(1, tasks // 10), "gridcolor": _GRID, "zeroline": False},
        yaxis={"title": y_title, "gridcolor": _GRID, "zeroline": False, "hoverformat": ".3~r"},
    )
    return json.loads(figure.to_json())


def _add_line(figure: go.Figure, name: str, values: Sequence[float], first_task: int, **style: Any) -> None:
    tasks = list(range(first_task, first_task + len(values)))
    # plotly reads names as a subset of HTML.
    figure.add_scatter(x=tasks, y=list(values), name=escape(name, quote=False), **style)
