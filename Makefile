PYTHON ?= python3
BIN := .venv/bin

# Modules are compiled as they are first used, and the tests start Python hundreds of times.
unexport PYTHONDONTWRITEBYTECODE

.PHONY: demo test lint

.venv/ready: pyproject.toml constraints.txt
	$(PYTHON) -m venv .venv
	$(BIN)/pip install --quiet --no-compile --constraint constraints.txt --editable '.[dev]'
	touch $@

demo: .venv/ready
	$(BIN)/ddptop demo

test: .venv/ready
	$(BIN)/pytest --numprocesses 2 --dist loadfile

lint: .venv/ready
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports
