"""No change to the harness or to a method may move these numbers unless it means to."""

import pytest

import clbench
from support import pins

# Enough for a CPU without vector instructions.
LOSS_TOLERANCE = 2e-4


@pytest.mark.parametrize("case", pins.CASES)
def test_a_tiny_run_gives_its_pinned_numbers(lab, case):
    found, pinned = pins.measure(case, lab), pins.pinned(case)
    assert found["losses"] == pytest.approx(pinned["losses"], rel=LOSS_TOLERANCE, abs=LOSS_TOLERANCE)
    pins.assert_same_ending(found, pinned)
    assert found["ids"] == pinned["ids"], "users' finished runs would be trained again"


def test_every_built_in_method_is_pinned():
    built_in = {method["name"] for method in clbench.list_methods() if method["origin"] == "built-in"}
    assert built_in <= {case["method"] for case in pins.CASES.values()}
