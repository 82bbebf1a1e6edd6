PYTHON ?= python3
VENV ?= .venv
CUDA ?= cuda
BIN := $(VENV)/bin
DATA ?= $(firstword $(wildcard output/data ../shared))

.PHONY: demo test test-long test-manual test-lowest test-gpu lint docs pages data accuracy benchmark benchmark-gpu

$(BIN)/python:
	$(PYTHON) -m venv $(VENV)

# One stamp for each extra in pyproject.toml.
.PRECIOUS: $(VENV)/.has-%
$(VENV)/.has-%: pyproject.toml | $(BIN)/python
	$(BIN)/python -m pip install --quiet --editable ".[$*]"
	touch $@

demo: $(VENV)/.has-examples
	$(BIN)/python examples/quickstart.py

# Most of the tests' time is compilation, so XLA optimises less, and workers and later runs share
# what was compiled. A file stays in one worker, which makes its fixtures once. `test-manual` runs
# with XLA's defaults and no cache.
QUICK_XLA = --xla_backend_optimization_level=1 --xla_llvm_disable_expensive_passes=true \
	--xla_cpu_parallel_codegen_split_count=1
PYTEST = JAX_COMPILATION_CACHE_DIR=$(abspath $(VENV))/compiled XLA_FLAGS="$(QUICK_XLA)" \
	JAX_PERSISTENT_CACHE_MIN_COMPILE_TIME_SECS=0 $(BIN)/python -m pytest -n 2 --dist loadfile
test: $(VENV)/.has-test
	$(PYTEST) $(ARGS)

test-long: $(VENV)/.has-test
	$(PYTEST) -m long $(ARGS)

test-manual: $(VENV)/.has-test
	$(BIN)/python -m pytest -n 2 -m manual $(ARGS)

test-lowest: | $(BIN)/python
	$(BIN)/python tools/lowest_versions.py >$(VENV)/lowest.txt
	PIP_CONSTRAINT=$(abspath $(VENV))/lowest.txt $(MAKE) VENV=$(VENV)/lowest test

test-gpu: $(VENV)/.has-test $(VENV)/.has-$(CUDA)
	REQUIRE_GPU=1 XLA_PYTHON_CLIENT_PREALLOCATE=false $(BIN)/python -m pytest -n 4 -m 'not manual' $(ARGS)

lint: $(VENV)/.has-dev
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy

docs: $(VENV)/.has-dev
	$(BIN)/mkdocs build --strict

# Runs these pages, and writes their output and their pictures into them.
pages: $(VENV)/.has-test
	$(BIN)/python tools/run_pages.py README.md docs/index.md docs/tutorials/*.md

data: $(VENV)/.has-examples
	$(BIN)/python -m benchmarks.data output/data

# Without DATA, only the models that need no data folder are checked.
accuracy: $(VENV)/.has-test
	$(BIN)/python -m benchmarks accuracy $(if $(DATA),--data $(DATA)) $(ARGS)

benchmark: $(VENV)/.has-peers
	$(BIN)/python -m benchmarks $(if $(DATA),--data $(DATA)) $(ARGS)

benchmark-gpu: $(VENV)/.has-$(CUDA)
	$(BIN)/python -m benchmarks gpu $(ARGS)
