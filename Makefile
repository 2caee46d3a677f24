VERSION := $(shell cat .python-version)
PYTHON ?= python$(VERSION)
BIN := .venv/bin
INSTALLER = $(@D)/bin/python -m pip install --no-compile
INSTALL = $(INSTALLER) --quiet --constraint constraints.txt --editable
PYTEST := OMP_NUM_THREADS=1 $(BIN)/pytest --numprocesses auto --maxprocesses 4
RECIPE := pyproject.toml constraints.txt

# Packages are compiled as they are first imported. Without that cache, each command would start seconds later.
unexport PYTHONDONTWRITEBYTECODE

.PHONY: demo test test-main test-monai test-slow lint python
demo: .venv/installed
	$(BIN)/torchmpam demo

test: test-main test-monai

test-main: .venv/installed-dev
	$(PYTEST)

test-slow: .venv/installed-dev
	$(PYTEST) -m slow

# Only these files are collected: the others import peers that this environment lacks.
test-monai: .monai/installed
	.monai/bin/pytest -m monai -p no:cacheprovider $(shell grep -l mark.monai tests/*.py)

lint: .venv/installed-dev
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports

python:
	@$(PYTHON) -c 'import sys; sys.exit(sys.version_info < tuple(map(int, "$(VERSION)".split("."))))' 2>/dev/null || \
	{ echo "Python $(VERSION) is needed, and '$(PYTHON)' is missing or older. Install it, or add PYTHON=PATH." >&2; exit 1; }

# An environment is made afresh when the version of Python changes.
.venv/pyvenv.cfg .monai/pyvenv.cfg: .python-version | python
	$(PYTHON) -m venv --clear $(@D)

# One stamp for each set of packages, so that the demo does not wait for the test tools.
.venv/installed: .venv/pyvenv.cfg $(RECIPE)
	@echo "Installing into .venv; the first time takes a few minutes."
	$(INSTALL) .
	touch $@

.venv/installed-dev: .venv/pyvenv.cfg $(RECIPE)
	$(INSTALL) '.[dev]'
	touch .venv/installed $@

# MONAI cannot be imported with the latest torch, so what needs it has an environment of its own.
.monai/installed: .monai/pyvenv.cfg $(RECIPE)
	$(INSTALL) '.[monai,test]'
	touch $@

# PyTorch3D has no wheel on PyPI. With this environment, the tests also run against the real library.
.pytorch3d:
	micromamba create --yes --quiet --prefix ./.pytorch3d --channel conda-forge pytorch3d=0.7.4
