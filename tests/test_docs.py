import re
from pathlib import Path

import pytest

ROOT = Path(__file__).parents[1]


@pytest.mark.parametrize(
    "page", ["README.md", "docs/python.md", "docs/operators.md", "docs/extending.md", "docs/models.md"]
)
def test_the_examples_run(page):
    code = "\n".join(re.findall(r"```python\n(.*?)```", (ROOT / page).read_text(), re.DOTALL))
    names = {}
    exec(code.replace("budget=10", "trials=2"), names)
    assert "models" in page or names["k"].origin == "measured"


def test_the_examples_for_scipy_run():
    names = {}
    exec(
        "\n".join(re.findall(r"```python\n(.*?)```", (ROOT / "docs/scipy.md").read_text(), re.DOTALL)), names
    )
    assert names["info"] == 0


def test_the_examples_for_pruned_models_run(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    names = {}
    exec(
        "\n".join(re.findall(r"```python\n(.*?)```", (ROOT / "docs/pruned.md").read_text(), re.DOTALL)), names
    )
    assert names["model"].autosparse_report.error < 0.02
