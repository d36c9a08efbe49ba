PYTHON ?= python3
VENV ?= .venv
BIN = $(VENV)/bin
COMPILED = $(wildcard csrc/* src/merganser/core/*.pyx src/merganser/core/*.pxd) setup.py

.PHONY: demo test lint bench build clean

demo: build
	$(BIN)/merganser demo

test: $(VENV)/.test build
	$(BIN)/pytest

lint: $(VENV)/.test $(VENV)/.lint build
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/cython-lint src/merganser/core/*.pyx src/merganser/core/*.pxd
	$(BIN)/mypy
	$(BIN)/stubtest merganser.core
	$(BIN)/lint-imports

bench: $(VENV)/.test build
	$(BIN)/python -m benchmarks $(ARGS)

build: $(VENV)/.built

clean:
	rm -rf $(VENV) .tools build src/*.egg-info src/merganser/core/*.so

$(BIN)/python:
	$(PYTHON) -m venv $(VENV)

$(VENV)/.built: $(COMPILED) pyproject.toml | $(BIN)/python
	$(BIN)/pip install --quiet --editable .
	touch $@

# One stamp for each extra of pyproject.toml.
$(VENV)/.test $(VENV)/.lint: $(VENV)/.%: pyproject.toml | $(BIN)/python
	$(BIN)/pip install --quiet --editable '.[$*]'
	touch $@ $(VENV)/.built
