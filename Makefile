PYTHON ?= python3
VENV ?= .venv
BIN := $(VENV)/bin

PYTEST := $(BIN)/pytest -q -n 2 --dist loadfile

.PHONY: demo test test-slow test-compiler test-jax notebooks wheel bench reproduce gpu

demo: $(VENV)/.base
	$(BIN)/evojax-lab run cartpole --out runs

test: $(VENV)/.dev
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports --no-cache
	$(PYTEST)

test-slow: test-compiler
	$(BIN)/pytest -q -n 2 --dist worksteal -m "notebooks or slow and not default_flags"

test-compiler: $(VENV)/.dev
	$(BIN)/pytest -q -n 2 --dist worksteal -m default_flags --default-flags

test-jax: test-compiler
	$(PYTEST) -m "not slow and not default_flags" tests/accel tests/engine/test_staleness.py

notebooks: $(VENV)/.dev
	$(BIN)/pytest -q -m notebooks --durations=0

wheel:
	PYTHON=$(PYTHON) .ci/wheel

bench: $(VENV)/.bench
	$(BIN)/python benchmarks/speed.py $(ONLY)

reproduce: $(VENV)/.bench
	$(BIN)/python benchmarks/reproduce.py $(ONLY)

gpu: $(VENV)/.dev $(VENV)/.bench $(VENV)/.cuda
	$(BIN)/python -c "import jax; print(jax.devices('gpu'))"
	XLA_PYTHON_CLIENT_PREALLOCATE=false $(PYTEST) -m "not notebooks"
	$(BIN)/python benchmarks/speed.py $(or $(ONLY),full-65k random full low-rank million openes sweep)

$(BIN)/pip:
	$(PYTHON) -m venv $(VENV)

$(VENV)/.base: pyproject.toml | $(BIN)/pip
	$(BIN)/pip install --quiet --editable .
	@touch $@

$(VENV)/.dev $(VENV)/.bench $(VENV)/.cuda: $(VENV)/.%: pyproject.toml | $(BIN)/pip
	$(BIN)/pip install --quiet --editable ".[$*]"
	@touch $@
