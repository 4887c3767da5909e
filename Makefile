PYTHON ?= python3
BIN := .venv/bin
PIP := $(BIN)/python -m pip install --quiet --constraint constraints.txt

.PHONY: demo test test-quick lint format docs

demo: .venv/demo-installed  ## Train C51 on CartPole, save it, load it and print its score
	$(BIN)/python examples/c51_cartpole.py

test: .venv/dev-installed  ## Run the tests
	$(BIN)/python -m pytest --numprocesses 2 --dist loadfile

test-quick: .venv/dev-installed  ## Run the tests that are not marked slow
	$(BIN)/python -m pytest --numprocesses 2 --dist loadfile -m "not slow"

lint: .venv/dev-installed  ## Check style and types
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy

docs: .venv/dev-installed  ## Build the manual into site/; a broken link or reference fails
	$(BIN)/mkdocs build

format: .venv/dev-installed  ## Fix what can be fixed of the style
	$(BIN)/ruff check --fix .
	$(BIN)/ruff format .

$(BIN)/python:
	$(PYTHON) -m venv .venv

.venv/demo-installed: pyproject.toml constraints.txt | $(BIN)/python
	$(PIP) --editable ".[progress]"
	touch $@

.venv/dev-installed: pyproject.toml constraints.txt | $(BIN)/python
	$(PIP) --editable ".[dev]"
	touch $@
