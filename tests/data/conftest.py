import pytest


@pytest.fixture(autouse=True)
def cache(tmp_path_factory, monkeypatch):
    """A cache for each test, so that none finds another's downloads."""
    folder = tmp_path_factory.mktemp("cache")
    monkeypatch.setenv("CLBENCH_CACHE", str(folder))
    return folder
