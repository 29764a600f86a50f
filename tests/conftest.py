import pytest
import stand_in as stand_ins


@pytest.fixture
def stand_in(tmp_path_factory, monkeypatch):
    """`target="cuda"` runs the generated source on the CPU. Like every test, it logs to a file of its own."""
    environment, driver = stand_ins.install(tmp_path_factory.getbasetemp() / "stand-in")
    for name, value in environment.items():
        monkeypatch.setenv(name, value)
    return driver
