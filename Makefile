PYTHON ?= python3
VENV ?= .venv
# Development is pinned to one torch release. `make test TORCH=torch` takes the newest.
TORCH ?= torch==2.13.0
BIN := $(VENV)/bin
VLLM_VENV := .venv-vllm
SGLANG_VENV := .venv-sglang-cpu

.PHONY: demo test lint test-matrix test-vllm test-sglang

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

test-vllm: $(VLLM_VENV)/installed
	$(VLLM_VENV)/bin/pytest -q -n 2 tests/vllm_engine tests/vendor_api $(ARGS)

# Several processes import SGLang, and the first leaves its bytecode for the others.
test-sglang: $(SGLANG_VENV)/installed
	PYTHONDONTWRITEBYTECODE= $(SGLANG_VENV)/bin/pytest -q tests/sglang_engine $(ARGS)

# A CUDA build of torch brings its own Triton; beside a CPU build we take the one that the kernels were tuned on.
$(VENV)/installed: pyproject.toml
	$(PYTHON) -m venv $(VENV)
	$(BIN)/pip install -q "$(TORCH)"
	$(BIN)/pip show -q triton 2>/dev/null || $(BIN)/pip install -q "triton==3.6.0; sys_platform == 'linux'"
	$(BIN)/pip install -q -e ".[dev]"
	touch $@

# vLLM's official wheel, with its own torch and Triton. It is several GB, which uv installs in a fraction of pip's time.
$(VLLM_VENV)/installed: pyproject.toml
	$(PYTHON) -m venv --clear $(VLLM_VENV)
	$(VLLM_VENV)/bin/pip install -q uv
	$(VLLM_VENV)/bin/uv pip install -q --compile-bytecode --python $(VLLM_VENV) pytest pytest-xdist expecttest -e ".[vllm]"
	touch $@

# SGLang without its several GB of GPU libraries, which the tests' engines on the CPU do not call.
$(SGLANG_VENV)/installed: pyproject.toml tests/sglang_engine/requirements.txt
	$(PYTHON) -m venv --clear $(SGLANG_VENV)
	$(SGLANG_VENV)/bin/pip install -q --no-compile uv "$(TORCH)"
	$(SGLANG_VENV)/bin/uv pip install -q --python $(SGLANG_VENV) -r tests/sglang_engine/requirements.txt -e .
	$(SGLANG_VENV)/bin/uv pip install -q --python $(SGLANG_VENV) --no-deps sglang==1.0.1
	touch $@
