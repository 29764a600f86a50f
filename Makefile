PYTHON ?= python3
VENV ?= .venv
BIN := $(VENV)/bin
CORPUS ?= ../shared/corpus
LOWEST ?= $(VENV)/lowest
TESTS ?=
ARCH ?= sm_90
GPU_CHECK ?= build/gpu-check

.PHONY: demo test test-lowest lint benchmark gpu-check

demo: $(VENV)/.has-core
	$(BIN)/autosparse tune gen:fem --op spmm --width 128 --budget 15

test: $(VENV)/.has-tests
	$(BIN)/pytest -q -n 2

# The product's dependencies are at their lower bounds, and the test tools at their newest.
# PyPI's torch is a CUDA build, so this downloads about 4 GB.
test-lowest: $(LOWEST)/.has-lowest
	$(LOWEST)/bin/pytest -q -n 2 $(TESTS)

lint: $(VENV)/.has-tests
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports

benchmark: $(VENV)/.has-tests $(VENV)/.has-benchmarks
	$(BIN)/python experiments/benchmark.py $(CORPUS) --daily

# A folder to copy to a GPU machine. With matrices in $(CORPUS), its benchmark uses some of them.
gpu-check: $(VENV)/.has-tests
	$(BIN)/python experiments/gpu_bundle.py $(GPU_CHECK) --arch $(ARCH) $(addprefix --corpus ,$(wildcard $(CORPUS)))

$(BIN)/python:
	$(PYTHON) -m venv $(VENV)

$(LOWEST)/.has-lowest: pyproject.toml
	$(PYTHON) -m venv $(LOWEST)
	$(LOWEST)/bin/pip install --quiet uv
	$(LOWEST)/bin/uv pip install --quiet --python $(LOWEST) --resolution lowest-direct \
		--editable ".[torch,cuda,onnx,hdf5,cluster,postgres]"
	$(LOWEST)/bin/uv pip install --quiet --python $(LOWEST) \
		pytest pytest-xdist hypothesis threadpoolctl playwright torch-geometric \
		onnxscript transformers scikit-learn pyamg networkx
	@touch $@

$(VENV)/.has-core: pyproject.toml | $(BIN)/python
	$(BIN)/pip install --quiet --no-compile --editable .
	@touch $@

$(VENV)/.has-%: pyproject.toml | $(BIN)/python
	$(BIN)/pip install --quiet --no-compile --editable ".[$*]"
	@touch $@
