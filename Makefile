# Each target sets up what it needs in $(VENV). For another Python or JAX, name another one:
#   make test PYTHON=python3.13 VENV=.venv-3.13 JAX=jax==0.10.2
PYTHON ?= python3
VENV ?= .venv
JAX ?= jax
BIN := $(VENV)/bin

EXTRAS_demo := demo,simd
EXTRAS_test := test,simd,progress,tune
EXTRAS_check := check
EXTRAS_docs := docs
EXTRAS_bench := bench,simd,progress,tune

.PHONY: demo test check docs bench pictures

demo: $(VENV)/has-demo
	$(BIN)/python examples/demo.py

test: $(VENV)/has-test
	$(BIN)/python -m pytest -q -n auto --maxprocesses 8 --dist worksteal $(ARGS)

check: $(VENV)/has-check
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports --no-cache

docs: $(VENV)/has-docs
	$(BIN)/mkdocs build --strict

bench: $(VENV)/has-bench
	$(BIN)/python benchmarks/run.py $(ARGS)

pictures: $(VENV)/has-test
	cd docs/images && for name in ode_sweep curve_fits mcmc_chains; do \
		$(abspath $(BIN))/python ../../examples/$$name.py || exit 1; done

$(BIN)/python:
	$(PYTHON) -m venv $(VENV)

$(VENV)/has-%: pyproject.toml | $(BIN)/python
	$(BIN)/python -m pip install --quiet --editable ".[$(EXTRAS_$*)]" "$(JAX)"
	touch $@
