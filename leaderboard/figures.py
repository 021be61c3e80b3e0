"""Figures for a paper, as PDF, SVG or PNG. They need no browser."""

import io
from collections.abc import Callable, Sequence
from functools import partial
from textwrap import fill
from typing import Any

import numpy as np
from matplotlib import rc_context
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.ticker import EngFormatter, MaxNLocator, NullFormatter

from clbench.errors import InputError
from clbench.leaderboard.measures import Measure
from clbench.protocol.scenarios import SCENARIOS
from clbench.results.ranking import Entry, Ranking

KINDS = ("curves", "matrix", "cost")
SUFFIXES = (".pdf", ".svg", ".png")
MAX_PANELS = 12

_MARKERS = "osD^v"
# Type 42 fonts are what publishers ask for. A name with dollar signs must not be read as mathematics.
_STYLE: Any = {"pdf.fonttype": 42, "svg.fonttype": "none", "text.parse_math": False, "font.size": 8}


def draw(kind: str, rankings: Sequence[Ranking], cost: Measure, suffix: str) -> bytes:
    """One panel for each ranking, or for a matrix one for each of their rows."""
    panels: list[Callable[[Axes], None]]
    if kind == "matrix":
        panels = [
            partial(_matrix, found, entry) for found in rankings for entry in found.entries or found.rows
        ]
    else:
        panels = [
            partial(_curves, found) if kind == "curves" else partial(_cost, found, cost) for found in rankings
        ]
    if len(panels) > MAX_PANELS:
        raise InputError(
            f"The figure would have {len(panels)} panels, and the limit is {MAX_PANELS}. Choose fewer with "
            "--benchmark, --backbone or --method."
        )
    across, width = (3, 3.6) if kind == "matrix" else (2, 5.2)
    across = min(across, len(panels))
    down = -(-len(panels) // across)
    with rc_context(_STYLE):
        figure, content = Figure(figsize=(width * across, 3.1 * down), layout="constrained"), io.BytesIO()
        for place, panel in enumerate(panels, 1):
            panel(figure.add_subplot(down, across, place))
        figure.savefig(content, format=suffix[1:], dpi=200)
    return content.getvalue()


def _curves(ranking: Ranking, axes: Axes) -> None:
    for index, entry in enumerate(ranking.rows):
        curves = np.array(entry.curves)
        tasks, mean = np.arange(1, curves.shape[1] + 1), curves.mean(axis=0)
        dashes = "--" if entry.unranked_because else "-"
        axes.plot(tasks, mean, dashes, **_look(index, entry, ranking), markersize=3, linewidth=1.2)
        if len(curves) > 1:
            spread, colour = curves.std(axis=0, ddof=1), axes.lines[-1].get_color()
            axes.fill_between(tasks, mean - spread, mean + spread, color=colour, alpha=0.15, linewidth=0)
    axes.xaxis.set_major_locator(MaxNLocator(integer=True, min_n_ticks=1))
    _finish(axes, ranking, "Tasks learnt", "Accuracy on the tasks so far (%)")


def _cost(ranking: Ranking, cost: Measure, axes: Axes) -> None:
    known = [
        (index, entry, found[0]) for index, entry in enumerate(ranking.rows) if (found := cost.of(entry))
    ]
    if not known:
        raise InputError(
            f"No run of {ranking.title} records its {cost.title.lower()}. Choose another --cost."
        )
    for index, entry, amount in known:
        axes.plot(amount, entry.accuracy, **_look(index, entry, ranking), linestyle="")
    least, most = min(amount for *_, amount in known), max(amount for *_, amount in known)
    if least > 0 and most > 30 * least:
        axes.set_xscale("log")
        axes.xaxis.set_minor_formatter(NullFormatter())
    else:
        axes.xaxis.set_major_locator(MaxNLocator(5))
    axes.xaxis.set_major_formatter(EngFormatter())
    score = next(iter(SCENARIOS[ranking.example.scenario].columns))
    _finish(axes, ranking, cost.title + f" ({cost.unit})" * bool(cost.unit), f"{score} (%)")


def _matrix(ranking: Ranking, entry: Entry, axes: Axes) -> None:
    matrix = entry.matrix
    tasks = len(matrix)
    cells = np.array([[*row, *[np.nan] * (tasks - len(row))] for row in matrix])
    edges = np.arange(tasks + 1) + 0.5
    mesh = axes.pcolormesh(edges, edges, cells, vmin=0, vmax=100)
    for after, row in enumerate(matrix if tasks <= 12 else [], 1):
        for task, accuracy in enumerate(row, 1):
            ink = "black" if accuracy > 45 else "white"
            axes.text(task, after, f"{accuracy:.0f}", ha="center", va="center", color=ink, size=6)
    axes.invert_yaxis()
    for axis in (axes.xaxis, axes.yaxis):
        axis.set_major_locator(MaxNLocator(integer=True, min_n_ticks=1))
    axes.set(xlabel="Accuracy on task", ylabel="After learning task")
    axes.set_title(f"{fill(entry.label, 48)}\n{fill(ranking.title, 48)}", size=8)
    axes.figure.colorbar(mesh, ax=axes, label="%")


def _look(index: int, entry: Entry, ranking: Ranking) -> dict[str, Any]:
    colour = "0.4" if entry is ranking.reference else f"C{index % 10}"
    return {"color": colour, "marker": _MARKERS[index // 10 % len(_MARKERS)], "label": fill(entry.label, 30)}


def _finish(axes: Axes, ranking: Ranking, x_title: str, y_title: str) -> None:
    axes.set(xlabel=x_title, ylabel=y_title)
    axes.set_title(fill(ranking.title + f" ({ranking.overrides})" * bool(ranking.overrides), 60), size=8)
    axes.grid(alpha=0.25)
    axes.spines[["top", "right"]].set_visible(False)
    labels = [str(line.get_label()) for line in axes.lines]
    axes.legend(axes.lines, labels, loc="center left", bbox_to_anchor=(1, 0.5), frameon=False, fontsize=7)
