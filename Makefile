# Each target first creates .venv and installs what it needs. Set TORCH to install another build of torch.
PYTHON ?= python3
TORCH ?= torch==2.13.0
BIN := .venv/bin

.PHONY: demo test lint

demo: .venv/installed-main
	PATH="$(CURDIR)/$(BIN):$$PATH" sh benchmarks/demo.sh out

test: .venv/installed-test
	OMP_NUM_THREADS=1 $(BIN)/pytest -q -n auto --maxprocesses 8

lint: .venv/installed-lint
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy

.venv/installed-main: pyproject.toml
	$(PYTHON) -m venv .venv
	$(BIN)/pip install --quiet "$(TORCH)"
	$(BIN)/pip install --quiet --editable .
	touch $@

.venv/installed-%: .venv/installed-main
	$(BIN)/pip install --quiet --editable ".[$*]"
	touch $@
