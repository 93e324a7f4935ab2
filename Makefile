PYTHON ?= python3
VENV ?= .venv
BIN := $(VENV)/bin
PIP ?= $(BIN)/pip

# Python compiles the few modules that are used, once, in place of all that are installed.
INSTALL = VIRTUAL_ENV=$(VENV) $(PIP) install --quiet --no-compile
unexport PYTHONDONTWRITEBYTECODE

# Idle threads of BLAS and OpenMP are to sleep. By default they spin, on the other worker's core.
PYTEST := OPENBLAS_THREAD_TIMEOUT=4 OMP_WAIT_POLICY=passive $(BIN)/pytest -q -n 2
# Tests with the mark default_flags run only here, under the compiler settings that users have.
AS_USERS := $(PYTEST) --dist worksteal --default-flags
FAST_PATHS := tests/accel tests/generated

COG := $(BIN)/cog --verbosity=1 -P -n utf-8 -I benchmarks -p "from scoreboard import *"
PAGES_WITH_FIGURES := README.md docs/results.md docs/results/*.md

# From version 0.11, jax needs Python 3.12. Unless you name your own, these are used for it.
# The variable is for pyenv, and harmless without it.
NEW_PYTHON = $(if $(filter file,$(origin PYTHON)),$(shell $(call is_new,python3) \
	&& echo python3 || echo env PYENV_VERSION=3.12 python3.12),$(PYTHON))
NEW_VENV := $(if $(filter file,$(origin VENV)),.venv-3.12,$(VENV))
is_new = $(1) -c 'import sys; sys.exit(sys.version_info < (3, 12))' 2>/dev/null
need_python = $(call is_new,$(1)) || { \
	echo "This target needs Python 3.12 or later, and $(1) is not that. $(2)" >&2; exit 1; }

.PHONY: demo test lint test-quick test-slow test-fast-paths test-newest-jax newest-jax-here fuzz
.PHONY: notebooks docs docs-draft wheel bench reproduce scoreboard gpu gpu-compile

demo: $(VENV)/.base
	$(BIN)/evojax-lab run cartpole --out runs

# Side by side, as the linters use one core.
test: $(VENV)/.dev
	@$(MAKE) --no-print-directory -j 2 lint test-quick

lint: $(VENV)/.dev
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/ruff format --check --line-length 76 $(wildcard *.md docs/*.md docs/*/*.md)
	$(COG) --check --diff $(PAGES_WITH_FIGURES)
	$(BIN)/mypy
	$(BIN)/lint-imports --no-cache

test-quick: $(VENV)/.dev
	$(PYTEST) --dist loadfile -m "not default_flags and not slow and not notebooks"
	$(AS_USERS) -m "default_flags and not slow"

# All that `test` leaves out, except for the slow tests of the fast paths.
test-slow: $(VENV)/.dev
	$(PYTEST) --dist worksteal -m "notebooks or slow and not default_flags" $(FAST_PATHS:%=--ignore=%)
	$(AS_USERS) -m "slow and default_flags" $(FAST_PATHS:%=--ignore=%)

# ONLY is an expression of marks, such as "slow".
test-fast-paths: $(VENV)/.dev
	$(AS_USERS) -m "$(ONLY)" $(FAST_PATHS)

# gymnax does not allow the newest jax yet, so that is installed apart, and put first on the path.
test-newest-jax:
	@$(call need_python,$(NEW_PYTHON),Name one with PYTHON=/path/to/python3.12)
	@$(MAKE) --no-print-directory PYTHON="$(NEW_PYTHON)" VENV=$(NEW_VENV) $(NEW_VENV)/.dev
	@$(call need_python,$(NEW_VENV)/bin/python,Name a new folder with VENV=.venv-3.12)
	@$(MAKE) --no-print-directory VENV=$(NEW_VENV) newest-jax-here

newest-jax-here:
	$(INSTALL) --no-deps --upgrade --target $(VENV)/newest "jax==0.12.*" "jaxlib==0.12.*"
	PYTHONPATH=$(abspath $(VENV)/newest) $(AS_USERS) -m "not slow" tests/accel

fuzz: $(VENV)/.dev
	$(BIN)/python -m tests.generated $(if $(COUNT),--count $(COUNT)) $(if $(SEED),--seed $(SEED))

notebooks: $(VENV)/.dev
	$(BIN)/pytest -q -m notebooks --durations=0

# On the path is ruff, which lays out the signatures.
BUILD_DOCS = PATH="$(abspath $(BIN)):$$PATH" $(BIN)/python -m docs.builder

docs: $(VENV)/.docs
	$(BUILD_DOCS)

