import os
from pathlib import Path

import pytest
from hypothesis import settings

settings.register_profile("quick", max_examples=40, derandomize=True, deadline=None, database=None)
settings.load_profile("quick")


@pytest.fixture(scope="session", autouse=True)
def private_cache(tmp_path_factory):
    """Keep tests away from the user's cache and data."""
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("CLBENCH_CACHE", str(tmp_path_factory.mktemp("cache")))
        patch.delenv("CLBENCH_DATA", raising=False)
        yield


@pytest.fixture(scope="session")
def real_data():
    """The folder of real data sets named by CLBENCH_TEST_DATA."""
    folder = os.environ.get("CLBENCH_TEST_DATA")
    if not folder or not Path(folder).is_dir():
        pytest.skip("set CLBENCH_TEST_DATA to a folder that holds cifar100/ and photos/")
    return Path(folder)
