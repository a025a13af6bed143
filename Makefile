PYTHON ?= python3
BIN := .venv/bin

# Modules are compiled as they are first used, and the tests start Python hundreds of times.
unexport PYTHONDONTWRITEBYTECODE

.PHONY: demo test lint soak bench scorecard versions

.venv/ready: pyproject.toml constraints.txt
	$(PYTHON) -m venv .venv
	$(BIN)/pip install --quiet --no-compile --constraint constraints.txt --editable '.[dev]'
	touch $@

demo: .venv/ready
	$(BIN)/ddptop demo

test: .venv/ready
	$(BIN)/pytest --numprocesses 3 --dist loadfile

lint: .venv/ready
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports

soak: .venv/ready
	TEST_SOAK=1 $(BIN)/pytest -k 'test_injection or test_many_epochs'

# Each runs whether or not the one before met its targets.
bench: .venv/ready
	status=0; for name in overhead collector hung_job many_ranks long_run; do \
		$(BIN)/python benchmarks/$$name.py || status=1; \
	done; exit $$status

scorecard: .venv/ready
	$(BIN)/python benchmarks/scorecard.py --repeat 3
	$(BIN)/python benchmarks/fixes.py

versions:
	benchmarks/versions.sh
