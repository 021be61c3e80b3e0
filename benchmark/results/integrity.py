"""A result repeats itself: its id follows from its settings, and its scores from its accuracies.

So damage shows without a checksum, also in the files of the first release.
"""

from math import isclose
from statistics import fmean

from clbench.results.metrics import summarise
from clbench.results.migrations import stored_id
from clbench.results.schema import Result

TOLERANCE = 1e-9


def damage_in(result: Result) -> str:
    """Empty if there is none to be seen."""
    if stored_id(result) != result.id:
        return "its id is not the hash of its settings"
    if any(result.config.get(key) != value for key, value in result.changed_settings.items()):
        return "`changed_settings` disagrees with `config`"
    if result.status != "complete":
        return ""
    if (stated := result.in_distribution) is not None:
        derived = dict(stated) | {"all": fmean([stated.a, stated.b], weights=result.test_counts)}
    else:
        derived = dict(summarise(result.accuracy, result.test_counts, result.unseen_accuracy))
    for name, value in result.figures.items():
        if not isclose(value or 0, derived[name] or 0, rel_tol=0, abs_tol=TOLERANCE):
            return f"{name} does not follow from its accuracies"
    return ""
