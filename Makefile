PYTHON ?= python3
VENV ?= .venv
BIN := $(VENV)/bin
CORPUS ?= ../shared/corpus

.PHONY: demo test lint benchmark

demo: $(VENV)/.has-core
	$(BIN)/autosparse tune gen:fem --op spmm --width 128 --budget 15

test: $(VENV)/.has-tests
	$(BIN)/pytest -q -n 2

lint: $(VENV)/.has-tests
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports

benchmark: $(VENV)/.has-tests $(VENV)/.has-benchmarks
	$(BIN)/python experiments/benchmark.py $(CORPUS) --daily

$(BIN)/python:
	$(PYTHON) -m venv $(VENV)

$(VENV)/.has-core: pyproject.toml | $(BIN)/python
	$(BIN)/pip install --quiet --no-compile --editable .
	@touch $@

$(VENV)/.has-%: pyproject.toml | $(BIN)/python
	$(BIN)/pip install --quiet --no-compile --editable ".[$*]"
	@touch $@
