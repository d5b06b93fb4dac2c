PYTHON ?= python3
MODEL ?= ibm-granite/granite-3.1-1b-a400m-instruct
BIN := .venv/bin
INSTALLED := .venv/.installed

.PHONY: serve test test-agents test-fast test-gpu test-granite test-matrix test-sanitised lint

serve: $(INSTALLED)
	$(BIN)/snug serve $(MODEL) $(ARGS)

# A process a core, with one thread each, is faster than threads that share small matmuls.
PYTEST := OMP_NUM_THREADS=1 $(BIN)/pytest --numprocesses auto --maxprocesses 4 --dist worksteal

# Triton's interpreter cannot share a process with its compiler.
test: $(INSTALLED)
	TRITON_INTERPRET=1 $(PYTEST) --durations 5 -m "interpreter and not matrix"
	$(PYTEST) --durations 20 -m "not (interpreter or gpu or matrix or granite)"

# This reaches every package, but downloads nothing, starts no process and compiles few kernels.
test-fast: $(INSTALLED)
	$(PYTEST) -m "not (interpreter or gpu or matrix or granite or hub or slow)" $(ARGS)

test-gpu: $(INSTALLED)
	$(BIN)/pytest -m gpu $(ARGS)

test-granite: $(INSTALLED)
	$(PYTEST) -m granite $(ARGS)

# The agents and the server run in a network namespace that has only loopback.
AGENTS := @openai/codex@0.177.4 @anthropic-ai/claude-code@2.1.358 opencode-ai@1.19.5
AGENTS_FOLDER ?= $(CURDIR)/build/agents
test-agents: $(INSTALLED)
	npm install --prefix $(AGENTS_FOLDER) $(AGENTS)
	SNUG_AGENTS=$(AGENTS_FOLDER)/node_modules/.bin OMP_NUM_THREADS=1 unshare --map-root-user --net \
		sh -c 'ip link set lo up && exec "$$@"' sh $(BIN)/pytest tests/agents $(ARGS)

test-matrix: $(INSTALLED)
	TRITON_INTERPRET=1 $(PYTEST) -m "matrix and interpreter"
	$(PYTEST) -m "matrix and not interpreter" $(ARGS)

# Python is not built with a sanitiser, so its library has to be loaded first. Python and torch leak at exit.
test-sanitised: $(INSTALLED)
	$(call sanitise,address$(COMMA)undefined,asan)
	$(call sanitise,thread,tsan)

COMMA := ,
define sanitise
	cmake -S csrc -B build/$(2) -DSNUG_SANITIZE=$(1) && cmake --build build/$(2) --parallel
	SNUG_LIBRARY=build/$(2)/libsnug.so ASAN_OPTIONS=detect_leaks=0 TSAN_OPTIONS=halt_on_error=1 OMP_NUM_THREADS=1 \
		LD_PRELOAD="$$($(CXX) -print-file-name=lib$(2).so) $$($(CXX) -print-file-name=libstdc++.so)" \
		$(BIN)/python -m pytest --capture=sys tests/kernels/test_native*.py $(ARGS)
endef

lint: $(INSTALLED)
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports

$(INSTALLED): pyproject.toml $(shell find csrc -type f)
	$(PYTHON) -m venv .venv
	$(BIN)/pip install --editable '.[dev]'
	touch $@
