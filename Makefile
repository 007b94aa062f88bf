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

# For `test-arm`: where its AArch64 Python is kept, and the processor that QEMU imitates.
ARM_ENV ?= .venv-arm
ARM_CPU ?= neoverse-n1
ARM_PYTHON := 3.12
ARM := $(abspath $(ARM_ENV))
ARM_EMULATED := $(ARM)/python/bin/python-emulated

.PHONY: demo test test-arm check docs bench pictures

demo: $(VENV)/has-demo
	$(BIN)/python examples/demo.py

test: $(VENV)/has-test
	$(BIN)/python -m pytest -q -n auto --maxprocesses 8 --dist worksteal $(ARGS)

# Needs Linux with `qemu-aarch64` (Debian's qemu-user) and `micromamba`. ARGS replaces the
# default, which is all tests of the engine. Emulation is too slow for pytest's time limit.
# XLA's library for matrix products, YNNPACK, crashes under QEMU 7.2, so it is turned off.
test-arm: $(ARM)/has-packages $(ARM_EMULATED)
	PYTHONPATH=$(CURDIR)/src:$(ARM)/packages QEMU_CPU=$(ARM_CPU) PYTHONDONTWRITEBYTECODE= \
		PYTHONPYCACHEPREFIX=$(ARM)/bytecode XLA_FLAGS=--xla_cpu_experimental_ynn_fusion_type= \
		$(ARM_EMULATED) -m pytest -q --timeout 0 $(or $(ARGS),tests/simd)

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

$(ARM)/has-python:
	micromamba create --yes --quiet --prefix $(ARM)/python --platform linux-aarch64 \
		--override-channels --channel conda-forge --no-pyc \
		python=$(ARM_PYTHON) "sysroot_linux-aarch64>=2.28" libstdcxx
	touch $@

$(ARM)/has-packages: $(ARM)/has-python
	$(PYTHON) -m venv $(ARM)/installer
	$(ARM)/installer/bin/python -m pip install --quiet uv
	$(ARM)/installer/bin/uv pip install --quiet --python $(ARM)/installer/bin/python \
		--python-platform aarch64-manylinux_2_28 --python-version $(ARM_PYTHON) \
		--only-binary :all: --target $(ARM)/packages \
		"$(JAX)" llvmlite equinox hypothesis pytest pytest-timeout
	touch $@

# `-0` makes this script `sys.executable`, so that tests can start processes of their own.
$(ARM_EMULATED): $(ARM)/has-python
	printf '#!/bin/sh\nexec qemu-aarch64 -L %s -E LD_LIBRARY_PATH=%s -0 "$$0" %s "$$@"\n' \
		$(ARM)/python/aarch64-conda-linux-gnu/sysroot $(ARM)/python/lib \
		$(ARM)/python/bin/python > $@
	chmod +x $@
