"""`clbench compare`."""

from pathlib import Path
from typing import TYPE_CHECKING, Annotated

import typer

import clbench
from clbench.cli.output import print_table

if TYPE_CHECKING:
    from clbench.api.compare import RunComparison


def compare(
    first: Annotated[Path, typer.Argument(metavar="RUN", help="A run's folder, which holds result.json.")],
    second: Annotated[Path, typer.Argument(metavar="RUN", help="The run to compare it with.")],
) -> None:
    """Show what differs between two runs, and whether their gap is more than noise."""
    found = clbench.compare(first, second)
    for letter, run in (("A", found.first), ("B", found.second)):
        print(f"{letter}: {run.method} on {run.benchmark}, seed {run.seed}: {run.score:.1f}% (run {run.id})")
    print()
    if found.differences:
        rows = [[kind if name == kind else f"{kind}: {name}", a, b] for kind, name, a, b in found.differences]
        print_table(["What differs", "A", "B"], rows)
    else:
        print("Nothing that a result records differs between them.")
    if found.source_diff and found.first.fingerprints.method != found.second.fingerprints.method:
        print("", found.source_diff, sep="\n")
    elif any(difference.kind == "source" for difference in found.differences):
        print("The method's code differs, but a run has no copy of it to show.")
    if found.tasks:
        _print_curves(found)
    print("", _verdict(found), sep="\n")


def _print_curves(found: "RunComparison") -> None:
    rows = [
        [str(number), f"{task.first:.1f}", f"{task.second:.1f}"]
        + ([str(task.gap), str(task.disagreements)] if task.gap else [f"{task.second - task.first:+.1f}"])
        for number, task in enumerate(found.tasks, 1)
    ]
    paired = ["B - A (95% interval)", "Predictions that differ"]
    columns = ["After task", "A", "B", *(paired if found.tasks[0].gap else ["B - A"])]
    print()
    print_table(columns, rows, numbers=columns)
    clear = [number for number, task in enumerate(found.tasks, 1) if task.gap and task.gap.is_real]
    if found.parts_at is None:
        print("The curves are the same.")
    else:
        beyond_noise = f" The gap is first more than noise after task {clear[0]}." if clear else ""
        print(f"The curves part at task {found.parts_at}.{beyond_noise}")
    if found.first.class_order != found.second.class_order:
        print("The class orders differ, so before the last task the two are tested on different classes.")


def _verdict(found: "RunComparison") -> str:
    if not (gap := found.gap):
        return "The runs were not scored in the same way on the same test images, so their gap is not tested."
    if found.tasks and found.tasks[-1].disagreements == 0:
        return f"They predict the same class for each of the {gap.images:,} test images."
    return (
        f"B - A is {gap.points:+.1f} points, which is {'more than' if gap.is_real else 'within'} the noise "
        f"of {gap.images:,} test images (paired bootstrap, 95% interval {gap.low:+.1f} to {gap.high:+.1f}).\n"
        "That holds for these two trained models. To compare two methods, run several seeds of each."
    )
