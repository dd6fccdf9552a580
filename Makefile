# Every target sets up .venv first. Choose another Python with `make PYTHON=python3.12 ...`.
PYTHON ?= python3
BIN := .venv/bin
READY := .venv/.installed

.PHONY: demo test lint package results

demo: $(READY)
	$(BIN)/inspector run hf:examples/gpt2-small --batch 2 --seq 256 --html report.html

# One thread each: threads of two processes that wait for each other are several times slower.
test: $(READY)
	OMP_NUM_THREADS=1 $(BIN)/pytest -q --numprocesses 2 --dist worksteal

lint: $(READY)
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports --no-cache

# It installs all dependencies again, which takes a few minutes.
package:
	PYTHON=$(PYTHON) bash .ci/package

# Run this on an idle machine: the last two take times.
results: $(READY)
	$(BIN)/python -m experiments.accuracy
	$(BIN)/python -m experiments.architectures
	$(BIN)/python -m experiments.tracking
	$(BIN)/python -m experiments.waste
	$(BIN)/python -m experiments.catalogue
	$(BIN)/python -m experiments.formulas
	$(BIN)/python -m experiments.outside_figures
	$(BIN)/python -m experiments.meters
	$(BIN)/python -m experiments.scaling
	$(BIN)/python -m experiments.screenshot
	$(BIN)/python -m experiments.planning
	$(BIN)/python -m experiments.benchmark

$(READY): pyproject.toml
	$(PYTHON) -m venv .venv
	$(BIN)/python -m pip install --quiet --editable ".[dev]"
	touch $@
