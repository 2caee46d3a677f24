PYTHON ?= python3
BIN := .venv/bin
# One stamp for each set of packages, so that the demo does not wait for the test tools.
INSTALL := $(BIN)/pip install --quiet --constraint constraints.txt --editable

.PHONY: demo test lint
demo: .venv/installed
	$(BIN)/torchmpam demo

test: .venv/installed-dev
	$(BIN)/pytest

lint: .venv/installed-dev
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports

.venv/installed: pyproject.toml constraints.txt
	$(PYTHON) -m venv .venv
	@echo "Installing into .venv; the first time takes a few minutes."
	$(INSTALL) .
	touch $@

.venv/installed-dev: .venv/installed
	$(INSTALL) '.[dev]'
	touch $@

# PyTorch3D has no wheel on PyPI. With this environment, the tests also run against the real library.
.pytorch3d:
	micromamba create --yes --quiet --prefix ./.pytorch3d --channel conda-forge pytorch3d=0.7.4
