from contextlib import closing

import pytest
import stand_in as stand_ins
from services import Postgres


@pytest.fixture
def stand_in(tmp_path_factory, monkeypatch):
    """`target="cuda"` runs the generated source on the CPU. Like every test, it logs to a file of its own."""
    environment, driver = stand_ins.install(tmp_path_factory.getbasetemp() / "stand-in")
    for name, value in environment.items():
        monkeypatch.setenv(name, value)
    return driver


@pytest.fixture(scope="session")
def postgres():
    with closing(Postgres()) as server:
        yield server


@pytest.fixture(params=["sqlite", "postgres"])
def log(request, db, monkeypatch):
    """The default log, as a new file or a new database."""
    place = str(db) if request.param == "sqlite" else request.getfixturevalue("postgres").new_database()
    monkeypatch.setenv("AUTOSPARSE_DB", place)
    return place
