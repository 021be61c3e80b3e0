"""No change to the harness or to a method may move these numbers unless it means to."""

import json

import numpy as np
import pytest

import clbench
from support import pins

PINNED = json.loads(pins.FILE.read_text())
# Another CPU rounds differently, which can also tip an image that lies between two classes.
LOSS_TOLERANCE = 2e-4
IMAGES_THAT_MAY_TIP = 1


@pytest.mark.parametrize("case", pins.CASES)
def test_a_tiny_run_gives_its_pinned_numbers(lab, case):
    found, pinned = pins.measure(case, lab), PINNED[case]
    assert found["losses"] == pytest.approx(pinned["losses"], rel=LOSS_TOLERANCE, abs=LOSS_TOLERANCE)
    assert found["head_norms"] == pytest.approx(pinned["head_norms"], rel=2e-3)
    for ours, theirs in zip(found["predictions"], pinned["predictions"], strict=True):
        assert np.not_equal(ours, theirs).sum() <= IMAGES_THAT_MAY_TIP
    assert found["ids"] == pinned["ids"], "users' finished runs would be trained again"


def test_every_built_in_method_is_pinned():
    built_in = {method["name"] for method in clbench.list_methods() if method["origin"] == "built-in"}
    assert built_in <= {case["method"] for case in pins.CASES.values()}
