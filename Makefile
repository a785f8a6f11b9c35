PYTHON ?= python3
BIN := .venv/bin
PIP ?= $(BIN)/python -m pip

.PHONY: demo test

demo: .venv/installed
	$(BIN)/lcm-toolkit demo

test: .venv/installed-dev
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/pytest --numprocesses 2 --dist worksteal

.venv/installed: setup.cfg
	$(PYTHON) -m venv .venv
	$(PIP) install --quiet --editable .
	touch $@

.venv/installed-dev: setup.cfg
	$(PYTHON) -m venv .venv
	$(PIP) install --quiet --editable ".[dev,metrics,play,xformers]"
	touch $@ .venv/installed
