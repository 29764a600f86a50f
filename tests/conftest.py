from contextlib import closing

import pytest
import stand_in as stand_ins
from services import Postgres


@pytest.fixture
def stand_in(tmp_path_factory, monkeypatch):
    """`target="cuda"` runs the generated source on the CPU. Like every test, it logs to a file of its own."""
    for name, value in stand_ins.build(tmp_path_factory.getbasetemp() / "stand-in").items():
        monkeypatch.setenv(name, value)
    stand_ins.replace_libraries(monkeypatch.setitem, monkeypatch.setattr)
    return stand_ins.Driver()


@pytest.fixture
def kernels_for_any_size(monkeypatch):
    """Products with SciPy's matrices run on kernels, however small they are."""
    monkeypatch.setattr("autosparse.scipy.live_matrix.LEAST_WORK", 0)
    monkeypatch.setattr("autosparse.scipy.live_matrix.LEAST_TOTAL_WORK", 0)
    monkeypatch.setattr("autosparse.scipy.sparse_products.LEAST_WORK", 0)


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
