# Each target sets up what it needs in $(VENV). For another Python or JAX, name another one:
#   make test PYTHON=python3.13 VENV=.venv-3.13 JAX=jax==0.10.2
PYTHON ?= python3
VENV ?= .venv
JAX ?= jax
BIN := $(VENV)/bin

EXTRAS_demo := demo,simd
EXTRAS_test := test,simd,progress,tune
EXTRAS_pymc := pymc
EXTRAS_check := check
EXTRAS_docs := docs
EXTRAS_bench := bench,simd,progress,tune

# For `test-arm`: where its AArch64 Python is kept, and the processor that QEMU imitates.
# This one has SVE, and neoverse-n1 has none.
ARM_ENV ?= .venv-arm
ARM_CPU ?= neoverse-v1
ARM_PYTHON := 3.12
ARM := $(abspath $(ARM_ENV))
ARM_EMULATED := $(ARM)/python/bin/python-emulated

# For `test-windows`: where its Python and Wine's files are kept.
WINDOWS_ENV ?= .venv-windows
WINDOWS_PYTHON := 3.12
WINDOWS := $(abspath $(WINDOWS_ENV))
WINE := $(WINDOWS)/run-wine
WINDOWS_TESTS := tests/base tests/core tests/stream tests/test_stored.py \
	$(patsubst %,tests/simd/test_%.py,callbacks compile_once elementwise halves lapack maps \
		programs vectors whole_programs)

# Compilers allocate all the time. Tests take a tenth less if glibc keeps its memory, in huge pages.
MALLOC := glibc.malloc.hugetlb=1:glibc.malloc.top_pad=0x4000000:glibc.malloc.tcache_count=1000
PYTEST := PYTHONDONTWRITEBYTECODE= GLIBC_TUNABLES=$(MALLOC):glibc.malloc.mmap_threshold=0x2000000 \
	$(BIN)/python -m pytest -q -n auto --maxprocesses 8 --dist worksteal

# A process has one number of devices, so the compiler's tests get a run of their own. ARGS may
# leave one of the two with no test, for which pytest's status is 5.
define run_tests
	@$(PYTEST) $(1) --devices=1 $(ARGS); one=$$?; \
	$(PYTEST) $(1) --devices=4 $(ARGS); case $$one$$? in 00|05|50) ;; *) exit 1;; esac
endef

.PHONY: demo test test-slow test-arm test-windows check docs bench pictures

demo: $(VENV)/has-demo
	$(BIN)/python examples/demo.py

test: $(VENV)/has-test
	$(call run_tests,-m "not slow" --ignore tests/test_libraries.py)

test-slow: $(VENV)/has-test
	$(call run_tests,-m slow --optimize-xla)

# Needs x86-64 Linux with `micromamba`. ARGS replaces the default, which is all tests of the
# compiler. Emulation is too slow for pytest's time limit. XLA's library for matrix products,
# YNNPACK, has crashed under QEMU, so it is turned off.
test-arm: $(ARM)/has-packages $(ARM_EMULATED)
	PYTHONPATH=$(CURDIR)/src:$(ARM)/packages QEMU_CPU=$(ARM_CPU) PYTHONDONTWRITEBYTECODE= \
		PYTHONPYCACHEPREFIX=$(ARM)/bytecode XLA_FLAGS=--xla_cpu_experimental_ynn_fusion_type= \
		$(ARM_EMULATED) -m pytest -q --timeout 0 $(or $(ARGS),tests/simd)

# Needs x86-64 Linux with `wine` (Debian's wine and wine64) and `micromamba`. ARGS replaces the
# default, which is WINDOWS_TESTS.
test-windows: PYTEST := PYTHONPATH=$(CURDIR)/src PYTHONDONTWRITEBYTECODE= \
	PYTHONPYCACHEPREFIX=$(WINDOWS)/bytecode $(WINE) $(WINDOWS)/python/python.exe -m pytest -q
test-windows: $(WINDOWS)/has-packages $(WINDOWS)/has-wine
	$(call run_tests,-m "not slow" --ignore tests/test_libraries.py $(if $(ARGS),,$(WINDOWS_TESTS)))

check: $(VENV)/has-check
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/mypy tests/typed_calls.py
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

# An older QEMU, such as Debian 12's, does not tell LLVM which processor it imitates.
$(ARM)/has-qemu:
	micromamba create --yes --quiet --prefix $(ARM)/qemu \
		--override-channels --channel conda-forge "qemu-execve-aarch64>=9"
	touch $@

# `-0` makes this script `sys.executable`, so that tests can start processes of their own.
$(ARM_EMULATED): $(ARM)/has-python $(ARM)/has-qemu
	printf '#!/bin/sh\nexec %s -L %s -E LD_LIBRARY_PATH=%s -0 "$$0" %s "$$@"\n' \
		$(ARM)/qemu/bin/qemu-execve-aarch64 \
		$(ARM)/python/aarch64-conda-linux-gnu/sysroot $(ARM)/python/lib \
		$(ARM)/python/bin/python > $@
	chmod +x $@

# Wine 8 can serve neither `_wmi` nor `CopyFile2`. Python does without them if they are missing.
$(WINDOWS)/has-python:
	micromamba create --yes --quiet --prefix $(WINDOWS)/python --platform win-64 \
		--override-channels --channel conda-forge --no-pyc python=$(WINDOWS_PYTHON)
	rm $(WINDOWS)/python/DLLs/_wmi.pyd
	echo 'import _winapi; vars(_winapi).pop("CopyFile2", None)' \
		> $(WINDOWS)/python/Lib/site-packages/wine.pth
	touch $@

$(WINDOWS)/has-packages: $(WINDOWS)/has-python
	$(PYTHON) -m venv $(WINDOWS)/installer
	$(WINDOWS)/installer/bin/python -m pip install --quiet uv
	$(WINDOWS)/installer/bin/uv pip install --quiet --python $(WINDOWS)/installer/bin/python \
		--python-platform windows --python-version $(WINDOWS_PYTHON) \
		--only-binary :all: --target $(WINDOWS)/python/Lib/site-packages \
		"$(JAX)" llvmlite cloudpickle diffrax equinox h5py hypothesis pytest pytest-timeout \
		scipy tqdm
	touch $@

$(WINDOWS)/has-wine: $(WINE)
	$(WINE) winecfg -v win10
	touch $@

# Wine takes Microsoft's C runtime, and starts no installer, menu builder or debugger.
# Python's standard streams have to be pipes.
$(WINE): WINE_NATIVE := ucrtbase,vcruntime140,vcruntime140_1,msvcp140
$(WINE): WINE_OFF := mscoree,mshtml,winemenubuilder.exe,winedbg.exe
$(WINE): $(WINDOWS)/has-python
	printf '%s\n' '#!/usr/bin/env bash' 'set -o pipefail' \
		'export WINEPREFIX=$(WINDOWS)/wine WINEDEBUG=-all' \
		'export WINEDLLOVERRIDES="$(WINE_NATIVE)=n,b;$(WINE_OFF)="' \
		'true | wine "$$@" 2>&1 | cat' > $@
	chmod +x $@
