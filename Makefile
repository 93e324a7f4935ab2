PYTHON ?= python3
VENV ?= .venv
BIN := $(VENV)/bin

.PHONY: demo test notebooks wheel bench reproduce gpu

demo: $(VENV)/.base
	$(BIN)/evojax-lab run cartpole --out runs

test: $(VENV)/.dev
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports --no-cache
	$(BIN)/pytest -q -n 2 --dist loadfile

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
	XLA_PYTHON_CLIENT_PREALLOCATE=false $(BIN)/pytest -q -n 2 --dist loadfile
	$(BIN)/python benchmarks/speed.py $(or $(ONLY),full-65k random full low-rank million openes sweep)

$(BIN)/pip:
	$(PYTHON) -m venv $(VENV)

$(VENV)/.base: pyproject.toml | $(BIN)/pip
	$(BIN)/pip install --quiet --editable .
	@touch $@

$(VENV)/.dev $(VENV)/.bench $(VENV)/.cuda: $(VENV)/.%: pyproject.toml | $(BIN)/pip
	$(BIN)/pip install --quiet --editable ".[$*]"
	@touch $@
