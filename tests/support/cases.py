import os


def case_numbers(usual):
    """The seeds of a random test. CLBENCH_TEST_CASES asks for a longer run."""
    return range(int(os.environ.get("CLBENCH_TEST_CASES", usual)))
