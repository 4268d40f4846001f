# Each target does its own set-up. It needs Python 3.11 or later and a C++17 compiler.
PYTHON ?= python3
VENV ?= .venv
BIN := $(VENV)/bin
export ORT_DISABLE_TELEMETRY ?= 1
# pip compiles nothing, since most of what it installs is never imported. Python must keep the rest.
unexport PYTHONDONTWRITEBYTECODE
COMPILED := packaging/CMakeLists.txt \
	$(shell find native ge_emu/ascend_files/schemas ge_emu/compat/ascendcl/interface -type f)

# The kernels for AVX-512 are a third of the build, so .venv has them only where they can run.
AVX512 := $(shell grep -q avx512vl /proc/cpuinfo && echo ON || echo OFF)

.PHONY: demo test test-long pytest lint sanitize docs wheel browser cmake clean

demo: $(VENV)/.installed
	$(BIN)/ge-emu demo --output build/demo

test:
	@$(MAKE) --no-print-directory --jobs=3 --output-sync pytest lint sanitize

test-long:
	@$(MAKE) --no-print-directory test PYTEST_ADDOPTS=--long LENGTH=long

pytest: browser cmake $(VENV)/.tools
	$(BIN)/pytest -n auto --dist loadgroup -q

cmake: $(VENV)/.installed
	command -v cmake >/dev/null || $(BIN)/pip install --quiet cmake

sanitize: cmake
	PATH=$(abspath $(BIN)):$$PATH tests/platforms/sanitize.sh $(or $(LENGTH),short)

wheel:
	PYTHON=$(PYTHON) packaging/wheel.sh $(ARCH)

# mypy and import-linter must see the folders where they are installed, so they get a tree of
# links. -S hides the editable install, which would show them the whole checkout.
lint: $(VENV)/.installed $(VENV)/.tools
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	rm -rf build/typecheck && mkdir -p build/typecheck/ge_emu
	ln -s $(addprefix ../../../,$(wildcard ge_emu/*) op_defs passes models) build/typecheck/ge_emu
	cd build/typecheck && $(abspath $(BIN))/mypy --config-file ../../pyproject.toml \
		--cache-dir ../mypy ge_emu
	ln -s ../../pyproject.toml build/typecheck
	cd build/typecheck && PYTHONPATH=$$(echo $(abspath $(VENV))/lib/python*/site-packages) \
		$(abspath $(BIN))/python -S $(abspath $(BIN))/lint-imports --no-cache

docs: $(VENV)/.installed
	$(BIN)/python docs/tables.py

# The report's tests need Chromium. Where it cannot be installed they are skipped, but not in CI.
browser:
	@command -v chromium chromium-browser google-chrome >/dev/null \
		|| [ "$$(id -u)" != 0 ] || ! command -v apt-get >/dev/null \
		|| (apt-get update -qq && DEBIAN_FRONTEND=noninteractive \
			apt-get install -qq --no-install-recommends chromium fonts-dejavu-core >/dev/null)

$(BIN)/pip:
	$(PYTHON) -m venv $(VENV)

$(VENV)/.installed: pyproject.toml $(COMPILED) | $(BIN)/pip
	$(BIN)/pip install --quiet --no-compile --editable . \
		-C build-dir=build/editable -C cmake.define.AVX512=$(AVX512)
	touch $@

$(VENV)/.tools: requirements-dev.txt | $(VENV)/.installed
	$(BIN)/pip install --quiet --no-compile --requirement $<
	touch $@

clean:
	rm -rf build $(VENV)
