"""Keeps every test, and the docstrings' examples, away from the user's log and kernel cache."""

import pytest
from hypothesis import HealthCheck, settings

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
def db(tmp_path, tmp_path_factory, monkeypatch):
    monkeypatch.setenv("AUTOSPARSE_CACHE", str(tmp_path_factory.getbasetemp() / "cache"))
    monkeypatch.setenv("AUTOSPARSE_DB", str(tmp_path / "results.db"))
    return tmp_path / "results.db"