# Runs only the code of the pages in ONLY, such as "tutorial auto", or by default of none.
docs-draft: $(VENV)/.docs
	$(BUILD_DOCS) --draft $(ONLY)

wheel:
	PYTHON=$(PYTHON) .ci/wheel

# These two write data to benchmarks/figures. After a whole run, they put it into the pages.
bench: $(VENV)/.bench
	$(BIN)/python benchmarks/speed.py $(ONLY)
	$(if $(ONLY),,@$(MAKE) --no-print-directory scoreboard)

reproduce: $(VENV)/.bench
	$(BIN)/python benchmarks/reproduce.py $(ONLY)
	$(if $(ONLY),,@$(MAKE) --no-print-directory scoreboard)

scoreboard: $(VENV)/.dev
	$(COG) -r $(PAGES_WITH_FIGURES)
	$(BIN)/python benchmarks/scoreboard.py

# Each part is sized for under 8 minutes on an H100 with 16 cores, and needs no network once the
# environment is there. To try one on a CPU, set JAX_PLATFORMS=cpu and GPU_NEEDS=.
GPU_PARTS := gpu-tests gpu-tests-accel gpu-fuzz gpu-episodes gpu-strategies gpu-large gpu-ant
GPU_PARTS += gpu-swing-up
GPU_NEEDS ?= $(VENV)/.dev $(VENV)/.bench $(VENV)/.cuda
JOBS ?= $(shell nproc)
FIGURES ?= benchmarks/figures
# By default, the first process would take most of the GPU's memory.
ON_GPU := XLA_PYTHON_CLIENT_PREALLOCATE=false $(BIN)/python
GPU_PYTEST = $(ON_GPU) -m pytest -q -n $(JOBS) --dist worksteal --default-flags
GPU_SPEED = $(ON_GPU) benchmarks/speed.py --rounds 1 --turns 3 --folder $(FIGURES)/gpu
.PHONY: $(GPU_PARTS)

gpu:
	@for part in $(GPU_PARTS); do $(MAKE) --no-print-directory $$part || exit; done

$(GPU_PARTS): $(GPU_NEEDS)

gpu-tests:
	$(GPU_PYTEST) --ignore=tests/accel --ignore=tests/strategies

gpu-tests-accel:
	$(GPU_PYTEST) tests/accel tests/strategies

gpu-fuzz:
	$(ON_GPU) -m tests.generated --count $(or $(COUNT),100) --jobs $(JOBS) $(if $(SEED),--seed $(SEED))

gpu-episodes:
	$(GPU_SPEED) --together 24 full-65k queued-65k random-65k full acrobot breakout layers

gpu-strategies:
	$(GPU_SPEED) --together 16 openes openes-long cmaes-1024 small-long large-long

gpu-large:
	$(GPU_SPEED) --together 2 openes-4096

gpu-ant:
	$(ON_GPU) benchmarks/ant.py --data $(FIGURES)/gpu-quality/ant.json

gpu-swing-up:
	$(ON_GPU) benchmarks/swing_up.py --data $(FIGURES)/gpu-quality/swing-up.json
	$(ON_GPU) benchmarks/swing_up.py --auto --data $(FIGURES)/gpu-quality/swing-up-auto.json

# Compiling for a GPU that is not there needs jax 0.11, and so the newer Python.
GPU_VENV := $(if $(filter file,$(origin VENV)),.venv-gpu,$(VENV))

gpu-compile: $(GPU_VENV)/.gpu-compile
	$(GPU_VENV)/bin/python benchmarks/gpu_compile.py $(ONLY)

$(GPU_VENV)/.gpu-compile: pyproject.toml
	@test -e $(GPU_VENV)/bin/pip || { \
		$(call need_python,$(NEW_PYTHON),Name one with PYTHON=/path/to/python3.12); \
		$(NEW_PYTHON) -m venv $(GPU_VENV); }
	@$(call need_python,$(GPU_VENV)/bin/python,Name a new folder with VENV=.venv-gpu)
	$(GPU_VENV)/bin/pip install --quiet --editable ".[cuda,brax]" "jax==0.11.2" "evosax>=0.3.2"
	@touch $@

$(BIN)/pip:
	$(PYTHON) -m venv $(VENV)

$(VENV)/.base: pyproject.toml | $(BIN)/pip
	$(INSTALL) --editable .
	@touch $@

$(VENV)/.dev $(VENV)/.bench $(VENV)/.cuda $(VENV)/.docs: $(VENV)/.%: pyproject.toml | $(BIN)/pip
	$(INSTALL) --editable ".[$*]"
	@touch $@
