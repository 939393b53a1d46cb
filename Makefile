PYTHON ?= python3
VENV ?= .venv
BIN := $(VENV)/bin
INSTALLED := $(VENV)/.installed

# Without cached bytecode, vLLM takes three times as long to start.
unexport PYTHONDONTWRITEBYTECODE

.PHONY: install s3-server demo test test-more test-long test-previous test-gpu chaos lint bench constraints

install: $(INSTALLED)

$(INSTALLED): pyproject.toml constraints.txt
	@$(PYTHON) -c 'import sys; sys.version_info >= (3, 11) or sys.exit("Python 3.11 or newer is needed: make PYTHON=python3.11")'
	test -x $(BIN)/pip || $(PYTHON) -m venv $(VENV)
	$(BIN)/python -m pip install --quiet -c constraints.txt uv
	$(BIN)/uv pip install --python $(BIN)/python -c constraints.txt -e '.[dev]'
	touch $@

# The tests of stores use it if it is there.
s3-server: $(VENV)/s3/bin/weed

$(VENV)/s3/bin/weed: | $(INSTALLED)
	micromamba create --yes --quiet --prefix $(abspath $(VENV))/s3 --override-channels --channel conda-forge seaweedfs=4.18

demo: $(INSTALLED)
	$(BIN)/python examples/grpo_fp8.py --out out/demo $(ARGS)

# Test files run side by side, in this many processes.
JOBS ?= 2

test: $(INSTALLED)
	$(BIN)/pytest -n $(JOBS) $(ARGS)

test-more: $(INSTALLED)
	$(BIN)/pytest -n $(JOBS) -m 'more and not long' $(ARGS)

test-long: $(INSTALLED)
	$(BIN)/pytest -m long $(ARGS)

# The tests that face vLLM, on the two releases before the pinned one. PREVIOUS=0.35 picks one, and ARGS='-m more' or
# ARGS='-m long' another tier.
PREVIOUS ?= 0.35 0.34
FACING_VLLM := tests/engines/vllm tests/cpu_platform tests/selftest tests/cli/test_serve.py tests/faults/test_vllm.py
FACING_VLLM += tests/test_patches.py

test-previous: $(PREVIOUS:%=test-vllm-%)

test-vllm-%: constraints-%.txt $(INSTALLED)
	test -d $(VENV)-$* || $(BIN)/uv venv --seed --python $(BIN)/python $(VENV)-$*
	awk -F == '!pinned[$$1]++' $< constraints.txt > $(VENV)-$*/constraints.txt
	$(BIN)/uv pip install --python $(VENV)-$*/bin/python -c $(VENV)-$*/constraints.txt -e '.[dev]'
	$(VENV)-$*/bin/pytest -n $(JOBS) $(FACING_VLLM) $(ARGS)

test-gpu: $(INSTALLED)
	@$(BIN)/python -c 'import sys, torch; torch.cuda.is_available() or sys.exit("make test-gpu needs an NVIDIA GPU that torch can see.")'
	$(BIN)/pytest tests/gpu $(ARGS)
	$(BIN)/ckptsync selftest
	$(BIN)/python benchmarks/gpu.py
	$(BIN)/python benchmarks/gpu_engine.py

chaos: $(INSTALLED)
	$(BIN)/python -m tests.chaos $(ARGS)

lint: $(INSTALLED)
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports

bench: $(INSTALLED)
	$(BIN)/ckptsync bench $(ARGS)
	$(BIN)/python -m benchmarks.costs
	$(BIN)/python -m benchmarks.projection
	$(BIN)/python -m benchmarks.store
	$(BIN)/python -m benchmarks.relayout
	$(BIN)/python -m benchmarks.colocate
	$(BIN)/python -m benchmarks.quantize

# Pins what is installed now.
constraints:
	$(BIN)/uv pip freeze --python $(BIN)/python --exclude-editable --exclude pip > constraints.txt
