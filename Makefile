PYTHON ?= python3
MODEL ?= ibm-granite/granite-3.1-1b-a400m-instruct
BIN := .venv/bin
INSTALLED := .venv/.installed

.PHONY: serve test test-gpu test-granite test-matrix lint

serve: $(INSTALLED)
	$(BIN)/snug serve $(MODEL) $(ARGS)

# A process a core, with one thread each, is faster than threads that share small products.
PYTEST := OMP_NUM_THREADS=1 $(BIN)/pytest --numprocesses auto --maxprocesses 4 --dist worksteal

# Triton's interpreter cannot share a process with its compiler.
test: $(INSTALLED)
	TRITON_INTERPRET=1 $(PYTEST) -m interpreter
	$(PYTEST) -m "not interpreter and not gpu and not matrix and not granite"

test-gpu: $(INSTALLED)
	$(BIN)/pytest -m gpu $(ARGS)

test-granite: $(INSTALLED)
	$(PYTEST) -m granite $(ARGS)

test-matrix: $(INSTALLED)
	$(PYTEST) -m matrix $(ARGS)

lint: $(INSTALLED)
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports

$(INSTALLED): pyproject.toml
	$(PYTHON) -m venv .venv
	$(BIN)/pip install --editable '.[dev]'
	touch $@
