PYTHON ?= python3
BIN := .venv/bin
PYTEST := $(BIN)/python -m pytest -n auto --maxprocesses 8 --dist loadgroup

.PHONY: demo test test-full lint

demo: .venv/installed
	$(BIN)/opsreg demo

test: .venv/installed
	$(PYTEST)

test-full: .venv/installed
	$(PYTEST) --full

lint: .venv/installed
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports

.venv/installed: pyproject.toml
	$(PYTHON) -m venv .venv
	$(BIN)/python -m pip install --editable ".[dev]"
# The server's wheel would hold NumPy below 2. Where there is none, its tests are skipped.
	-$(BIN)/python -m pip install --no-deps nvidia-pytriton
	touch $@
