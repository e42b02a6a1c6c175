PYTHON ?= python3
VENV ?= .venv
# Development is pinned to one torch release. `make test TORCH=torch` takes the newest.
TORCH ?= torch==2.13.0
BIN := $(VENV)/bin

.PHONY: demo test lint test-matrix

demo: $(VENV)/installed
	$(BIN)/dsa-compile generate tiny --explain --max-new-tokens 16 \
		--prompt "Sparse attention reads only the tokens that its indexer picks."

test: $(VENV)/installed
	$(BIN)/pytest -q -n 2 $(ARGS)

lint: $(VENV)/installed
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy

test-matrix:
	$(MAKE) test VENV=.venv-2.11 TORCH=torch==2.11.0
	$(MAKE) test
	$(MAKE) test VENV=.venv-newest TORCH=torch

# A CUDA build of torch brings its own Triton; beside a CPU build we take the one that the kernels were tuned on.
$(VENV)/installed: pyproject.toml
	$(PYTHON) -m venv $(VENV)
	$(BIN)/pip install -q "$(TORCH)"
	$(BIN)/pip show -q triton 2>/dev/null || $(BIN)/pip install -q "triton==3.6.0; sys_platform == 'linux'"
	$(BIN)/pip install -q -e ".[dev]"
	touch $@
