"""A strategy's way through the stages of pretraining, for plots over stages and over compute."""

from collections import defaultdict
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from itertools import accumulate

from clbench.results.pretraining import Comparison, Point


@dataclass(frozen=True)
class Trajectory:
    points: Sequence[Point]
    """In order of their stages. Stage A comes first, if one with this objective was trained."""

    @property
    def flops(self) -> list[float]:
        """All that was spent up to the end of each stage, also on networks that `retrain` threw away."""
        return list(accumulate(point.as_row().cost("flops") for point in self.points))


def trajectories(stages: Sequence[Comparison]) -> list[Trajectory]:
    """`stages` is one of the lists that `sequences` gives."""
    first: dict[str, Point] = {}
    lines = defaultdict(list)
    for point in (point for stage in stages for point in stage.points):
        if point.stage.is_stage_a:
            first.setdefault(point.objective, point)
        else:
            lines[point.label, point.objective, point.stage.budget].append(point)
    by_id = {run.id: point for stage in stages for point in stage.points for run in point.runs}
    found = []
    for (_, objective, _), points in lines.items():
        start = by_id.get(points[0].stage.stage_a or "", first.get(objective))
        found.append(Trajectory([start, *points] if start else points))
    return found


def sequences(comparisons: Iterable[Comparison]) -> list[list[Comparison]]:
    """The comparisons of benchmarks that list their stages, grouped by what ran."""
    groups = defaultdict(list)
    for found in comparisons:
        if (run := found.example).stage_names:
            groups[run.benchmark, run.benchmark_version, run.architecture, found.overrides].append(found)
    return [sorted(group, key=lambda found: found.example.stage_number) for group in groups.values()]
