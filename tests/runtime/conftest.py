import functools

import pytest

from srzoo.runtime.state import RUNTIME


@pytest.fixture(scope="session")
def make_small_model(make_random_model):
    # Under `bd` no k-space filter is estimated, so the module gets the slices unchanged.
    fields = {"blocks": 1, "stages": 1, "features": 12, "growth": 4, "degradation": "bd"}
    return functools.partial(make_random_model, "csn", **fields)


@pytest.fixture
def executables(monkeypatch):
    """The process's executables, which start empty for this test."""
    monkeypatch.setattr(RUNTIME, "executables", {})
    return RUNTIME.executables
