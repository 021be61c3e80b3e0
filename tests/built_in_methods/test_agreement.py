"""Our methods against other people's code. docs/agreement.md says how its numbers were made."""

import json
import re
from pathlib import Path

import numpy as np
import pytest

from support.agreement import CASES, start, trace

THEIRS = json.loads(Path(__file__).with_name("agreement.json").read_text(encoding="utf-8"))
TOLERANCE = 1e-4
# The third task of BiC learns from a corrected teacher, and Mammoth fits that correction differently.
FIRST_STEPS = {"bic": 6}


@pytest.mark.parametrize("case", CASES)
def test_a_method_gives_the_numbers_of_other_code(case, lab):
    ours, theirs = trace(start(case, lab)), THEIRS[case]
    if case in FIRST_STEPS:
        ours = {name: ours[name][: FIRST_STEPS[case]] for name in ("losses", "gradient_norms")}
    measured = {name for name, values in ours.items() if values}
    assert measured == theirs.keys() - {"repository", "commit"}
    for name in sorted(measured):
        allowed = TOLERANCE * np.abs(theirs[name]).max()
        assert np.shape(ours[name]) == np.shape(theirs[name]), name
        np.testing.assert_allclose(ours[name], theirs[name], rtol=0, atol=allowed, err_msg=name)


def test_every_case_names_its_source():
    assert THEIRS.keys() == CASES.keys()
    for theirs in THEIRS.values():
        assert re.fullmatch(r"[\w.-]+/[\w.-]+@[0-9a-f]{40}", f"{theirs['repository']}@{theirs['commit']}")
