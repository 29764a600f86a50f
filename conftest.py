"""Keeps every test, and the docstrings' examples, away from the user's log, model and kernel cache."""

from unittest import mock

import pytest
from hypothesis import HealthCheck, settings

from autosparse.formats import FORMATS, declare_format
from autosparse.ops import OPERATORS

settings.register_profile(
    "seeded",
    derandomize=True,
    deadline=None,
    database=None,
    max_examples=40,
    suppress_health_check=list(HealthCheck),
)
settings.load_profile("seeded")


@pytest.fixture(autouse=True)
def registries():
    """What a test declares or registers goes with it."""
    with mock.patch.dict(FORMATS), mock.patch.dict(OPERATORS):
        yield


@pytest.fixture
def declared_formats():
    declare_format("test_csc", ("dense", "compressed"), (1, 0))
    declare_format("test_dcsr", ("compressed", "compressed"))
    declare_format("test_dcsc", ("compressed", "compressed"), (1, 0))
    declare_format("test_coo", ("compressed", "singleton"))


@pytest.fixture(autouse=True)
def db(tmp_path, tmp_path_factory, monkeypatch):
    monkeypatch.setenv("AUTOSPARSE_CACHE", str(tmp_path_factory.getbasetemp() / "cache"))
    monkeypatch.setenv("AUTOSPARSE_DB", str(tmp_path / "results.db"))
    monkeypatch.setenv("AUTOSPARSE_MODEL", str(tmp_path / "model.ubj"))
    monkeypatch.setenv(
        "AUTOSPARSE_LOCKS", str(tmp_path_factory.getbasetemp())
    )  # no test relies on its timings
    return tmp_path / "results.db"
