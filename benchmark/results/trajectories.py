"""A strategy's way through the stages of pretraining, for plots over stages and over compute."""

from collections import defaultdict
from collections.abc import Iterable, Sequence, Set
from dataclasses import dataclass
from itertools import accumulate

from clbench.results.pretraining import Comparison, Point


@dataclass(frozen=True)
class Trajectory:
    points: Sequence[Point]
    """In order of their stages. Stage A comes first, if the strategy starts from it."""

    @property
    def flops(self) -> list[float]:
        """All that was spent up to the end of each stage, also on networks that `retrain` threw away."""
        return list(accumulate(point.as_row().cost("flops") for point in self.points))


def trajectories(stages: Sequence[Comparison]) -> list[Trajectory]:
    """`stages` is one of the lists that `sequences` gives. A line ends where a stage is missing."""
    lines: dict[object, list[Point]] = defaultdict(list)
    for point in (point for stage in stages for point in stage.points if not point.stage.is_stage_a):
        line = lines[point.label, point.objective, point.stage.budget]
        line += [point] * (point.runs[0].stage_number == len(line) + 2)
    by_id = {run.id: point for stage in stages for point in stage.points for run in point.runs}
    starts = [(by_id.get(line[0].stage.stage_a or ""), line) for line in lines.values() if line]
    return [Trajectory([start, *line] if start else line) for start, line in starts]


def sequences(comparisons: Iterable[Comparison]) -> list[list[Comparison]]:
    """For each sequence of stages that ran, its comparisons. An edited benchmark file makes several."""
    listed = [found for found in comparisons if found.example.stage_names]
    last = [found for found in listed if not any(_precedes(found, other) for other in listed)]
    chains = [[found] for found in last]
    for chain in chains:
        while earlier := [found for found in listed if _precedes(found, chain[0])]:
            parents = {run.stage.stage_a for point in chain[0].points for run in point.runs if run.stage}
            chain.insert(0, max(earlier, key=lambda found: _likelihood(found, parents)))
    return chains


def _precedes(first: Comparison, second: Comparison) -> bool:
    one, other = first.example, second.example
    alike = all(getattr(one, key) == getattr(other, key) for key in ("benchmark", "architecture", "input"))
    continues = (
        one.stage_names == other.stage_names[:-1]
        and one.task_sizes
        and sum(one.task_sizes) == other.task_sizes[0]
    )
    return bool(alike and continues and first.overrides == second.overrides)


def _likelihood(earlier: Comparison, parents: Set[str | None]) -> tuple[bool, str]:
    """The one that was continued, or else the newest."""
    runs = [run for point in earlier.points for run in point.runs]
    return any(run.id in parents for run in runs), max(run.environment.finished_at for run in runs)
