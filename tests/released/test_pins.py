"""No change to the harness or to a method may move these numbers unless it means to."""

import json

import pytest

import clbench
from clbench.migrations.results import format_1_protocols
from support import pins

# Enough for a CPU without vector instructions.
LOSS_TOLERANCE = 2e-4


@pytest.mark.parametrize("case", pins.CASES)
def test_a_tiny_run_gives_its_pinned_numbers(lab, case):
    found, pinned = pins.measure(case, lab), pins.pinned(case)
    assert found["losses"] == pytest.approx(pinned["losses"], rel=LOSS_TOLERANCE, abs=LOSS_TOLERANCE)
    pins.assert_same_ending(found, pinned, case)
    assert found["ids"] == pinned["ids"], "users' finished runs would be trained again"


@pytest.mark.parametrize(
    ("case", "ids"), json.loads((pins.FILE.parent / "ids_of_format_1.json").read_text()).items()
)
def test_the_id_that_an_earlier_release_gave_a_run_is_known(lab, monkeypatch, case, ids):
    def as_if_begun(run, benchmark, _folders, sources):
        protocol = next(format_1_protocols(benchmark))
        fingerprints = run.fingerprints.model_copy(update={"benchmark": protocol, "method": sources[0]})
        return run.model_copy(update={"id_format": 1, "fingerprints": fingerprints})

    monkeypatch.setattr("clbench.runner.job.as_begun", as_if_begun)
    assert pins.planned_ids(case, lab) == ids


def test_every_built_in_method_is_pinned():
    built_in = {method["name"] for method in clbench.list_methods() if method["origin"] == "built-in"}
    assert built_in <= {case["method"] for case in pins.CASES.values()}
