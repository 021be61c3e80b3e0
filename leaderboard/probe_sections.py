"""The page's sections on continual pretraining and on suites of probes (Galashov et al., Figures 1 to 5)."""

from collections.abc import Callable
from functools import partial
from typing import Any

from clbench.leaderboard import probe_tables as tables
from clbench.leaderboard.plots import Line, bars_by_task, lines_over_budgets
from clbench.results.pretraining import Comparison, Point
from clbench.results.probes import FROZEN, SuiteSummary, group_names


def pretraining_section(comparison: Comparison, name: str) -> dict[str, Any]:
    return {
        "comparison": comparison,
        "run": comparison.example,
        "table": tables.strategy_table(comparison, name),
        "notes": tables.strategy_notes(comparison),
        "plots": {
            title: _plot(comparison, partial(Point.accuracy, part=part), "Accuracy (%)")
            for title, part in tables.PARTS.items()
            if _has_budgets_to_plot(comparison)
        },
        "measurements": [
            _measurement(comparison, measured_by, f"{name}-probes-{number}")
            for number, measured_by in enumerate(comparison.measurements, 1)
        ],
    }


def suite_section(summary: SuiteSummary, name: str) -> dict[str, Any]:
    bars = {
        label.replace(FROZEN, "frozen"): {
            task: row.tasks[task].accuracy for task in summary.groups if task in row.tasks
        }
        for label, row in summary.rows.items()
    }
    bars |= {"scratch (reference)": dict(summary.scratch)} if summary.scratch else {}
    return {
        "summary": summary,
        "table": tables.suite_table(summary, name),
        "plot": bars_by_task(bars, "Accuracy (%)"),
    }


def _measurement(comparison: Comparison, measured_by: str, table_name: str) -> dict[str, Any]:
    def plots(names: list[str]) -> dict[str, Any]:
        found = {
            name: _plot(comparison, partial(_relative, measured_by, name), "Relative to scratch (%)")
            for name in names
        }
        return {
            name: figure
            for name, figure in found.items()
            if figure["data"] and _has_budgets_to_plot(comparison)
        }

    return {
        "name": measured_by,
        "groups": tables.group_table(comparison, measured_by, table_name),
        "tasks": tables.task_table(comparison, measured_by, f"{table_name}-each"),
        "note": tables.denominator_note(comparison, measured_by),
        "group_plots": plots(group_names(comparison.example.probe_groups)),
        "task_plots": plots(comparison.tasks(measured_by)),
    }


def _has_budgets_to_plot(comparison: Comparison) -> bool:
    """A sequence of stages at one budget has plots of its own."""
    budgets = {point.stage.budget for point in comparison.points if not point.stage.is_stage_a}
    return len(budgets) > 1 or not comparison.example.stage_names


def _relative(measured_by: str, name: str, point: Point) -> float | None:
    score = point.probes[measured_by].relative(name) if measured_by in point.probes else None
    return None if score is None else 100 * score


def _plot(comparison: Comparison, value: Callable[[Point], float | None], y_title: str) -> dict[str, Any]:
    lines: dict[tuple[str, str, bool], dict[int, float]] = {}
    for point in comparison.points:
        points = lines.setdefault((point.label, point.objective, point.stage.is_stage_a), {})
        if (height := value(point)) is not None:
            points[point.stage.budget] = height
    return lines_over_budgets(
        [Line(label, objective, points, level) for (label, objective, level), points in lines.items()],
        y_title,
    )
