"""Plots, in plotly's JSON form. Plain dicts, because its figure classes take longer than all else here."""

from collections.abc import Mapping, Sequence
from html import escape
from typing import Any, NamedTuple

import numpy as np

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


class Curves(NamedTuple):
    """One row's accuracy after each task, for each seed."""

    label: str
    by_seed: Sequence[Sequence[float]]
    place: int | None
    """Its place among the rows that can be ticked, which gives its colour. None for a bound."""


def curves_with_bands(rows: Sequence[Curves], y_title: str) -> Figure:
    """A page shows the traces whose `meta` is ticked, and those that have none."""
    bands, lines = [], []
    for index, (label, by_seed, place) in enumerate(rows):
        curves = np.array(by_seed)
        tasks, mean = list(range(1, curves.shape[1] + 1)), curves.mean(axis=0)
        line: dict[str, Any] = {"name": _text(label), "x": tasks, "y": _rounded(mean.tolist())}
        if place is None:
            lines.append(line | {"mode": "lines", "line": {"color": _GREY, "dash": _DASHES[1 + index % 3]}})
            continue
        marker = _marker(place, 7)
        lines.append(line | {"meta": label, "mode": "lines+markers", "marker": marker, "line": {"width": 2}})
        if len(curves) > 1:
            spread = curves.std(axis=0, ddof=1)
            outline = {"x": tasks + tasks[::-1], "y": _rounded([*(mean + spread), *(mean - spread)[::-1]])}
            look = {"fill": "toself", "fillcolor": marker["color"], "opacity": 0.16, "mode": "none"}
            bands.append(outline | look | {"meta": label, "showlegend": False, "hoverinfo": "skip"})
    most = max((len(line["x"]) for line in lines), default=1)
    return _figure([*bands, *lines], {"title": "Tasks learnt", "dtick": max(1, most // 10)}, y_title)


def lines_over_stages(
    lines: Mapping[str, Mapping[float, float]], y_title: str, stages: Sequence[str] = ()
) -> Figure:
    """Over the numbers of these `stages`, or without them over compute."""
    traces = [
        {
            "name": _text(name),
            "x": list(points),
            "y": _rounded(list(points.values())),
            "mode": "lines+markers",
            "marker": _marker(index, 8),
        }
        for index, (name, points) in enumerate(lines.items())
    ]
    ticks: dict[str, Any] = {
        "tickvals": list(range(1, len(stages) + 1)),
        "ticktext": list(map(_text, stages)),
    }
    # Room for the first and the last name.
    ticks["range"] = [0.5, len(stages) + 0.5]
    figure = _figure(
        traces,
        {"title": "After the stage", **ticks}
        if stages
        else {"title": "FLOPs of all stages so far", "tickformat": "~s"},
        y_title,
    )
    figure["layout"]["hovermode"] = "closest"
    return figure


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


class CostPoint(NamedTuple):
    label: str
    cost: float
    accuracy: float
    place: int | None


def points_by_cost(points: Sequence[CostPoint], x_title: str, y_title: str) -> Figure:
    """Coloured as `curves_with_bands` colours the same places. A page greys out what is not ticked."""
    traces = [
        {"name": _text(label), "x": [cost], "y": _rounded([accuracy]), "mode": "markers"}
        | (
            {"marker": {"color": _GREY, "size": 11, "symbol": "x"}}
            if place is None
            else {"marker": _marker(place, 11), "meta": label}
        )
        for label, cost, accuracy, place in points
    ]
    costs = [point.cost for point in points] or [0]
    # A logarithmic axis has no ticks within a narrow range, and no place for zero.
    is_wide = 0 < min(costs) < max(costs) / 30
    scale = {"type": "log", "dtick": 1} if is_wide else {"nticks": 6, "rangemode": "tozero"}
    figure = _figure(traces, {"title": x_title, "tickformat": "~s", **scale}, y_title)
    figure["layout"]["hovermode"] = "closest"
    return figure


def accuracy_matrix(rows: Sequence[Sequence[float]], domains: Sequence[str] = ()) -> Figure:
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
        # Light throughout, so that one dark text colour reads on every cell.
        "colorscale": [[0, "#fff7e6"], [0.5, "#a8dcc8"], [1, "#5b9bf0"]],
        "textfont": {"color": "#0b1020"},
        "colorbar": {"thickness": 10, "outlinewidth": 0, "ticksuffix": "%"},
        "texttemplate": "%{z:.0f}" if len(rows) <= 12 else "",
        "hoverongaps": False,
        "hovertemplate": "Task %{x} after task %{y}: %{z:.1f}%<extra></extra>",
    }
    ticks: dict[str, Any] = {"dtick": max(1, len(rows) // 10), "showgrid": False}
    if domains:
        ticks = {"tickvals": tasks, "ticktext": list(map(_text, domains)), "showgrid": False}
    kind = "domain" if domains else "task"
    figure = _figure([heatmap], {"title": f"Accuracy on {kind}", **ticks}, f"After learning {kind}")
    figure["layout"]["yaxis"] |= {"autorange": "reversed", **ticks}
    figure["layout"] |= {"showlegend": False, "hovermode": "closest"}
    return figure


def _figure(traces: list[dict[str, Any]], x_axis: dict[str, Any], y_title: str) -> Figure:
    axis = {"gridcolor": _GRID, "zeroline": False, "automargin": True, "fixedrange": True}
    layout = {
        "showlegend": True,
        # So that a swipe scrolls the page.
        "dragmode": False,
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
    return [round(float(value), 6) for value in values]


def _text(name: str) -> str:
    """plotly reads names as a subset of HTML, and fills in any %{...}."""
    return escape(name, quote=False).replace("%{", "%&#123;")
