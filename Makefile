PYTHON ?= python3
VENV ?= .venv
BIN := $(VENV)/bin
INSTALLED := $(VENV)/.installed

# Without cached bytecode, vLLM takes three times as long to start.
unexport PYTHONDONTWRITEBYTECODE

.PHONY: install demo test test-long test-previous test-gpu chaos lint bench constraints

install: $(INSTALLED)

$(INSTALLED): pyproject.toml constraints.txt
	@$(PYTHON) -c 'import sys; sys.version_info >= (3, 11) or sys.exit("Python 3.11 or newer is needed: make PYTHON=python3.11")'
	test -x $(BIN)/pip || $(PYTHON) -m venv $(VENV)
	$(BIN)/python -m pip install --quiet -c constraints.txt uv
	$(BIN)/uv pip install --python $(BIN)/python -c constraints.txt -e '.[dev]'
	touch $@

demo: $(INSTALLED)
	$(BIN)/python examples/grpo_fp8.py --out out/demo $(ARGS)

test: $(INSTALLED)
	$(BIN)/pytest $(ARGS)

test-long: $(INSTALLED)
	$(BIN)/pytest -m long $(ARGS)

# The tests that face vLLM, on the release before the pinned one. ARGS='-m long' runs the long ones among them.
test-previous: PREVIOUS ?= .venv-previous
test-previous: $(INSTALLED)
	test -d $(PREVIOUS) || $(BIN)/uv venv --seed --python $(BIN)/python $(PREVIOUS)
	awk -F == '!pinned[$$1]++' constraints-previous.txt constraints.txt > $(PREVIOUS)/constraints.txt
	$(BIN)/uv pip install --python $(PREVIOUS)/bin/python -c $(PREVIOUS)/constraints.txt -e '.[dev]'
	$(PREVIOUS)/bin/pytest tests/engines/vllm tests/cpu_platform tests/cli/test_serve.py tests/faults/test_vllm.py $(ARGS)

test-gpu: $(INSTALLED)
	@$(BIN)/python -c 'import sys, torch; torch.cuda.is_available() or sys.exit("make test-gpu needs an NVIDIA GPU that torch can see.")'
	$(BIN)/pytest tests/gpu $(ARGS)
	$(BIN)/python benchmarks/gpu.py

chaos: $(INSTALLED)
	$(BIN)/python -m tests.chaos $(ARGS)

lint: $(INSTALLED)
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports

bench: $(INSTALLED)
	$(BIN)/python -m benchmarks.quantize
	$(BIN)/python -m benchmarks.wire
	$(BIN)/ckptsync bench $(ARGS)
	$(BIN)/python -m benchmarks.relayout
	$(BIN)/python -m benchmarks.scaling

# Pins what is installed now.
constraints:
	$(BIN)/uv pip freeze --python $(BIN)/python --exclude-editable --exclude pip > constraints.txt
