# Every target sets up .venv first. Choose another Python with `make PYTHON=python3.12 ...`.
PYTHON ?= python3
BIN := .venv/bin
READY := .venv/.installed

.PHONY: demo test lint results

demo: $(READY)
	$(BIN)/inspector run hf:examples/gpt2-small --batch 2 --seq 256

test: $(READY)
	$(BIN)/pytest -q --numprocesses 2 --dist worksteal

lint: $(READY)
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy

# Run this on an idle machine: the benchmark is among them.
results: $(READY)
	$(BIN)/python -m experiments.accuracy
	$(BIN)/python -m experiments.architectures
	$(BIN)/python -m experiments.tracking
	$(BIN)/python -m experiments.waste
	$(BIN)/python -m experiments.catalogue
	$(BIN)/python -m experiments.benchmark

$(READY): pyproject.toml
	$(PYTHON) -m venv .venv
	$(BIN)/python -m pip install --quiet --editable ".[dev]"
	touch $@
