PYTHON ?= python3
BIN := .venv/bin

.PHONY: demo test lint

demo: .venv/with-examples
	$(BIN)/python -m gradatim.examples.burgers --out out

test: .venv/with-test
	$(BIN)/python -m pytest -q

lint: .venv/with-test .venv/with-lint
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports

$(BIN)/python:
	$(PYTHON) -m venv .venv

# Each stamp says that one extra is installed.
.venv/with-%: pyproject.toml | $(BIN)/python
	$(BIN)/python -m pip install --quiet --editable '.[$*]'
	touch $@
