"""Plots, in plotly's JSON form. Plain dicts, because its figure classes take longer than all else here."""

from collections.abc import Mapping, Sequence
from html import escape
from typing import Any, NamedTuple

Figure = dict[str, Any]

_GRID, _GREY = "rgba(128, 128, 128, 0.22)", "#8a90a0"
_COLOURS = ("#3b76e0", "#e8812c", "#2c9e5c", "#d9485f", "#8e63ce", "#17a2b8", "#c2609e", "#a3862a")
_SYMBOLS = ("circle", "square", "diamond", "triangle-up")
_DASHES = ("solid", "dash", "dot", "dashdot")


def lines_over_tasks(
    curves: Mapping[str, Sequence[float]],
    y_title: str,
    *,
    first_task: int = 1,
    dashed: Mapping[str, Sequence[float]] | None = None,
) -> Figure:
    """One line for each curve. The `dashed` ones are references."""

    def line(name: str, values: Sequence[float], **style: Any) -> dict[str, Any]:
        return {
            "name": _text(name),
            "x": list(range(first_task, first_task + len(values))),
            "y": _rounded(values),
            **style,
        }

    lines = [
        line(name, values, mode="lines+markers", marker=_marker(index, 8), line={"width": 1.6})
        for index, (name, values) in enumerate(curves.items())
    ]
    lines += [
        line(name, values, mode="lines", line={"color": _GREY, "dash": _DASHES[1 + index % 3]})
        for index, (name, values) in enumerate((dashed or {}).items())
    ]
    tasks = max((len(found["x"]) for found in lines), default=1)
    return _figure(lines, {"title": "Tasks learnt", "dtick": max(1, tasks // 10)}, y_title)


class Line(NamedTuple):
    name: str
    """Lines of one name have one colour."""
    variant: str
    """Lines of one variant have one dash."""
    points: Mapping[int, float]
    is_level: bool = False
    """Drawn across the whole plot."""


def lines_over_budgets(lines: Sequence[Line], y_title: str) -> Figure:
    names = sorted({line.name for line in lines if not line.is_level})
    variants = list(dict.fromkeys(line.variant for line in lines))
    budgets, traces = sorted({x for line in lines if not line.is_level for x in line.points}), []
    for line in (line for line in lines if line.points):
        points = dict.fromkeys(budgets, next(iter(line.points.values()))) if line.is_level else line.points
        colour = _GREY if line.is_level else _COLOURS[names.index(line.name) % len(_COLOURS)]
        variant = variants.index(line.variant) % len(_DASHES)
        traces.append(
            {
                "x": list(points),
                "y": _rounded(list(points.values())),
                "name": _text(line.name + f", {line.variant}" * (len(variants) > 1)),
                "mode": "lines" if line.is_level and len(points) > 1 else "lines+markers",
                "line": {"color": colour, "dash": _DASHES[variant]},
                "marker": {"symbol": _SYMBOLS[variant], "size": 8},
            }
        )
    x_axis = {
        "title": "Images seen",
        "type": "log",
        "tickvals": budgets,
        "tickformat": "~s",
        "hoverformat": ",",
    }
    return _figure(traces, x_axis, y_title)


def bars_by_task(bars: Mapping[str, Mapping[str, float]], y_title: str) -> Figure:
    traces = [
        {
            "type": "bar",
            "name": _text(name),
            "x": list(map(_text, values)),
            "y": _rounded(list(values.values())),
        }
        for name, values in bars.items()
    ]
    return _figure(traces, {"title": ""}, y_title)


def points_by_cost(points: Mapping[str, tuple[float, float]], x_title: str, y_title: str) -> Figure:
    """Coloured as `lines_over_tasks` colours the same names in the same order."""
    traces = [
        {
            "name": _text(name),
            "x": [x],
            "y": _rounded([y]),
            "mode": "markers",
            "marker": _marker(index, 11),
        }
        for index, (name, (x, y)) in enumerate(points.items())
    ]
    figure = _figure(
        traces,
        {"title": x_title, "type": "log", "exponentformat": "SI", "dtick": "D2", "tickformat": "~s"},
        y_title,
    )
    figure["layout"]["hovermode"] = "closest"
    return figure


def accuracy_matrix(rows: Sequence[Sequence[float]]) -> Figure:
    tasks = list(range(1, len(rows) + 1))
    heatmap = {
        "type": "heatmap",
        "x": tasks,
        "y": tasks,
        "z": [[*_rounded(row), *[None] * (len(rows) - len(row))] for row in rows],
        "zmin": 0,
        "zmax": 100,
        "xgap": 2,
        "ygap": 2,
        "colorscale": "Viridis",
        "colorbar": {"thickness": 10, "outlinewidth": 0, "ticksuffix": "%"},
        "texttemplate": "%{z:.0f}" if len(rows) <= 12 else "",
        "hoverongaps": False,
        "hovertemplate": "Task %{x} after task %{y}: %{z:.1f}%<extra></extra>",
    }
    ticks = {"dtick": max(1, len(rows) // 10), "showgrid": False}
    figure = _figure([heatmap], {"title": "Accuracy on task", **ticks}, "After learning task")
    figure["layout"]["yaxis"] |= {"autorange": "reversed", **ticks}
    figure["layout"] |= {"showlegend": False, "hovermode": "closest"}
    return figure


def _figure(traces: list[dict[str, Any]], x_axis: dict[str, Any], y_title: str) -> Figure:
    axis = {"gridcolor": _GRID, "zeroline": False, "automargin": True}
    layout = {
        "showlegend": True,
        "hovermode": "x unified",
        "colorway": _COLOURS,
        "paper_bgcolor": "rgba(0, 0, 0, 0)",
        "plot_bgcolor": "rgba(0, 0, 0, 0)",
        "margin": {"l": 48, "r": 12, "t": 12, "b": 44},
        "xaxis": axis | x_axis | {"title": {"text": x_axis["title"]}},
        "yaxis": axis | {"title": {"text": y_title}, "hoverformat": ".3~r"},
    }
    return {"data": traces, "layout": layout}


def _marker(index: int, size: int) -> dict[str, Any]:
    """Colours repeat, so the size must let one tell the symbols apart."""
    return {
        "size": size,
        "color": _COLOURS[index % len(_COLOURS)],
        "symbol": _SYMBOLS[index // len(_COLOURS) % len(_SYMBOLS)],
    }


def _rounded(values: Sequence[float]) -> list[float]:
    return [round(value, 6) for value in values]


def _text(name: str) -> str:
    """plotly reads names as a subset of HTML."""
    return escape(name, quote=False)
