# Each target sets up the environment that it needs, in .venv, with the tested versions.
PYTHON ?= python3
BIN := .venv/bin

.PHONY: demo test quick lint gpu reference

demo: .venv/.base
	$(BIN)/manyheads train

test: .venv/.test
	$(BIN)/pytest

quick: .venv/.test
	$(BIN)/pytest -m "not slow"

lint: .venv/.lint
	$(BIN)/ruff check
	$(BIN)/ruff format --check
	$(BIN)/pyright

gpu: .venv/.bench .venv/.test
	PYTHON=$(BIN)/python benchmarks/gpu.sh all

reference: .venv/.base
	$(BIN)/python -m manyheads.configs.reference > docs/config-keys.md

$(BIN)/python:
	$(PYTHON) -m venv .venv

.venv/.base: pyproject.toml constraints.txt | $(BIN)/python
	$(BIN)/pip install --quiet -c constraints.txt -e .
	touch $@

.venv/.test .venv/.bench: .venv/.%: pyproject.toml constraints.txt | $(BIN)/python
	$(BIN)/pip install --quiet -c constraints.txt -e ".[$*]"
	touch $@

# Pyright reads the optional libraries too.
.venv/.lint: .venv/.test
	$(BIN)/pip install --quiet -c constraints.txt -e ".[lint]"
	touch $@
